"""Runs `Decoder.__call__` on a padded batch with no cache, in ways that JAX can differentiate."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int

from tpullm.batch.interventions import EXPERTS, PATTERN, site_name
from tpullm.dense.choices import NOT_ROUTED
from tpullm.dense.tokens import Texts
from tpullm.executor.programs import WHOLE
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import DeltaOutputs, DeltaParams, DeltaSpec, Projected, Rates
from tpullm.layers.context import Context, KeysValues, LayerEmbedding, SharedKV, SiteHooks, Values
from tpullm.layers.decoder import Decoder, Ends, ForwardContext, Layer, LayerExtras, Residual, Result
from tpullm.layers.lora import PartFactors, adapted, fuse_factors
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, sites_inside

Routes = Int[Array, "tokens k"]
"""The experts that a rollout was routed to."""
Item = TypeVar("Item")
State = TypeVar("State")
Edits = Sequence[tuple[str, Callable]]


class Carry(NamedTuple):
    """What one layer hands to the next."""

    x: Residual
    shared_kv: Mapping[str, KeysValues]
    """The latest keys and values of each kind of layer that others share."""


class DenseLayer(NamedTuple):
    """A layer, with the inputs that are for it alone."""

    layer: Layer
    factors: PartFactors
    embedding: LayerEmbedding | None
    routes: Routes | None


@dataclass
class DenseContext(Context):
    """One layer's context in a padded or packed batch. Its KV is never rounded as an fp8 cache's would be."""

    backend: Backend
    texts: Texts
    per_layer_embedding: LayerEmbedding | None
    shared_kv: KeysValues | None = None
    edit_pattern: Callable[[Array], Array] | None = None

    def rotation(self, rope: Positional) -> Rotation:
        return rope(self.texts.positions.ravel())

    def attend(
        self, cache_spec: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams
    ) -> Values:
        self.shared_kv = k, v
        return self.backend.dense_attention(q, k, v, params, cache_spec, *self.texts, self.edit_pattern)

    def recur(
        self, cache_spec: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams
    ) -> DeltaOutputs:
        positions, real, _ = self.texts
        return self.backend.dense_delta_net(projected, rates, params, cache_spec, positions, real)


class DenseStages:
    """Runs a model's parts on the devices that hold their weights. Like parts share a program."""

    def __init__(self, model: Decoder, mesh: Mesh, backend: Backend) -> None:
        self._mesh, self._backend, self._dtype = mesh, backend, model.ends.embedding.rows.dtype
        self._specs = {jax.tree.structure(part): _specs(part) for part in (model.ends, *model.layers)}
        specs = [layer.cache_spec for layer in model.layers]
        self._shared = {shared.spec for shared in specs if isinstance(shared, SharedKV)}
        self.site_kinds = [list(sites_inside(layer, model.hidden_size)) for layer in model.layers]
        self.ends = jax.jit(self._on_devices, static_argnums=0)
        self.compiled_layer = jax.jit(self.layer, static_argnames="captures")

    def blank_shared_kv(self, num_tokens: int) -> dict[str, KeysValues]:
        """Return zeros, since a scan's carry has one shape throughout."""
        blank = {}
        for spec in self._shared:
            zeros = jnp.zeros((num_tokens, spec.num_kv_heads * self._mesh.size, spec.head_dim), self._dtype)
            blank[str(spec)] = zeros, zeros
        return blank

    def layer(
        self, texts: Texts, dense: DenseLayer, carry: Carry, captures: Sequence[str] = (), edits: Edits = ()
    ) -> tuple[Carry, dict[str, Array]]:
        """Run a layer. `captures`, `edits` and the captured values go by kind of site."""

        def run(
            layer: Layer, carry: Carry, texts: Texts, embedding: Array | None, routes: Routes | None
        ) -> tuple:
            functions = dict(edits)
            if routes is not None:
                functions[EXPERTS] = lambda chosen: jnp.where(routes == NOT_ROUTED, chosen, routes)
            ctx, hooks = DenseContext(self._backend, texts, embedding), SiteHooks(functions, captures)
            return _run_layer(layer, carry, ctx, hooks), hooks.captured

        inputs, carry_spec = (carry, texts, dense.embedding, dense.routes), Carry._make([WHOLE, BY_HEAD])
        specs = (carry_spec, WHOLE, WHOLE, WHOLE), (carry_spec, WHOLE)
        return self._on_devices(run, dense.layer, dense.factors, inputs, specs)

    def _on_devices(
        self,
        function: Callable,
        part: Layer | Ends,
        factors: PartFactors,
        inputs: tuple,
        specs: tuple = (WHOLE, WHOLE),
    ) -> Any:
        """Call `function(part, *inputs)` on each device's slices. `specs` split inputs and results."""
        deltas, types = fuse_factors(part, factors, self._mesh)
        leaves, structure = jax.tree.flatten((part, deltas))

        def run(leaves: list[Array], inputs: tuple) -> object:
            slots = jnp.zeros(len(jax.tree.leaves(inputs)[0]), jnp.int32)
            part, deltas = jax.tree.unflatten(structure, leaves)
            return function(adapted(part, deltas, slots), *inputs)

        if self._mesh.size == 1:
            return run(leaves, inputs)
        in_specs = self._specs[jax.tree.structure(part)] + _specs(types), specs[0]
        spread = jax.shard_map(run, mesh=self._mesh, in_specs=in_specs, out_specs=specs[1], check_vma=False)
        return jax.jit(spread)(leaves, inputs)


class DenseForward(ForwardContext):
    """Runs each part when it is reached, so every site can be captured and edited."""

    def __init__(
        self, stages: DenseStages, texts: Texts, factors: Sequence[PartFactors], hooks: SiteHooks
    ) -> None:
        """`factors` are the adapter of each layer, and then that of the ends."""
        self._stages, self._texts, self._factors, self.hooks = stages, texts, factors, hooks
        self._shared_kv: Mapping[str, KeysValues] = stages.blank_shared_kv(texts.positions.size)

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return self._stages.ends(method, ends, self._factors[-1], inputs)

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        sites = {kind: site_name(index, kind) for kind in self._stages.site_kinds[index]}
        captures = tuple(kind for kind, site in sites.items() if site in self.hooks.captures)
        edits = [(kind, self.hooks.edits[site]) for kind, site in sites.items() if site in self.hooks.edits]
        # An edit is plain Python that runs when it is called, so only a layer with none is compiled.
        run = partial(self._stages.layer, edits=edits) if edits else self._stages.compiled_layer
        dense = DenseLayer(layer, self._factors[index], extras.embedding, None)
        (x, self._shared_kv), captured = run(self._texts, dense, Carry(x, self._shared_kv), captures)
        for kind, value in captured.items():
            self.hooks.capture(sites[kind], value)
        return x


class ScannedForward(DenseForward):
    """Bounds a gradient's memory and its time to compile: like layers are scanned, and recomputed going back.

    A scan needs its layers together, so each waits for the last, and nothing can come between them.
    """

    def __init__(
        self, stages: DenseStages, texts: Texts, factors: Sequence[PartFactors], routes: Mapping[int, Routes]
    ) -> None:
        super().__init__(stages, texts, factors, SiteHooks())
        self._routes, self._waiting = routes, list[DenseLayer]()

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        routes = self._routes.get(index)
        self._waiting.append(DenseLayer(layer, self._factors[index], extras.embedding, routes))
        if extras.logits_indices is None:  # only the last layer is given them
            return x

        def step(dense: DenseLayer, carry: Carry) -> Carry:
            return self._stages.layer(self._texts, dense, carry)[0]

        return scan_repeats(step, self._waiting, Carry(x, self._shared_kv)).x


def _run_layer(layer: Layer, carry: Carry, ctx: DenseContext, hooks: SiteHooks) -> Carry:
    cache_spec, shared_kv = layer.cache_spec, dict(carry.shared_kv)
    if isinstance(cache_spec, SharedKV):
        ctx.shared_kv = shared_kv[str(cache_spec.spec)]
    sites = sites_inside(layer, carry.x.shape[1]) if hooks.edits or hooks.captures else {}
    if PATTERN in hooks:
        view, length = sites[PATTERN].view, ctx.texts.positions.shape[1]
        ctx.edit_pattern = partial(replace(view, shape=(*view.shape, length, length)).through, hooks, PATTERN)
    x = hooked(layer, sites, hooks)(carry.x, ctx)
    if str(cache_spec) in shared_kv and ctx.shared_kv:
        shared_kv[str(cache_spec)] = ctx.shared_kv
    return Carry(x, shared_kv)


def _specs(part: object) -> list[PartitionSpec]:
    return [leaf.sharding.spec for leaf in jax.tree.leaves(part)]


def scan_repeats(apply: Callable[[Item, State], State], items: Sequence[Item], x: State) -> State:
    """Compute `x = apply(item, x)` for each pytree. A pattern of like ones is compiled once, as a scan."""

    def one_period(structure: PyTreeDef, x: State, leaves: list[Array]) -> tuple[State, None]:
        for item in jax.tree.unflatten(structure, leaves):
            x = jax.checkpoint(apply)(item, x)
        return x, None

    flat = map(jax.tree.flatten, items)
    kinds = [(structure, *((leaf.shape, leaf.dtype) for leaf in leaves)) for leaves, structure in flat]
    numbers = {kind: number for number, kind in enumerate(kinds)}
    for start, period, stop in _repeats([numbers[kind] for kind in kinds]):
        step = partial(one_period, jax.tree.structure(items[start : start + period]))
        repeats = [jax.tree.leaves(items[first : first + period]) for first in range(start, stop, period)]
        if len(repeats) == 1:
            x, _ = step(x, repeats[0])
        else:
            x, _ = jax.lax.scan(step, x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *repeats))
    return x


def _repeats(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cut the list into stretches, as (start, period, stop), each with the pattern that saves the most."""
    start = 0
    while start < len(kinds):
        best = (1, start + 1)
        for period in range(1, (len(kinds) - start) // 2 + 1):
            stop = start + period
            while kinds[stop : stop + period] == kinds[start : start + period]:
                stop += period
            best = max(best, (period, stop), key=lambda stretch: stretch[1] - stretch[0])
        yield start, *best
        start = best[1]
