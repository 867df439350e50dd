"""MOVED."""

from tpullm.sched.rules import Text  # noqa: F401
