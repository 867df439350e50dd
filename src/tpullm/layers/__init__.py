"""The parts that models are assembled from. Its modules have the less usual ones. Provisional."""

from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Layer, Mixer
from tpullm.layers.embedding import load_tables
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.norms import RMSNorm
from tpullm.layers.rope import Rope

__all__ = [
    "Attention",
    "AttentionSpec",
    "Decoder",
    "Ends",
    "FeedForward",
    "GatedMLP",
    "Layer",
    "Loader",
    "Mixer",
    "RMSNorm",
    "Rope",
    "load_tables",
]
