"""MOVED."""

from tpullm.models.gemma4 import Gemma4Layer, PerLayerEnds  # noqa: F401
