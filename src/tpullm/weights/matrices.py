"""Matrices on the host: read from each checkpoint format into one layout, or quantized while loading."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float32, Int32, Shaped, UInt8

from tpullm.errors import CheckpointError, ConfigError
from tpullm.weights.schemes import Storage
from tpullm.weights.tensors import TensorReader, hollow
from tpullm.weights.tracking import Recipe, recipe_of, tracked

_FP8, _BFLOAT16 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.bfloat16)
_INT8, _UINT8, _INT32, _FLOAT32 = map(np.dtype, (np.int8, np.uint8, np.int32, np.float32))
_MX_GROUP = _INT4_GROUP = 32
_WEIGHTS_AT_ONCE = 1 << 16
_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)

Rows = Float32[np.ndarray, "rows columns"]
Words = Int32[np.ndarray, "rows words"]
Codes = UInt8[np.ndarray, "rows columns"]


@dataclass(frozen=True)
class Matrix:
    """Every array starts with the output axes, so whatever moves an output moves its scale and bias too."""

    weight: Shaped[np.ndarray, "*out packed_in"]
    bits: int | None = None
    """4 or 8, or None if it is not quantized. Of two values in a byte, the even input's is the low half."""
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    """A weight is `(code - zero) * scale`. Unsigned codes without one count from their middle."""
    bias: np.ndarray | None = None
    order: Int32[np.ndarray, "in"] | None = None
    """The input that each column multiplies, if they were sorted to bring each group together."""
    scale_copies: int = 1
    """How many times each group's scale and zero come in a row, because devices split the group."""
    int8_activations: bool = False

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Matrix":
        scale, zero, bias = (None if a is None else change(a) for a in (self.scale, self.zero, self.bias))
        return replace(self, weight=change(self.weight), scale=scale, zero=zero, bias=bias)

    def __getitem__(self, index: int | slice | tuple[slice, ...] | None) -> "Matrix":
        return self.map(lambda array: array[index])


def read_matrix(
    reader: TensorReader,
    out_size: int,
    in_size: int,
    in_shards: int = 1,
    *,
    bias: bool = False,
    seldom_quantized: bool = False,
) -> Matrix:
    """Read one module's matrix. Routers and heads are `seldom_quantized`, whatever configs say."""
    first, *others = _storages(reader, seldom_quantized)
    try:
        matrix = _read(reader, first, out_size, in_size, in_shards)
    except CheckpointError:
        for other in others:
            with suppress(CheckpointError):
                matrix = _read(reader, other, out_size, in_size, in_shards)
                break
        else:
            raise
    if bias:
        return replace(matrix, bias=reader.read("bias", out_size))
    # AutoGPTQ gave every matrix a bias, of zeros where the model has none.
    if reader.has("qweight") and reader.has("bias") and reader.read("bias", out_size).any():
        raise CheckpointError(f"{reader.module} has a bias, which its config.json does not call for")
    return matrix


def read_stack(reader: TensorReader, count: int, out_size: int, in_size: int) -> Matrix:
    """Read a module that holds `count` matrices. If they are quantized, it is to 8 bits, output by output."""
    storage = _storages(reader, seldom_quantized=False)[0]
    if storage is None or (reader.has("weight") and not reader.has(storage.scale_name)):
        return Matrix(reader.read("weight", count, out_size, in_size))
    if storage.layout not in ("fp8", "int8") or storage.block != (1, None):
        raise CheckpointError(
            f"{reader.module} is a stack of experts, which tpullm reads only unquantized or in 8 bits with "
            "a scale for each channel; quantization_config has another scheme for it"
        )
    dtype = _INT8 if storage.layout == "int8" else _FP8
    weight = reader.read("weight", count, out_size, in_size, dtype=dtype)
    scale = np.asarray(reader.read(storage.scale_name, count, out_size, 1))[..., 0].astype(np.float32)
    return Matrix(weight, 8, scale, int8_activations=storage.int8_activations)


def read_mxfp4(reader: TensorReader, name: str, count: int, out_size: int, in_size: int) -> Matrix:
    """Read a stack of `count` matrices."""
    if in_size % _MX_GROUP:
        raise CheckpointError(f"MXFP4 needs a multiple of 32 inputs, but {reader.prefix}{name} has {in_size}")
    shape = (count, out_size, in_size // _MX_GROUP)
    blocks = reader.read(f"{name}_blocks", *shape, _MX_GROUP // 2, dtype=_UINT8)
    return Matrix(blocks.reshape(count, out_size, -1), 4, reader.read(f"{name}_scales", *shape, dtype=_UINT8))


def joint_order(reader: TensorReader, parts: Sequence[Matrix], *, stacked: bool) -> np.ndarray | None:
    """Return the order of inputs for `parts` that run as one matrix, or each one's if they are `stacked`.

    Parts that are not stored alike are refused.
    """

    def format_of(part: Matrix) -> object:
        if part.scale is None:
            return None
        groups = part.scale.shape[part.weight.ndim - 1 :]
        return part.bits, part.int8_activations, part.weight.dtype, groups, part.zero is None

    formats, matrices = set(map(format_of, parts)), f"the matrices in {reader.module}"
    if len(formats) > 1 and None in formats:
        raise CheckpointError(f"only some of {matrices} are quantized, but they run as one")
    if len(formats) > 1:
        raise CheckpointError(f"{matrices} run as one, but differ in their bits, groups or zero points")
    known = [part.order for part in parts if part.order is not None]
    if not known:
        return None
    orders = [np.arange(len(known[0]), dtype=_INT32) if p.order is None else p.order for p in parts]
    if stacked:
        return np.stack(orders)
    if not all(np.array_equal(order, orders[0]) for order in orders):
        raise CheckpointError(f"{matrices} run as one, but their g_idx put the inputs in different orders")
    return orders[0]


# Quantizing while loading


def quantized(matrix: Matrix, reader: TensorReader, in_shards: int = 1) -> Matrix:
    """Quantize a matrix as `reader.quantization` asks."""
    if reader.quantization is None:
        return matrix
    *out, in_size = matrix.weight.shape
    if reader.quantization != "int4":
        is_int = reader.quantization == "int8"
        dtype = _INT8 if is_int else _FP8
        values, scale = _by_rows(matrix, reader, partial(_to_8_bits, dtype), {dtype: in_size, _FLOAT32: 1})
        return replace(matrix, weight=values, bits=8, int8_activations=is_int, scale=scale.reshape(out))
    if in_size % 2:
        raise ConfigError(f"quantization='int4' packs inputs in pairs, but {reader.module} has {in_size}")
    group = math.gcd(in_size, _INT4_GROUP)
    widths = {_UINT8: in_size // 2, _BFLOAT16: in_size // group}
    values, scale = _by_rows(matrix, reader, partial(_to_int4, group), widths)
    matrix = replace(matrix, weight=values, bits=4, int8_activations=True, scale=scale)
    return _regrouped(matrix, reader, group, in_size, in_shards)


def _by_rows(
    matrix: Matrix, reader: TensorReader, convert: Callable[[Rows], tuple], widths: dict[np.dtype, int]
) -> list[np.ndarray]:
    """Convert a few rows at a time, since a float32 copy of the whole would raise the peak of memory."""
    *out, in_size = matrix.weight.shape
    if reader.is_abstract:
        return [hollow((*out, width), dtype) for dtype, width in widths.items()]
    rows, count = np.asarray(matrix.weight).reshape(-1, in_size), max(1, _WEIGHTS_AT_ONCE // in_size)
    results = [np.empty((len(rows), width), dtype) for dtype, width in widths.items()]
    for start in range(0, len(rows), count):
        pieces = convert(rows[start : start + count].astype(np.float32))
        for result, piece in zip(results, pieces, strict=True):
            result[start : start + count] = piece
    names = recipe_of(matrix.weight).names  # which adapters go by
    return [tracked(result.reshape(*out, result.shape[1]), Recipe(names)) for result in results]


def _to_8_bits(dtype: np.dtype, rows: Rows) -> tuple[Rows, Float32[np.ndarray, "rows 1"]]:
    """Quantize symmetrically, with a scale for each output."""
    scale = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-30) / (127 if dtype == _INT8 else 448)
    return np.rint(rows / scale) if dtype == _INT8 else rows / scale, scale


def _to_int4(
    size: int, rows: Rows
) -> tuple[UInt8[np.ndarray, "rows pairs"], Float32[np.ndarray, "rows groups"]]:
    """Values run from -8 to 7, so a group's scale takes the sign that gives its extreme the longer side."""
    groups = np.ascontiguousarray(rows.reshape(-1, size).T)  # NumPy is slow along a short last axis
    low, high = groups.min(axis=0), groups.max(axis=0)
    scale = np.where(high > -low, high, low) / -8

    def levels() -> Rows:
        return np.rint(groups / np.where(np.abs(scale) > 1e-30, scale, 1)).clip(-8, 7)

    # The scale that fits those levels best is a little off the first, and moves a few of them.
    first = levels()
    fitted = (first * groups).sum(axis=0) / np.maximum((first * first).sum(axis=0), 1)
    scale = fitted.astype(_BFLOAT16).astype(np.float32)
    codes = (np.nan_to_num(levels(), copy=False) + 8).astype(np.uint8)
    return (codes[0::2] | codes[1::2] << 4).T.reshape(len(rows), -1), scale.reshape(len(rows), -1)


def _regrouped(matrix: Matrix, reader: TensorReader, group: int, in_size: int, in_shards: int) -> Matrix:
    """Return the matrix with groups so small that each device's inputs are a whole number of them."""
    size = math.gcd(group, in_size // in_shards)
    if size == group:
        return matrix

    def repeated(by_group: np.ndarray | None) -> np.ndarray | None:
        if by_group is None:
            return None
        if reader.is_abstract:
            return hollow((*by_group.shape[:-1], in_size // size), by_group.dtype)
        return by_group.repeat(group // size, axis=-1)[..., : in_size // size]

    copies = math.gcd(group, in_size) // size
    return replace(matrix, scale=repeated(matrix.scale), zero=repeated(matrix.zero), scale_copies=copies)


# Checkpoints that are quantized already


def _storages(reader: TensorReader, seldom_quantized: bool) -> list[Storage | None]:
    """List how a module may be stored, the config's word first. Its tensors decide, as configs err."""
    if reader.scheme is None:
        return [None]
    present = [storage for storage in reader.scheme.storages if reader.has(storage.scale_name)]
    if not present and seldom_quantized:
        return [None]
    named = reader.scheme.storage_of(reader.module)
    if present:
        return [*sorted(present, key=lambda storage: storage != named)]
    return [named, None] if reader.has("weight") else [named]


def _read(
    reader: TensorReader, storage: Storage | None, out_size: int, in_size: int, in_shards: int
) -> Matrix:
    if storage is None:
        return Matrix(reader.read("weight", out_size, in_size))
    read = _read_8_bits if storage.layout in ("fp8", "int8") else _read_packed
    matrix = read(reader, storage, out_size, in_size)
    assert matrix.scale is not None
    if matrix.scale.ndim == 1:
        return matrix
    return _regrouped(matrix, reader, storage.block[1] or in_size, in_size, in_shards)


def _read_8_bits(reader: TensorReader, storage: Storage, out_size: int, in_size: int) -> Matrix:
    rows, columns = storage.block[0] or out_size, storage.block[1] or in_size
    shape = () if storage.block == (None, None) else (-(-out_size // rows), -(-in_size // columns))
    weight = reader.read("weight", out_size, in_size, dtype=_INT8 if storage.layout == "int8" else _FP8)
    stored = np.atleast_2d(np.asarray(reader.read(storage.scale_name, *shape)))
    # Activations are never given a fixed range, so a calibrated one has no use.
    reader.skip(*filter(reader.has, ("input_scale", "input_zero_point", "activation_scale")))
    if reader.is_abstract:  # DeepSeek's would come to 20 GB
        scale = hollow((out_size, stored.shape[1]), _FLOAT32)
    else:
        scale = stored.astype(np.float32).repeat(rows, axis=0)[:out_size]
    if storage.block[1] is None:
        return Matrix(weight, 8, scale[:, 0], int8_activations=storage.int8_activations)
    return Matrix(weight, 8, scale)


def _read_packed(reader: TensorReader, storage: Storage, out_size: int, in_size: int) -> Matrix:
    """Read integers that AWQ, GPTQ or compressed-tensors packed into 32-bit words."""
    group, bits = storage.block[1] or in_size, storage.bits
    if bits == 4 and (in_size % 2 or group % 2):
        raise CheckpointError(
            f"4-bit inputs are held in pairs, but {reader.module} has {in_size} in groups of {group}"
        )
    groups = -(-in_size // group)
    storage = replace(storage, reordered=storage.reordered and groups > 1)
    if reader.is_abstract:
        weight = hollow((out_size, in_size * bits // 8), _UINT8)
        zero = hollow((out_size, groups), _UINT8) if storage.has_zeros else None
        order = hollow((in_size,), _INT32) if storage.reordered else None
        return Matrix(weight, bits, hollow((out_size, groups), _FLOAT32), zero, order=order)
    read = {"awq": _read_awq, "packed": _read_compressed}.get(storage.layout, _read_gptq)
    codes, scale, zero = read(reader, storage, out_size, in_size, groups)
    if (order := _read_order(reader, storage, in_size, group)) is None:
        codes = codes[:, : in_size * bits // 8]
    else:
        codes = _unpaired(codes, bits).take(order, axis=1)
        codes = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    weight = tracked(codes, Recipe((f"{reader.prefix}weight",)))  # the name that adapters go by
    return Matrix(weight, bits, scale.astype(np.float32), zero, order=order)


class _Integers(NamedTuple):
    codes: UInt8[np.ndarray, "out bytes"]
    scale: Float[np.ndarray, "out groups"]
    zero: UInt8[np.ndarray, "out groups"] | None


def _read_awq(reader: TensorReader, storage: Storage, out_size: int, in_size: int, groups: int) -> _Integers:
    def columns(words: Words) -> Codes:
        nibbles = [(words >> shift & 15).astype(np.uint8) for shift in _AWQ_SHIFTS]
        return np.stack(nibbles, axis=-1).reshape(len(words), -1)

    if out_size % 8:
        raise CheckpointError(f"AWQ packs outputs in eights, but {reader.module} has {out_size}")
    words = reader.read("qweight", in_size, out_size // 8, dtype=_INT32)
    zeros = reader.read("qzeros", groups, out_size // 8, dtype=_INT32)
    codes = columns(words[0::2]) | columns(words[1::2]) << 4
    return _Integers(codes.T, reader.read("scales", groups, out_size).T, columns(zeros).T)


def _read_gptq(reader: TensorReader, storage: Storage, out_size: int, in_size: int, groups: int) -> _Integers:
    words = reader.read("qweight", _num_words(in_size, storage), out_size, dtype=_INT32)
    zeros = reader.read("qzeros", groups, _num_words(out_size, storage), dtype=_INT32)
    if storage.layout == "gptq":
        # Each zero is stored less one. That was taken from whole words, so a 0 borrowed from its neighbour.
        zeros = zeros + (0x11111111 if storage.bits == 4 else 0x01010101)
    zero = _unpaired(_as_bytes(zeros), storage.bits)[:, :out_size].T
    return _Integers(_as_bytes(words.T), reader.read("scales", groups, out_size).T, zero)


def _read_compressed(
    reader: TensorReader, storage: Storage, out_size: int, in_size: int, groups: int
) -> _Integers:
    words = reader.read("weight_packed", out_size, _num_words(in_size, storage), dtype=_INT32)
    scale, zero = reader.read("weight_scale", out_size, groups), None
    if storage.has_zeros or reader.has("weight_zero_point"):
        zeros = reader.read("weight_zero_point", _num_words(out_size, storage), groups, dtype=_INT32)
        zero = _unpaired(_as_bytes(zeros.T), storage.bits)[:, :out_size].T
    if reader.has("weight_shape"):
        reader.skip("weight_shape")
    return _Integers(_as_bytes(words), scale, zero)


def _read_order(
    reader: TensorReader, storage: Storage, in_size: int, group: int
) -> Int32[np.ndarray, "in"] | None:
    name, inputs = "weight_g_idx" if storage.layout == "packed" else "g_idx", np.arange(in_size, dtype=_INT32)
    if not reader.has(name) and not (storage.reordered and reader.has(storage.scale_name)):
        return inputs if storage.reordered else None
    groups = reader.read(name, in_size, dtype=_INT32)
    order = np.argsort(groups, kind="stable").astype(_INT32)
    # compressed-tensors leaves -1 where it never chose an order.
    if (groups != -1).any() and not np.array_equal(groups[order], inputs // group):
        raise CheckpointError(
            f"{reader.prefix + name!r} does not put the inputs into groups of {group}, "
            "as quantization_config says they are"
        )
    return None if np.array_equal(order, inputs) else order


def _num_words(count: int, storage: Storage) -> int:
    return -(-count * storage.bits // 32)


def _as_bytes(words: Words) -> Codes:
    return np.ascontiguousarray(words).view(np.uint8)


def _unpaired(codes: Codes, bits: int) -> UInt8[np.ndarray, "rows values"]:
    return codes if bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
