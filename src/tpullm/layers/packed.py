"""Integers that checkpoints pack into 32-bit words: those of AWQ, GPTQ and compressed-tensors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32, UInt8

from tpullm.errors import CheckpointError
from tpullm.layers.loader import Loader
from tpullm.weights.schemes import Storage

_INT32 = np.dtype(np.int32)
_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)

Words = Int32[np.ndarray, "rows words"]
Codes = UInt8[np.ndarray, "rows columns"]


class Integers(NamedTuple):
    """A weight is `(code - zero) * scale`. Without zeros, they are the middle of the codes' range."""

    codes: UInt8[np.ndarray, "out bytes"]
    """Of two in a byte, the even input's is in the low half."""
    scale: Float[np.ndarray, "out groups"]
    zero: UInt8[np.ndarray, "out groups"] | None
    order: Int32[np.ndarray, "in"] | None = None
    """The input of each column, if they were sorted to bring each group together."""


def read_integers(loader: Loader, storage: Storage, out_size: int, in_size: int) -> Integers:
    group = storage.block[1] or in_size
    read = {"awq": _awq, "packed": _compressed}.get(storage.layout, _gptq)
    integers = read(loader, storage, out_size, in_size, -(-in_size // group))
    order = _order(loader, storage, in_size, group)
    if order is None:
        return integers._replace(codes=integers.codes[:, : in_size * storage.bits // 8])
    codes = _apart(integers.codes, storage.bits).take(order, axis=1)
    return integers._replace(codes=_paired(codes) if storage.bits == 4 else codes, order=order)


def _awq(loader: Loader, storage: Storage, out_size: int, in_size: int, groups: int) -> Integers:
    def columns(words: Words) -> Codes:
        nibbles = [(words >> shift & 15).astype(np.uint8) for shift in _AWQ_SHIFTS]
        return np.stack(nibbles, axis=-1).reshape(len(words), -1)

    if out_size % 8:
        raise CheckpointError(f"AWQ packs outputs in eights, but {loader.prefix[:-1]} has {out_size}")
    words = loader.read("qweight", in_size, out_size // 8, dtype=_INT32)
    zeros = loader.read("qzeros", groups, out_size // 8, dtype=_INT32)
    codes = columns(words[0::2]) | columns(words[1::2]) << 4
    return Integers(codes.T, loader.read("scales", groups, out_size).T, columns(zeros).T)


def _gptq(loader: Loader, storage: Storage, out_size: int, in_size: int, groups: int) -> Integers:
    words = loader.read("qweight", _words(in_size, storage), out_size, dtype=_INT32)
    zeros = loader.read("qzeros", groups, _words(out_size, storage), dtype=_INT32)
    if storage.layout == "gptq":
        # Each zero is stored less one. That was taken from whole words, so a 0 borrowed from its neighbour.
        zeros = zeros + (0x11111111 if storage.bits == 4 else 0x01010101)
    zero = _apart(_bytes(zeros), storage.bits)[:, :out_size].T
    return Integers(_bytes(words.T), loader.read("scales", groups, out_size).T, zero)


def _compressed(loader: Loader, storage: Storage, out_size: int, in_size: int, groups: int) -> Integers:
    words = loader.read("weight_packed", out_size, _words(in_size, storage), dtype=_INT32)
    scale, zero = loader.read("weight_scale", out_size, groups), None
    if storage.has_zeros or loader.has("weight_zero_point"):
        zeros = loader.read("weight_zero_point", _words(out_size, storage), groups, dtype=_INT32)
        zero = _apart(_bytes(zeros.T), storage.bits)[:, :out_size].T
    if loader.has("weight_shape"):
        loader.skip("weight_shape")
    return Integers(_bytes(words), scale, zero)


def _order(loader: Loader, storage: Storage, in_size: int, group: int) -> Int32[np.ndarray, "in"] | None:
    name, inputs = "weight_g_idx" if storage.layout == "packed" else "g_idx", np.arange(in_size, dtype=_INT32)
    if not loader.has(name) and not (storage.reordered and loader.has(storage.scale_name)):
        return inputs if storage.reordered else None
    groups = loader.read(name, in_size, dtype=_INT32)
    order = np.argsort(groups, kind="stable").astype(_INT32)
    # compressed-tensors leaves -1 where it never chose an order.
    if (groups != -1).any() and not np.array_equal(groups[order], inputs // group):
        raise CheckpointError(
            f"{loader.prefix + name!r} does not put the inputs into groups of {group}, "
            "as quantization_config says they are"
        )
    return None if np.array_equal(order, inputs) else order


def _words(count: int, storage: Storage) -> int:
    return -(-count * storage.bits // 32)


def _bytes(words: Words) -> Codes:
    return np.ascontiguousarray(words).view(np.uint8)


def _apart(codes: Codes, bits: int) -> UInt8[np.ndarray, "rows values"]:
    return codes if bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


def _paired(codes: Codes) -> UInt8[np.ndarray, "rows pairs"]:
    return codes[:, 0::2] | codes[:, 1::2] << 4
