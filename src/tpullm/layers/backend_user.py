"""MOVED."""

from tpullm.layers.linear import with_live_rows  # noqa: F401
from tpullm.layers.loader import with_backend  # noqa: F401
from tpullm.weights.weight_map import Module  # noqa: F401
