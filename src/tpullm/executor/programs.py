"""Compiles functions of a model's parts for a mesh, once for each kind of part."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int32

from tpullm.kernels.backend import Backend
from tpullm.kernels.tables import LiveTables, expand_tables, message_sizes

WHOLE = PartitionSpec()
Tree = TypeVar("Tree")
Leaves = Sequence[Array]
"""A module's arrays. Walking its graph on every call would cost more than a small layer does."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Generic[Tree]):
    """A pytree of 32-bit arrays in one buffer, so that it crosses to the device in a single transfer."""

    words: Int32[np.ndarray | Array, "*steps words"]
    tables: Sequence[LiveTables | Array]
    """Block tables that outgrow their room in `words` cross apart, through `Compiler.with_tables`."""
    layout: tuple[tuple[tuple[int, ...], np.dtype] | None, ...] = field(metadata={"static": True})
    """Each array's shape and dtype, or None for one of `tables`."""
    structure: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> "Packed[Tree]":
        leaves, structure = jax.tree.flatten(tree)
        tables = [leaf for leaf in leaves if isinstance(leaf, LiveTables)]
        arrays = [leaf.short_message if isinstance(leaf, LiveTables) else leaf for leaf in leaves]
        words = b"".join([array.ravel().data for array in arrays])
        layout = tuple(None if isinstance(leaf, LiveTables) else (leaf.shape, leaf.dtype) for leaf in leaves)
        return cls(np.frombuffer(words, np.int32), tables, layout, structure)

    def at(self, step: Int32[Array, ""] | int) -> "Packed[Tree]":
        return replace(self, words=self.words[step])

    def unpack(self) -> Tree:
        arrays, tables, start = [], iter(self.tables), 0
        for array_type in self.layout:
            if array_type is None:
                apart = cast(Array, next(tables))
                words = self.words[start : start + message_sizes(apart.shape)[0]]
                arrays.append(expand_tables(jnp.asarray(words), apart.shape) | apart)
            else:
                shape, dtype = array_type
                words = self.words[start : start + math.prod(shape)]
                arrays.append(jax.lax.bitcast_convert_type(words, dtype).reshape(shape))
            start += len(words)
        return jax.tree.unflatten(self.structure, arrays)


class Program(NamedTuple):
    """A jitted function, with the types of the arguments to lower it for."""

    name: str
    function: Wrapped
    arguments: tuple

    def results(self, mesh: Mesh) -> Any:
        return described(self.function.trace(*self.arguments).out_info, mesh)


def described(tree: object, mesh: Mesh) -> Any:
    """Replace each array with its type, as one that every device holds whole."""
    whole = NamedSharding(mesh, WHOLE)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), tree)


def types_of(tree: Tree) -> Tree:
    """Replace each array with its shape, dtype and sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def on_host(tree: object) -> Any:
    """Fetch a tree's arrays. Every copy starts before any is waited for, so they share one round trip."""
    arrays, structure = jax.tree.flatten(tree)
    for array in arrays[1:]:
        array.copy_to_host_async()
    return jax.tree.unflatten(structure, map(np.asarray, arrays))


def on_host_together(tree: Tree) -> Tree:
    """Fetch a tree's many small arrays, whose transfers would take 0.2 ms each beside an H100, in a few.

    It is returned as it is unless all are of one dtype, and lie alike on an accelerator.
    """
    arrays, structure = jax.tree.flatten(tree)
    if not all(isinstance(array, jax.Array) and array.is_fully_addressable for array in arrays):
        return tree
    kinds = {(array.dtype, frozenset(array.devices())) for array in arrays}
    if len(kinds) != 1 or next(iter(arrays[0].devices())).platform == "cpu":
        return tree
    by_shape: dict[tuple[int, ...], list[Array]] = {}
    for array in arrays:
        by_shape.setdefault(array.shape, []).append(array)
    rows = {shape: iter(np.asarray(_stacked(alike))) for shape, alike in by_shape.items()}
    return jax.tree.unflatten(structure, [next(rows[array.shape]) for array in arrays])


_stacked = jax.jit(jnp.stack)


class Compiler:
    def __init__(self, mesh: Mesh, backend: Backend) -> None:
        self.mesh, self.backend = mesh, backend
        self.whole = NamedSharding(mesh, WHOLE)
        self._stages: dict[Hashable, Wrapped] = {}
        self._tables: dict[tuple[int, ...], tuple[Wrapped, Array]] = {}
        """By shape, the program that pads tables, and empty ones."""

    def jit(self, function: Callable, donate: Sequence[int] = ()) -> Wrapped:
        """Make a program. It has compiler options, so no other program can call it."""
        options = dict(self.backend.tuning.compiler_options)
        return jax.jit(function, donate_argnums=donate, compiler_options=options)

    def on_devices(self, array: np.ndarray) -> Array:
        """Give every device the whole of an array, on however many hosts they are."""
        return jax.make_array_from_callback(array.shape, self.whole, array.__getitem__)

    def with_tables(self, packed: Packed[Tree]) -> Packed[Tree]:
        """Send the tables that outgrew its buffer, and have the devices pad them. The rest are zeros."""
        if not packed.tables:
            return packed
        return replace(packed, tables=list(map(self._apart, cast(Sequence[LiveTables], packed.tables))))

    def warmup_tables(self) -> None:
        """Compile what the tables that have been sent will need as their rows grow."""
        for shape, (program, _) in self._tables.items():
            for size in message_sizes(shape)[1:]:
                program(np.zeros(size, np.int32)).block_until_ready()

    def _apart(self, live: LiveTables) -> Array:
        if live.shape not in self._tables:
            program = jax.jit(partial(expand_tables, shape=live.shape), out_shardings=self.whole)
            self._tables[live.shape] = program, self.on_devices(np.zeros(live.shape, np.int32))
        expand, zeros = self._tables[live.shape]
        return zeros if live.is_short else expand(live.message)

    def stage(
        self,
        name: str,
        function: Callable,
        module: object,
        in_specs: Sequence[PartitionSpec],
        out_specs: object = WHOLE,
    ) -> Wrapped:
        """Make `function(module, *arrays)` a piece of a program, which takes `(leaves, *arrays)`.

        Each device runs it on its own slices. It is traced once for all the modules of one kind.
        """
        weights, structure = jax.tree.flatten(module)
        key = function, structure
        if key not in self._stages:

            def run(leaves: Leaves, *arrays: Array) -> object:
                return function(jax.tree.unflatten(structure, leaves), *arrays)

            run.__name__ = name
            program = self.backend.fuse(run)
            if self.mesh.size > 1:
                specs = ([leaf.sharding.spec for leaf in weights], *in_specs)
                program = jax.shard_map(
                    program, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
                )
            self._stages[key] = jax.jit(program)
        return self._stages[key]
