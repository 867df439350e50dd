"""MOVED."""

from tpullm.base.display import block_map, block_runs  # noqa: F401
