"""Compiles functions of a model's parts for a mesh, once for each kind of part, and counts compilations."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int32

from tpullm.batch.executor import Instruments
from tpullm.executor.compat import COMPILATION_EVENT
from tpullm.kernels.backend import Backend

WHOLE = PartitionSpec()
Tree = TypeVar("Tree")
Leaves = Sequence[Array]
"""A module's arrays. Walking its graph on every call would cost more than a small layer does."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Generic[Tree]):
    """A pytree of 32-bit arrays in one buffer, so that it crosses to the device in a single transfer."""

    words: Int32[np.ndarray | Array, "*steps words"]
    layout: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})
    """Each array's shape and dtype."""
    structure: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> "Packed[Tree]":
        arrays, structure = jax.tree.flatten(tree)
        words = np.concatenate([array.ravel().view(np.int32) for array in arrays])
        return cls(words, tuple((array.shape, array.dtype) for array in arrays), structure)

    def at(self, step: Int32[Array, ""] | int) -> "Packed[Tree]":
        return replace(self, words=self.words[step])

    def unpack(self) -> Tree:
        arrays, start = [], 0
        for shape, dtype in self.layout:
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


class Compiler:
    def __init__(self, mesh: Mesh, backend: Backend) -> None:
        self.mesh, self.backend = mesh, backend
        self.whole = NamedSharding(mesh, WHOLE)
        self._stages: dict[Hashable, Wrapped] = {}

    def jit(self, function: Callable, donate: Sequence[int] = ()) -> Wrapped:
        """Make a program. It has compiler options, so no other program can call it."""
        options = dict(self.backend.tuning.compiler_options)
        return jax.jit(function, donate_argnums=donate, compiler_options=options)

    def on_devices(self, array: np.ndarray) -> Array:
        """Give every device the whole of an array, on however many hosts they are."""
        return jax.make_array_from_callback(array.shape, self.whole, array.__getitem__)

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
            program: Callable = run
            if self.mesh.size > 1:
                specs = ([leaf.sharding.spec for leaf in weights], *in_specs)
                program = jax.shard_map(
                    run, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
                )
            self._stages[key] = jax.jit(program)
        return self._stages[key]


class JaxInstruments(Instruments):
    """Marks steps for `jax.profiler`, and counts what they compile."""

    _num_in_process = 0
    """JAX reports the compilations of the whole process."""

    def step(self, number: int) -> AbstractContextManager[object]:
        return self._counting(jax.profiler.StepTraceAnnotation("tpullm.step", step_num=number))

    def warmup(self) -> AbstractContextManager[object]:
        return self._counting(jax.profiler.TraceAnnotation("tpullm.warmup"))

    @contextmanager
    def _counting(self, annotation: AbstractContextManager[object]) -> Iterator[None]:
        before = JaxInstruments._num_in_process
        with annotation:
            yield
        self.num_compilations += JaxInstruments._num_in_process - before

    @classmethod
    def listen(cls, event: str, duration_secs: float, **details: object) -> None:
        cls._num_in_process += event == COMPILATION_EVENT


jax.monitoring.register_event_duration_secs_listener(JaxInstruments.listen)
