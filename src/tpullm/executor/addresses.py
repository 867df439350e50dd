"""Gives a program the weights of all its layers as one argument, where the kernels can read by address.

JAX spends over a microsecond on each argument of each call, and a small model has hundreds of weights. So a
table lists where they lie in the host's memory. No weight is copied, and new ones only make a new table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Int32, UInt32

from tpullm.errors import TpullmError
from tpullm.executor.programs import Compiler
from tpullm.kernels.cpu.calls import DTYPES, Addressed, call_kernel
from tpullm.kernels.operands import ALIGNMENT, aligned_in
from tpullm.layers.decoder import Decoder, Ends, Layer
from tpullm.layers.embedding import EmbeddingTable
from tpullm.layers.linear import Linear
from tpullm.layers.lora import parts_of

AddressTable = UInt32[Array, "layers columns 4"]
"""Each array's address and its number of bytes, which take two words each."""
_MOST_COPIED_BYTES = 64 << 10
"""A larger array that is not packed stays an argument of its own."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Listed:
    """Stands in a layer for an array that the table lists."""

    column: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_packed: bool


class SplitModel(NamedTuple):
    """A model as its stages take it."""

    parts: Sequence[Layer | Ends]
    """The layers, less the arrays that the table lists, and then the ends."""
    addresses: AddressTable | None

    @classmethod
    def of(cls, model: Decoder, compiler: Compiler) -> "SplitModel":
        if not compiler.backend.reads_by_address or compiler.mesh.size > 1:
            return cls(parts_of(model), None)
        layers, listed = zip(*map(_split_listed, model.layers), strict=True)
        return cls([*layers, model.ends], address_table(listed, compiler.whole))


class LayerAddresses(NamedTuple):
    table: AddressTable
    row: Int32[ArrayLike, ""]

    def restore(self, layer: Layer) -> Layer:
        """Undo `_split_listed`, inside a program.

        Only matmuls read a packed array, and they do so in place. Any code may use the others, so they are
        copied into the program.
        """

        def array(leaf: object) -> object:
            if not isinstance(leaf, _Listed):
                return leaf
            if leaf.is_packed:
                return Addressed(self.table, self.row, leaf.column, leaf.shape, leaf.dtype)
            flat = jax.ShapeDtypeStruct((math.prod(leaf.shape),), leaf.dtype)
            source = Addressed(self.table, self.row, leaf.column, flat.shape, flat.dtype)
            return call_kernel("copy", {"x": source}, {"y": flat}, {})[0].reshape(leaf.shape)

        return jax.tree.map(array, layer, is_leaf=lambda node: isinstance(node, _Listed))


def _split_listed(layer: Layer) -> tuple[Layer, list[Array]]:
    """Return a layer without the arrays that a table can list, and those arrays."""
    packed = set()
    for part in jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, (Linear, EmbeddingTable))):
        if type(part) is Linear:  # a subclass or a table may read its matrix with XLA
            packed |= set(map(id, part.matrix.packed_arrays))
    listed: list[Array] = []

    def stand_in(array: Array) -> object:
        is_small = 0 < array.size * array.dtype.itemsize <= _MOST_COPIED_BYTES
        if id(array) not in packed and not (is_small and array.dtype.name in DTYPES):
            return array
        listed.append(array)
        return _Listed(len(listed) - 1, array.shape, array.dtype, id(array) in packed)

    return jax.tree.map(stand_in, layer), listed


class _Owner(bytearray):
    """A table's memory. It holds the arrays that it lists, so they outlast every program that reads it."""

    arrays: Sequence[Sequence[np.ndarray]]


def address_table(rows: Sequence[Sequence[Array]], sharding: NamedSharding) -> AddressTable:
    """List arrays of the one CPU device of `sharding`."""
    shape = len(rows), max(1, *map(len, rows)), 4
    owner = _Owner(ALIGNMENT + 4 * math.prod(shape))
    owner.arrays = [[np.asarray(array, order="C") for array in row] for row in rows]
    words = aligned_in(np.frombuffer(owner, np.uint8), shape, np.dtype(np.uint32))
    for entries, arrays in zip(words.view(np.uint64), owner.arrays, strict=True):
        for column, array in enumerate(arrays):
            entries[column] = array.ctypes.data, array.nbytes
    table = jax.device_put(words, sharding, may_alias=True)
    if table.unsafe_buffer_pointer() != words.ctypes.data:  # a copy would not keep the owner
        raise TpullmError(f"JAX {jax.__version__} copied memory that the native kernels need it to share")
    return table
