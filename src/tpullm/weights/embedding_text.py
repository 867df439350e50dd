"""MOVED."""

from tpullm.weights.pooling import TextSettings  # noqa: F401
