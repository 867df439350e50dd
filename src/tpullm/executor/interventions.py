"""The host's side of captures and edits: what a pass does at each site, and which rows fail.

Each of users' edits and transforms runs as a small program of its own. So no program depends on which
functions share a batch, and one that fails takes nothing else with it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from tpullm.batch.inputs import Batch, padded
from tpullm.batch.interventions import RESID_POST, TracedFunction, depth_of, site_name
from tpullm.executor.compat import Hoisted
from tpullm.executor.device_inputs import Piece, overlap
from tpullm.executor.functions import Computation, LargeValues, Traced, described_error, steering
from tpullm.executor.memory import free_bytes
from tpullm.executor.programs import Compiler, described, on_host
from tpullm.layers.context import SiteHooks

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
        self._compiler = compiler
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
        captured: Mapping[str, Array] = MappingProxyType({}),
    ) -> tuple[Rows, dict[int, str]]:
        """Apply each function to its rows of `x`. A row that fails stays as it was, and gets a message.

        `masks` says that the rows are logits, in which -inf rules a choice out. `captured` has the sites
        that the functions read.
        """
        failures: dict[int, str] = {}
        groups: dict[tuple[Computation, LargeValues, tuple[str, ...]], dict[int, Traced]] = {}
        # Steering comes before any other edit of its site.
        for span, function in sorted(functions, key=lambda pair: pair[1].shift is None):
            rows = range(span.start, span.stop)
            if function.error:
                failures |= dict.fromkeys(rows, function.error)
            else:
                traced = cast(Traced, function.traced) if function.shift is None else steering(function.shift)
                group = groups.setdefault((traced.computation, traced.large, function.reads), {})
                group.update(dict.fromkeys(rows, traced))
        x.block_until_ready()  # a failure of the model must not be taken for a function's
        for (_, _, reads), by_row in groups.items():
            read = [captured[site] for site in reads]
            try:
                edited, spoilt = self._run(by_row, x, positions, read, masks)
                spoilt_rows = np.flatnonzero(spoilt).tolist()
            except Exception as error:
                failures |= dict.fromkeys(by_row, f"{name} could not run: {described_error(error)}")
            else:
                x = edited
                infinity = "+inf" if masks else "an infinity"
                failures |= dict.fromkeys(spoilt_rows, f"{name} gave NaN or {infinity}")
        return x, failures

    def _run(
        self,
        by_row: dict[int, Traced],
        x: Rows,
        positions: Int32[np.ndarray, "rows"],
        read: Sequence[Array],
        masks: bool,
    ) -> tuple[Rows, Bool[Array, "rows"]]:
        """Run functions that differ only in their small values."""
        first_row, first = next(iter(by_row.items()))
        program = self._programs.get((first.computation, x.shape), partial(self._compiled, first, x, read))
        on_devices = partial(jax.tree.map, self._compiler.on_devices, first.large.values)
        large = self._large_values.get(first.large, on_devices)
        # The other rows repeat one of these, so a function never meets a value that was not meant for it.
        sources = np.full(len(x), first_row, np.int32)
        sources[list(by_row)] = list(by_row)
        values_by_row = [by_row[row].small for row in sources.tolist()]
        small = [np.stack(values) for values in zip(*values_by_row, strict=True)]
        return program(small, large, x, positions, read, sources, np.bool_(masks))

    def _compiled(self, traced: Traced, x: Rows, read: Sequence[Array]) -> Compiled:
        """JAX holds an executable for as long as its function lives, so each has a function of its own."""
        small = [jax.ShapeDtypeStruct((len(x), *value.shape), value.dtype) for value in traced.small]
        integers = jax.ShapeDtypeStruct((len(x),), np.int32)
        inputs = small, traced.large.values, x, integers, read, integers, np.False_
        types = described(inputs, self._compiler.mesh)
        function = self._compiler.jit(partial(_on_rows, traced.computation.hoisted, self._compiler.whole))
        program = function.lower(*types).compile()
        memory, free = program.memory_analysis(), free_bytes(self._compiler.mesh.local_devices)
        if memory and (needed := memory.argument_size_in_bytes + memory.temp_size_in_bytes) > free:
            raise MemoryError(f"it needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")
        return program


def _is_sound(x: Array | np.ndarray, masks: Array | bool) -> Array | np.ndarray:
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
    read: Sequence[Array],
    sources: Int32[Array, "rows"],
    masks: Bool[Array, ""],
) -> tuple[Rows, Bool[Array, "rows"]]:
    """Each row is a batch of its own, so a function sees no other request's, and no chunk's edge."""
    types = function.types[len(small) + len(large) :]

    def one_row(small: Sequence[Array], row: Array, *others: Array) -> Array:
        inputs = (value.reshape(type_.shape) for value, type_ in zip((row, *others), types, strict=True))
        return function.run([*small, *large], *inputs).reshape(row.shape)

    new = jax.vmap(one_row)(small, x[sources], positions[sources], *(value[sources] for value in read))
    chosen, sound = sources == jnp.arange(len(x)), _is_sound(new, masks)
    x = jnp.where((chosen & sound).reshape(-1, *[1] * (x.ndim - 1)), new, x)
    return jax.lax.with_sharding_constraint((x, chosen & ~sound), whole)


class StepInterventions:
    """Carries out a batch's captures and edits, over all the passes of its step."""

    def __init__(self, batch: Batch, num_layers: int, runner: FunctionRunner, kept: tuple[str, ...]) -> None:
        """The sites in `kept` are captured too, and stay on the device."""
        self._batch, self._num_layers, self._runner, self._kept = batch, num_layers, runner, kept
        self._depths = [depth or num_layers for depth in batch.interventions.depths] or [num_layers]
        self._values: dict[str, list[np.ndarray]] = {}
        if batch.interventions:
            # The stream is also read where each row ends, since logits show only their own tokens' faults.
            last_sites = [site_name(depth - 1, RESID_POST) for depth in set(self._depths)]
            self._values = {site: [] for site in (*batch.interventions.captures, *last_sites)}
        self._failures: dict[int, str] = {}
        """Why an edit failed, by token of the batch."""

    def hooks(self, piece: Piece) -> SiteHooks:
        start, functions = piece.tokens.start, dict[str, list[tuple[slice, TracedFunction]]]()
        for tokens, site, function in self._batch.interventions.edits:
            rows = overlap(tokens, range(start, start + piece.padded_size))
            if function.error:
                self._failures[tokens.start] = function.error
            elif rows.start < rows.stop:
                functions.setdefault(site, []).append((rows, function))

        def edited(site: str, x: Rows, captured: Mapping[str, Array]) -> Rows:
            positions = padded(self._batch.positions[start : piece.tokens.stop], piece.padded_size)
            name, masks = f"its edit of {site}", _holds_logits(site)
            x, failures = self._runner.apply(
                name, functions[site], x, positions, masks=masks, captured=captured
            )
            for row, message in failures.items():
                self._failures.setdefault(start + row, message)
            return x

        edits = {site: partial(edited, site) for site in functions}
        reads = {site for pairs in functions.values() for _, function in pairs for site in function.reads}
        return SiteHooks(edits, (*self._values, *self._kept, *reads), max(self._depths))

    def fetch(self, piece: Piece, captured: Mapping[str, Array]) -> list[Array]:
        """Bring what a pass captured to the host, and return the values that stay on the device."""
        if not captured:
            return []
        # A drafter captures its layers even in a pass that stops before them, and drafts nothing from that.
        last = site_name(max(self._depths) - 1, RESID_POST)
        values = on_host([captured[site if site in captured else last] for site in self._values])
        for parts, value in zip(self._values.values(), values, strict=True):
            parts.append(value[: len(piece.tokens)])
        return [captured[site if site in captured else last] for site in self._kept]

    def results(self) -> tuple[dict[str, Shaped[np.ndarray, "tokens ..."]], dict[int, str]]:
        """Return the captured values, and a message for each logits row that fails."""
        values = {site: np.concatenate(parts) for site, parts in self._values.items()}
        captured = {site: values[site] for site in self._batch.interventions.captures}
        return captured, self._errors(values) if values else {}

    def _errors(self, values: Mapping[str, Shaped[np.ndarray, "tokens ..."]]) -> dict[int, str]:
        """Fail a row from the first token whose edit failed, or whose values are not finite."""
        row_starts, failures = self._batch.groups[0].query_starts, dict(self._failures)
        token_depths = np.broadcast_to(self._depths, len(row_starts) - 1).repeat(np.diff(row_starts))
        site_depths = {site: depth_of([site], self._num_layers) for site in values}
        for site in sorted(values, key=site_depths.__getitem__):
            spoilt = ~_is_sound(values[site], _holds_logits(site)) & (token_depths >= site_depths[site])
            for token in np.flatnonzero(spoilt).tolist():
                failures.setdefault(token, f"the model's hidden states hold NaN or an infinity at {site}")
        errors: dict[int, str] = {}
        for token, message in failures.items():
            row_end = row_starts[row_starts.searchsorted(token, side="right")]
            for logits_row in range(*self._batch.logits_indices.searchsorted([token, row_end])):
                errors.setdefault(logits_row, message)
        return errors


def _holds_logits(site: str) -> bool:
    return site.endswith("router_logits")
