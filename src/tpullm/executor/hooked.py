"""A forward pass with captures or edits. A plain pass pays nothing for it.

It calls a layer at a time, and edits run between the calls, so no program of the model depends on an edit.
To edit a site inside a layer, the layer is first run as far as that site. The edited value is then patched in
when the layer runs again. That is harmless, since a layer never reads the part of its cache that it replaces.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Float32, Int

from tpullm.batch.sites import EMBED, FINAL_NORM, RESID_POST, site_name
from tpullm.executor.forward import DrawStates, FlatWeights, Forward, LayerDeltas, Leaves, Slots, flat_parts
from tpullm.executor.hooks import PassHooks
from tpullm.executor.paged import LayerCache, Metadata
from tpullm.executor.probe import Probe
from tpullm.executor.programs import WHOLE, Compiler, Packed
from tpullm.layers.context import Context, KeysValues, OwnEmbedding
from tpullm.layers.decoder import Decoder, Ends, Layer, Residual
from tpullm.layers.lora import Deltas, adapted
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import Local, Part, View, hooked, sites_of

Seen = dict[str, Array]
"""The value of each site of a layer or an end, by kind."""


class Patch(NamedTuple):
    """At these tokens, these values take the place of a site's own."""

    values: Float32[Array, "tokens ..."]
    tokens: Bool[Array | np.ndarray, "tokens"]


class _Watch:
    """The hook of one layer or end, inside a program. It patches and records each site that has a patch."""

    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self.patches = patches
        self.seen: Seen = {kind: patch.values for kind, patch in patches.items()}

    def __call__(self, kind: str, view: View, x: Local) -> Local:
        values, tokens = self.patches[kind]
        x = jnp.where(tokens.reshape(-1, *[1] * (x.ndim - 1)), view.local(values, x), x)
        self.seen[kind] = view.whole(x)
        return x

    def on(self, part: Part, hidden_size: int) -> Part:
        return hooked(part, sites_of(part, hidden_size), self.patches, self)


class HookedForward:
    """A layer has one program with no hooks, one with all of them, and one that stops at each edited site."""

    def __init__(self, forward: Forward, model: Decoder, deltas: LayerDeltas, compiler: Compiler) -> None:
        self._forward, self._width = forward, model.hidden_size
        self._inner_shapes = [
            {kind: site.view.shape for kind, site in sites_of(layer, self._width).items() if site.path}
            for layer in model.layers
        ]
        ends, layers = flat_parts(model, deltas)
        self._begin = compiler.jit(compiler.stage("embed", self._embed, ends, [WHOLE] * 3))
        self._norm = compiler.jit(compiler.stage("norm", _norm, ends, [WHOLE]))
        by_pool = {own.pool: partial(self._layer, own.pool) for own in forward.layers}
        self._layers: list[Callable] = []
        for own, layer in zip(forward.layers, layers, strict=True):
            held = forward.pools.spec_of(own.pool)
            specs = [held, BY_HEAD, *[WHOLE] * 6], (held, WHOLE, BY_HEAD, WHOLE)
            self._layers.append(compiler.stage("layer", by_pool[own.pool], layer, *specs))
        self._program = cache(lambda layer: compiler.jit(layer, donate=(1,)))
        self._peek = cache(lambda layer, kind: compiler.jit(partial(_peek, layer, kind), donate=(1,)))
        self._add, self._take_draws = compiler.jit(_added), compiler.jit(self._draw_states)
        self._no_patch = cache(partial(_no_patch, NamedSharding(compiler.mesh, WHOLE)))

    def run(
        self,
        weights: FlatWeights,
        caches: list[LayerCache],
        inputs: Packed,
        probe: Probe | None,
        hooks: PassHooks,
    ) -> tuple[Sequence[DrawStates], list[LayerCache]]:
        """The caches are donated."""
        (ends, layers), caches, lent = weights, list(caches), dict[int, KeysValues]()
        begin = partial(self._begin, ends, inputs, probe)
        patch = self._no_patch(len(hooks.unread), (self._width,))
        if hooks.edits(EMBED):
            patch = Patch(hooks.edited(EMBED, begin(patch)[-1]), hooks.edited_tokens(EMBED))
        x, draws, (slots, rotations, metadata), embeddings, rows, embedded = begin(patch)
        hooks.capture(EMBED, embedded)
        for index, own in enumerate(self._forward.layers[: hooks.depth]):
            x = hooks.at(site_name(index, "resid_pre"), x)
            borrowed = lent[own.view] if own.borrows else None
            given = (
                borrowed,
                x,
                slots,
                rotations,
                metadata[own.view],
                embeddings[index] if embeddings else None,
            )
            caches[own.cache], x, keys_values = self._run_layer(
                index, layers[index], caches[own.cache], given, hooks
            )
            if own.lends:
                lent[own.view] = keys_values
            # A layer's output is steered, edited and captured, and then given its level of image features.
            if probe and probe.steering[index].any():
                x = self._add(x, rows, probe.steering[index])
            x = hooks.at(site_name(index, RESID_POST), x)
            if probe and probe.features is not None and probe.features[index].any():
                x = self._add(x, rows, probe.features[index])
        x = hooks.at(FINAL_NORM, self._norm(ends, x))
        return self._take_draws(x, hooks.unread, draws, slots), caches

    def _run_layer(
        self, index: int, weights: Leaves, held: LayerCache, given: tuple, hooks: PassHooks
    ) -> tuple[LayerCache, Residual, Any]:
        layer, shapes = self._layers[index], self._inner_shapes[index]
        sites, patches = {kind: site_name(index, kind) for kind in shapes}, {}
        if any(hooks.edits(site) or hooks.captures(site) for site in sites.values()):
            patches = {kind: self._no_patch(len(hooks.unread), shape) for kind, shape in shapes.items()}
        for kind, site in sites.items():  # in the order in which they are computed
            if hooks.edits(site):
                held, value = self._peek(layer, kind)(weights, held, *given, patches)
                patches[kind] = Patch(hooks.edited(site, value), hooks.edited_tokens(site))
        held, x, keys_values, seen = self._program(layer)(weights, held, *given, patches)
        for kind, value in seen.items():
            hooks.capture(sites[kind], value)
        return held, x, keys_values

    def _embed(
        self, part: tuple[Ends, Deltas | None], inputs: Packed, probe: Probe | None, patch: Patch
    ) -> tuple:
        watch = _Watch({EMBED: patch})
        *begun, _, _ = self._forward.embed(part, inputs, probe, lambda ends: watch.on(ends, self._width))
        return *begun, probe and probe.rows, watch.seen[EMBED]

    def _layer(
        self,
        pool: int | None,
        part: tuple[Layer, Deltas | None],
        held: LayerCache,
        borrowed: KeysValues | None,
        x: Residual,
        slots: Slots,
        rotations: Sequence[Rotation],
        metadata: Metadata,
        embedding: OwnEmbedding | None,
        patches: Mapping[str, Patch],
    ) -> tuple[LayerCache, Residual, KeysValues | None, Seen]:
        watch = _Watch(patches)
        layer = watch.on(adapted(*part, slots), self._width)
        x, held, keys_values = self._forward.mixed(
            pool, layer, held, x, rotations, metadata, embedding, borrowed
        )
        return held, layer.feed(x, Context()), keys_values, watch.seen

    def _draw_states(
        self, x: Residual, unread: Bool[Array, "tokens"], draws: Int[Array, "tokens"], slots: Slots
    ) -> list[DrawStates]:
        x = jnp.where(unread[:, None], 0, x)
        return [
            DrawStates(x[t], None if slots is None else slots[t], None) for t in self._forward.turns(draws)
        ]


def _peek(layer: Callable, kind: str, *arguments: object) -> tuple[LayerCache, Array]:
    """XLA leaves out whatever follows the site, but for the cache's update."""
    held, _, _, seen = layer(*arguments)
    return held, seen[kind]


def _norm(part: tuple[Ends, Deltas | None], x: Residual) -> Residual:
    return part[0].norm(x).astype(jnp.float32)


def _added(x: Residual, rows: Float[Array, "rows hidden"], indices: Int[Array, "tokens"]) -> Residual:
    return x + rows[indices]


def _no_patch(sharding: NamedSharding, size: int, shape: tuple[int, ...]) -> Patch:
    """Its values are NaN, so that reading a site which a user's own layer never reaches fails the request."""
    values = np.full((size, *shape), np.nan, np.float32)
    return Patch(
        jax.make_array_from_callback(values.shape, sharding, values.__getitem__), np.zeros(size, bool)
    )
