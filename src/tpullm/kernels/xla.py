"""Paged attention in plain XLA operations, for CPUs and GPUs.

The host cuts a step into spans. The device cuts those into tiles of a few fixed shapes, and loops over
as many tiles as there are, folding each into a running softmax. So the work follows the live tokens, and
one program serves every mix of rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging, to_stored
from tpullm.kernels.spans import Span, spans_of
from tpullm.ragged import Ragged, padded

Cache = Shaped[Array, "kv_heads 2 blocks block_size head_dim"]


class Tile(NamedTuple):
    queries: int
    keys: int
    batch: int
    """How many tiles are computed together."""
    serves: int
    """It takes the spans with up to this many queries that no smaller tile took."""


class Softmax(NamedTuple):
    """The running state. It has one token more than the step, where padding goes."""

    peak: Float[Array, "tokens+1 kv_heads group"]
    total: Float[Array, "tokens+1 kv_heads group"]
    weighted: Float[Array, "tokens+1 kv_heads group head_dim"]


@dataclass(frozen=True)
class XlaAttention:
    head_axis = 0

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        # Held as integers: on a CPU, JAX 0.10 converts a whole bfloat16 array to scatter into it.
        bits = jnp.dtype(f"uint{8 * paging.dtype.itemsize}")
        return jax.ShapeDtypeStruct(
            (spec.num_kv_heads, 2, paging.num_blocks, paging.block_size, spec.head_dim), bits
        )

    def tiles(self, num_tokens: int) -> list[Tile]:
        """Batches of about 2,000 keys keep two cores busy and stay in their caches."""
        tiles = [Tile(1, 128, min(16, num_tokens if num_tokens <= 2 else 2 * num_tokens), 1)]
        tiles.append(Tile(min(8, num_tokens), 128, min(8, num_tokens), 32))
        if num_tokens > 32:
            tiles.append(Tile(min(128, num_tokens), 256, 1, num_tokens))
        return tiles

    def prepare(
        self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        tiles = self.tiles(num_tokens)
        # Rows alone always fit. Deeply nested prefixes might not, and are then read row by row.
        sizes = [
            2 * min(paging.max_rows, num_tokens) + num_tokens // tile.queries * (tile.queries > 1)
            for tile in tiles
        ]
        for share in (True, False):
            work = _work_lists(
                spans_of(ragged, spec, paging.block_size, share), tiles, ragged, spec, paging, num_tokens
            )
            if all(len(table) <= size for table, size in zip(work, sizes, strict=True)):
                break
        return (
            padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
            padded(ragged.positions, num_tokens + 1),
            padded(ragged.block_tables, min(paging.max_rows, num_tokens), paging.max_blocks_per_row),
            *(padded(table, size) for table, size in zip(work, sizes, strict=True)),
        )

    def attend(
        self,
        cache: Cache,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Cache]:
        slots, positions, tables, *work = metadata
        new = jnp.stack(
            [to_stored(k, paging.dtype, params.k_scale), to_stored(v, paging.dtype, params.v_scale)], 2
        )
        cache = _write(cache, jax.lax.bitcast_convert_type(new, cache.dtype), slots)

        shape = (len(q) + 1, spec.num_kv_heads, spec.group)
        state = Softmax(jnp.full(shape, -1e30), jnp.zeros(shape), jnp.zeros((*shape, spec.head_dim)))
        if params.sinks is not None:
            sinks = params.sinks.astype(jnp.float32).reshape(shape[1:])
            state = Softmax(jnp.broadcast_to(sinks, shape), jnp.ones(shape), state.weighted)
        scale = spec.scale if params.k_scale is None else spec.scale * params.k_scale
        step = _Step(cache, q.reshape(len(q), *shape[1:], -1), positions, tables, scale, spec, paging)
        for tile, table in zip(self.tiles(len(q)), work, strict=True):
            state = step.fold_all(state, tile, table)
        out = state.weighted[:-1] / state.total[:-1, ..., None]
        if params.v_scale is not None:
            out *= params.v_scale
        return out.reshape(q.shape).astype(q.dtype), cache


def _pages(tile: Tile, paging: Paging) -> int:
    return min(max(1, tile.keys // paging.block_size), paging.max_blocks_per_row)


def _work_lists(
    spans: list[Span], tiles: list[Tile], ragged: Ragged, spec: AttentionSpec, paging: Paging, num_tokens: int
) -> list[Int32[np.ndarray, "spans 4+queries"]]:
    """For each tile shape, its spans: the tiles up to and including it, row, start, stop and queries."""
    entries: list[list[list[int]]] = [[] for _ in tiles]
    for span, row, start, stop in spans:
        kind = next(i for i, tile in enumerate(tiles) if len(span) <= tile.serves)
        width = tiles[kind].queries
        for at in range(0, len(span), width):
            part = span[at : at + width]
            entries[kind].append(
                [0, row, start, stop, *part, *[part[0] - num_tokens - 1] * (width - len(part))]
            )
    tables = []
    for tile, rows in zip(tiles, entries, strict=True):
        table = np.array(rows, np.int32).reshape(-1, 4 + tile.queries)
        queries = table[:, 4:]
        positions = ragged.positions[queries % (num_tokens + 1)]
        table[:, 2] = np.maximum(table[:, 2], spec.first_visible(positions.min(axis=1)))
        table[:, 3] = np.minimum(table[:, 3], positions.max(axis=1) + 1)
        queries[queries < 0] = num_tokens
        num_blocks = (table[:, 3] - 1) // paging.block_size + 1 - table[:, 2] // paging.block_size
        table[:, 0] = np.cumsum(-(-num_blocks // _pages(tile, paging)))
        tables.append(table)
    return tables


def _write(
    cache: Cache, new: Shaped[Array, "tokens kv_heads 2 head_dim"], slots: Int[Array, "tokens"]
) -> Cache:
    planes, num_slots = cache.shape[0] * 2, cache.shape[2] * cache.shape[3]
    lines = jnp.where(slots < num_slots, slots, planes * num_slots)[:, None] + jnp.arange(planes) * num_slots
    flat = cache.reshape(-1, cache.shape[-1])
    return flat.at[lines.ravel()].set(new.reshape(lines.size, -1), mode="drop").reshape(cache.shape)


@dataclass(frozen=True)
class _Step:
    cache: Cache
    q: Float[Array, "tokens kv_heads group head_dim"]
    positions: Int[Array, "tokens+1"]
    tables: Int[Array, "rows blocks"]
    scale: float | Float[Array, ""]
    spec: AttentionSpec
    paging: Paging

    def fold_all(self, state: Softmax, tile: Tile, table: Int[Array, "spans 4+queries"]) -> Softmax:
        ends = table[:, 0]
        count, pages, size = ends.max(), _pages(tile, self.paging), self.paging.block_size

        def fold_batch(batch: Int[Array, ""], state: Softmax) -> Softmax:
            index = batch * tile.batch + jnp.arange(tile.batch)
            behind = (ends > 0) & (ends <= index[:, None])
            span = table.at[behind.sum(axis=1)].get(mode="clip")
            row, start, stop = span[:, 1], span[:, 2], jnp.where(index < count, span[:, 3], 0)
            first_block = start // size + (index - jnp.where(behind, ends, 0).max(axis=1)) * pages
            blocks = self.tables.at[row[:, None], first_block[:, None] + jnp.arange(pages)].get(mode="clip")
            at = first_block[:, None] * size + jnp.arange(pages * size)
            return self._fold(state, span[:, 4:], blocks, at, (start[:, None] <= at) & (at < stop[:, None]))

        return jax.lax.fori_loop(0, -(-count // tile.batch), fold_batch, state)

    def _fold(
        self,
        state: Softmax,
        queries: Int[Array, "batch queries"],
        blocks: Int[Array, "batch pages"],
        at: Int[Array, "batch keys"],
        live: Shaped[Array, "batch keys"],
    ) -> Softmax:
        spec = self.spec
        precision = jax.lax.Precision.HIGHEST if self.q.dtype == jnp.float32 else None
        keys, values = self._read(0, blocks), self._read(1, blocks)
        values = jnp.where(live[:, :, None], values, 0)  # zero times NaN is NaN
        q = self.q.at[queries].get(mode="clip")
        scores = jnp.einsum(
            "bqhgd,hbkd->hbqgk", q, keys, precision=precision, preferred_element_type=jnp.float32
        )
        position = self.positions[queries][:, :, None]
        visible = live[:, None] & (at[:, None] <= position) & (at[:, None] >= spec.first_visible(position))
        scores = jnp.where(visible[:, :, None], spec.capped(scores * self.scale), -jnp.inf)

        # A batch may hold several tiles of one query, so peaks and sums are gathered by scattering.
        peak = state.peak.at[queries].max(jnp.moveaxis(scores.max(axis=-1), 0, 2))
        weights = jnp.exp(scores - jnp.moveaxis(peak[queries], 2, 0)[..., None])
        mixed = jnp.einsum(
            "hbqgk,hbkd->bqhgd",
            weights.astype(q.dtype),
            values,
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        fade = jnp.exp(state.peak[queries] - peak[queries])
        total = state.total.at[queries].set(state.total[queries] * fade)
        weighted = state.weighted.at[queries].set(state.weighted[queries] * fade[..., None])
        return Softmax(
            peak,
            total.at[queries].add(jnp.moveaxis(weights.sum(axis=-1), 0, 2)),
            weighted.at[queries].add(mixed),
        )

    def _read(
        self, plane: int, blocks: Int[Array, "batch pages"]
    ) -> Float[Array, "kv_heads batch keys head_dim"]:
        heads, _, num_blocks, size, head_dim = self.cache.shape
        pages = (2 * jnp.arange(heads)[:, None, None] + plane) * num_blocks + blocks
        bits = self.cache.reshape(-1, size, head_dim).at[pages].get(mode="promise_in_bounds")
        stored = jax.lax.bitcast_convert_type(bits, self.paging.dtype)
        return stored.astype(self.q.dtype).reshape(heads, len(blocks), -1, head_dim)
