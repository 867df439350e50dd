"""Matrices on the host: read from each checkpoint format into one layout, or quantized while loading."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np
from jaxtyping import Float32, Int32, Shaped, UInt8

from tpullm.errors import CheckpointError, ConfigError
from tpullm.layers.loader import Loader
from tpullm.layers.packed import read_integers
from tpullm.layers.sharding import UnevenSplit
from tpullm.weights.schemes import Storage
from tpullm.weights.tensors import hollow
from tpullm.weights.tracking import Recipe, recipe_of, tracked

_FP8, _INT8, _UINT8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.int8), np.dtype(np.uint8)
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_MX_GROUP = _INT4_GROUP = 32
_WEIGHTS_AT_ONCE = 1 << 16

Rows = Float32[np.ndarray, "rows columns"]


@dataclass(frozen=True)
class Matrix:
    """Every array starts with the output axes, so whatever moves an output moves its scale and bias too."""

    weight: Shaped[np.ndarray, "*out packed_in"]
    bits: int | None = None
    """4 or 8, or None if it is not quantized."""
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    bias: np.ndarray | None = None
    order: Int32[np.ndarray, "in"] | None = None
    """The input that each column multiplies, unless it is its own. All outputs have the same."""
    scale_copies: int = 1
    """How many times each group's scale and zero come in a row, because devices split the group."""
    int8_activations: bool = False

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Matrix":
        scale, zero, bias = (None if a is None else change(a) for a in (self.scale, self.zero, self.bias))
        return replace(self, weight=change(self.weight), scale=scale, zero=zero, bias=bias)

    def __getitem__(self, index: int | slice | tuple[slice, ...] | None) -> "Matrix":
        return self.map(lambda array: array[index])


def read_matrix(
    loader: Loader,
    out_size: int,
    in_size: int,
    in_shards: int = 1,
    *,
    bias: bool = False,
    seldom_quantized: bool = False,
) -> Matrix:
    """One module's matrix. Routers and heads are `seldom_quantized`, and configs often fail to list them."""
    first, *others = _storages(loader, seldom_quantized)
    try:
        matrix = _read(loader, first, out_size, in_size, in_shards)
    except CheckpointError:
        for other in others:
            with suppress(CheckpointError):
                matrix = _read(loader, other, out_size, in_size, in_shards)
                break
        else:
            raise
    if bias:
        return replace(matrix, bias=loader.read("bias", out_size))
    # AutoGPTQ gave every matrix a bias, of zeros where the model has none.
    if loader.has("qweight") and loader.has("bias") and loader.read("bias", out_size).any():
        raise CheckpointError(f"{loader.prefix[:-1]} has a bias, which its config.json does not call for")
    return matrix


def joint_order(loader: Loader, parts: Sequence[Matrix], *, stacked: bool) -> np.ndarray | None:
    """The order of inputs for `parts` that run as one matrix, or each one's if they are `stacked`.

    Refuses parts that are not stored alike.
    """

    def kind(part: Matrix) -> object:
        if part.scale is None:
            return None
        return (
            part.bits,
            part.int8_activations,
            part.weight.dtype,
            part.scale.shape[part.weight.ndim - 1 :],
            part.zero is None,
        )

    kinds, matrices = set(map(kind, parts)), f"the matrices in {loader.prefix[:-1]}"
    if len(kinds) > 1 and None in kinds:
        raise CheckpointError(f"only some of {matrices} are quantized, but they run as one")
    if len(kinds) > 1:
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


def read_mxfp4(loader: Loader, name: str, count: int, out_size: int, in_size: int) -> Matrix:
    """A stack of `count` matrices."""
    if in_size % _MX_GROUP:
        raise CheckpointError(f"MXFP4 needs a multiple of 32 inputs, but {loader.prefix}{name} has {in_size}")
    shape = (count, out_size, in_size // _MX_GROUP)
    blocks = loader.read(f"{name}_blocks", *shape, _MX_GROUP // 2, dtype=_UINT8)
    return Matrix(blocks.reshape(count, out_size, -1), 4, loader.read(f"{name}_scales", *shape, dtype=_UINT8))


def quantized(matrix: Matrix, loader: Loader, in_shards: int = 1) -> Matrix:
    """As the loader's `quantization` asks."""
    if loader.quantization is None:
        return matrix
    *out, in_size = matrix.weight.shape
    if loader.quantization != "int4":
        is_int = loader.quantization == "int8"
        dtype = _INT8 if is_int else _FP8
        values, scale = _by_rows(matrix, loader, partial(_by_channel, dtype), (in_size, dtype), (1, _FLOAT32))
        return replace(matrix, weight=values, bits=8, int8_activations=is_int, scale=scale.reshape(out))
    group, held = math.gcd(in_size, _INT4_GROUP), in_size // in_shards
    if in_size % 2:
        raise ConfigError(
            f"quantization='int4' packs inputs in pairs, but {loader.prefix[:-1]} has {in_size}"
        )
    if in_size % (2 * in_shards):
        raise UnevenSplit(f"{loader.prefix[:-1]} has {in_size} inputs, which are packed in pairs")
    kinds = (in_size // 2, _UINT8), (in_size // group, _BFLOAT16)
    values, scale = _by_rows(matrix, loader, partial(_to_int4, group), *kinds)
    return _regrouped(
        replace(matrix, weight=values, bits=4, int8_activations=True, scale=scale), group, in_size, held
    )


def _by_rows(
    matrix: Matrix, loader: Loader, convert: Callable[[Rows], tuple], *kinds: tuple[int, np.dtype]
) -> list[np.ndarray]:
    """`convert`'s results, of these widths and dtypes. A float32 copy of the whole would raise the peak."""
    *out, in_size = matrix.weight.shape
    if loader.is_abstract:
        return [hollow((*out, width), dtype) for width, dtype in kinds]
    rows, count = np.asarray(matrix.weight).reshape(-1, in_size), max(1, _WEIGHTS_AT_ONCE // in_size)
    results = [np.empty((len(rows), width), dtype) for width, dtype in kinds]
    for at in range(0, len(rows), count):
        for result, piece in zip(results, convert(rows[at : at + count].astype(np.float32)), strict=True):
            result[at : at + count] = piece
    names = recipe_of(matrix.weight).names  # which adapters go by
    return [tracked(result.reshape(*out, result.shape[1]), Recipe(names)) for result in results]


def _by_channel(dtype: np.dtype, rows: Rows) -> tuple[Rows, Float32[np.ndarray, "rows 1"]]:
    """Symmetric, with a scale for each output."""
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


def _storages(loader: Loader, seldom_quantized: bool) -> list[Storage | None]:
    """How a module may be stored, the config's word first. Its tensors decide, as configs misname modules."""
    if loader.scheme is None:
        return [None]
    present = [storage for storage in loader.scheme.storages if loader.has(storage.scale_name)]
    if not present and seldom_quantized:
        return [None]
    named = loader.scheme.storage_of(loader.prefix[:-1])
    if present:
        return [*sorted(present, key=lambda storage: storage != named)]
    return [named, None] if loader.has("weight") else [named]


def _read(loader: Loader, storage: Storage | None, out_size: int, in_size: int, in_shards: int) -> Matrix:
    if storage is None:
        return Matrix(loader.read("weight", out_size, in_size))
    if in_size % in_shards:
        raise UnevenSplit(f"{loader.prefix[:-1]} has {in_size} inputs")
    read = _read_8_bits if storage.layout in ("fp8", "int8") else _read_packed
    return read(loader, storage, out_size, in_size, in_size // in_shards)


def _read_8_bits(loader: Loader, storage: Storage, out_size: int, in_size: int, held: int) -> Matrix:
    rows, columns = storage.block[0] or out_size, storage.block[1] or in_size
    shape = () if storage.block == (None, None) else (-(-out_size // rows), -(-in_size // columns))
    weight = loader.read("weight", out_size, in_size, dtype=_INT8 if storage.layout == "int8" else _FP8)
    stored = np.atleast_2d(loader.read(storage.scale_name, *shape))
    # Activations are never given a fixed range, so a calibrated one has no use.
    loader.skip(*filter(loader.has, ("input_scale", "input_zero_point", "activation_scale")))
    if loader.is_abstract:  # DeepSeek's would come to 20 GB
        scale = hollow((out_size, stored.shape[1]), _FLOAT32)
    else:
        scale = stored.astype(np.float32).repeat(rows, axis=0)[:out_size]
    if storage.block[1] is None:
        return Matrix(weight, 8, scale[:, 0], int8_activations=storage.int8_activations)
    return _regrouped(Matrix(weight, 8, scale), columns, in_size, held)


def _read_packed(loader: Loader, storage: Storage, out_size: int, in_size: int, held: int) -> Matrix:
    group, name = storage.block[1] or in_size, loader.prefix[:-1]
    if storage.bits == 4 and (in_size % 2 or group % 2):
        raise CheckpointError(
            f"4-bit inputs are held in pairs, but {name} has {in_size} in groups of {group}"
        )
    if storage.bits == 4 and held % 2:
        raise UnevenSplit(f"{name} has {in_size} inputs, which are packed in pairs")
    storage = replace(storage, reordered=storage.reordered and group < in_size)
    if loader.is_abstract:
        groups = (out_size, in_size // math.gcd(group, held))
        return Matrix(
            hollow((out_size, in_size * storage.bits // 8), _UINT8),
            storage.bits,
            hollow(groups, _FLOAT32),
            hollow(groups, _UINT8) if storage.has_zeros else None,
            order=hollow((in_size,), _INT32) if storage.reordered else None,
            scale_copies=_scale_copies(group, in_size, held),
        )
    codes, scale, zero, order = read_integers(loader, storage, out_size, in_size)
    matrix = Matrix(
        tracked(codes, Recipe((f"{name}.weight",))), storage.bits, scale.astype(np.float32), zero, order=order
    )
    return _regrouped(matrix, group, in_size, held)


def _regrouped(matrix: Matrix, group: int, in_size: int, held: int) -> Matrix:
    """Return it with groups small enough that the `held` inputs of each device are a whole number of them."""
    size = math.gcd(group, held)
    if size == group:
        return matrix
    scale, zero = (
        None if by_group is None else by_group.repeat(group // size, axis=-1)[..., : in_size // size]
        for by_group in (matrix.scale, matrix.zero)
    )
    return replace(matrix, scale=scale, zero=zero, scale_copies=_scale_copies(group, in_size, held))


def _scale_copies(group: int, in_size: int, held: int) -> int:
    return math.gcd(group, in_size) // math.gcd(group, held)
