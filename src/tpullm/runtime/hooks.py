"""The captures and edits of a pass.

A program is keyed by the kinds of site that are hooked and by what the edits compute. Which layers and tokens
are meant, and the edits' values, are data. Every layer runs a loop, of no turns where it has nothing to do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Int, Shaped

from tpullm.boundary.executor import Batch
from tpullm.boundary.ragged import padded
from tpullm.boundary.sites import EXPERTS, Function, layer_and_kind
from tpullm.layers.decoder import Decoder
from tpullm.layers.sites import Local, View, site_shapes
from tpullm.runtime.functions import Large, Pure, Traced, trace
from tpullm.runtime.programs import WHOLE, grown, overlap

_NONE = np.iinfo(np.int32).max
_ROOM_FOR_VALUES = 2**22
_MOST_AT_FIRST = 256
_KEPT = 8
"""How many edits' values stay on the devices between steps."""


class Kind(NamedTuple):
    """Sites of different layers that one piece of code can serve."""

    name: str
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Capture:
    slots: Int[Array, "layers"]
    """Where each layer's value goes, or -1."""
    kind: Kind = field(metadata={"static": True})
    num_slots: int = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    """All the functions of a pass that differ only in their values."""

    small: Sequence[Shaped[Array, "functions ..."]]
    large: Sequence[Shaped[Array, "turns ..."]]
    which: Int[Array, "layers 2 tokens"]
    """Each token's function and turn. Functions that share their large values run in one turn."""
    kind: Kind = field(metadata={"static": True})
    pure: Pure = field(metadata={"static": True})


class Seen(NamedTuple):
    captured: Sequence[Shaped[Array, "slots tokens ..."]]
    spoilt: Bool[Array, "tokens"]
    """Where an edit gave NaN."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hooks:
    captures: Sequence[Capture]
    edits: Sequence[Edit]
    positions: Int[Array, "tokens"]
    unread: Bool[Array, "tokens"]
    """The tokens of rows that want no logits. Their later layers may have no KV."""
    numbers: Int[Array, "layers"]
    """Were they constants, XLA would compile the hooks anew for each layer."""
    depth: int = field(metadata={"static": True})

    @property
    def kinds(self) -> set[str]:
        return {hook.kind.name for hooks in (self.captures, self.edits) for hook in hooks}

    def nothing_seen(self) -> Seen:
        def buffer(capture: Capture) -> Array:
            dtype = np.int16 if capture.kind.name == EXPERTS else np.float32
            return jnp.zeros((capture.num_slots, len(self.positions), *capture.kind.shape), dtype)

        return Seen(list(map(buffer, self.captures)), jnp.zeros(len(self.positions), bool))

    def at(
        self, layer: Int[Array, ""] | int, name: str, view: View, x: Local, seen: Seen
    ) -> tuple[Local, Seen]:
        """A value is edited, and then captured."""
        (captured, spoilt), kind = seen, Kind(name, view.shape)
        for edit in self.edits:
            if edit.kind == kind:
                x, spoilt = self._edited(edit, edit.which[layer], view, x, spoilt)
        captured = [
            _captured(capture.slots[layer], view, x, buffer) if capture.kind == kind else buffer
            for capture, buffer in zip(self.captures, captured, strict=True)
        ]
        return x, Seen(captured, spoilt)

    def _edited(
        self, edit: Edit, which: Int[Array, "2 tokens"], view: View, x: Local, spoilt: Bool[Array, "tokens"]
    ) -> tuple[Local, Bool[Array, "tokens"]]:
        """Each token is a batch of its own, so a function sees no other request's, and no chunk's edge."""
        functions, turns = which

        def one_turn(carry: tuple[Array, Local, Array]) -> tuple[Array, Local, Array]:
            turn, x, spoilt = carry
            own, large = turns == turn, [values[turn] for values in edit.large]
            # The other tokens' results are dropped, but they too get values that go with these large ones.
            small = [values[jnp.where(own, functions, functions[own.argmax()])] for values in edit.small]
            run = jax.vmap(lambda small, *given: edit.pure.run([*small, *large], *given))
            new = run(small, view.whole(x)[:, None, None], self.positions[:, None, None])[:, 0, 0]
            spoilt |= own & jnp.isnan(new).reshape(len(x), -1).any(axis=1)
            x = jnp.where(own.reshape(-1, *[1] * (x.ndim - 1)), view.local(new, x), x)
            return jnp.where(turns > turn, turns, _NONE).min(), x, spoilt

        return jax.lax.while_loop(lambda carry: carry[0] != _NONE, one_turn, (turns.min(), x, spoilt))[1:]


def _captured(slot: Int[Array, ""], view: View, x: Local, buffer: Array) -> Array:
    """A loop and not a conditional, which would copy the buffer."""
    return jax.lax.fori_loop(
        jnp.maximum(slot, 0),
        slot + 1,
        lambda i, b: jax.lax.dynamic_update_index_in_dim(b, view.whole(x), i, 0),
        buffer,
    )


class ModelHooks:
    """On the host: a model's sites, and the `Hooks` of each pass."""

    def __init__(self, model: Decoder, mesh: Mesh) -> None:
        self._hollow = jax.tree.map(lambda leaf: 0, model)  # which keeps no weights alive
        self._num_layers, self._vocab_size = len(model.layers), model.vocab_size
        stacked = partial(_stacked, NamedSharding(mesh, WHOLE))
        self._small = lru_cache(maxsize=_KEPT)(lambda *functions: stacked([f.small for f in functions]))
        self._large = lru_cache(maxsize=_KEPT)(lambda *turns: stacked([large.values for large in turns]))

    @cached_property
    def sites(self) -> Mapping[str, tuple[int, ...]]:
        return site_shapes(self._hollow)

    def edit(self, site: str, function: Callable) -> Function:
        return trace(f"its edit of {layer_and_kind(site)[1]}", function, (1, 1, *self.sites[site]), (1, 1))

    def transform(self, function: Callable) -> Function:
        return trace("its logits_transform", function, (self._vocab_size,), ())

    def of(self, batch: Batch, piece: range, size: int) -> Hooks:
        """For the tokens of `batch` in `piece`, padded to `size`."""
        captures = []
        for kind, layers in self._by_kind(batch.captures).items():
            slots = np.full(self._num_layers, -1, np.int32)
            slots[list(layers.values())] = range(len(layers))
            captures.append(Capture(slots, kind, min(grown(1, len(layers)), self._num_layers)))  # type: ignore[arg-type]
        layout, own = batch.groups[0], slice(piece.start, piece.stop)
        depths = np.array(batch.depths or [0] * layout.num_rows, int)
        unread = (depths > 0).repeat(np.diff(layout.query_starts))
        depth = int(depths.max()) if depths.all() else self._num_layers
        positions, unread = (padded(array[own], size) for array in (batch.positions, unread))
        numbers = np.arange(self._num_layers, dtype=np.int32)
        return Hooks(captures, self._edits(batch, piece, size), positions, unread, numbers, depth=depth)  # type: ignore[arg-type]

    def read(
        self, batch: Batch, seen: Seen, count: int
    ) -> tuple[dict[str, Shaped[np.ndarray, "count ..."]], Bool[np.ndarray, "count"]]:
        """The captured values by site, and where an edit gave NaN."""
        by_kind = zip(self._by_kind(batch.captures).values(), map(np.asarray, seen.captured), strict=True)
        values = {site: buffer[slot, :count] for sites, buffer in by_kind for slot, site in enumerate(sites)}
        return values, np.asarray(seen.spoilt)[:count]

    def _by_kind(self, sites: Sequence[str]) -> Mapping[Kind, Mapping[str, int]]:
        """Each site's layer."""
        found: dict[Kind, dict[str, int]] = {}
        for site in sites:
            layer, name = layer_and_kind(site)
            found.setdefault(Kind(name, self.sites[site]), {})[site] = layer
        return dict(sorted(found.items()))

    def _edits(self, batch: Batch, piece: range, size: int) -> list[Edit]:
        found: dict[tuple[Kind, bytes], tuple[dict[Traced, int], dict[Large, int], np.ndarray]] = {}
        for tokens, site, function in batch.edits:
            if function.error is None:
                traced, (layer, name) = cast(Traced, function.traced), layer_and_kind(site)
                key = Kind(name, self.sites[site]), traced.pure.key
                if key not in found:
                    found[key] = {}, {}, np.full((self._num_layers, 2, size), _NONE, np.int32)
                (functions, turns, which), own = found[key], overlap(tokens, piece)
                which[layer, 0, own] = functions.setdefault(traced, len(functions))
                which[layer, 1, own] = turns.setdefault(traced.large, len(turns))
        return [
            Edit(self._small(*functions), self._large(*turns), which, kind, next(iter(functions)).pure)  # type: ignore[arg-type]
            for (kind, _), (functions, turns, which) in sorted(found.items(), key=lambda item: item[0])
        ]


def needs_hooks(batch: Batch) -> bool:
    return bool(batch.captures or batch.edits or batch.depths)


def failed_draws(batch: Batch, spoilt: Bool[np.ndarray, "tokens"]) -> dict[int, str]:
    """Every draw of a row whose edit could not be traced, or gave NaN."""
    errors: dict[int, str] = {}
    for tokens, _, function in batch.edits:
        if function.error or spoilt[tokens.start : tokens.stop].any():
            draws = range(*batch.draw_indices.searchsorted([tokens.start, tokens.stop]))
            errors |= dict.fromkeys(draws, function.error or "its edit gave NaN")
    return errors


def _stacked(sharding: NamedSharding, rows: Sequence[Sequence[np.ndarray]]) -> list[Array]:
    """With room for many, unless they are large, since each size is a program."""
    each = sum(value.nbytes for value in rows[0])
    count = grown(min(max(1, _ROOM_FOR_VALUES // max(1, each)), _MOST_AT_FIRST), len(rows))
    stacks = [padded(np.stack(like), count) for like in zip(*rows, strict=True)]
    return [jax.make_array_from_callback(stack.shape, sharding, stack.__getitem__) for stack in stacks]
