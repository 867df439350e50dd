"""MOVED."""

from tpullm.models.gemma3 import PROJECTION, Gemma3Vision, tower_obstacle  # noqa: F401
