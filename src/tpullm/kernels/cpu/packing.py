"""Matrices as the native kernels read them. No value changes, so unpacking gives back the same bits.

A device's rows are taken 32 at a time, as a panel. A panel is stored transposed, in 32-bit words, so that one
load gives a vector the next weights of many outputs, whatever their width. The scales and zeros of groups are
laid out likewise. Each array becomes [devices x matrices, panels, words, 32].

bfloat16 panels then shrink to about 12 bits a weight, as csrc/compact.h describes.
"""

import math
import threading
import weakref
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Shaped

from tpullm.batch.inputs import round_up
from tpullm.kernels.cpu.library import Library
from tpullm.kernels.operands import TENSOR, DeviceMatrix, WeightFormat, aligned_empty, convert_shards

LAYOUT = "panels"
PANEL = GROUP = 32
_WORD = np.dtype(np.uint32)
_BY_DTYPE = {"float32": 0, "bfloat16": 1, "int8": 2, "float8_e4m3fn": 3, "uint8": 6}
_UINT4, _FP4 = 4, 5
_SEGMENT_ROWS, _SEGMENT_BYTES = 64, 16
_LINE, _HUGE_PAGE, _CHUNK = 64, 2 << 20, 64 << 20
_LARGEST_IN_A_CHUNK = _CHUNK // 4
"""A larger array has memory of its own, which is not resident until it is used."""


def format_number(form: WeightFormat) -> int:
    """Return the number of its `Format` in csrc/jobs.h."""
    if form.bits == 4:
        return _FP4 if form.is_mxfp4 else _UINT4
    return _BY_DTYPE[form.weight_type.dtype.name]


def arguments(matrix: DeviceMatrix) -> tuple[dict[str, Array | None], dict[str, float]]:
    """Return the arrays and the settings by which a kernel reads a packed matrix."""
    form, parts = matrix.form, 1 + matrix.form.gated
    groups = {"group_scale": matrix.scale, "group_zero": matrix.zero} if form.group_size else {}
    settings = {"format": format_number(form), "parts": parts, "outputs": math.prod(form.out_shape) // parts}
    return {"weight": matrix.weight, **groups}, {**settings}


def pack(library: Library, matrix: DeviceMatrix) -> DeviceMatrix:
    def convert(panels: _Panels, array: Array) -> Array:
        return convert_shards(panels.pack, array, panels.packed)

    return _each_array(convert, library, matrix)


def unpack(library: Library, matrix: DeviceMatrix) -> DeviceMatrix:
    def convert(panels: _Panels, array: Array) -> Array:
        return convert_shards(panels.unpack, array, panels.plain)

    return _each_array(convert, library, matrix)


def stored_rows(
    library: Library, matrix: DeviceMatrix, ids: Int[Array, "tokens"]
) -> Shaped[Array, "tokens in"]:
    """Gather rows of a packed weight, under `jit`."""
    if _is_compact(matrix.form):
        inputs = {"weight": matrix.weight, "ids": ids.astype(np.int32)}
        rows = jax.ShapeDtypeStruct((len(ids), matrix.form.in_size), matrix.form.weight_type.dtype)
        return library.call("lookup", inputs, {"y": rows}, {"outputs": matrix.form.out_shape[0]})[0]
    words = matrix.weight.at[0, ids // PANEL, :, ids % PANEL].get(mode="clip")
    items = jax.lax.bitcast_convert_type(words, matrix.form.weight_type.dtype)
    return items.reshape(len(ids), -1)[:, : matrix.form.in_size]


def _is_compact(form: WeightFormat) -> bool:
    return form.weight_type.dtype.name == "bfloat16"


def _each_array(
    convert: Callable[["_Panels", Array], Array], library: Library, matrix: DeviceMatrix
) -> DeviceMatrix:
    """Convert the weight, and the scales and zeros of groups. Those of whole outputs stay as they are."""
    form = matrix.form

    def by_group(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        unit = np.dtype(np.uint16) if plain.dtype.itemsize == 2 else plain.dtype
        return convert(_Panels(form, plain, unit, plain.shape[-1] // form.in_shards), array)

    bits = form.bits or 8 * form.weight_type.dtype.itemsize
    words = -(-form.in_size // GROUP) * GROUP * bits // 32
    panels: _Panels
    if _is_compact(form):
        panels = _Compact(library, form, words)
    elif form.weight_type.dtype == np.float32:
        panels = _Floats(library, form, words)
    else:
        panels = _Panels(form, form.weight_type, _WORD, words)
    return matrix.map_groups(by_group)._replace(weight=convert(panels, matrix.weight))


class _Panels:
    """One array's two layouts. It is moved in units, of which a row has `width` once it is padded.

    NumPy converts it: a CPU device shares its memory, and nothing is compiled.
    """

    def __init__(self, form: WeightFormat, plain: jax.ShapeDtypeStruct, unit: np.dtype, width: int) -> None:
        self.plain, self._local = plain, plain.sharding.shard_shape(plain.shape)
        count, parts = self._local[0] if form.stacked else 1, 2 if form.gated else 1
        self._rows = (count, parts, math.prod(form.out_shape) // parts, self._local[-1])
        panels = -(-self._rows[2] // PANEL)
        self._padded = (count, parts, panels * PANEL, width * unit.itemsize // plain.dtype.itemsize)
        self._units = (count, parts, panels, PANEL, width)
        mesh = plain.sharding.mesh
        shape = (mesh.size * count, panels * parts, width, PANEL)
        self.packed = jax.ShapeDtypeStruct(shape, unit, sharding=NamedSharding(mesh, PartitionSpec(TENSOR)))

    def pack(self, shard: Array) -> np.ndarray:
        rows = np.asarray(shard).reshape(self._rows)
        if self._rows != self._padded:
            padding = [(0, full - size) for full, size in zip(self._padded, self._rows, strict=True)]
            rows = np.pad(rows, padding)
        packed = _ARENA.take(self.packed.sharding.shard_shape(self.packed.shape), self.packed.dtype)
        self._fill(packed, rows)
        return packed

    def _fill(self, packed: np.ndarray, rows: np.ndarray) -> None:
        self._by_row(packed)[...] = rows.view(packed.dtype).reshape(self._units)

    def unpack(self, shard: Array) -> np.ndarray:
        plain = aligned_empty(self._local, self.plain.dtype)
        rows = plain if self._rows == self._padded else np.empty(self._padded, plain.dtype)
        rows.view(shard.dtype).reshape(self._units)[...] = self._by_row(np.asarray(shard))
        if rows is not plain:
            plain.reshape(self._rows)[...] = rows[:, :, : self._rows[2], : self._rows[3]]
        return plain

    def _by_row(self, packed: np.ndarray) -> Shaped[np.ndarray, "count parts panels 32 width"]:
        count, parts, panels, _, width = self._units
        return packed.reshape(count, panels, parts, width, PANEL).transpose(0, 2, 1, 4, 3)


class _Floats(_Panels):
    """A trainer packs float32 weights at every step, and NumPy would take several times as long."""

    def __init__(self, library: Library, form: WeightFormat, words: int) -> None:
        super().__init__(form, form.weight_type, _WORD, words)
        self._library = library

    def _fill(self, packed: np.ndarray, rows: np.ndarray) -> None:
        plain = np.ascontiguousarray(rows).reshape(self._units)
        self._library.run("pack_floats", {"plain": plain}, {"weight": packed})


class _Compact(_Panels):
    """A bfloat16 weight's two layouts. The packed one is [devices x matrices, words], and ends unused."""

    def __init__(self, library: Library, form: WeightFormat, words: int) -> None:
        super().__init__(form, form.weight_type, _WORD, words)
        self._library = library
        count, panels, _, _ = self.packed.shape
        index_bytes = round_up(panels * -(-words // _SEGMENT_ROWS) * _SEGMENT_BYTES, _LINE)
        self.packed = self.packed.update(
            shape=(count, index_bytes // _WORD.itemsize + panels * words * PANEL)
        )

    def pack(self, shard: Array) -> np.ndarray:
        packed = _ARENA.take(self.packed.sharding.shard_shape(self.packed.shape), _WORD)
        used_lines = np.zeros((), np.uint32)
        plain = np.ascontiguousarray(shard).reshape(self._rows)
        self._library.run("pack", {"plain": plain}, {"weight": packed, "used_lines": used_lines})
        _ARENA.give_back(packed, int(used_lines) * _LINE)
        return packed

    def unpack(self, shard: Array) -> np.ndarray:
        plain = aligned_empty(self._local, self.plain.dtype)
        self._library.run("unpack", {"weight": np.asarray(shard)}, {"plain": plain.reshape(self._rows)})
        return plain


class _Arena(threading.local):
    """Lays weights end to end in large chunks, for which NumPy asks Linux for huge pages.

    They then load sooner and stream faster. A chunk is freed with the last array in it.
    """

    chunk: weakref.ref[np.ndarray] | None = None
    used = 0

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size, chunk = math.prod(shape) * dtype.itemsize, self.chunk() if self.chunk else None
        if size > _LARGEST_IN_A_CHUNK:
            return aligned_empty(shape, dtype)
        if chunk is None or self.used + size > len(chunk):
            chunk = np.empty(_CHUNK, np.uint8)
            self.chunk, self.used = weakref.ref(chunk), -chunk.ctypes.data % _HUGE_PAGE
        start, self.used = self.used, self.used + size + -size % _LINE
        return chunk[start : start + size].view(dtype).reshape(shape)

    def give_back(self, array: np.ndarray, used_bytes: int) -> None:
        """Let the next array lie over the end of the latest one, which is never read."""
        if array.nbytes <= _LARGEST_IN_A_CHUNK:
            self.used -= array.nbytes - used_bytes


_ARENA = _Arena()
