"""MOVED."""

from tpullm.weights.pooling import Vector, normalized  # noqa: F401
