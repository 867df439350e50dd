"""The parts that models are assembled from. Its modules have the less usual ones. Provisional."""

import inspect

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


class _InitSignature:
    """Shows a class with the parameters of its `__init__`, where Flax's metaclass shows `*args, **kwargs`."""

    def __get__(self, module: object, cls: type[object]) -> inspect.Signature:
        if module is not None:
            raise AttributeError("__signature__")  # a module has that of its `__call__`
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        return inspect.Signature(parameters)


for _cls in (Attention, Decoder, Ends, FeedForward, GatedMLP, Layer, Mixer, RMSNorm):
    _cls.__signature__ = _InitSignature()  # type: ignore[union-attr]
