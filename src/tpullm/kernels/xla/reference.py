"""The plain back end: every token gathers its whole sequence. Slow, and easy to believe."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.batch.inputs import Ragged, padded
from tpullm.kernels.contract import (
    EXTENSIONS,
    AttentionParams,
    AttentionSpec,
    ByEntry,
    EntryIndex,
    HostArrays,
    Paging,
    to_stored,
)
from tpullm.kernels.tables import padded_tables


@dataclass(frozen=True)
class ReferenceAttention:
    head_axis = 2
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        shape = (spec.stored_parts, paging.num_blocks * paging.block_size, spec.num_kv_heads, spec.head_dim)
        return jax.ShapeDtypeStruct(shape, paging.dtype)

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        return jnp.arange(spec.stored_parts), slots[..., None], heads[..., None]

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        rows = np.repeat(np.arange(ragged.num_rows, dtype=np.int32), np.diff(ragged.query_starts))
        return (
            padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
            padded(ragged.first_visible(spec), num_tokens),
            padded(ragged.last_visible, num_tokens),
            padded(rows, num_tokens),
            padded_tables(ragged, paging, paging.max_rows, paging.max_blocks_per_row),
        )

    def attend(
        self,
        cache: Float[Array, "parts slots kv_heads head_dim"],
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "parts slots kv_heads head_dim"]]:
        slots, first, last, rows, tables = metadata
        cache = cache.at[0, slots].set(to_stored(k, paging.dtype, params.k_scale), mode="drop")
        if not spec.latent:
            cache = cache.at[1, slots].set(to_stored(v, paging.dtype, params.v_scale), mode="drop")
        positions = jnp.arange(paging.max_blocks_per_row * paging.block_size)
        blocks, offsets = jnp.divmod(positions, paging.block_size)

        def one_token(i: Int[Array, ""]) -> Float[Array, "heads value_dim"]:
            visible = (first[i] <= positions) & (positions <= last[i])
            context = cache[:, tables[rows[i], blocks] * paging.block_size + offsets]
            context = jnp.where(visible[:, None, None], context.astype(jnp.float32), 0)
            context = jnp.repeat(context, spec.group, axis=2)
            keys, values = context[0], context[-1, ..., : spec.value_dim]
            keys *= 1 if params.k_scale is None else params.k_scale
            values *= 1 if params.v_scale is None else params.v_scale
            scores = spec.capped((q[i].astype(jnp.float32) * keys).sum(-1) * spec.scale)
            scores = jnp.where(visible[:, None], scores, -jnp.inf)
            if params.sinks is not None:
                scores = jnp.concatenate([scores, params.sinks[None]])
            return (jax.nn.softmax(scores, axis=0)[: len(positions), :, None] * values).sum(0)

        num_live = (slots < cache.shape[1]).sum()
        out = jnp.zeros((*q.shape[:2], spec.value_dim))
        out = jax.lax.fori_loop(0, num_live, lambda i, out: out.at[i].set(one_token(i)), out)
        return out.astype(q.dtype), cache
