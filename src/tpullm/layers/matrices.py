"""Matrices on the host: read from each checkpoint format into one layout, or quantized while loading."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import ml_dtypes
import numpy as np
from jaxtyping import Int32, Shaped, UInt8

from tpullm.checkpoints.schemes import Scheme
from tpullm.checkpoints.tensors import hollow
from tpullm.errors import CheckpointError
from tpullm.layers.loader import Loader
from tpullm.layers.sharding import UnevenSplit

Encoding = Literal["float", "int8", "channel", "block", "awq", "mxfp4"]
"""
float    `weight` alone.
int8     8-bit weights with a scale for each output, multiplied by int8 activations.
channel  the same, int8 or fp8, multiplied by unquantized activations.
block    fp8 weights with a scale for each output and group of inputs.
awq      two 4-bit integers a byte, the even input's in the low half; a scale and a zero for each group.
mxfp4    two 4-bit floats a byte, likewise; a biased exponent for each group.
"""

_FP8, _INT8, _UINT8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.int8), np.dtype(np.uint8)
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)
_MX_GROUP = 32
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Matrix:
    """Every array starts with the output axes, so whatever moves an output moves its scale and bias too."""

    weight: Shaped[np.ndarray, "*out in"]
    encoding: Encoding = "float"
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    bias: np.ndarray | None = None

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Matrix":
        scale, zero, bias = (None if a is None else change(a) for a in (self.scale, self.zero, self.bias))
        return Matrix(change(self.weight), self.encoding, scale, zero, bias)

    def __getitem__(self, index: int | slice | tuple[slice, ...] | None) -> "Matrix":
        return self.map(lambda array: array[index])


def read_matrix(
    loader: Loader, out_size: int, in_size: int, in_shards: int = 1, *, seldom_quantized: bool = False
) -> Matrix:
    """One module's matrix. Routers and heads are `seldom_quantized`, and configs often fail to list them."""
    scheme = loader.scheme
    if scheme is None or scheme.values == "mxfp4":
        return Matrix(loader.read("weight", out_size, in_size))
    if not loader.has(scheme.scale_name) and (seldom_quantized or not scheme.covers(loader.prefix[:-1])):
        return Matrix(loader.read("weight", out_size, in_size))
    if in_size % in_shards:
        raise UnevenSplit(f"{loader.prefix[:-1]} has {in_size} inputs")
    read = _read_awq if scheme.values == "awq" else _read_8_bits
    return read(loader, scheme, out_size, in_size, in_size // in_shards)


def read_mxfp4(loader: Loader, name: str, count: int, out_size: int, in_size: int) -> Matrix:
    """A stack of `count` matrices."""
    if in_size % _MX_GROUP:
        raise CheckpointError(f"MXFP4 needs a multiple of 32 inputs, but {loader.prefix}{name} has {in_size}")
    shape = (count, out_size, in_size // _MX_GROUP)
    blocks = loader.read(f"{name}_blocks", *shape, _MX_GROUP // 2, dtype=_UINT8)
    return Matrix(
        blocks.reshape(count, out_size, -1), "mxfp4", loader.read(f"{name}_scales", *shape, dtype=_UINT8)
    )


def quantized(matrix: Matrix, loader: Loader) -> Matrix:
    """As the loader's `quantization` asks: symmetric, with a scale for each output."""
    if loader.quantization is None:
        return matrix
    is_int, shape = loader.quantization == "int8", matrix.weight.shape
    dtype, limit = (_INT8, 127) if is_int else (_FP8, 448)
    encoding: Encoding = "int8" if is_int else "channel"
    if loader.is_abstract:
        return replace(
            matrix, weight=hollow(shape, dtype), encoding=encoding, scale=hollow(shape[:-1], _FLOAT32)
        )
    rows = matrix.weight.reshape(-1, shape[-1])
    values, scale = np.empty(rows.shape, dtype), np.empty(len(rows), np.float32)
    for at in range(0, len(rows), _ROWS_AT_ONCE):  # a float32 copy of the whole would raise the peak
        some = slice(at, at + _ROWS_AT_ONCE)
        exact = rows[some].astype(np.float32)
        scale[some] = np.maximum(np.abs(exact).max(axis=1), 1e-30) / limit
        exact /= scale[some, None]
        values[some] = np.rint(exact) if is_int else exact
    return replace(matrix, weight=values.reshape(shape), encoding=encoding, scale=scale.reshape(shape[:-1]))


def _read_8_bits(loader: Loader, scheme: Scheme, out_size: int, in_size: int, held: int) -> Matrix:
    weight = loader.read("weight", out_size, in_size, dtype=_INT8 if scheme.values == "int8" else _FP8)
    rows, columns = scheme.block[0] or out_size, scheme.block[1] or in_size
    shape = () if scheme.block == (None, None) else (-(-out_size // rows), -(-in_size // columns))
    stored = np.atleast_2d(loader.read(scheme.scale_name, *shape))
    # Activations are never given a fixed range, so a calibrated one has no use.
    for name in ("input_scale", "input_zero_point"):
        if loader.has(name):
            loader.skip(name)
    scale = stored.astype(np.float32).repeat(rows, axis=0)[:out_size]
    if scheme.block[1] is None:
        return Matrix(weight, "int8" if scheme.int8_activations else "channel", scale[:, 0])
    return Matrix(weight, "block", _regrouped(scale, columns, in_size, held))


def _read_awq(loader: Loader, scheme: Scheme, out_size: int, in_size: int, held: int) -> Matrix:
    group, name = scheme.block[1] or in_size, loader.prefix[:-1]
    if out_size % 8 or in_size % group or group % 2:
        raise CheckpointError(f"AWQ cannot pack {name}, of shape {out_size, in_size}, in groups of {group}")
    if held % 2:
        raise UnevenSplit(f"{name} has {in_size} inputs, which are packed in pairs")
    packed = loader.read("qweight", in_size, out_size // 8, dtype=_INT32)
    zeros = loader.read("qzeros", in_size // group, out_size // 8, dtype=_INT32)
    scales = loader.read("scales", in_size // group, out_size)
    if loader.is_abstract:
        groups = (out_size, in_size // math.gcd(group, held))
        return Matrix(
            hollow((out_size, in_size // 2), _UINT8), "awq", hollow(groups, _FLOAT32), hollow(groups, _UINT8)
        )
    weight = _awq_columns(packed[0::2]) | _awq_columns(packed[1::2]) << 4
    scale, zero = (
        _regrouped(a.T, group, in_size, held) for a in (scales.astype(np.float32), _awq_columns(zeros))
    )
    return Matrix(weight.T, "awq", scale, zero)


def _awq_columns(packed: Int32[np.ndarray, "rows words"]) -> UInt8[np.ndarray, "rows columns"]:
    columns = [(packed >> shift & 15).astype(np.uint8) for shift in _AWQ_SHIFTS]
    return np.stack(columns, axis=-1).reshape(len(packed), -1)


def _regrouped(
    by_group: Shaped[np.ndarray, "out groups"], group: int, in_size: int, held: int
) -> Shaped[np.ndarray, "out _"]:
    """For groups small enough that the `held` inputs of each device are a whole number of them."""
    size = math.gcd(group, held)
    return by_group if size == group else by_group.repeat(group // size, axis=1)[:, : in_size // size]
