"""A model's layers and ends as pieces of programs over paged KV. Like layers share one trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tpullm.executor.device_inputs import DeviceInputs
from tpullm.executor.paged import LayerCache, Metadata, Pools
from tpullm.executor.paged_context import PagedContext
from tpullm.executor.programs import WHOLE, Compiler, Flat
from tpullm.layers.backend_user import Module, with_live_rows
from tpullm.layers.context import KeysValues, OwnEmbedding, SharedKV, SiteHooks
from tpullm.layers.decoder import Decoder, Ends, Layer, LogitsIndices, Residual
from tpullm.layers.lora import Deltas, adapted, parts_of
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, replaced, sites_inside

Leaves = Sequence[Array]
LayerDeltas = Sequence[Deltas | None]
"""The adapters of each layer, and then those of the ends."""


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
    count: Int[Array, ""]
    """The rows from this one on are padding."""

    def bind(self, part: tuple[Module, Deltas | None]) -> Module:
        """Return the module with its adapters applied, and told to skip the padding."""
        module, deltas = part
        return adapted(with_live_rows(module, self.count), deltas, self.adapter_slots)


class LayerArguments(NamedTuple):
    """What a layer's stage takes besides its weights, its KV and the residual stream."""

    rows: LiveRows
    rotations: Sequence[Rotation]
    metadata: Metadata
    embedding: OwnEmbedding | None
    logits_indices: LogitsIndices | None
    """If they are given, only these tokens go through the feed-forward."""
    patches: Mapping[str, Array]
    """By kind of site, values that replace the layer's own wherever they are not NaN."""


class LayerOutput(NamedTuple):
    x: Residual
    cache: LayerCache
    shared_kv: KeysValues | None
    captured: Mapping[str, Array]
    """The value of each site that has a patch."""


LayerStage = Callable[[Leaves, LayerCache, KeysValues | None, Residual, LayerArguments], LayerOutput]


class Stages:
    def __init__(
        self, model: Decoder, deltas: LayerDeltas, pools: Pools, compiler: Compiler, logits_chunk: int
    ) -> None:
        self._pools, self._compiler, self._logits_chunk = pools, compiler, logits_chunk
        self._ropes = list(dict.fromkeys(layer.mixer.rope for layer in model.layers if layer.mixer.rope))
        self._shares_kv = any(isinstance(layer.cache, SharedKV) for layer in model.layers)
        *layers, self._ends = map(Flat, zip(parts_of(model), deltas, strict=True))
        self.ends = cache(self._ends_stage)
        self.layers: list[LayerStage] = []
        functions = cache(lambda pool: partial(self._layer, pool))  # a stage is keyed by its function
        for layer, (group, _) in zip(layers, pools.layout.places, strict=True):
            pool = None if group is None else pools.layout.groups[group].pool
            cache_spec = pools.spec_of(pool)
            specs = [cache_spec, BY_HEAD, WHOLE, WHOLE], LayerOutput(WHOLE, cache_spec, BY_HEAD, WHOLE)  # type: ignore[arg-type]
            self.layers.append(compiler.stage("layer", functions(pool), layer, *specs))

    def rotations(self, inputs: DeviceInputs) -> list[Rotation]:
        """Compute once what all the layers with one kind of RoPE need."""
        positions = inputs.positions if inputs.rope_positions is None else inputs.rope_positions
        return [rope(jnp.asarray(positions)) for rope in self._ropes]

    def _ends_stage(self, method: Callable) -> Callable:
        def run(part: tuple[Ends, Deltas | None], rows: LiveRows, inputs: Sequence[object]) -> object:
            return method(rows.bind(part), *inputs)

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
        layer, patches = arguments.rows.bind(part), arguments.patches
        # A site that a user's own layer never reaches keeps its patch's NaN, which fails the request.
        hooks = SiteHooks(
            {kind: partial(_patched, patches[kind]) for kind in patches}, patches, dict(patches)
        )
        if patches:
            layer = hooked(layer, sites_inside(layer, x.shape[1]), hooks)
        if arguments.logits_indices is not None:
            at_logits_rows = partial(self._at_logits_rows, part, arguments.rows, arguments.logits_indices)
            layer = replaced(layer, ["feed_forward"], lambda _: at_logits_rows)
        rotations, paging = (
            dict(zip(self._ropes, arguments.rotations, strict=True)),
            self._pools.pagings[pool or 0],
        )
        ctx = PagedContext(
            self._pools, paging, cache, arguments.metadata, rotations, arguments.embedding, shared_kv
        )
        x = layer(x, ctx)
        return LayerOutput(x, ctx.cache, ctx.shared_kv if self._shares_kv else None, hooks.captured)

    def _at_logits_rows(
        self, part: tuple[Layer, Deltas | None], rows: LiveRows, logits_indices: LogitsIndices, x: Residual
    ) -> Residual:
        """Run a layer's feed-forward on these tokens alone, for as many chunks as are not padding."""
        width, slots = min(self._logits_chunk, len(x)), rows.adapter_slots

        def run_chunk(number: Int[Array, ""] | int, out: Residual) -> Residual:
            indices = jax.lax.dynamic_slice_in_dim(logits_indices, number * width, width)
            chunk = LiveRows(
                None if slots is None else slots[indices], (indices < len(x)).sum(dtype=jnp.int32)
            )
            return out.at[indices].set(chunk.bind(part).feed_forward(x[indices]), mode="drop")

        if width == len(x):
            return run_chunk(0, x)
        num_chunks = (logits_indices[::width] < len(x)).sum()
        return jax.lax.fori_loop(0, num_chunks, run_chunk, x)


def _patched(patch: Array, value: Array) -> Array:
    return jnp.where(jnp.isnan(patch), value, patch).astype(value.dtype)
