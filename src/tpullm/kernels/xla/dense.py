"""What runs with no cache: attention over a batch of texts or over an image's patches, and logprobs.

A batch's tokens come a row after another.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import Texts
from tpullm.kernels.xla.attention import Softmax
from tpullm.kernels.xla.matmul import dot
from tpullm.kernels.xla.products import einsum

Patches = Float[Array, "patches heads head_dim"]
Head = Float[Array, "patches head_dim"]

_QUERIES_AT_ONCE = 256
_TILE = 1024
"""No more than this many patches meet this many others at once."""


class SoftmaxHooks(NamedTuple):
    """They edit the input and the output of attention's softmax, for all pairs of tokens at once."""

    scores: Callable[[Array], Array]
    pattern: Callable[[Array], Array]


def attention_pattern(
    scores: Float[Array, "*queries keys"],
    visible: Bool[Array, "*#queries keys"],
    sinks: Float[Array, "*#queries 1"] | None,
    hooks: SoftmaxHooks | None,
) -> Float[Array, "*queries keys"]:
    """To a hook, a hidden key's score is -inf. It may hide more keys that way, but cannot show any."""
    length = scores.shape[-1]
    if hooks:
        scores = hooks.scores(jnp.where(visible, scores, -jnp.inf))
        visible = visible & (scores != -jnp.inf)
    # Not -inf: padding may see nothing, and its NaN would reach the gradients.
    scores = jnp.where(visible, scores, -1e30)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks, (*scores.shape[:-1], 1))], axis=-1)
    pattern = jnp.where(visible, jax.nn.softmax(scores)[..., :length], 0)
    return hooks.pattern(pattern) if hooks else pattern


def dense_attention(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    params: AttentionParams,
    spec: AttentionSpec,
    texts: Texts,
    hooks: SoftmaxHooks | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend within each text."""
    batch, length = texts.positions.shape
    columns = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
    keys, values = (x.reshape(batch, length, *x.shape[1:]) for x in (k, v))

    def attend(
        queries: Float[Array, "some batch kv_heads group dim"],
        places: Int[Array, "some batch 3"],
    ) -> Array:
        column, first_position, last_column = jnp.unstack(places.swapaxes(0, 1)[..., None], axis=2)
        in_text = (columns[:, None] <= last_column) & (column < texts.ends[:, None])
        visible = (in_text & (first_position <= texts.positions[:, None]))[:, None, None]
        scores = spec.capped(einsum("qbhgd,bkhd->bhgqk", queries, keys, q.dtype) * spec.scale)
        sinks = None if params.sinks is None else params.sinks.reshape(1, -1, spec.group, 1, 1)
        return einsum("bhgqk,bkhd->qbhgd", attention_pattern(scores, visible, sinks, hooks), values, q.dtype)

    queries = q.reshape(batch, length, spec.num_kv_heads, spec.group, -1).swapaxes(0, 1)
    first_visible = spec.first_visible(jnp.asarray(texts.positions))
    places = jnp.stack([columns, first_visible, texts.last_visible], axis=2)
    out = in_pieces(attend, length if hooks else _QUERIES_AT_ONCE, queries, places.swapaxes(0, 1))
    return out.swapaxes(0, 1).reshape(*q.shape[:2], -1).astype(q.dtype)


def full_attention(q: Patches, k: Patches, v: Patches, count: Int[Array, ""] | None) -> Patches:
    """Attend over all patches, in linear memory. Queries are scaled. Padding starts at `count`."""
    by_head = tuple(x.swapaxes(0, 1) for x in (q, k, v))
    return jax.lax.map(lambda qkv: _one_head(qkv[0], qkv[1], qkv[2], count), by_head).swapaxes(0, 1)


def _one_head(q: Head, k: Head, v: Head, count: Int[Array, ""] | None) -> Head:
    if len(q) <= _TILE:
        return _tile(q, k, v, count).result().astype(q.dtype)
    size = len(q)
    live = size if count is None else count
    q, k, v = (jnp.pad(x, ((0, -size % _TILE), (0, 0))).reshape(-1, _TILE, x.shape[1]) for x in (q, k, v))
    tiles = -(-live // _TILE)

    def fill(i: Int[Array, ""], out: Array) -> Array:
        def fold(j: Int[Array, ""], state: Softmax) -> Softmax:
            return state.plus(_tile(q[i], k[j], v[j], live - j * _TILE))

        softmax = jax.lax.fori_loop(0, tiles, fold, Softmax.empty(*q.shape[1:]))
        return out.at[i].set(softmax.result().astype(q.dtype))

    return jax.lax.fori_loop(0, tiles, fill, jnp.zeros_like(q)).reshape(-1, q.shape[2])[:size]


def _tile(q: Head, k: Head, v: Head, count: Int[Array, ""] | None) -> Softmax:
    scores = dot(q, k)
    if count is not None:
        scores = jnp.where(jnp.arange(len(k)) < count, scores, -jnp.inf)
    peak = scores.max(axis=1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=1, keepdims=True)
    return Softmax(peak, total, dot(weights.astype(q.dtype), v.T))


def token_logprobs(
    logits: Float[Array, "rows vocab"], rows: Int[Array, "tokens"], token_ids: Int[Array, "tokens"]
) -> Float[Array, "tokens"]:
    """Return each token's logprob under its row of logits."""
    return logits[rows, token_ids] - jax.nn.logsumexp(logits, axis=1)[rows]


def in_pieces(function: Callable[..., Array], most: int, *arrays: Array) -> Array:
    """Call a rowwise function on at most `most` rows at a time. A gradient recomputes each piece."""
    rows = len(arrays[0])
    count = -(-rows // most)
    if count == 1:
        return function(*arrays)
    size = -(-rows // count)
    padded = [jnp.pad(x, [(0, count * size - rows)] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
    pieces = [x.reshape(count, size, *x.shape[1:]) for x in padded]
    results = jax.lax.map(lambda piece: jax.checkpoint(function, prevent_cse=False)(*piece), pieces)
    return results.reshape(count * size, *results.shape[2:])[:rows]
