"""MOVED."""

from tpullm.bench.cost_model import CHIPS  # noqa: F401
