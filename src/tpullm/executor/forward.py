"""Runs `Decoder.__call__` over paged KV: as one program, or with a program for each layer.

A plain pass is one program. A pass with interventions or image features calls a layer at a time, and its
edits run between the calls. So no program of the model depends on what a batch's requests ask for.
Either way it is made of *stages*: the layers and the ends as pieces of programs. Like layers share a trace.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Float, Int

from tpullm.batch.interventions import (
    EMBED,
    FINAL_NORM,
    QUERIES,
    RESID_POST,
    RESID_PRE,
    layer_and_kind,
    query_site,
    site_name,
)
from tpullm.executor.addresses import AddressTable, LayerAddresses, SplitModel
from tpullm.executor.device_inputs import DeviceInputs, InputPacker, Piece, encoder_features
from tpullm.executor.paged import DeviceCaches, LayerCache, Metadata, PagedContext, Pools
from tpullm.executor.programs import WHOLE, Compiler, Leaves, Packed, types_of
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.indexing import Selection, reads_selection
from tpullm.layers.context import KeysValues, SharedKV, SiteHooks, Values
from tpullm.layers.decoder import (
    Decoder,
    EncoderFeatures,
    Ends,
    ForwardContext,
    Layer,
    LayerExtras,
    LogitsIndices,
    Residual,
    Result,
    Tokens,
)
from tpullm.layers.linear import Linear, with_live_rows
from tpullm.layers.lora import Deltas, adapted
from tpullm.layers.rope import Heads, Rotation
from tpullm.layers.sharding import BY_HEAD, TENSOR
from tpullm.layers.sites import hooked, replaced, sites_inside
from tpullm.models.gemma4 import Gemma4Layer
from tpullm.weights.weight_map import Module

LayerDeltas = Sequence[Deltas | None]
"""The adapters of each layer, and then those of the ends."""

_BETWEEN_LAYERS = (EMBED, RESID_PRE, RESID_POST, FINAL_NORM)
_FEED_FORWARD_LAST = (Layer.__call__, Gemma4Layer.__call__)
"""These call the feed-forward whole and after attention. Another layer may need it at every token."""


class FlatWeights(NamedTuple):
    """A model's weights and adapters, as its stages take them."""

    layers: Sequence[Leaves]
    ends: Leaves
    addresses: AddressTable | None
    """If the backend reads by address, this lists most of the layers' arrays, and `layers` has the rest."""

    @classmethod
    def of(cls, split: SplitModel, deltas: LayerDeltas) -> "FlatWeights":
        *layers, ends = map(jax.tree.leaves, zip(split.parts, deltas, strict=True))
        return cls(layers, ends, split.addresses)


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
    addresses: LayerAddresses | None
    selection: Selection | None


class LayerOutput(NamedTuple):
    x: Residual
    cache: LayerCache
    shared_kv: KeysValues | None
    selection: Selection | None
    captured: Mapping[str, Array]
    """The value of each site that has a patch, and the queries if the stage shows them."""


class _QueryNotingContext(PagedContext):
    queries: Float[Array, "tokens heads head_dim"]
    """Those of all devices, times attention's scale."""

    def attend(
        self, cache_spec: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams
    ) -> Values:
        self.queries = q.astype(jnp.float32) * cache_spec.scale
        if self.pools.mesh.size > 1:
            self.queries = jax.lax.all_gather(self.queries, TENSOR, axis=1, tiled=True)
        return super().attend(cache_spec, q, k, v, params)


class Stages:
    """Each of `layers` takes its weights, its cache, any shared KV, the stream and its `LayerArguments`."""

    def __init__(
        self,
        model: Decoder,
        split: SplitModel,
        deltas: LayerDeltas,
        pools: Pools,
        compiler: Compiler,
        logits_chunk_size: int,
    ) -> None:
        self._pools, self._compiler, self._logits_chunk_size = pools, compiler, logits_chunk_size
        self.ropes = list(dict.fromkeys(layer.mixer.rope for layer in model.layers if layer.mixer.rope))
        self._shares_kv = any(isinstance(layer.cache_spec, SharedKV) for layer in model.layers)
        *self._layers, self._ends = zip(split.parts, deltas, strict=True)
        self.ends = cache(self._ends_stage)
        self._function = cache(lambda *static: partial(self._layer, *static))  # a stage is keyed by it
        self.layers = [self._layer_stage(index) for index in range(len(self._layers))]
        self.layer_with_queries = cache(partial(self._layer_stage, shows_queries=True))

    def _layer_stage(self, index: int, shows_queries: bool = False) -> Callable[..., LayerOutput]:
        pools, (group, _) = self._pools, self._pools.layout.places[index]
        pool = None if group is None else pools.layout.groups[group].pool
        in_specs = [pools.spec_of(pool), BY_HEAD, WHOLE, WHOLE]
        out_specs = LayerOutput._make([WHOLE, pools.spec_of(pool), BY_HEAD, WHOLE, WHOLE])
        function = self._function(pool, shows_queries)
        return self._compiler.stage("layer", function, self._layers[index], in_specs, out_specs)

    def _ends_stage(self, method: Callable) -> Callable:
        def run(part: tuple[Ends, Deltas | None], rows: LiveRows, inputs: Sequence[object]) -> object:
            return self._pinned(method(rows.bind(part), *inputs))

        return self._compiler.stage(method.__name__, run, self._ends, [WHOLE, WHOLE])

    def _layer(
        self,
        pool: int | None,
        shows_queries: bool,
        part: tuple[Layer, Deltas | None],
        cache: LayerCache,
        shared_kv: KeysValues | None,
        x: Residual,
        arguments: LayerArguments,
    ) -> LayerOutput:
        rows, rotations, metadata, (embedding, logits_indices), patches, addresses, selection = arguments
        if addresses:
            part = addresses.restore(part[0]), part[1]
        edits = {kind: partial(_patched, patch) for kind, patch in patches.items()}
        # A site that a user's own layer never reaches keeps its patch's NaN, which fails the request.
        layer, hooks = rows.bind(part), SiteHooks(edits, captures=patches, captured=dict(patches))
        if patches:
            layer = hooked(layer, sites_inside(layer, x.shape[1]), hooks)
        elif self._compiler.backend.pins_rounding:
            layer = _pinned_at_sites(layer, x.shape[1])
        if logits_indices is not None and type(layer).__call__ in _FEED_FORWARD_LAST:
            feed_forward = partial(self._at_logits_rows, part, rows, logits_indices)
            layer = replaced(layer, ["feed_forward"], lambda _: feed_forward)
        by_rope, paging = dict(zip(self.ropes, rotations, strict=True)), self._pools.pagings[pool or 0]
        context = _QueryNotingContext if shows_queries else PagedContext
        ctx = context(self._pools, paging, cache, metadata, by_rope, embedding, shared_kv, selection)
        x = self._pinned(layer(x, ctx))
        if isinstance(ctx, _QueryNotingContext):
            hooks.captured[QUERIES] = ctx.queries
        shared_kv = ctx.shared_kv if self._shares_kv else None
        return LayerOutput(x, ctx.cache, shared_kv, ctx.selection, hooks.captured)

    def _pinned(self, outputs: Result) -> Result:
        return jax.tree.map(_pin_rounding, outputs) if self._compiler.backend.pins_rounding else outputs

    def _at_logits_rows(
        self, part: tuple[Layer, Deltas | None], rows: LiveRows, logits_indices: LogitsIndices, x: Residual
    ) -> Residual:
        """Run a layer's feed-forward on these tokens alone, for as many chunks as are not padding."""
        width, slots = min(self._logits_chunk_size, len(x)), rows.adapter_slots

        def run_chunk(number: Int[Array, ""] | int, out: Residual) -> Residual:
            indices = jax.lax.dynamic_slice_in_dim(logits_indices, number * width, width)
            count = (indices < len(x)).sum(dtype=jnp.int32)
            layer = LiveRows(None if slots is None else slots[indices], count).bind(part)
            if self._compiler.backend.pins_rounding:
                layer = _pinned_at_sites(layer, x.shape[1])
            return out.at[indices].set(layer.feed_forward(x[indices]), mode="drop")

        if width == len(x):
            return run_chunk(0, x)
        num_chunks = (logits_indices[::width] < len(x)).sum()
        return jax.lax.fori_loop(0, num_chunks, run_chunk, x)


class HiddenChunk(NamedTuple):
    """The final hidden states of as many tokens as the LM head takes at once."""

    hidden: Float[Array, "logits_chunk hidden"]
    adapter_slots: Int[Array, "logits_chunk"] | None
    num_rows: Int[Array, ""]
    """The rows from this one on are padding."""


class ForwardOutput(NamedTuple):
    chunks: Sequence[HiddenChunk]
    caches: DeviceCaches
    captured: Mapping[str, Array]


class Forward:
    """A model's forward programs, which are keyed by the padded number of tokens and donate the caches."""

    def __init__(
        self,
        model: Decoder,
        split: SplitModel,
        deltas: LayerDeltas,
        pools: Pools,
        compiler: Compiler,
        logits_chunk_size: int,
    ) -> None:
        # Every pass is given its weights, so that new ones compile nothing and old ones are freed.
        self.model, split, deltas = types_of((model, split, deltas))
        self.pools, self.compiler, self.logits_chunk_size = pools, compiler, logits_chunk_size
        self.packer = InputPacker(self.model.layers, pools, deltas[0] is not None, logits_chunk_size)
        self.stages = Stages(self.model, split, deltas, pools, compiler, logits_chunk_size)
        # A user's layer need not have the parts in which sites are sought, until a request names one.
        self._sites = cache(lambda index: sites_inside(self.model.layers[index], self.model.hidden_size))
        self.program, self.one_program = cache(compiler.jit), cache(self._one_program)
        self.until = cache(_until)
        self._nans = cache(lambda shape: compiler.on_devices(np.full(shape, np.nan, np.float32)))

    def __call__(
        self,
        weights: FlatWeights,
        caches: DeviceCaches,
        piece: Piece,
        adapter_slots: Sequence[int],
        hooks: SiteHooks,
    ) -> ForwardOutput:
        packed = self.compiler.with_tables(Packed.of(self.packer.inputs(piece, adapter_slots)))
        features = encoder_features(piece, self.model) if piece.batch.inserts else None
        is_plain = not (features or piece.batch.interventions)
        if is_plain and piece.padded_size <= self.compiler.backend.tuning.max_one_program_tokens:
            return self.one_program(tuple(hooks.captures))(weights, caches, packed)
        inputs, rotations = self.program(self._unpack)(packed)
        ctx = PagedForward(self, weights, list(caches), inputs, rotations, hooks, is_traced=False)
        return ctx.run(features)

    def traced(
        self, weights: FlatWeights, caches: DeviceCaches, inputs: DeviceInputs, captures: Sequence[str] = ()
    ) -> ForwardOutput:
        """Run a pass as part of the program that is being traced. It can capture between layers."""
        rotations, hooks = list(map(inputs.rotation, self.stages.ropes)), SiteHooks(captures=captures)
        return PagedForward(self, weights, list(caches), inputs, rotations, hooks).run()

    def chunks(self, hidden: Float[Array, "logits_rows hidden"], inputs: DeviceInputs) -> list[HiddenChunk]:
        chunks, width, slots = [], self.logits_chunk_size, inputs.adapter_slots
        for start in range(0, len(hidden), width):
            rows, num_rows = slice(start, start + width), jnp.clip(inputs.num_logits_rows - start, 0, width)
            chunk_slots = None if slots is None else slots[inputs.logits_indices[rows]]
            chunks.append(HiddenChunk(hidden[rows], chunk_slots, num_rows))
        return chunks

    def blank_patches(self, index: int, num_tokens: int) -> dict[str, Array]:
        sites = self._sites(index).items()
        return {kind: self._nans((num_tokens, *site.view.shape)) for kind, site in sites if site.path}

    def _one_program(self, captures: Sequence[str]) -> Wrapped:
        def forward(weights: FlatWeights, caches: DeviceCaches, packed: Packed) -> ForwardOutput:
            return self.traced(weights, caches, packed.unpack(), captures)

        return self.compiler.jit(forward, donate=(1,))

    def _unpack(self, packed: Packed[DeviceInputs]) -> tuple[DeviceInputs, list[Rotation]]:
        inputs = packed.unpack()
        rotations = list(map(inputs.rotation, self.stages.ropes))
        return jax.lax.with_sharding_constraint((inputs, rotations), self.compiler.whole)


@dataclass
class PagedForward(ForwardContext):
    """One pass. It traces each stage inline, or calls it as a program of its own."""

    forward: Forward
    weights: FlatWeights
    caches: DeviceCaches
    inputs: DeviceInputs
    rotations: Sequence[Rotation]
    hooks: SiteHooks
    is_traced: bool = True
    shared_kv: dict[int, KeysValues | None] = field(default_factory=dict)
    """The latest keys and values of each kind of layer, by the index of its metadata."""
    selection: Selection | None = None
    """What the latest indexer selected."""

    def __post_init__(self) -> None:
        sites = map(layer_and_kind, (*self.hooks.edits, *self.hooks.captures))
        self._patched_layers = {index for index, kind in sites if kind not in (*_BETWEEN_LAYERS, QUERIES)}
        self._rows = LiveRows(self.inputs.adapter_slots, self.inputs.num_tokens)

    def run(self, features: EncoderFeatures | None = None) -> ForwardOutput:
        tokens = Tokens(self.inputs.token_ids, self.inputs.positions, self.inputs.logits_indices, features)
        hidden = self.forward.model(tokens, self)
        chunks = self._program(self.forward.chunks)(hidden, self.inputs)
        return ForwardOutput(chunks, self.caches, self.hooks.captured)

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return self._program(self.forward.stages.ends(method))(self.weights.ends, self._rows, inputs)

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        """To edit a site inside a layer, run the layer as far as the site, and then whole with a patch there.

        That is harmless, since a layer never reads the part of its cache that it replaces.
        """
        forward, hooks = self.forward, self.hooks
        stage, key = forward.stages.layers[index], forward.packer.metadata_indices[index]
        if query_site(index) in hooks:
            stage = forward.stages.layer_with_queries(index)
        _, cache_index = forward.pools.layout.places[index]
        # Skipping rows gives the last layer a program of its own, which only a long pass repays.
        if extras.logits_indices is not None:
            is_short = len(x) <= (1 if self.is_traced else forward.logits_chunk_size)
            if is_short or site_name(index, RESID_POST) in hooks:
                extras = extras._replace(logits_indices=None)
        shared_kv = self.shared_kv[key] if isinstance(layer.cache_spec, SharedKV) else None
        # If any site inside a layer is wanted, all get a patch, so that one program serves any choice.
        patches = forward.blank_patches(index, len(x)) if index in self._patched_layers else {}
        metadata, table = self.inputs.metadata[key], self.weights.addresses
        addresses = None if table is None else LayerAddresses(table, np.int32(index))
        selection = self.selection if reads_selection(layer.cache_spec) else None
        arguments = LayerArguments(
            self._rows, self.rotations, metadata, extras, patches, addresses, selection
        )

        def call(stage: Callable[..., LayerOutput]) -> LayerOutput:
            if self.is_traced:
                program = jax.named_call(stage, name=f"layers.{index}")
            else:
                program = forward.program(stage, donate=(1,))
            layer_cache = None if cache_index is None else self.caches[cache_index]
            output = program(self.weights.layers[index], layer_cache, shared_kv, x, arguments)
            if cache_index is not None:
                self.caches[cache_index] = output.cache
            return output

        kinds = tuple(patches)  # in the order that they are computed
        for count, kind in enumerate(kinds, 1):
            if edit := hooks.edits.get(site_name(index, kind)):
                so_far = call(forward.until(stage, kinds[:count])).captured
                inside = {site_name(index, earlier): value for earlier, value in so_far.items()}
                patches[kind] = edit(so_far[kind], hooks.captured | inside)
        x, _, self.shared_kv[key], selection, captured = call(stage)
        if selection is not None:
            self.selection = selection
        for kind, value in captured.items():
            hooks.capture(site_name(index, kind), value)
        return x

    def _program(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return function if self.is_traced else self.forward.program(function)


def _until(stage: Callable[..., LayerOutput], kinds: Sequence[str]) -> Callable[..., LayerOutput]:
    """Keep only the cache and the values of these sites, so that XLA leaves out the rest of the layer."""

    def until(*arguments: object) -> LayerOutput:
        output = stage(*arguments)
        return LayerOutput._make(
            [None, output.cache, None, None, {kind: output.captured[kind] for kind in kinds}]
        )

    return until


def _patched(patch: Array, value: Array, captured: Mapping[str, Array]) -> Array:
    return jnp.where(jnp.isnan(patch), value, patch).astype(value.dtype)


def _pin_rounding(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keep XLA from fusing the product that made `x` into a sum, which would round once and not twice."""
    return jnp.where(x == 0, 0, x)


def _pinned_at_sites(layer: Layer, hidden_size: int) -> Layer:
    """Return a copy that rounds where a neighbour's intervention would cut into it. A Linear always does."""
    sites = sites_inside(layer, hidden_size)
    kinds = [kind for kind in ("attn_out", "resid_mid", "mlp_out") if kind in sites]
    kinds = [kind for kind in kinds if not isinstance(reduce(getattr, sites[kind].path, layer), Linear)]
    return hooked(layer, sites, SiteHooks(dict.fromkeys(kinds, lambda x, _: _pin_rounding(x))))
