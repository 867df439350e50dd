"""MOVED."""

from tpullm.sched.invariants.state import Breach  # noqa: F401
