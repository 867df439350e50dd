"""MOVED."""

from tpullm.batch.executor import TOKEN_COST_ON_CPU, DraftContext, DraftCosts, Drafter, HeadDrafter  # noqa: F401
