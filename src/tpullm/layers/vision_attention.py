"""Attention in which every patch sees every other, in memory that is linear in the patches."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tpullm.kernels.xla.attention import Softmax
from tpullm.kernels.xla.matmul import dot
from tpullm.layers.rope import Heads

_TILE = 1024
"""No more than this many queries meet this many keys at once."""

Head = Float[Array, "patches head_dim"]


def attend_fully(q: Heads, k: Heads, v: Heads, count: Int[Array, ""] | None) -> Heads:
    """The queries come scaled. If `count` is given, the patches from there on are padding."""
    by_head = tuple(x.swapaxes(0, 1) for x in (q, k, v))
    return jax.lax.map(lambda qkv: _one_head(qkv[0], qkv[1], qkv[2], count), by_head).swapaxes(0, 1)


def _one_head(q: Head, k: Head, v: Head, count: Int[Array, ""] | None) -> Head:
    if len(q) <= _TILE:
        return _result(_tile(q, k, v, count), q)
    size, live = len(q), len(q) if count is None else count
    q, k, v = (jnp.pad(x, ((0, -size % _TILE), (0, 0))).reshape(-1, _TILE, x.shape[1]) for x in (q, k, v))
    tiles = -(-live // _TILE)

    def fill(i: Int[Array, ""], out: Array) -> Array:
        def fold(j: Int[Array, ""], state: Softmax) -> Softmax:
            return state.plus(_tile(q[i], k[j], v[j], live - j * _TILE))

        return out.at[i].set(_result(jax.lax.fori_loop(0, tiles, fold, Softmax.empty(*q.shape[1:])), q))

    return jax.lax.fori_loop(0, tiles, fill, jnp.zeros_like(q)).reshape(-1, q.shape[2])[:size]


def _tile(q: Head, k: Head, v: Head, count: Int[Array, ""] | None) -> Softmax:
    scores = dot(q, k)
    if count is not None:
        scores = jnp.where(jnp.arange(len(k)) < count, scores, -jnp.inf)
    peak = scores.max(axis=1, keepdims=True)
    weights = jnp.exp(scores - peak)
    return Softmax(peak, weights.sum(axis=1, keepdims=True), dot(weights.astype(q.dtype), v.T))


def _result(softmax: Softmax, like: Array) -> Head:
    return (softmax.weighted / softmax.total).astype(like.dtype)
