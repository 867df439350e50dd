"""Attention over a padded batch, with no cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.layers.rope import Heads
from tpullm.training.loops import in_pieces

_QUERIES_AT_ONCE = 256


def dense_attention(
    spec: AttentionSpec,
    positions: Int[Array, "batch length"],
    real: Bool[Array, "batch length"],
    q: Heads,
    k: Heads,
    v: Heads,
    params: AttentionParams,
) -> Heads:
    """Tokens come a sequence after another. Keys and values are never rounded as an fp8 cache would."""
    batch, length = positions.shape
    keys, values = (x.reshape(batch, length, *x.shape[1:]).astype(jnp.float32) for x in (k, v))
    precision = jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None

    def attend(queries: Float[Array, "some batch kv_heads group dim"], at: Int[Array, "some batch"]) -> Array:
        at = at.T[:, :, None]
        visible = real[:, None] & (spec.first_visible(at) <= positions[:, None]) & (positions[:, None] <= at)
        scores = jnp.einsum("qbhgd,bkhd->bhgqk", queries.astype(jnp.float32), keys, precision=precision)
        # Not -inf: padding may see nothing, and its NaN would reach the gradients.
        scores = jnp.where(visible[:, None, None], spec.capped(scores * spec.scale), -1e30)
        if params.sinks is not None:
            sinks = jnp.broadcast_to(params.sinks.reshape(-1, spec.group, 1, 1), (*scores.shape[:-1], 1))
            scores = jnp.concatenate([scores, sinks], axis=-1)
        weights = jax.nn.softmax(scores)[..., :length]
        return jnp.einsum("bhgqk,bkhd->qbhgd", weights, values, precision=precision)

    queries = q.reshape(batch, length, spec.num_kv_heads, spec.group, -1).swapaxes(0, 1)
    mixed = in_pieces(attend, _QUERIES_AT_ONCE, queries, positions.T)
    return mixed.swapaxes(0, 1).reshape(q.shape).astype(q.dtype)
