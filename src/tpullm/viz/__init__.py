"""Plots of what an engine did, and an export for Perfetto. docs/inspecting.md shows their use.

Each takes an engine built with `record=True`, its trace, or the path of a saved one. The plots need the `viz`
extra.
"""

from tpullm.viz.plots import budget_use, kv_use, latency, save_perfetto, timeline

__all__ = ["budget_use", "kv_use", "latency", "save_perfetto", "timeline"]
