"""Runs `Decoder.__call__` on a padded batch with no cache, in ways that JAX can differentiate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from tpullm.batch.sites import EXPERTS, PATTERN, site_name
from tpullm.executor.programs import WHOLE
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import DeltaOutputs, DeltaParams, DeltaSpec, Projected, Rates
from tpullm.layers.context import Context, KeysValues, OwnEmbedding, SharedKV, SiteHooks, Values
from tpullm.layers.decoder import Decoder, Ends, ForwardContext, Layer, LogitsIndices, Residual, Result
from tpullm.layers.lora import PartFactors, adapted, fuse_factors
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, sites_inside
from tpullm.training.choices import NOT_ROUTED
from tpullm.training.loops import through
from tpullm.training.tokens import Texts
from tpullm.weights.weight_map import Module

Routes = Int[Array, "tokens k"]
"""The experts that a rollout was routed to."""
Specs = PartitionSpec | tuple[PartitionSpec, ...]


class Carry(NamedTuple):
    """What one layer hands to the next."""

    x: Residual
    shared_kv: Mapping[str, KeysValues]
    """The latest keys and values of each kind of layer that others share."""


class DenseLayer(NamedTuple):
    """A layer, with the inputs that are for it alone."""

    layer: Layer
    factors: PartFactors
    embedding: OwnEmbedding | None
    routes: Routes | None


@dataclass
class DenseContext(Context):
    """One layer's context in a padded or packed batch. Its KV is never rounded as an fp8 cache's would be."""

    backend: Backend
    texts: Texts
    per_layer_embedding: OwnEmbedding | None
    shared_kv: KeysValues | None = None
    edit_pattern: Callable[[Array], Array] | None = None

    def rotation(self, rope: Positional) -> Rotation:
        return rope(self.texts.positions.ravel())

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams) -> Values:
        self.shared_kv = k, v
        return self.backend.dense_attention(q, k, v, params, cache, *self.texts, self.edit_pattern)

    def recur(
        self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams
    ) -> DeltaOutputs:
        return self.backend.dense_delta_net(
            projected, rates, params, cache, self.texts.positions, self.texts.real
        )


class DenseStages:
    """Runs a model's parts on the devices that hold their weights. Like parts share a program."""

    def __init__(self, model: Decoder, mesh: Mesh, backend: Backend) -> None:
        self._mesh, self._backend, self._dtype = mesh, backend, model.ends.embedding.rows.dtype
        self._specs = {jax.tree.structure(part): _specs(part) for part in (model.ends, *model.layers)}
        self._shared = [layer.cache.spec for layer in model.layers if isinstance(layer.cache, SharedKV)]
        self.ends = jax.jit(self._ends, static_argnums=0)
        self.compiled_layer = jax.jit(self.layer, static_argnames="captures")

    def blank_shared_kv(self, num_tokens: int) -> dict[str, KeysValues]:
        """Return zeros, since a scan's carry has one shape throughout."""
        shapes = {
            str(spec): (num_tokens, spec.num_kv_heads * self._mesh.size, spec.head_dim)
            for spec in self._shared
        }
        return {
            kind: (jnp.zeros(shape, self._dtype), jnp.zeros(shape, self._dtype))
            for kind, shape in shapes.items()
        }

    def layer(
        self,
        texts: Texts,
        dense: DenseLayer,
        carry: Carry,
        captures: Sequence[str] = (),
        edits: Mapping[str, Callable] | None = None,
    ) -> tuple[Carry, dict[str, Array]]:
        """Run a layer. `captures`, `edits` and the captured values go by kind of site."""
        carried = Carry(WHOLE, BY_HEAD)  # type: ignore[arg-type]
        specs = (carried, WHOLE, WHOLE, WHOLE), (carried, WHOLE)
        run = self._on_devices(
            partial(_layer, self._backend, captures, edits or {}),
            dense.layer,
            dense.factors,
            len(carry.x),
            *specs,
        )
        return run(carry, texts, dense.embedding, dense.routes)

    def _ends(
        self, method: Callable[..., Result], ends: Ends, factors: PartFactors, *inputs: Array
    ) -> Result:
        return self._on_devices(method, ends, factors, len(inputs[0]))(*inputs)

    def _on_devices(
        self,
        function: Callable[..., Result],
        part: Module,
        factors: PartFactors,
        num_tokens: int,
        in_specs: Specs = WHOLE,
        out_specs: Specs = WHOLE,
    ) -> Callable[..., Result]:
        """Return `partial(function, part)` with an adapter applied. Each device runs it on its own slices."""
        deltas, types = fuse_factors(part, factors, self._mesh)
        leaves, structure = jax.tree.flatten((part, deltas))

        def run(leaves: list[Array], arrays: tuple[object, ...]) -> Result:
            return function(
                adapted(*jax.tree.unflatten(structure, leaves), jnp.zeros(num_tokens, jnp.int32)), *arrays
            )

        if self._mesh.size == 1:
            return lambda *arrays: run(leaves, arrays)
        specs = (self._specs[jax.tree.structure(part)] + _specs(types), in_specs)
        spread = jax.shard_map(run, mesh=self._mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
        return lambda *arrays: jax.jit(spread)(leaves, arrays)


@dataclass
class DenseForward(ForwardContext):
    """Runs each part when it is reached, so every site can be captured and edited."""

    stages: DenseStages
    texts: Texts
    factors: Sequence[PartFactors]
    """The adapter of each layer, and then that of the ends."""
    hooks: SiteHooks

    def __post_init__(self) -> None:
        self.shared_kv: Mapping[str, KeysValues] = self.stages.blank_shared_kv(self.texts.positions.size)

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return self.stages.ends(method, ends, self.factors[-1], *inputs)

    def run_layer(
        self,
        index: int,
        layer: Layer,
        x: Residual,
        embedding: OwnEmbedding | None,
        rows: LogitsIndices | None,
    ) -> Residual:
        hooks = self.hooks
        sites = {kind: site_name(index, kind) for kind in sites_inside(layer, x.shape[1])}
        captures = tuple(kind for kind, site in sites.items() if site in hooks.captures)
        edits = {kind: hooks.edits[site] for kind, site in sites.items() if site in hooks.edits}
        # An edit is plain Python that runs when it is called, so only a layer with none is compiled.
        run = partial(self.stages.layer, edits=edits) if edits else self.stages.compiled_layer
        dense = DenseLayer(layer, self.factors[index], embedding, None)
        (x, self.shared_kv), captured = run(self.texts, dense, Carry(x, self.shared_kv), captures=captures)
        for kind, value in captured.items():
            hooks.capture(sites[kind], value)
        return x


@dataclass
class ScannedForward(DenseForward):
    """Bounds a gradient's memory and its time to compile: like layers are scanned, and recomputed going back.

    A scan needs its layers together, so each waits for the last. Nothing can come between them.
    """

    routes: Mapping[int, Routes]
    """By the index of the layer."""
    _waiting: list[DenseLayer] = field(default_factory=list)

    def run_layer(
        self,
        index: int,
        layer: Layer,
        x: Residual,
        embedding: OwnEmbedding | None,
        rows: LogitsIndices | None,
    ) -> Residual:
        self._waiting.append(DenseLayer(layer, self.factors[index], embedding, self.routes.get(index)))
        if rows is None:  # only the last layer is given them
            return x
        return through(self._step, self._waiting, Carry(x, self.shared_kv)).x

    def _step(self, dense: DenseLayer, carry: Carry) -> Carry:
        carry, _ = self.stages.layer(self.texts, dense, carry)
        return carry


def _layer(
    backend: Backend,
    captures: Sequence[str],
    edits: Mapping[str, Callable],
    layer: Layer,
    carry: Carry,
    texts: Texts,
    embedding: OwnEmbedding | None,
    routes: Routes | None,
) -> tuple[Carry, dict[str, Array]]:
    if routes is not None:
        edits = {**edits, EXPERTS: lambda chosen: jnp.where(routes == NOT_ROUTED, chosen, routes)}
    hooks, ctx = SiteHooks(edits, captures), DenseContext(backend, texts, embedding)
    cache, shared_kv = layer.cache, dict(carry.shared_kv)
    if isinstance(cache, SharedKV):
        ctx.shared_kv = shared_kv[str(cache.spec)]
    if edits or captures:
        sites = sites_inside(layer, carry.x.shape[1])
        layer = hooked(layer, sites, hooks)
        if PATTERN in hooks:
            view, length = sites[PATTERN].view, texts.positions.shape[1]
            view = replace(view, shape=(*view.shape, length, length))
            ctx.edit_pattern = partial(view.through, hooks, PATTERN)
    x = layer(carry.x, ctx)
    if str(cache) in shared_kv and ctx.shared_kv:
        shared_kv[str(cache)] = ctx.shared_kv
    return Carry(x, shared_kv), hooks.captured


def _specs(part: object) -> list[PartitionSpec]:
    return [leaf.sharding.spec for leaf in jax.tree.leaves(part)]
