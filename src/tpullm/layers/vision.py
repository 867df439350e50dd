"""The shape that every vision tower has."""

from flax import nnx


class Tower(nnx.Module):
    """Turns a picture's patches into features."""
