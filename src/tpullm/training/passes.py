"""The parts of a dense pass, each run on the devices that hold its weights."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from tpullm.batch.sites import EXPERTS
from tpullm.executor.programs import WHOLE
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import KeysValues, OwnEmbedding, SharedKV
from tpullm.layers.decoder import Decoder, Ends, Layer, Residual
from tpullm.layers.lora import Deltas, Factors, adapted, sites
from tpullm.layers.sharding import BY_HEAD
from tpullm.layers.sites import hooked, sites_of
from tpullm.training.choices import NOT_ROUTED, restricted
from tpullm.training.dense import DenseContext
from tpullm.training.loops import in_pieces
from tpullm.training.tokens import Integers, Tokens
from tpullm.training.watching import Wanted, Watch

Captured = dict[str, Float[Array, "batch ..."]]
Specs = PartitionSpec | tuple[PartitionSpec, ...]
Lent = dict[str, KeysValues]
"""The latest KV of each kind of layer that others share."""
EndsWeights = tuple[Ends, dict[str, Factors]]

NOTHING = Wanted()
_LOGITS_AT_ONCE = 256
"""In positions."""


class LayerInputs(NamedTuple):
    """What is one layer's own."""

    layer: Layer
    factors: dict[str, Factors]
    embedding: OwnEmbedding | None = None
    experts: Int[Array, "tokens k"] | None = None
    """Those that a rollout was routed to."""


class DensePass:
    def __init__(self, model: Decoder, mesh: Mesh) -> None:
        self._mesh, self._dtype = mesh, model.ends.embedding.rows.dtype
        self._specs = {jax.tree.structure(part): _specs(part) for part in (model.ends, *model.layers)}
        self._lent = [layer.cache.spec for layer in model.layers if isinstance(layer.cache, SharedKV)]
        self._compiled = cache(partial(jax.jit, static_argnames="wanted"))

    def watched(self, part: Callable, wanted: Wanted, *arguments: object) -> tuple:
        """One of the methods below, with its captures under their whole names.

        An edit is plain Python that runs when it is called, so only a part with none is compiled.
        """
        *results, found = (part if wanted.edits else self._compiled(part))(*arguments, wanted=wanted)
        return *results, {wanted.prefix + kind: value for kind, value in found.items()}

    def begin(
        self, ends: EndsWeights, ids: Integers, tokens: Tokens, wanted: Wanted = NOTHING
    ) -> tuple[tuple[Residual, Lent], Sequence[OwnEmbedding], Captured]:
        def zeros(spec: AttentionSpec) -> Array:  # a loop's carry has one shape throughout
            return jnp.zeros((ids.size, spec.num_kv_heads * self._mesh.size, spec.head_dim), self._dtype)

        x, embeddings, captured = self._on_devices(partial(_embed, wanted), *ends)(ids, tokens.positions)
        return (x, {str(spec): (zeros(spec), zeros(spec)) for spec in self._lent}), embeddings, captured

    def layer(
        self, tokens: Tokens, own: LayerInputs, carry: tuple[Residual, Lent], wanted: Wanted = NOTHING
    ) -> tuple[tuple[Residual, Lent], Captured]:
        specs = (WHOLE, BY_HEAD, WHOLE, WHOLE, WHOLE), (WHOLE, BY_HEAD, WHOLE)
        run = self._on_devices(partial(_layer, wanted), own.layer, own.factors, *specs)
        x, lent, captured = run(*carry, tokens, own.embedding, own.experts)
        return (x, lent), captured

    def logits(
        self, ends: EndsWeights, x: Residual, positions: Integers, wanted: Wanted = NOTHING
    ) -> tuple[Float[Array, "tokens vocab"], Captured]:
        return self._on_devices(partial(_logits, wanted), *ends)(x, positions)

    def scores(
        self,
        ends: EndsWeights,
        x: Residual,
        targets: Int[Array, "tokens"],
        temperature: Array,
        *permitted: Array,
    ) -> Float[Array, "tokens"]:
        """`permitted`, if it is given, is the sets of tokens and which is each target's."""
        return self._on_devices(_scores, *ends)(x, targets, temperature, *permitted)

    def _on_devices(
        self,
        function: Callable,
        part: object,
        factors: dict[str, Factors],
        given: Specs = WHOLE,
        results: Specs = WHOLE,
    ) -> Callable:
        """`partial(function, (part, deltas))`, which each device runs on its own slices of a copy of them."""
        deltas, types = {}, {}
        for key, site in sites(part).items() if factors else ():
            if rank := max(
                (factors[name].rank for name, _ in site.origin.sizes if name in factors), default=0
            ):
                deltas[key] = jax.tree.map(lambda x: x.astype(jnp.float32), site.fused(factors, rank, jnp))
                types[key] = site.delta_types(1, rank, self._mesh)
        leaves, structure = jax.tree.flatten((part, deltas))

        def run(leaves: list[Array], arrays: tuple[Array, ...]) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *arrays)

        if self._mesh.size == 1:
            return lambda *arrays: run(leaves, arrays)
        specs = (self._specs[jax.tree.structure(part)] + _specs(types), given)
        spread = jax.shard_map(run, mesh=self._mesh, in_specs=specs, out_specs=results, check_vma=False)
        return lambda *arrays: jax.jit(spread)(leaves, arrays)


def _embed(
    wanted: Wanted, weights: tuple[Ends, Deltas], ids: Integers, positions: Integers
) -> tuple[Residual, Sequence[OwnEmbedding], Captured]:
    ids, watch = ids.ravel(), Watch(wanted, positions)
    ends = adapted(*weights, jnp.zeros_like(ids))
    x = watch.on(ends, ends.embedding.rows.form.in_size).embed(ids, positions.ravel())
    return x, ends.own_embeddings(ids, x), watch.captured


def _layer(
    wanted: Wanted,
    weights: tuple[Layer, Deltas],
    x: Residual,
    lent: Lent,
    tokens: Tokens,
    embedding: OwnEmbedding | None,
    experts: Int[Array, "tokens k"] | None,
) -> tuple[Residual, Lent, Captured]:
    layer, watch = adapted(*weights, jnp.zeros(len(x), jnp.int32)), Watch(wanted, tokens.positions)
    own, cache = sites_of(layer, x.shape[1]) if wanted or experts is not None else {}, layer.cache
    if experts is not None:
        layer = hooked(
            layer, own, [EXPERTS], lambda _, __, chosen: jnp.where(experts == NOT_ROUTED, chosen, experts)
        )
    hooks = {kind: partial(watch, kind, own[kind].view) for kind in watch.kinds if not own[kind].path}
    ctx = DenseContext(
        tokens, embedding, lent[str(cache.spec)] if isinstance(cache, SharedKV) else None, hooks
    )
    x = hooked(layer, own, watch.kinds, watch)(ctx.hook("resid_pre", x), ctx)
    if str(cache) in lent and ctx.keys_values:
        lent = lent | {str(cache): ctx.keys_values}
    return x, lent, watch.captured


def _logits(
    wanted: Wanted, weights: tuple[Ends, Deltas], x: Residual, positions: Integers
) -> tuple[Float[Array, "tokens vocab"], Captured]:
    watch = Watch(wanted, positions)
    logits = watch.on(adapted(*weights, jnp.zeros(len(x), jnp.int32)), x.shape[1]).logits(x)
    return logits, watch.captured


def _scores(
    weights: tuple[Ends, Deltas],
    x: Residual,
    targets: Int[Array, "tokens"],
    temperature: Array,
    sets: Array | None = None,
    *permitted: Int[Array, "tokens"],
) -> Float[Array, "tokens"]:
    def score(
        x: Residual, targets: Int[Array, "tokens"], *permitted: Int[Array, "tokens"]
    ) -> Float[Array, "tokens"]:
        logits = adapted(*weights, jnp.zeros_like(targets)).logits(x) / temperature
        if sets is not None:
            logits = restricted(logits, sets[permitted[0]])
        return jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)

    return in_pieces(score, _LOGITS_AT_ONCE, x, targets, *permitted)


def _specs(part: object) -> list:
    return [leaf.sharding.spec for leaf in jax.tree.leaves(part)]
