"""Load replay, on a real model or on a simulator's clock. docs/load.md shows its use."""

from tpullm.bench.fitted import fit_step_time
from tpullm.bench.report import Report, compare
from tpullm.bench.roofline import roofline
from tpullm.bench.runner import run
from tpullm.bench.simulator import Simulator
from tpullm.bench.workload import Request, synthetic
from tpullm.bench.workload_file import read_workload

__all__ = [
    "Report",
    "Request",
    "Simulator",
    "compare",
    "fit_step_time",
    "read_workload",
    "roofline",
    "run",
    "synthetic",
]
