"""A model's forward pass over a ragged batch and a paged KV pool."""

from collections.abc import Callable, Sequence
from itertools import islice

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
Turns = Sequence[Float[Array, "draws hidden"]]
"""The residual stream at the draws, before the last feed-forward, cut into pieces of one size."""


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
        self._mesh, nested = compiler.mesh, compiler.platform.whole_step
        mixers = [layer.mixer for layer in model.layers]
        # Layers that agree on these share the arrays that a step derives from them.
        views = [
            (group, mixer.attention.spec) for (group, _), mixer in zip(layout.places, mixers, strict=True)
        ]
        self._views = list(dict.fromkeys(views))
        self._ropes = list(dict.fromkeys(mixer.rope for mixer in mixers))
        self._uses = [
            (cache, self._views.index(view), self._ropes.index(mixer.rope))
            for (_, cache), view, mixer in zip(layout.places, views, mixers, strict=True)
        ]
        self._cache_spec = cache = PartitionSpec(*[None] * backend.head_axis, TENSOR)

        ends, mixing = Flat(model.ends), [Flat(mixer) for mixer in mixers]
        feeding = [Flat(layer.feed_forward) for layer in model.layers[:-1]]
        self.weights = (ends.leaves, [part.leaves for part in mixing], [part.leaves for part in feeding])
        self._begin = compiler.stage(self._embed, ends, [WHOLE], nested=nested)
        self._mixers = [
            compiler.stage(self._mix, part, [cache, WHOLE, WHOLE, WHOLE], (WHOLE, cache), (1, 2), nested)
            for part in mixing
        ]
        self._feeders = [
            compiler.stage(self._feed, part, [WHOLE], donate=(1,), nested=nested) for part in feeding
        ]
        self._end = compiler.jit(self._take_draws, nested=nested)
        self.whole = compiler.jit(self._step, donate=(1,))
        self.run: Callable = self.whole if nested else self._step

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

    def _step(
        self, weights: tuple[Leaves, list[Leaves], list[Leaves]], caches: list[Array], inputs: Packed
    ) -> tuple[Turns, list[Array]]:
        ends, mixing, feeding = weights
        x, draws, rotations, metadata = self._begin(ends, inputs)
        caches = list(caches)
        for i, (cache, view, rope) in enumerate(self._uses):
            x, caches[cache] = self._mixers[i](mixing[i], caches[cache], x, rotations[rope], metadata[view])
            if i < len(feeding):
                x = self._feeders[i](feeding[i], x)
        return self._end(x, draws), caches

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
