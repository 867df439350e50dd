"""MOVED."""

from tpullm.batch.drafts import DraftContext  # noqa: F401
from tpullm.engine.speculation import ModelDrafter, NgramDrafter  # noqa: F401
