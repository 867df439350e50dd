"""A model's forward pass over a ragged batch and a paged KV pool."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Int32

from tpullm.executor import NO_ADAPTER, Batch
from tpullm.kernels.contract import AttentionBackend, AttentionParams, Paging
from tpullm.layers.attention import Heads
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Mixer, Residual
from tpullm.layers.lora import Deltas, adapted
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import TENSOR
from tpullm.ragged import padded
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.probe import Probe
from tpullm.runtime.programs import WHOLE, Compiler, Flat, Packed

Leaves = Sequence[Array]
Weights = tuple[Leaves, Sequence[Leaves], Sequence[Leaves]]
LayerDeltas = Sequence[tuple[Deltas | None, Deltas | None]]
Slots = Int[Array, "tokens"] | None
"""Each token's adapter, in an engine that has any."""
Turns = Sequence[tuple[Float[Array, "draws hidden"], Slots]]
"""The residual stream at the draws, before the last feed-forward, cut into pieces of one size."""


class Place(NamedTuple):
    """A layer's programs, and which of a step's caches, layouts and rotations it is given."""

    mix: Callable
    feed: Callable
    cache: int
    view: int
    rope: int


class Forward:
    """Its programs are keyed by the padded number of tokens alone."""

    def __init__(
        self,
        model: Decoder,
        deltas: LayerDeltas,
        layout: CacheLayout,
        backend: AttentionBackend,
        paging: Paging,
        compiler: Compiler,
        turn_size: int,
    ) -> None:
        self._layout, self._backend, self._paging, self._turn_size = layout, backend, paging, turn_size
        self._mesh, self._platform = compiler.mesh, compiler.platform
        self._cache_spec = cache_spec = PartitionSpec(*[None] * backend.head_axis, TENSOR)
        mixers = [layer.mixer for layer in model.layers]
        # Layers that agree on these share the arrays that a step derives from them.
        views = [
            (group, mixer.attention.spec) for (group, _), mixer in zip(layout.places, mixers, strict=True)
        ]
        self._views = list(dict.fromkeys(views))
        self._ropes = list(dict.fromkeys(mixer.rope for mixer in mixers))

        self._position_axes, self._has_adapters = model.position_axes, deltas[0][0] is not None

        ends, mixing, feeding = _parts(model, deltas)
        self._begin = compiler.stage(self._embed, ends, [WHOLE])
        self._insert = compiler.stage(self._with_embeds, ends, [WHOLE] * 4)
        self._places = [
            Place(
                compiler.stage(self._mix, mixing[i], [cache_spec, *[WHOLE] * 4], (WHOLE, cache_spec)),
                compiler.stage(self._feed, feeding[i], [WHOLE, WHOLE]),
                layout.places[i][1],
                self._views.index(views[i]),
                self._ropes.index(mixers[i].rope),
            )
            for i in range(len(mixers))
        ]
        self._stretches = cache(self._cut)
        self._program: Callable[..., Callable] = cache(compiler.jit)
        self.whole = compiler.jit(self._whole, donate=(1,))

    def cache_types(self) -> list[jax.ShapeDtypeStruct]:
        """The pool's arrays, over the whole mesh."""
        types = []
        for spec in self._layout.caches:
            local = self._backend.cache_type(spec, self._paging)
            shape = list(local.shape)
            shape[self._backend.head_axis] *= self._mesh.size
            types.append(
                jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(self._mesh, self._cache_spec))
            )
        return types

    def pack(self, batch: Batch, piece: range, size: int, slots: Sequence[int]) -> Packed:
        """For the tokens in `piece`. `slots` are those of the batch's adapters."""
        own, whole = slice(piece.start, piece.stop), len(piece) == len(batch.token_ids)
        groups = batch.groups if whole else [ragged.piece(piece.start, piece.stop) for ragged in batch.groups]
        draws = batch.draw_indices if whole else draws_in(batch, piece)
        arrays = [padded(a, size) for a in (batch.token_ids[own], groups[0].positions, draws)]
        if self._position_axes > 1:
            given = batch.rope_positions
            arrays.append(np.tile(arrays[1], (3, 1)) if given is None else padded(given[:, own], 3, size))
        if self._has_adapters:
            indices = np.zeros(0, np.int32) if batch.adapter_indices is None else batch.adapter_indices[own]
            arrays.append(np.array([*slots, NO_ADAPTER], np.int32)[padded(indices, size, fill=NO_ADAPTER)])
        for group, spec in self._views:
            arrays += self._backend.prepare(groups[group], size, spec, self._paging)
        return Packed.of(arrays)

    def run(
        self, weights: Weights, caches: list[Array], inputs: Packed, probe: Probe | None = None
    ) -> tuple[Turns, list[Array]]:
        """The caches are donated. A probe works between programs, so with one each layer is a program."""
        most = 1 if probe else self._platform.layers_per_program(inputs.layout[0][0][0])
        if most > 1 and most >= len(self._places):
            return self.whole(weights, caches, inputs)
        ends, mixing, feeding = weights
        x, draws, slots, *shared = self._program(self._begin)(ends, inputs)
        if probe and -1 in probe.features:
            x = self._program(self._insert)(ends, x, probe.features[-1], probe.embedded, inputs)
        caches = list(caches)
        for first, stop, used, places in self._stretches(most):
            if first:
                x = self._close_layer(first - 1, feeding, x, slots, probe)
            x, own = self._program(_layers, (1, 2), (0,))(
                places,
                x,
                [caches[i] for i in used],
                mixing[first:stop],
                feeding[first : stop - 1],
                slots,
                *shared,
            )
            for index, array in zip(used, own, strict=True):
                caches[index] = array
        turns = self._program(self._take_draws)(x, draws, slots)
        if probe and len(self._places) - 1 in probe.taps:
            self._close_layer(len(self._places) - 1, feeding, x, slots, probe)
        return turns, caches

    def _close_layer(
        self, layer: int, feeding: Sequence[Leaves], x: Residual, slots: Slots, probe: Probe | None
    ) -> Residual:
        x = self._program(self._places[layer].feed, (1,))(feeding[layer], x, slots)
        if probe is None:
            return x
        if layer in probe.steering:
            x = self._program(jnp.add)(x, probe.steering[layer])
        if layer in probe.taps:
            probe.tapped.append(np.array(x))
        return self._program(jnp.add)(x, probe.features[layer]) if layer in probe.features else x

    def _whole(self, weights: Weights, caches: list[Array], inputs: Packed) -> tuple[Turns, list[Array]]:
        ends, mixing, feeding = weights
        x, draws, slots, *shared = self._begin(ends, inputs)
        x, caches = _layers(self._places, x, caches, mixing, feeding[:-1], slots, *shared)
        return self._take_draws(x, draws, slots), caches

    def _cut(self, most: int) -> list[tuple[int, int, list[int], tuple[Place, ...]]]:
        """Equal stretches of layers. Each numbers its caches from 0, so that like ones share a program."""
        length = max(n for n in range(1, most + 1) if len(self._places) % n == 0)
        stretches = []
        for first in range(0, len(self._places), length):
            places = self._places[first : first + length]
            used = list(dict.fromkeys(place.cache for place in places))
            renumbered = tuple(place._replace(cache=used.index(place.cache)) for place in places)
            stretches.append((first, first + length, used, renumbered))
        return stretches

    def _embed(
        self, ends: Ends, inputs: Packed
    ) -> tuple[Residual, Array, Slots, list[Rotation | None], list[tuple]]:
        token_ids, positions, draws, *rest = inputs.unpack()
        rope_positions = rest.pop(0) if self._position_axes > 1 else positions
        slots = rest.pop(0) if self._has_adapters else None
        arrays, each = iter(rest), len(rest) // len(self._views)
        metadata = [tuple(islice(arrays, each)) for _ in self._views]
        rotations = [rope and rope(rope_positions) for rope in self._ropes]
        return ends.embed(token_ids, positions), draws, slots, rotations, metadata

    def _with_embeds(
        self, ends: Ends, x: Residual, embeds: Residual, embedded: Bool[Array, "tokens"], inputs: Packed
    ) -> Residual:
        return jnp.where(embedded[:, None], ends.positioned(embeds, inputs.unpack()[1]), x)

    def _mix(
        self,
        part: tuple[Mixer, Deltas | None],
        cache: Array,
        x: Residual,
        slots: Slots,
        rotation: Rotation | None,
        metadata: tuple[Array, ...],
    ) -> tuple[Residual, Array]:
        mixer = adapted(*part, slots)

        def attend(q: Heads, k: Heads, v: Heads, params: AttentionParams) -> Heads:
            nonlocal cache
            out, cache = self._backend.attend(
                cache, q, k, v, metadata, params, mixer.attention.spec, self._paging
            )
            return out

        x = mixer(x, rotation, attend)
        return x, cache

    def _feed(self, part: tuple[FeedForward, Deltas | None], x: Residual, slots: Slots) -> Residual:
        return adapted(*part, slots)(x)

    def _take_draws(self, x: Residual, draws: Int[Array, "tokens"], slots: Slots) -> Turns:
        turns = jnp.pad(draws, (0, -len(draws) % self._turn_size)).reshape(-1, self._turn_size)
        return [(x[turn], None if slots is None else slots[turn]) for turn in turns]


def weights_of(model: Decoder, deltas: LayerDeltas) -> Weights:
    ends, mixing, feeding = _parts(model, deltas)
    return ends.leaves, [part.leaves for part in mixing], [part.leaves for part in feeding]


def draws_in(batch: Batch, piece: range) -> Int32[np.ndarray, "draws"]:
    """Counted from the start of the piece."""
    first, stop = batch.draw_indices.searchsorted([piece.start, piece.stop])
    return batch.draw_indices[first:stop] - piece.start


def _parts(model: Decoder, deltas: LayerDeltas) -> tuple[Flat, list[Flat], list[Flat]]:
    pairs = list(zip(model.layers, deltas, strict=True))
    return (
        Flat(model.ends),
        [Flat((layer.mixer, own)) for layer, (own, _) in pairs],
        [Flat((layer.feed_forward, own)) for layer, (_, own) in pairs],
    )


def _layers(
    places: Sequence[Place],
    x: Residual,
    caches: list[Array],
    mixing: Sequence[Leaves],
    feeding: Sequence[Leaves],
    slots: Slots,
    rotations: Sequence[Rotation | None],
    metadata: Sequence[tuple[Array, ...]],
) -> tuple[Residual, list[Array]]:
    """Up to the last one's feed-forward."""
    caches = list(caches)
    for i, (mix, feed, own, view, rope) in enumerate(places):
        x, caches[own] = mix(mixing[i], caches[own], x, slots, rotations[rope], metadata[view])
        if i < len(feeding):
            x = feed(feeding[i], x, slots)
    return x, caches
