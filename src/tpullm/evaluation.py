"""The public name of the adapter for lm-evaluation-harness."""

from tpullm.integrations.lm_eval import HarnessModel

__all__ = ["HarnessModel"]
