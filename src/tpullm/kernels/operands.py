"""What layers hand to a backend's matmuls, norms and dense passes, besides activations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Int32, UInt8

TENSOR = "tensor"
"""The mesh's one axis."""
ALIGNMENT = 64
KEPT = "kept"
"""The name of the activations that cost most to compute again, which a backward pass keeps if it has room."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class WeightFormat:
    """What is known of a matrix before it is traced. Like layers have equal formats.

    A quantized weight is `(code - zero) * scale`, with a scale for each output or for each group of its
    inputs. Codes are int8, fp8 or unsigned. Without zero points, an unsigned code's zero is mid-range.
    """

    dtype: np.dtype
    """The engine's dtype, which activations are rounded to."""
    weight_type: jax.ShapeDtypeStruct
    """The three types are those of `engine.params`, each with the output axes first."""
    scale_type: jax.ShapeDtypeStruct | None = None
    zero_type: jax.ShapeDtypeStruct | None = None
    bits: int | None = None
    """4 or 8, or None for plain floats. Of two codes in a byte, the even input's is in the low half."""
    int8_activations: bool = False
    """Whether a backend may round the activations to int8."""
    outliers: bool = False
    """Whether a few activations may dwarf the others."""
    stacked: bool = False
    """Whether the first output axis is that of experts."""
    gated: bool = False
    """Whether the first output axis has a gate and then its values."""
    in_shards: int = 1

    @property
    def group_size(self) -> int | None:
        """How many inputs share a scale and a zero point. None means that the matrix has no groups."""
        if self.scale_type is None or self.scale_type.ndim < self.weight_type.ndim:
            return None
        return self.in_size * self.in_shards // self.scale_type.shape[-1]

    @property
    def is_mxfp4(self) -> bool:
        """Whether the codes are 4-bit floats, and the scales biased exponents."""
        return self.scale_type is not None and self.scale_type.dtype == np.uint8

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The output axes of one matrix on one device."""
        return self.weight_type.sharding.shard_shape(self.weight_type.shape)[self.stacked : -1]

    @property
    def in_size(self) -> int:
        """The number of inputs on one device."""
        stored = self.weight_type.shape[-1] // self.in_shards
        return 2 * stored if self.bits == 4 else stored


class DeviceMatrix(NamedTuple):
    """The weight, the scale and the zero are in whatever layout their backend packed them to."""

    form: WeightFormat
    weight: Array
    scale: Array | None = None
    zero: Array | None = None
    bias: Array | None = None
    order: Int[Array, "*experts in"] | None = None
    """The input that each column multiplies, counted through those of all devices."""

    @property
    def packed_arrays(self) -> list[Array]:
        """Those whose layout a backend may choose."""
        groups = (self.scale, self.zero) if self.form.group_size else ()
        return [self.weight, *(array for array in groups if array is not None)]

    def map_groups(self, convert: Callable[[Array, jax.ShapeDtypeStruct], Array]) -> "DeviceMatrix":
        """Convert the groups' scales and zeros, each of which comes with its type in `engine.params`."""
        form, scale, zero = self.form, self.scale, self.zero
        if scale is None or form.scale_type is None or not form.group_size:
            return self
        if zero is not None and form.zero_type is not None:
            zero = convert(zero, form.zero_type)
        return self._replace(scale=convert(scale, form.scale_type), zero=zero)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate host memory that a CPU device takes over without a copy."""
    return aligned_in(np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8), shape, dtype)


def aligned_in(memory: UInt8[np.ndarray, "bytes"], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that starts at the first aligned byte of `memory`."""
    size = math.prod(shape) * dtype.itemsize
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def convert_shards(convert: Callable[[Array], ArrayLike], array: Array, into: jax.ShapeDtypeStruct) -> Array:
    """Convert each device's slice, outside `jit`. If `array` is only a type, so is the result."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return into  # type: ignore[return-value]
    with jax.ensure_compile_time_eval():  # `engine.params` may be read inside the user's `jit`
        shards = [jax.device_put(convert(shard.data), shard.device) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(into.shape, into.sharding, shards)


class Normalization(NamedTuple):
    """`(x - mean) / rms * (gain + offset) + bias` over the last axis. Unless `centred`, the mean is 0."""

    eps: float
    gain: Float[Array, "size"] | None = None
    bias: Float[Array, "size"] | None = None
    offset: float = 0
    centred: bool = False


ByToken = Int32[Array | np.ndarray, "batch length"]


class Chunks(NamedTuple):
    """The runs of tokens that a recurrent layer takes in turn. The state after the latest is in slot 0."""

    columns: Int32[Array | np.ndarray, "batch chunks size"]
    """Each token follows its parent or begins a text. A run is padded with the length of a row."""
    sources: Int32[Array | np.ndarray, "chunks"]
    """The slot of the state that each starts from."""
    targets: Int32[Array | np.ndarray, "chunks"]
    """One more slot that gets the state after it. There are as many of those as chunks beyond a row's."""


class Texts(NamedTuple):
    """Where the tokens of a pass with no cache lie. Texts that begin alike may share those tokens.

    So a row is a forest, in depth-first order. Token i sees token j of its row if `j <= last_visible[i]` and
    `i < ends[j]`, and if their positions are within the layer's window.
    """

    positions: ByToken
    """They count from 0 in each text."""
    parents: ByToken
    """The column of the token before it in its text, or -1."""
    ends: ByToken
    """The column after the last token that follows it. It is 0 for padding."""
    last_visible: ByToken
    """Its own column, or the last of a picture whose tokens see each other."""
    chunks: Chunks | None
    """Only a recurrent layer needs them."""
    rope_positions: Int32[Array | np.ndarray, "3 tokens"] | None = None
    """The positions for M-RoPE, where a picture makes them differ."""
    num_live: Int32[ArrayLike, ""] | None = None
    """The tokens from this one on are padding, which a backend may skip."""
