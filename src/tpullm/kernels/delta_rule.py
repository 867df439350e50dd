"""Old names, until their caller uses the backend's dense delta net."""

from tpullm.kernels.xla.delta_rule import CHUNK, chunk

__all__ = ["CHUNK", "chunk"]
