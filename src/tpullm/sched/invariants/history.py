"""MOVED."""

from tpullm.sched.invariants.plans import BlockHistory, StateHistory  # noqa: F401
