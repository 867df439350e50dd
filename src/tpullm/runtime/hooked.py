"""A forward pass with captures or edits. It is one program, and a plain pass pays nothing for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tpullm.boundary.sites import RESID_POST
from tpullm.layers.context import Context, KeysValues, OwnEmbedding
from tpullm.layers.decoder import Decoder, Ends, Layer, Residual
from tpullm.layers.lora import Deltas, adapted
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import Local, Part, View, hooked, sites_of
from tpullm.runtime.forward import DrawStates, FlatWeights, Forward, LayerDeltas, Slots, flat_parts
from tpullm.runtime.hooks import Hooks, Seen
from tpullm.runtime.paged import Held, Metadata
from tpullm.runtime.probe import Probe, ProbedContext, Tapped
from tpullm.runtime.programs import WHOLE, Compiler, Packed

Found = tuple[Tapped | None, Seen]


@dataclass
class _Watch:
    """The hook of one layer or end, inside a program."""

    hooks: Hooks
    layer: Int[Array, ""] | int
    seen: Seen

    def __call__(self, kind: str, view: View, x: Local) -> Local:
        x, self.seen = self.hooks.at(self.layer, kind, view, x, self.seen)
        return x

    def on(self, part: Part, hidden_size: int) -> Part:
        return hooked(part, sites_of(part, hidden_size), self.hooks.kinds, self)


class HookedForward:
    def __init__(self, forward: Forward, model: Decoder, deltas: LayerDeltas, compiler: Compiler) -> None:
        self._forward, self._width = forward, model.hidden_size
        ends, layers = flat_parts(model, deltas)
        self._begin = compiler.stage("embed", self._embed, ends, [WHOLE] * 3)
        self._end = compiler.stage("finish", self._finish, ends, [WHOLE] * 5)
        by_pool = {own.pool: partial(self._layer, own.pool) for own in forward.layers}
        self._layers = []
        for own, layer in zip(forward.layers, layers, strict=True):
            held = forward.pools.spec_of(own.pool)
            specs = [held, BY_HEAD, *[WHOLE] * 9], (WHOLE, held, BY_HEAD, WHOLE)
            self._layers.append(compiler.stage("layer", by_pool[own.pool], layer, *specs))
        self.run = compiler.jit(self._run, donate=(1,))

    def _run(
        self, weights: FlatWeights, caches: list[Held], inputs: Packed, probe: Probe | None, hooks: Hooks
    ) -> tuple[Sequence[DrawStates], list[Held], Found]:
        (ends, layers), caches, lent = weights, list(caches), dict[int, KeysValues]()
        x, draws, (slots, rotations, metadata), embeddings, found = self._begin(ends, inputs, probe, hooks)
        for index, own in enumerate(self._forward.layers[: hooks.depth]):
            given = (slots, rotations, metadata[own.view], embeddings[index] if embeddings else None)
            held = (caches[own.cache], lent[own.view] if own.borrows else None)
            with jax.named_scope(f"layers.{index}"):
                x, caches[own.cache], keys_values, found = self._layers[index](
                    layers[index], *held, x, *given, probe, hooks, hooks.numbers[index], found
                )
            if own.lends:
                lent[own.view] = keys_values
        states, seen = self._end(ends, x, draws, slots, hooks, found[1])
        return states, caches, (found[0], seen)

    def _embed(
        self, part: tuple[Ends, Deltas | None], inputs: Packed, probe: Probe | None, hooks: Hooks
    ) -> tuple:
        watch = _Watch(hooks, 0, hooks.nothing_seen())
        *begun, _, tapped = self._forward.embed(part, inputs, probe, lambda ends: watch.on(ends, self._width))
        return *begun, (tapped, watch.seen)

    def _layer(
        self,
        pool: int | None,
        part: tuple[Layer, Deltas | None],
        held: Held,
        borrowed: KeysValues | None,
        x: Residual,
        slots: Slots,
        rotations: Sequence[Rotation],
        metadata: Metadata,
        embedding: OwnEmbedding | None,
        probe: Probe | None,
        hooks: Hooks,
        index: Int[Array, ""],
        found: Found,
    ) -> tuple[Residual, Held, KeysValues | None, Found]:
        watch, stream = _Watch(hooks, index, found[1]), View((self._width,))
        layer = watch.on(adapted(*part, slots), self._width)
        x, held, keys_values = self._forward.mixed(
            pool, layer, held, watch("resid_pre", stream, x), rotations, metadata, embedding, borrowed
        )
        if probe is None or found[0] is None:
            x = watch(RESID_POST, stream, layer.feed(x, Context()))
            return x, held, keys_values, (None, watch.seen)
        ctx = ProbedContext(probe, index, found[0], partial(watch, RESID_POST, stream))
        x = layer.feed(x, ctx)
        return x, held, keys_values, (ctx.tapped, watch.seen)

    def _finish(
        self,
        part: tuple[Ends, Deltas | None],
        x: Residual,
        draws: Int[Array, "tokens"],
        slots: Slots,
        hooks: Hooks,
        seen: Seen,
    ) -> tuple[list[DrawStates], Seen]:
        watch = _Watch(hooks, 0, seen)
        x = jnp.where(hooks.unread[:, None], 0, watch.on(part[0], self._width).norm(x))
        turns = self._forward.turns(draws)
        return [DrawStates(x[t], None if slots is None else slots[t], None) for t in turns], watch.seen
