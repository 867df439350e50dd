"""MOVED."""

from tpullm.sched.request import NO_HOOKS, Captures, RequestInterventions, SiteEdit  # noqa: F401
