"""MOVED."""

from tpullm.batch.inputs import later_pass  # noqa: F401
from tpullm.batch.results import origins, with_loop  # noqa: F401
