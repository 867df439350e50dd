"""Compiles functions of a model's parts for a mesh, once for each kind of part."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped
from jaxtyping import Array, Int32

from tpullm.batch.ragged import padded
from tpullm.executor.platform import Platform

WHOLE = PartitionSpec()


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Packed:
    """Arrays of 32-bit items as one, so that they cross to the device in a single transfer."""

    words: Int32[np.ndarray | Array, "*steps words"]
    layout: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Packed":
        words = np.concatenate([array.ravel().view(np.int32) for array in arrays])
        return cls(words, tuple((array.shape, array.dtype) for array in arrays))

    @classmethod
    def stacked(cls, steps: Sequence["Packed"], count: int) -> "Packed":
        """Several of one layout, with a row of words for each of `count` steps."""
        return cls(padded(np.stack([step.words for step in steps]), count), steps[0].layout)

    def at(self, step: Int32[Array, ""] | int) -> "Packed":
        return Packed(self.words[step], self.layout)

    def unpack(self) -> list[Array]:
        arrays, at = [], 0
        for shape, dtype in self.layout:
            size = int(np.prod(shape))
            arrays.append(jax.lax.bitcast_convert_type(self.words[at : at + size], dtype).reshape(shape))
            at += size
        return arrays

    def tree_flatten(self) -> tuple[tuple[object], Hashable]:
        return (self.words,), self.layout

    @classmethod
    def tree_unflatten(cls, layout: tuple, leaves: Sequence[Array]) -> "Packed":
        return cls(leaves[0], layout)


class Flat:
    """A module flattened once. Walking its graph on every call would cost more than a small layer does."""

    def __init__(self, module: object) -> None:
        self.leaves, self.structure = jax.tree.flatten(module)


class Program(NamedTuple):
    """A jitted function, with the types of the arguments to lower it for."""

    name: str
    function: Wrapped
    arguments: tuple

    def results(self, mesh: Mesh) -> Any:
        return described(self.function.trace(*self.arguments).out_info, mesh)


def described(tree: object, mesh: Mesh) -> Any:
    """The types of a tree's arrays, which every device holds whole."""
    whole = NamedSharding(mesh, WHOLE)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), tree)


def grown(size: int, needed: int) -> int:
    """Each size is a program, so there are few."""
    while size < needed:
        size *= 4
    return size


def overlap(tokens: range, within: range) -> slice:
    """Counted from the start of `within`."""
    start, stop = (min(max(at - within.start, 0), len(within)) for at in (tokens.start, tokens.stop))
    return slice(start, stop)


class Compiler:
    def __init__(self, mesh: Mesh, platform: Platform) -> None:
        self.mesh, self.platform = mesh, platform
        self._stages: dict[Hashable, Wrapped] = {}

    def jit(self, function: Callable, donate: Sequence[int] = (), static: Sequence[int] = ()) -> Wrapped:
        """A program. It cannot be called from another."""
        options = dict(self.platform.compiler_options)
        return jax.jit(function, donate_argnums=donate, static_argnums=static, compiler_options=options)

    def stage(
        self,
        name: str,
        function: Callable,
        part: Flat,
        in_specs: Sequence[PartitionSpec],
        out_specs: object = WHOLE,
    ) -> Wrapped:
        """`function(module, *arrays)` as a piece of a program, which takes `(leaves, *arrays)`.

        Each device runs it on its own slices. It is traced once for all the parts of one kind.
        """
        key, structure = (function, part.structure), part.structure  # not `part`, which holds the weights
        if key not in self._stages:

            def run(leaves: Sequence[Array], *arrays: Array) -> object:
                return function(jax.tree.unflatten(structure, leaves), *arrays)

            run.__name__ = name
            program: Callable = run
            if self.mesh.size > 1:
                specs = ([leaf.sharding.spec for leaf in part.leaves], *in_specs)
                program = jax.shard_map(
                    run, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
                )
            self._stages[key] = jax.jit(program)
        return self._stages[key]
