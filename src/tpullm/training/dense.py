"""The context of a padded or packed batch, with no cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tpullm.batch.sites import PATTERN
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
from tpullm.layers.context import Context, KeysValues, OwnEmbedding, Values
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.training.loops import in_pieces
from tpullm.training.tokens import Tokens

_QUERIES_AT_ONCE = 256
_FORGET_ALL = -1e4
"""The log of a decay that leaves exactly nothing. It is finite, because it is multiplied by zeros."""


@dataclass
class DenseContext(Context):
    """Tokens come a row after another. Keys and values are never rounded as an fp8 cache would."""

    tokens: Tokens
    own_embedding: OwnEmbedding | None = None
    keys_values: KeysValues | None = None
    hooks: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)

    def hook(self, site: str, x: Float[Array, "tokens *rest"]) -> Float[Array, "tokens *rest"]:
        return self.hooks[site](x) if site in self.hooks else x

    def rotation(self, rope: Positional) -> Rotation:
        return rope(self.tokens.positions.ravel())

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams) -> Values:
        positions, real, texts = self.tokens
        (batch, length), self.keys_values = positions.shape, (k, v)
        keys, values = (x.reshape(batch, length, *x.shape[1:]).astype(jnp.float32) for x in (k, v))
        einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None)

        def some(
            queries: Float[Array, "some batch kv_heads group dim"],
            at: Int[Array, "some batch"],
            text: Int[Array, "some batch"],
        ) -> Array:
            at, seen = at.T[:, :, None], positions[:, None]
            same_text = real[:, None] & (texts[:, None] == text.T[:, :, None])
            visible = same_text & (cache.first_visible(at) <= seen) & (seen <= at)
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
        at_once = length if PATTERN in self.hooks else _QUERIES_AT_ONCE
        mixed = in_pieces(some, at_once, queries, positions.T, texts.T)
        return mixed.swapaxes(0, 1).reshape(*q.shape[:2], -1).astype(q.dtype)

    def recur(self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams) -> Outputs:
        batch, length = self.tokens.positions.shape
        size = min(CHUNK, length)

        def row(
            projected: Projected, rates: Rates, positions: Int[Array, "length"], real: Bool[Array, "length"]
        ) -> Outputs:
            order = jnp.argsort(~real, stable=True)  # padding goes last, where no real token sees it
            back, positions = cache.width - 1, positions[order, None, None]
            x = jnp.pad(projected[order, :, : cache.channels], ((back, 0), (0, 0), (0, 0)))
            # The convolution stops at the start of each text, and the memory is emptied there.
            terms = [
                params.taps[:, i] * jnp.where(positions >= back - i, x[i : i + length], 0)
                for i in range(cache.width)
            ]
            operands = Operands.of(sum(terms[1:], terms[0]), rates[order], params, cache)
            log_decay = jnp.where(positions[..., None] == 0, _FORGET_ALL, operands.log_decay)
            operands = operands._replace(log_decay=log_decay)
            tokens = jnp.arange(length + -length % size).reshape(-1, size)
            chunks = jax.vmap(operands.taken)(tokens, tokens < real.sum())
            nothing = jnp.zeros(cache.state_types(1).memories.shape[1:], jnp.float32)
            _, out = jax.lax.scan(jax.checkpoint(partial(on_every_head, chunk)), nothing, chunks)
            return out.reshape(-1, *out.shape[2:])[jnp.argsort(order)]

        by_row = [x.reshape(batch, length, *x.shape[1:]) for x in (projected, rates)]
        out = jax.vmap(row)(by_row[0], by_row[1], self.tokens.positions, self.tokens.real)
        return gated(out.reshape(-1, *out.shape[2:]), projected, params, cache)
