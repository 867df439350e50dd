"""What layers hand to their kernels, besides activations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

TENSOR = "tensor"
"""The mesh's one axis."""

Encoding = Literal["float", "int8", "channel", "block", "int4", "uint4", "uint8", "mxfp4"]
"""
float    `weight` alone.
int8     8-bit weights with a scale for each output. The activations may be rounded to int8.
channel  the same, int8 or fp8, multiplied by unquantized activations.
block    fp8 weights with a scale for each output and group of inputs.
int4     two 4-bit integers a byte, the even input's in the low half, each 8 more than its value; a bfloat16
         scale for each group. The activations may be rounded to int8.
uint4    the same integers, with a float32 scale for each group, and unquantized activations. A group may have
         a zero of its own in place of 8.
uint8    likewise, with one integer a byte, and 128 in place of 8.
mxfp4    two 4-bit floats a byte, likewise; a biased exponent for each group.
"""
FOUR_BITS = ("int4", "uint4", "mxfp4")

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class WeightFormat:
    """What is known of a matrix before it is traced. Like layers have equal ones."""

    encoding: Encoding
    dtype: np.dtype
    """The engine's, which activations are rounded to."""
    types: tuple[jax.ShapeDtypeStruct | None, ...]
    """Of the weight, the scale and the zero as `engine.params` has them, each with the output axes first."""
    stacked: bool = False
    """The first output axis is that of experts."""
    gated: bool = False
    """The first output axis has a gate and then its values."""
    in_shards: int = 1
    outliers: bool = False
    """A few inputs may dwarf the others."""

    @property
    def weight_type(self) -> jax.ShapeDtypeStruct:
        assert self.types[0] is not None
        return self.types[0]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """Of one matrix on one device."""
        return self.weight_type.sharding.shard_shape(self.weight_type.shape)[self.stacked : -1]

    @property
    def in_size(self) -> int:
        """On one device."""
        stored = self.weight_type.shape[-1] // self.in_shards
        return 2 * stored if self.encoding in FOUR_BITS else stored


class DeviceMatrix(NamedTuple):
    """The weight, the scale and the zero are in whatever layout their kernels packed them to."""

    form: WeightFormat
    weight: Array
    scale: Array | None = None
    zero: Array | None = None
    bias: Array | None = None
    order: Int[Array, "*experts in"] | None = None
    """The input that each column multiplies, counted through those of all devices."""


class Normalization(NamedTuple):
    """`(x - mean) / rms * (gain + offset) + bias` over the last axis. Unless `centred`, the mean is 0."""

    eps: float
    gain: Float[Array, "size"] | None = None
    bias: Float[Array, "size"] | None = None
    offset: float = 0
    centred: bool = False
