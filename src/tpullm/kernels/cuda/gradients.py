"""The backend that trains on an NVIDIA card. Attention is csrc/dense_attention.cu, and the rest is XLA's."""

import math
from dataclasses import dataclass
from enum import IntEnum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from tpullm.kernels.backend import Backend, Heads
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.cuda.attention import FRAGMENT, table_pitch
from tpullm.kernels.cuda.launch import WARP, Launcher, floats
from tpullm.kernels.derivatives import with_gradient
from tpullm.kernels.operands import Texts
from tpullm.kernels.xla import dense

Values = Float[Array, "tokens _ value_dim"]
Places = Int32[Array, "batch length 4"]
"""Each token's last visible column, its first visible position, its position and its end."""
_TILE = 64
_MOST_DIMS = 128
"""More of a result's dimensions would not fit in registers, and are shared out between thread blocks."""


class _Pass(IntEnum):
    FORWARD = 0
    BY_QUERIES = 1
    BY_KEYS = 2


@dataclass(frozen=True, kw_only=True)
class CudaGradients(Backend):
    launch: Launcher
    rounds_activations: bool = False

    def dense_attention(
        self,
        q: Heads,
        k: Heads,
        v: Values,
        params: AttentionParams,
        spec: AttentionSpec,
        texts: Texts,
        hooks: dense.SoftmaxHooks | None = None,
    ) -> Values:
        # Hooks want the scores that the kernel never holds.
        if hooks or q.dtype != jnp.bfloat16 or not self._stages(q.shape[2], v.shape[2]):
            return dense.dense_attention(q, k, v, params, spec, texts, hooks)

        def forward(q: Array, k: Array, v: Array, sinks: Array | None, places: Places) -> Array:
            return self._run(_Pass.FORWARD, spec, (q, None), (k, v), places, None, sinks)[1]

        def backward(
            by_out: Array, q: Array, k: Array, v: Array, sinks: Array | None, places: Places
        ) -> list[Array | None]:
            _, out, log_totals = self._run(_Pass.FORWARD, spec, (q, None), (k, v), places, None, sinks)
            mean_slopes = (out.astype(jnp.float32) * by_out).sum(axis=2)
            summaries = jnp.pad(jnp.stack([log_totals, mean_slopes], axis=2), ((0, 0), (0, 0), (0, 2)))
            by_q, _, _ = self._run(_Pass.BY_QUERIES, spec, (q, by_out), (k, v), places, summaries)
            by_k, by_v, _ = self._run(_Pass.BY_KEYS, spec, (k, v), (q, by_out), places, summaries)
            if sinks is None:
                return [by_q, by_k, by_v, None, None]
            # A query that sees nothing gives the sink all its weight, and has no slope.
            weights = jnp.exp(sinks - log_totals * math.log(2))
            return [by_q, by_k, by_v, -(weights * mean_slopes).sum(axis=0), None]

        def xla(q: Array, k: Array, v: Array, sinks: Array | None, places: Places) -> Array:
            last_visible, _, positions, ends = jnp.unstack(places, axis=2)
            texts = Texts(positions, positions, ends, last_visible, None)  # attention reads no parents
            return dense.dense_attention(q, k, v, AttentionParams(sinks), spec, texts)

        positions = jnp.asarray(texts.positions)
        places = jnp.stack([texts.last_visible, spec.first_visible(positions), positions, texts.ends], axis=2)
        sinks = None if params.sinks is None else params.sinks.astype(jnp.float32)
        arrays = q, k.astype(q.dtype), v.astype(q.dtype), sinks, places.astype(jnp.int32)
        return with_gradient(forward, backward, xla, *arrays)

    def _stages(self, head_dim: int, value_dim: int) -> int:
        """Count the other side's tiles that fit in shared memory. It is 0 if the kernel cannot run."""
        card = self.launch.card
        if head_dim % FRAGMENT or value_dim % FRAGMENT or not card.has_bfloat16:
            return 0
        return min(max(card.shared_bytes // _side_bytes(head_dim, value_dim) - 1, 0), 2)

    def _run(
        self,
        which: _Pass,
        spec: AttentionSpec,
        own: tuple[Heads, Values | None],
        other: tuple[Heads, Values],
        places: Places,
        summaries: Float32[Array, "tokens heads 4"] | None,
        sinks: Float32[Array, "heads"] | None = None,
    ) -> tuple[Array, Array, Array]:
        """Return the results that are shaped like own vectors and like own loads, and the logs of the totals.

        Those that the pass does not compute are a single number.
        """
        (tokens, own_heads, head_dim), value_dim = own[0].shape, other[1].shape[2]
        (batch, length, _), dtype = places.shape, own[0].dtype
        widest = value_dim if which == _Pass.FORWARD else max(head_dim, value_dim)
        dim_tiles, stages = -(-widest // _MOST_DIMS), self._stages(head_dim, value_dim)
        may_see = _may_see(places)
        inputs = {
            "own_vectors": own[0],
            "own_loads": own[1],
            "other_vectors": other[0],
            "other_loads": other[1],
            "places": places,
            "meetings": _listed(may_see.swapaxes(1, 2) if which == _Pass.BY_KEYS else may_see),
            "summaries": summaries,
            "sinks": sinks,
        }
        vectors = () if which == _Pass.FORWARD else (tokens, own_heads, head_dim)
        loads = () if which == _Pass.BY_QUERIES else (tokens, own_heads, value_dim)
        results = {
            "vector_results": jax.ShapeDtypeStruct(vectors, dtype),
            "load_results": jax.ShapeDtypeStruct(loads, dtype),
            "log_totals": floats(tokens, own_heads) if which == _Pass.FORWARD else floats(),
        }
        constants = {
            "T": dtype,
            "PASS": int(which),
            "LENGTH": length,
            "KV_HEADS": spec.num_kv_heads,
            "GROUP": spec.group,
            "HEAD_DIM": head_dim,
            "VALUE_DIM": value_dim,
            "DIM_TILE": min(widest, _MOST_DIMS),
            "DIM_TILES": dim_tiles,
            "STAGES": stages,
            "SCALE": float(spec.scale),
            "SOFT_CAP": float(spec.soft_cap or 0),
        }
        vector_results, load_results, log_totals = self.launch(
            "dense_attention",
            inputs,
            results,
            constants,
            grid=[batch * dim_tiles * own_heads, may_see.shape[1]],
            threads=WARP * _TILE // FRAGMENT,
            shared_bytes=(1 + stages) * _side_bytes(head_dim, value_dim),
        )
        return vector_results, load_results, log_totals


def _side_bytes(head_dim: int, value_dim: int) -> int:
    return _TILE * (table_pitch(2 * head_dim) + table_pitch(2 * value_dim) + 2 * 16)


def _may_see(places: Places) -> Bool[Array, "batch query_tiles key_tiles"]:
    """Rule out the pairs of tiles in which no query can see any key, such as those of different texts."""
    batch, length, _ = places.shape
    tiles = jnp.pad(places, ((0, 0), (0, -length % _TILE), (0, 0)), "edge").reshape(batch, -1, _TILE, 4)
    last_visible, _, last_position, end = jnp.unstack(tiles.max(axis=2), axis=2)
    first_visible, starts = tiles[..., 1].min(axis=2), jnp.arange(0, length, _TILE)
    in_text = (starts <= last_visible[..., None]) & (starts[:, None] < end[:, None])
    return in_text & (first_visible[..., None] <= last_position[:, None])


def _listed(meets: Bool[Array, "batch tiles tiles"]) -> Int32[Array, "batch tiles 1+tiles"]:
    """Give each row's number of true entries, and then their places."""
    order = jnp.argsort(~meets, axis=2, stable=True)
    return jnp.concatenate([meets.sum(axis=2, keepdims=True), order], axis=2).astype(jnp.int32)
