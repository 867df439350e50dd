"""MOVED."""

from tpullm.base.arguments import refuse_misspelt  # noqa: F401
