"""MOVED."""

from tpullm.base.display import printable  # noqa: F401
