"""A model's layers and ends as pieces of programs over paged KV. Like layers share one trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tpullm.executor.deterministic import pin_rounding, pinned_at_sites
from tpullm.executor.paged import LayerCache, Metadata, Pools
from tpullm.executor.paged_context import PagedContext
from tpullm.executor.programs import WHOLE, Compiler, Flat
from tpullm.layers.backend_user import Module, with_live_rows
from tpullm.layers.context import KeysValues, SharedKV, SiteHooks
from tpullm.layers.decoder import Decoder, Ends, Layer, LayerExtras, LogitsIndices, Residual, Result
from tpullm.layers.gemma4 import Gemma4Layer
from tpullm.layers.lora import Deltas, adapted, parts_of
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, replaced, sites_inside

Leaves = Sequence[Array]
LayerDeltas = Sequence[Deltas | None]
"""The adapters of each layer, and then those of the ends."""

_FEED_FORWARD_LAST = (Layer.__call__, Gemma4Layer.__call__)
"""These call the feed-forward whole and after attention. Another layer may need it at every token."""


class FlatWeights(NamedTuple):
    """A model's weights and adapters, as its stages take them."""

    layers: Sequence[Leaves]
    ends: Leaves

    @classmethod
    def of(cls, model: Decoder, deltas: LayerDeltas) -> "FlatWeights":
        *layers, ends = map(jax.tree.leaves, zip(parts_of(model), deltas, strict=True))
        return cls(layers, ends)


class LiveRows(NamedTuple):
    """What a module's products need to know of the rows of their input."""

    adapter_slots: Int[Array, "rows"] | None
    num_rows: Int[Array, ""]
    """The rows from this one on are padding."""

    def bind(self, part: tuple[Module, Deltas | None]) -> Module:
        """Return the module with its adapters applied, and told to skip the padding."""
        module, deltas = part
        return adapted(with_live_rows(module, self.num_rows), deltas, self.adapter_slots)


class LayerArguments(NamedTuple):
    """What a layer's stage takes besides its weights, its KV and the residual stream."""

    rows: LiveRows
    rotations: Sequence[Rotation]
    metadata: Metadata
    extras: LayerExtras
    patches: Mapping[str, Array]
    """By kind of site, values that replace the layer's own wherever they are not NaN."""


class LayerOutput(NamedTuple):
    x: Residual
    cache: LayerCache
    shared_kv: KeysValues | None
    captured: Mapping[str, Array]
    """The value of each site that has a patch."""


class Stages:
    """Each of `layers` takes its weights, its cache, any shared KV, the stream and its `LayerArguments`."""

    def __init__(
        self, model: Decoder, deltas: LayerDeltas, pools: Pools, compiler: Compiler, logits_chunk: int
    ) -> None:
        self._pools, self._compiler, self._logits_chunk = pools, compiler, logits_chunk
        self.ropes = list(dict.fromkeys(layer.mixer.rope for layer in model.layers if layer.mixer.rope))
        self._shares_kv = any(isinstance(layer.cache, SharedKV) for layer in model.layers)
        *layers, self._ends = map(Flat, zip(parts_of(model), deltas, strict=True))
        self.ends = cache(self._ends_stage)
        self.layers: list[Callable[..., LayerOutput]] = []
        function = cache(lambda pool: partial(self._layer, pool))  # a stage is keyed by its function
        for layer, (group, _) in zip(layers, pools.layout.places, strict=True):
            pool = None if group is None else pools.layout.groups[group].pool
            in_specs = [pools.spec_of(pool), BY_HEAD, WHOLE, WHOLE]
            out_specs = LayerOutput._make([WHOLE, pools.spec_of(pool), BY_HEAD, WHOLE])
            self.layers.append(compiler.stage("layer", function(pool), layer, in_specs, out_specs))

    def _ends_stage(self, method: Callable) -> Callable:
        def run(part: tuple[Ends, Deltas | None], rows: LiveRows, inputs: Sequence[object]) -> object:
            return self._pinned(method(rows.bind(part), *inputs))

        return self._compiler.stage(method.__name__, run, self._ends, [WHOLE, WHOLE])

    def _layer(
        self,
        pool: int | None,
        part: tuple[Layer, Deltas | None],
        cache: LayerCache,
        shared_kv: KeysValues | None,
        x: Residual,
        arguments: LayerArguments,
    ) -> LayerOutput:
        rows, rotations, metadata, (embedding, logits_indices), patches = arguments
        edits = {kind: partial(_patched, patch) for kind, patch in patches.items()}
        # A site that a user's own layer never reaches keeps its patch's NaN, which fails the request.
        layer, hooks = rows.bind(part), SiteHooks(edits, captures=patches, captured=dict(patches))
        if patches:
            layer = hooked(layer, sites_inside(layer, x.shape[1]), hooks)
        elif self._compiler.backend.pins_rounding:
            layer = pinned_at_sites(layer, x.shape[1])
        if logits_indices is not None and type(layer).__call__ in _FEED_FORWARD_LAST:
            feed_forward = partial(self._at_logits_rows, part, rows, logits_indices)
            layer = replaced(layer, ["feed_forward"], lambda _: feed_forward)
        by_rope, paging = dict(zip(self.ropes, rotations, strict=True)), self._pools.pagings[pool or 0]
        ctx = PagedContext(self._pools, paging, cache, metadata, by_rope, embedding, shared_kv)
        x = self._pinned(layer(x, ctx))
        return LayerOutput(x, ctx.cache, ctx.shared_kv if self._shares_kv else None, hooks.captured)

    def _pinned(self, outputs: Result) -> Result:
        return jax.tree.map(pin_rounding, outputs) if self._compiler.backend.pins_rounding else outputs

    def _at_logits_rows(
        self, part: tuple[Layer, Deltas | None], rows: LiveRows, logits_indices: LogitsIndices, x: Residual
    ) -> Residual:
        """Run a layer's feed-forward on these tokens alone, for as many chunks as are not padding."""
        width, slots = min(self._logits_chunk, len(x)), rows.adapter_slots

        def run_chunk(number: Int[Array, ""] | int, out: Residual) -> Residual:
            indices = jax.lax.dynamic_slice_in_dim(logits_indices, number * width, width)
            count = (indices < len(x)).sum(dtype=jnp.int32)
            layer = LiveRows(None if slots is None else slots[indices], count).bind(part)
            if self._compiler.backend.pins_rounding:
                layer = pinned_at_sites(layer, x.shape[1])
            return out.at[indices].set(layer.feed_forward(x[indices]), mode="drop")

        if width == len(x):
            return run_chunk(0, x)
        num_chunks = (logits_indices[::width] < len(x)).sum()
        return jax.lax.fori_loop(0, num_chunks, run_chunk, x)


def _patched(patch: Array, value: Array) -> Array:
    return jnp.where(jnp.isnan(patch), value, patch).astype(value.dtype)
