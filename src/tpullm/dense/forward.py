"""Runs `Decoder.__call__` on a batch of texts with no cache, in ways that JAX can differentiate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Int

from tpullm.batch.interventions import EXPERTS, PAIRWISE, PATTERN, site_name
from tpullm.dense.choices import NOT_ROUTED
from tpullm.dense.footprint import Footprint
from tpullm.errors import ConfigError
from tpullm.executor.programs import WHOLE
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.indexing import Index, IndexedSpec, Selection
from tpullm.kernels.operands import KEPT, Texts
from tpullm.kernels.states import Mixed, Projected, Rates, RecurrentParams, RecurrentSpec
from tpullm.kernels.xla.dense import SoftmaxHooks
from tpullm.kernels.xla.indexed import dense_attend, dense_select
from tpullm.layers.context import (
    Context,
    KeysValues,
    LayerEmbedding,
    SharedKV,
    SiteFunction,
    SiteHooks,
    Values,
)
from tpullm.layers.decoder import Decoder, Ends, ForwardContext, Layer, LayerExtras, Residual, Result
from tpullm.layers.linear import with_live_rows, without_float16
from tpullm.layers.loader import with_backend
from tpullm.layers.lora import PartFactors, adapted, fuse_factors
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, sites_inside

Routes = Int[Array | np.ndarray, "tokens k"]
"""The experts that a rollout was routed to."""
Edits = Sequence[tuple[str, SiteFunction]]


class Carry(NamedTuple):
    """What one layer hands to the next."""

    x: Residual
    shared_kv: Mapping[str, KeysValues]
    """The latest keys and values of each kind of layer that others share."""
    selection: Selection | None = None


class DenseLayer(NamedTuple):
    """A layer, with the inputs that are for it alone."""

    layer: Layer
    factors: PartFactors
    embedding: LayerEmbedding | None
    routes: Routes | None


@dataclass
class DenseContext(Context):
    """One layer's context in a pass with no cache. Its KV is never rounded as an fp8 cache's would be."""

    backend: Backend
    texts: Texts
    per_layer_embedding: LayerEmbedding | None
    shared_kv: KeysValues | None = None
    softmax_hooks: SoftmaxHooks | None = None

    def rotation(self, rope: Positional) -> Rotation:
        positions = self.texts.rope_positions
        return rope(jnp.asarray(self.texts.positions.ravel() if positions is None else positions))

    def attend(
        self, cache_spec: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams
    ) -> Values:
        self.shared_kv = k, v
        out = self.backend.dense_attention(q, k, v, params, cache_spec, self.texts, self.softmax_hooks)
        return checkpoint_name(out, KEPT)

    def attend_indexed(
        self,
        cache_spec: IndexedSpec,
        q: Heads,
        k: Heads,
        v: Values,
        params: AttentionParams,
        index: Index | None = None,
    ) -> Values:
        if self.texts.positions.shape[1] <= cache_spec.top_k:  # every token that is seen would be selected
            return self.attend(cache_spec, q, k, v, params)
        if index is not None:
            self.selection = checkpoint_name(dense_select(index, cache_spec.top_k, self.texts), KEPT)
        assert self.selection is not None
        out = dense_attend(q, k, self.selection, cache_spec, self.texts, self.softmax_hooks)
        return checkpoint_name(out, KEPT)

    def recur(
        self, cache_spec: RecurrentSpec, projected: Projected, rates: Rates | None, params: RecurrentParams
    ) -> Mixed:
        return self.backend.dense_recur(projected, rates, params, cache_spec, self.texts)


def for_gradients(model: Decoder, backend: Backend, *, frozen: bool) -> Decoder:
    """Return a copy that can be differentiated. It shuns float16, in which small gradients round to zero."""
    return with_backend(without_float16(model), backend.differentiable(frozen=frozen))


def require_own_attention(backend: Backend) -> None:
    if not (kind := type(backend.attention)).__module__.startswith("tpullm.kernels."):
        raise ConfigError(
            f"this engine samples with attention_backend={kind.__name__}, and its model has only the "
            "built-in attention, so the two might disagree; train on an engine without it"
        )


class DenseStages:
    """Runs a model's parts on the devices that hold their weights. Like parts share a program."""

    def __init__(self, model: Decoder, mesh: Mesh) -> None:
        """`model` comes from `for_gradients`."""
        self.mesh, self.backend = mesh, model.ends.embedding.rows.backend
        self._specs = {jax.tree.structure(part): _specs(part) for part in (model.ends, *model.layers)}
        specs = [layer.cache_spec for layer in model.layers]
        self._shared = {shared.spec for shared in specs if isinstance(shared, SharedKV)}
        self._dtype = model.ends.embedding.rows.dtype
        self.is_recurrent = any(isinstance(spec, RecurrentSpec) for spec in specs)
        sites = [sites_inside(layer, model.hidden_size) for layer in model.layers]
        self.site_kinds = [list(kinds) for kinds in sites]
        top_ks = [kinds[EXPERTS].view.shape[0] for kinds in sites if EXPERTS in kinds]
        self.routed = len(top_ks), max(top_ks, default=0)
        """How many layers have experts, and how many of those a token takes."""
        self.footprint = Footprint.of(model)
        self.ends = jax.jit(self.on_devices, static_argnums=0)
        self.compiled_layer = jax.jit(self._checkpointed_layer, static_argnames=("captures", "recomputes"))

    def blank_shared_kv(self, num_tokens: int) -> dict[str, KeysValues]:
        """Return zeros, so that like layers take like inputs before and after those that share theirs."""
        blank = {}
        for spec in self._shared:
            zeros = jnp.zeros((num_tokens, spec.num_kv_heads * self.mesh.size, spec.head_dim), self._dtype)
            blank[str(spec)] = zeros, zeros
        return blank

    def _checkpointed_layer(
        self, texts: Texts, dense: DenseLayer, carry: Carry, captures: Sequence[str], recomputes: bool
    ) -> tuple[Carry, dict[str, Array]]:
        """A backward pass keeps a layer's input and, unless it `recomputes` them, its products."""
        policy = None if recomputes else jax.checkpoint_policies.save_only_these_names(KEPT)
        return jax.checkpoint(partial(self.layer, captures=captures), policy=policy)(texts, dense, carry)

    def layer(
        self, texts: Texts, dense: DenseLayer, carry: Carry, captures: Sequence[str] = (), edits: Edits = ()
    ) -> tuple[Carry, dict[str, Array]]:
        """Run a layer. `captures`, `edits` and the captured values go by kind of site."""

        def run(
            layer: Layer, carry: Carry, texts: Texts, embedding: Array | None, routes: Routes | None
        ) -> tuple:
            functions = dict(edits)
            if routes is not None:
                functions[EXPERTS] = lambda chosen, _: jnp.where(routes == NOT_ROUTED, chosen, routes)
            ctx, hooks = DenseContext(self.backend, texts, embedding), SiteHooks(functions, captures)
            return _run_layer(layer, carry, ctx, hooks), hooks.captured

        inputs = carry, texts, dense.embedding, dense.routes
        carry_spec = Carry._make([WHOLE, BY_HEAD, WHOLE])
        specs = (carry_spec, WHOLE, WHOLE, WHOLE), (carry_spec, WHOLE)
        return self.on_devices(run, dense.layer, dense.factors, inputs, texts.num_live, specs)

    def on_devices(
        self,
        function: Callable,
        part: Layer | Ends,
        factors: PartFactors,
        inputs: tuple,
        num_live: Int[ArrayLike, ""] | None = None,
        specs: tuple = (WHOLE, WHOLE),
    ) -> Any:
        """Call `function(part, *inputs)` on each device's slices. `specs` split inputs and results."""
        deltas, types = fuse_factors(part, factors, self.mesh)
        leaves, structure = jax.tree.flatten((part, deltas))

        def run(leaves: list[Array], inputs: tuple, num_live: Any) -> object:
            slots = jnp.zeros(len(jax.tree.leaves(inputs)[0]), jnp.int32)
            part, deltas = jax.tree.unflatten(structure, leaves)
            return function(adapted(with_live_rows(part, num_live), deltas, slots), *inputs)

        if self.mesh.size == 1:
            return run(leaves, inputs, num_live)
        in_specs = self._specs[jax.tree.structure(part)] + _specs(types), specs[0], WHOLE
        spread = jax.shard_map(run, mesh=self.mesh, in_specs=in_specs, out_specs=specs[1], check_vma=False)
        return jax.jit(spread)(leaves, inputs, num_live)


class DenseForward(ForwardContext):
    """Runs each part when it is reached, so every site can be captured and edited."""

    def __init__(
        self,
        stages: DenseStages,
        texts: Texts,
        factors: Sequence[PartFactors],
        *,
        hooks: SiteHooks | None = None,
        routes: Int[Array | np.ndarray, "tokens routed_layers k"] | None = None,
        recomputes: bool = False,
    ) -> None:
        """`factors` are the adapter of each layer, and then that of the ends."""
        self._stages, self._texts, self._factors = stages, texts, factors
        self.hooks, self._recomputes = hooks or SiteHooks(), recomputes
        routed = [index for index, kinds in enumerate(stages.site_kinds) if EXPERTS in kinds]
        self._routes = {} if routes is None else {index: routes[:, i] for i, index in enumerate(routed)}
        self._shared_kv: Mapping[str, KeysValues] = stages.blank_shared_kv(texts.positions.size)
        self._selection: Selection | None = None

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return self._stages.ends(method, ends, self._factors[-1], inputs)

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        sites = {kind: site_name(index, kind) for kind in self._stages.site_kinds[index]}
        captures = tuple(kind for kind, site in sites.items() if site in self.hooks.captures)

        def edited(site: str, value: Array, captured: Mapping[str, Array]) -> Array:
            inside = {sites[kind]: earlier for kind, earlier in captured.items()}
            return self.hooks.edits[site](value, self.hooks.captured | inside)

        edits = [(kind, partial(edited, site)) for kind, site in sites.items() if site in self.hooks.edits]
        # An edit is plain Python that runs when it is called, so only a layer with none is compiled.
        compiled = partial(self._stages.compiled_layer, recomputes=self._recomputes)
        run = partial(self._stages.layer, edits=edits) if edits else compiled
        dense = DenseLayer(layer, self._factors[index], extras.embedding, self._routes.get(index))
        carry = Carry(x, self._shared_kv, self._selection)
        (x, self._shared_kv, self._selection), captured = run(self._texts, dense, carry, captures)
        for kind, value in captured.items():
            self.hooks.capture(sites[kind], value)
        return x


def _run_layer(layer: Layer, carry: Carry, ctx: DenseContext, hooks: SiteHooks) -> Carry:
    cache_spec, shared_kv = layer.cache_spec, dict(carry.shared_kv)
    ctx.selection = carry.selection
    if isinstance(cache_spec, SharedKV):
        ctx.shared_kv = shared_kv[str(cache_spec.spec)]
    sites = sites_inside(layer, carry.x.shape[1]) if hooks.edits or hooks.captures else {}
    if any(kind in hooks for kind in PAIRWISE):
        view, length = sites[PATTERN].view, ctx.texts.positions.shape[1]
        view = replace(view, shape=(*view.shape, length, length))
        ctx.softmax_hooks = SoftmaxHooks(*(partial(view.through, hooks, kind) for kind in PAIRWISE))
    x = hooked(layer, sites, hooks)(carry.x, ctx)
    if str(cache_spec) in shared_kv and ctx.shared_kv:
        shared_kv[str(cache_spec)] = ctx.shared_kv
    return Carry(x, shared_kv, ctx.selection)


def _specs(part: object) -> list[PartitionSpec]:
    return [leaf.sharding.spec for leaf in jax.tree.leaves(part)]
