"""Runs users' edits and transforms, each as a small program of its own.

So no program depends on which functions share a batch, and one that fails takes nothing else with it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled
from jaxtyping import Array, Bool, Float32, Int32

from tpullm.batch.sites import TracedFunction
from tpullm.executor.compat import Hoisted
from tpullm.executor.devices import free_bytes
from tpullm.executor.functions import Large, Pure, Traced, described_error, steering
from tpullm.executor.programs import WHOLE, Compiler, described

Rows = Float32[Array, "rows *shape"]
Value = TypeVar("Value")

SPARE_PROGRAMS = 128
_SPARE_LARGE_VALUES = 8


class _Recent(Generic[Value]):
    """A cache of all that the latest step used, however much that was, and of a few older entries."""

    def __init__(self, num_spare: int) -> None:
        self._num_spare = num_spare
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self._used: set[Hashable] = set()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._entries:
            self._entries[key] = make()
        self._entries.move_to_end(key)
        self._used.add(key)
        return self._entries[key]

    def begin_step(self) -> None:
        while len(self._entries) > len(self._used) + self._num_spare:
            self._entries.popitem(last=False)
        self._used.clear()


class FunctionRunner:
    """Its programs are keyed by what a function computes and by the padded number of rows."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._whole = compiler, NamedSharding(compiler.mesh, WHOLE)
        self.clear()

    def clear(self) -> None:
        self._programs = _Recent[Compiled](SPARE_PROGRAMS)
        self._large_values = _Recent[list[Array]](_SPARE_LARGE_VALUES)

    def begin_step(self) -> None:
        """Drop the programs and values that have gone unused for longest."""
        self._programs.begin_step()
        self._large_values.begin_step()

    def apply(
        self,
        name: str,
        functions: Sequence[tuple[slice, TracedFunction]],
        x: Rows,
        positions: Int32[np.ndarray, "rows"],
        *,
        masks: bool,
    ) -> tuple[Rows, dict[int, str]]:
        """Apply each function to its rows of `x`. A row that fails stays as it was, and gets a message.

        `masks` says that the rows are logits, in which -inf rules a choice out.
        """
        failures: dict[int, str] = {}
        groups: dict[tuple[Pure, Large], dict[int, Traced]] = {}
        # Steering comes before any other edit of its site.
        for span, function in sorted(functions, key=lambda pair: pair[1].shift is None):
            rows = range(span.start, span.stop)
            if function.error:
                failures |= dict.fromkeys(rows, function.error)
            else:
                traced = cast(Traced, function.traced) if function.shift is None else steering(function.shift)
                groups.setdefault((traced.pure, traced.large), {}).update(dict.fromkeys(rows, traced))
        x.block_until_ready()  # a failure of the model must not be taken for a function's
        for by_row in groups.values():
            try:
                edited, spoilt = self._run(by_row, x, positions, masks)
                spoilt_rows = np.flatnonzero(spoilt).tolist()
            except Exception as error:
                failures |= dict.fromkeys(by_row, f"{name} could not run: {described_error(error)}")
            else:
                x = edited
                failures |= dict.fromkeys(
                    spoilt_rows, f"{name} gave NaN or {'+inf' if masks else 'an infinity'}"
                )
        return x, failures

    def _run(
        self, by_row: dict[int, Traced], x: Rows, positions: Int32[np.ndarray, "rows"], masks: bool
    ) -> tuple[Rows, Bool[Array, "rows"]]:
        """Run functions that differ only in their small values."""
        first_row, first = next(iter(by_row.items()))
        program = self._programs.get((first.pure, x.shape), partial(self._compiled, first, x))
        large = self._large_values.get(first.large, partial(self._on_devices, first.large))
        # The other rows repeat one of these, so a function never meets a value that was not meant for it.
        sources = np.full(len(x), first_row, np.int32)
        sources[list(by_row)] = list(by_row)
        small = [
            np.stack(like) for like in zip(*(by_row[row].small for row in sources.tolist()), strict=True)
        ]
        return program(small, large, x, positions, sources, np.bool_(masks))

    def _compiled(self, traced: Traced, x: Rows) -> Compiled:
        """JAX holds an executable for as long as its function lives, so each has a function of its own."""
        small = [jax.ShapeDtypeStruct((len(x), *value.shape), value.dtype) for value in traced.small]
        integers = jax.ShapeDtypeStruct((len(x),), np.int32)
        types = described((small, traced.large.values, x, integers, integers, np.False_), self._compiler.mesh)
        function = self._compiler.jit(partial(_on_rows, traced.pure.hoisted, self._whole))
        program = function.lower(*types).compile()
        memory, free = program.memory_analysis(), free_bytes(self._compiler.mesh.local_devices)
        if memory and (needed := memory.argument_size_in_bytes + memory.temp_size_in_bytes) > free:
            raise MemoryError(f"it needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")
        return program

    def _on_devices(self, large: Large) -> list[Array]:
        return [jax.make_array_from_callback(v.shape, self._whole, v.__getitem__) for v in large.values]


def is_sound(x: Array | np.ndarray, masks: Array | bool) -> Array | np.ndarray:
    """Say for each row whether it is finite, but for the -inf of a mask."""
    sound: Any = (x < np.inf) & ((x > -np.inf) | masks)
    return sound.reshape(len(x), -1).all(axis=1)


def _on_rows(
    function: Hoisted,
    whole: NamedSharding,
    small: Sequence[Array],
    large: Sequence[Array],
    x: Rows,
    positions: Int32[Array, "rows"],
    sources: Int32[Array, "rows"],
    masks: Bool[Array, ""],
) -> tuple[Rows, Bool[Array, "rows"]]:
    """Each row is a batch of its own, so a function sees no other request's, and no chunk's edge."""
    *_, row_type, position_type = function.types

    def one_row(small: Sequence[Array], row: Array, position: Array) -> Array:
        inputs = row.reshape(row_type.shape), position.reshape(position_type.shape)
        return function.run([*small, *large], *inputs).reshape(row.shape)

    new = jax.vmap(one_row)(small, x[sources], positions[sources])
    chosen, sound = sources == jnp.arange(len(x)), is_sound(new, masks)
    x = jnp.where((chosen & sound).reshape(-1, *[1] * (x.ndim - 1)), new, x)
    return jax.lax.with_sharding_constraint((x, chosen & ~sound), whole)
