"""MOVED."""

from tpullm.engine.assembly import OwnModule, open_model  # noqa: F401
