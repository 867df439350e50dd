"""The context of a padded batch, with no cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tpullm.boundary.sites import PATTERN
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.delta_rule import CHUNK, chunk
from tpullm.kernels.recurrent import (
    DeltaParams,
    DeltaSpec,
    Operands,
    Outputs,
    Projected,
    Rates,
    gated,
    on_every_head,
)
from tpullm.layers.context import Context, KeysValues, OwnEmbedding
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.training.loops import in_pieces

_QUERIES_AT_ONCE = 256


@dataclass
class DenseContext(Context):
    """Tokens come a sequence after another. Keys and values are never rounded as an fp8 cache would."""

    positions: Int[Array, "batch length"]
    real: Bool[Array, "batch length"]
    own_embedding: OwnEmbedding | None = None
    keys_values: KeysValues | None = None
    hooks: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)

    def hook(self, site: str, x: Float[Array, "tokens *rest"]) -> Float[Array, "tokens *rest"]:
        return self.hooks[site](x) if site in self.hooks else x

    def rotation(self, rope: Positional) -> Rotation:
        return rope(self.positions.ravel())

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Heads, params: AttentionParams) -> Heads:
        (batch, length), self.keys_values = self.positions.shape, (k, v)
        keys, values = (x.reshape(batch, length, *x.shape[1:]).astype(jnp.float32) for x in (k, v))
        einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None)

        def some(
            queries: Float[Array, "some batch kv_heads group dim"], at: Int[Array, "some batch"]
        ) -> Array:
            at, seen = at.T[:, :, None], self.positions[:, None]
            visible = self.real[:, None] & (cache.first_visible(at) <= seen) & (seen <= at)
            scores = einsum("qbhgd,bkhd->bhgqk", queries.astype(jnp.float32), keys)
            # Not -inf: padding may see nothing, and its NaN would reach the gradients.
            scores = jnp.where(visible[:, None, None], cache.capped(scores * cache.scale), -1e30)
            if params.sinks is not None:
                sinks = jnp.broadcast_to(params.sinks.reshape(-1, cache.group, 1, 1), (*scores.shape[:-1], 1))
                scores = jnp.concatenate([scores, sinks], axis=-1)
            return einsum(
                "bhgqk,bkhd->qbhgd", self.hook(PATTERN, jax.nn.softmax(scores)[..., :length]), values
            )

        queries = q.reshape(batch, length, cache.num_kv_heads, cache.group, -1).swapaxes(0, 1)
        mixed = in_pieces(
            some, length if PATTERN in self.hooks else _QUERIES_AT_ONCE, queries, self.positions.T
        )
        return mixed.swapaxes(0, 1).reshape(*q.shape[:2], -1).astype(q.dtype)

    def recur(self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams) -> Outputs:
        batch, length = self.positions.shape
        size = min(CHUNK, length)

        def sequence(projected: Projected, rates: Rates, real: Bool[Array, "length"]) -> Outputs:
            order = jnp.argsort(~real, stable=True)  # padding goes last, where no real token sees it
            x = jnp.pad(projected[order, :, : cache.channels], ((cache.width - 1, 0), (0, 0), (0, 0)))
            terms = [params.taps[:, i] * x[i : i + length] for i in range(cache.width)]
            operands = Operands.of(sum(terms[1:], terms[0]), rates[order], params, cache)
            tokens = jnp.arange(length + -length % size).reshape(-1, size)
            chunks = jax.vmap(operands.taken)(tokens, tokens < real.sum())
            nothing = jnp.zeros(cache.state_types(1).memories.shape[1:], jnp.float32)
            _, out = jax.lax.scan(jax.checkpoint(partial(on_every_head, chunk)), nothing, chunks)
            return out.reshape(-1, *out.shape[2:])[jnp.argsort(order)]

        by_sequence = [x.reshape(batch, length, *x.shape[1:]) for x in (projected, rates)]
        out = jax.vmap(sequence)(by_sequence[0], by_sequence[1], self.real)
        return gated(out.reshape(-1, *out.shape[2:]), projected, params, cache)
