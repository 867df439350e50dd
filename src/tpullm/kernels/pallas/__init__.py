"""Kernels for TPUs, in Pallas. docs/kernel.md describes them."""

from tpullm.kernels.pallas.attention import PallasAttention
from tpullm.kernels.pallas.layout import Tile, Tiles

__all__ = ["PallasAttention", "Tile", "Tiles"]
