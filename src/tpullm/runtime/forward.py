"""A model's forward pass over a ragged batch and a paged KV pool."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from tpullm.executor import Batch
from tpullm.kernels.contract import AttentionBackend, AttentionParams, Paging
from tpullm.layers.attention import Heads
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Mixer, Residual
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import TENSOR
from tpullm.ragged import padded
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.programs import WHOLE, Compiler, Flat, Packed

Leaves = Sequence[Array]
Weights = tuple[Leaves, Sequence[Leaves], Sequence[Leaves]]
Turns = Sequence[Float[Array, "draws hidden"]]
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

        ends, mixing = Flat(model.ends), [Flat(mixer) for mixer in mixers]
        feeding = [Flat(layer.feed_forward) for layer in model.layers]
        self.weights = (ends.leaves, [part.leaves for part in mixing], [part.leaves for part in feeding[:-1]])
        self._begin = compiler.stage(self._embed, ends, [WHOLE])
        self._places = [
            Place(
                compiler.stage(self._mix, mixing[i], [cache_spec, WHOLE, WHOLE, WHOLE], (WHOLE, cache_spec)),
                compiler.stage(self._feed, feeding[i], [WHOLE]),
                layout.places[i][1],
                self._views.index(views[i]),
                self._ropes.index(mixers[i].rope),
            )
            for i in range(len(mixers))
        ]
        self._stretches = cache(self._cut)
        self._program = cache(compiler.jit)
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

    def pack(self, batch: Batch, num_tokens: int) -> Packed:
        arrays = [
            padded(a, num_tokens) for a in (batch.token_ids, batch.groups[0].positions, batch.draw_indices)
        ]
        for group, spec in self._views:
            arrays += self._backend.prepare(batch.groups[group], num_tokens, spec, self._paging)
        return Packed.of(arrays)

    def run(self, weights: Weights, caches: list[Array], inputs: Packed) -> tuple[Turns, list[Array]]:
        """The caches are donated."""
        most = self._platform.layers_per_program(inputs.layout[0][0][0])
        if most >= len(self._places):
            return self.whole(weights, caches, inputs)
        ends, mixing, feeding = weights
        x, draws, *shared = self._program(self._begin)(ends, inputs)
        caches = list(caches)
        for first, stop, used, places in self._stretches(most):
            if first:
                x = self._program(self._places[first - 1].feed, (1,))(feeding[first - 1], x)
            x, own = self._program(_layers, (1, 2), (0,))(
                places, x, [caches[i] for i in used], mixing[first:stop], feeding[first : stop - 1], *shared
            )
            for index, array in zip(used, own, strict=True):
                caches[index] = array
        return self._program(self._take_draws)(x, draws), caches

    def _whole(self, weights: Weights, caches: list[Array], inputs: Packed) -> tuple[Turns, list[Array]]:
        ends, mixing, feeding = weights
        x, draws, *shared = self._begin(ends, inputs)
        x, caches = _layers(self._places, x, caches, mixing, feeding, *shared)
        return self._take_draws(x, draws), caches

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
    ) -> tuple[Residual, Array, list[Rotation | None], list[tuple]]:
        token_ids, positions, draws, *rest = inputs.unpack()
        arrays, each = iter(rest), len(rest) // len(self._views)
        metadata = [tuple(islice(arrays, each)) for _ in self._views]
        return (
            ends.embed(token_ids, positions),
            draws,
            [rope and rope(positions) for rope in self._ropes],
            metadata,
        )

    def _mix(
        self, mixer: Mixer, cache: Array, x: Residual, rotation: Rotation | None, metadata: tuple[Array, ...]
    ) -> tuple[Residual, Array]:
        def attend(q: Heads, k: Heads, v: Heads, params: AttentionParams) -> Heads:
            nonlocal cache
            out, cache = self._backend.attend(
                cache, q, k, v, metadata, params, mixer.attention.spec, self._paging
            )
            return out

        x = mixer(x, rotation, attend)
        return x, cache

    def _feed(self, feed_forward: FeedForward, x: Residual) -> Residual:
        return feed_forward(x)

    def _take_draws(self, x: Residual, draws: Int[Array, "tokens"]) -> Turns:
        turns = jnp.pad(draws, (0, -len(draws) % self._turn_size)).reshape(-1, self._turn_size)
        return [x[turn] for turn in turns]


def _layers(
    places: Sequence[Place],
    x: Residual,
    caches: list[Array],
    mixing: Sequence[Leaves],
    feeding: Sequence[Leaves],
    rotations: Sequence[Rotation | None],
    metadata: Sequence[tuple[Array, ...]],
) -> tuple[Residual, list[Array]]:
    """Up to the last one's feed-forward."""
    caches = list(caches)
    for i, (mix, feed, own, view, rope) in enumerate(places):
        x, caches[own] = mix(mixing[i], caches[own], x, rotations[rope], metadata[view])
        if i < len(feeding):
            x = feed(feeding[i], x)
    return x, caches
