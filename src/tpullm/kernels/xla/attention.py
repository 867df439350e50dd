"""Paged attention in plain XLA operations, for CPUs and GPUs.

The host cuts a step into spans. The device cuts those into tiles of a few fixed shapes, and loops over
as many tiles as there are, folding each into a running softmax. So the work follows the live tokens, and
one program serves every mix of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

from tpullm.batch.ragged import Ragged, padded
from tpullm.kernels.contract import EXTENSIONS, AttentionParams, AttentionSpec, Paging, to_stored
from tpullm.kernels.xla.spans import Span, spans_of

Cache = Shaped[Array, "kv_heads parts blocks block_size head_dim"]
Positions = Int32[np.ndarray, "tokens"]
_FLOOR = -1e30  # the peak of no scores; -inf would make NaN


class Tile(NamedTuple):
    queries: int
    keys: int
    batch: int
    """How many tiles are computed together."""
    serves: int
    """It takes the spans with up to this many queries that no smaller tile took."""


class Softmax(NamedTuple):
    """A softmax over some of a query's keys, not yet divided by its total."""

    peak: Float[Array, "*queries 1"]
    total: Float[Array, "*queries 1"]
    weighted: Float[Array, "*queries value_dim"]

    @classmethod
    def empty(cls, *shape: int) -> "Softmax":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(column + _FLOOR, column, jnp.zeros(shape, jnp.float32))

    def plus(self, other: "Softmax") -> "Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        scale, other_scale = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Softmax(
            peak,
            self.total * scale + other.total * other_scale,
            self.weighted * scale + other.weighted * other_scale,
        )

    def plus_at(self, tokens: Int[Array, "n"], other: "Softmax") -> "Softmax":
        """Add each part to its token. A token may come several times, and padding is out of range."""
        peak = self.peak.at[tokens].max(other.peak, mode="drop")
        scale, other_scale = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak[tokens])
        return Softmax(
            peak,
            (self.total * scale).at[tokens].add(other.total * other_scale, mode="drop"),
            (self.weighted * scale).at[tokens].add(other.weighted * other_scale, mode="drop"),
        )


@dataclass(frozen=True)
class XlaAttention:
    head_axis = 0
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        # Held as integers: on a CPU, JAX 0.10 converts a whole bfloat16 array to scatter into it.
        bits = jnp.dtype(f"uint{8 * paging.dtype.itemsize}")
        return jax.ShapeDtypeStruct(
            (spec.num_kv_heads, spec.stored_parts, paging.num_blocks, paging.block_size, spec.head_dim), bits
        )

    def tiles(self, num_tokens: int) -> list[Tile]:
        """Batches of about 2,000 keys keep two cores busy and stay in their caches."""
        if num_tokens <= 4:
            return [Tile(1, 256, 1, num_tokens) if num_tokens <= 2 else Tile(1, 128, 16, num_tokens)]
        tiles = [Tile(1, 64, 32, 1), Tile(8, 128, min(8, num_tokens // 4), 32)]
        if num_tokens > 32:
            tiles.append(Tile(min(256, num_tokens), 256, 1, num_tokens))
        return tiles

    def prepare(
        self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        tiles, first = self.tiles(num_tokens), ragged.first_visible(spec)
        # Rows alone always fit. Deeply nested prefixes might not, and are then read row by row.
        sizes = [
            2 * min(paging.max_rows, num_tokens)
            + min(num_tokens // tile.queries, tile.serves * paging.max_rows)
            for tile in tiles
        ]
        for share in (True, False):
            spans = spans_of(ragged, spec, paging.block_size, share)
            work = _work_lists(spans, tiles, first, ragged.last_visible, paging, num_tokens)
            if all(len(table) <= size for table, size in zip(work, sizes, strict=True)):
                break
        return *_layout(ragged, first, num_tokens, paging), *map(padded, work, sizes)

    def attend(
        self,
        cache: Cache,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Cache]:
        slots, first, last, tables, *work = metadata
        parts = [to_stored(k, paging.dtype, params.k_scale), to_stored(v, paging.dtype, params.v_scale)]
        new = jnp.stack(parts[: spec.stored_parts], 2)
        cache = _write(cache, jax.lax.bitcast_convert_type(new, cache.dtype), slots)

        q = q.reshape(len(q), spec.num_kv_heads, spec.group, spec.head_dim)
        state = Softmax.empty(*q.shape[:-1], spec.value_dim)
        if params.sinks is not None:
            sinks = params.sinks.astype(jnp.float32).reshape(*q.shape[1:3], 1)
            state = Softmax(jnp.zeros_like(state.peak) + sinks, state.total + 1, state.weighted)
        scale = spec.scale if params.k_scale is None else spec.scale * params.k_scale
        step = _Step(cache, q, first, last, tables, scale, spec, paging)
        state = self._fold(step, state, work)
        out = state.weighted / state.total
        if params.v_scale is not None:
            out *= params.v_scale
        return out.reshape(len(q), -1, spec.value_dim).astype(q.dtype), cache

    def _fold(self, step: "_Step", state: Softmax, work: Sequence[Int[Array, "spans _"]]) -> Softmax:
        for tile, table in zip(self.tiles(len(step.q)), work, strict=True):
            state = (step.fold_spans if tile.batch == 1 else step.fold_batches)(state, tile, table)
        return state


@dataclass(frozen=True)
class TokenwiseAttention(XlaAttention):
    """Each token folds its own tiles in order, so its rounding owes nothing to the rest of the step."""

    def prepare(
        self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        rows = np.repeat(np.arange(ragged.num_rows), np.diff(ragged.query_starts))
        start, stop = ragged.first_visible(spec), ragged.last_visible + 1
        num_blocks = ragged.last_visible // paging.block_size + 1 - start // paging.block_size
        spans = np.column_stack([num_blocks, rows, start, stop, np.arange(len(rows))]).astype(np.int32)
        return *_layout(ragged, start, num_tokens, paging), padded(spans, num_tokens)

    def _fold(self, step: "_Step", state: Softmax, work: Sequence[Int[Array, "spans _"]]) -> Softmax:
        return step.fold_tokens(state, work[0], pages=max(1, 64 // step.paging.block_size))


def _layout(
    ragged: Ragged, first_visible: Positions, num_tokens: int, paging: Paging
) -> tuple[Int32[np.ndarray, "..."], ...]:
    return (
        padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
        padded(first_visible, num_tokens + 1),
        padded(ragged.last_visible, num_tokens + 1),
        padded(ragged.block_tables, min(paging.max_rows, num_tokens), paging.max_blocks_per_row),
    )


def _pages(tile: Tile, paging: Paging) -> int:
    return min(max(1, tile.keys // paging.block_size), paging.max_blocks_per_row)


def _work_lists(
    spans: list[Span], tiles: list[Tile], first: Positions, last: Positions, paging: Paging, num_tokens: int
) -> list[Int32[np.ndarray, "spans 4+queries"]]:
    """List each tile shape's spans. A line has the tiles so far, the row, start, stop and queries."""
    entries: list[list[list[int]]] = [[] for _ in tiles]
    for span, row, start, stop in spans:
        kind = next(i for i, tile in enumerate(tiles) if len(span) <= tile.serves)
        width = tiles[kind].queries
        for offset in range(0, len(span), width):
            part = span[offset : offset + width]
            padding = [part[0] - num_tokens - 1] * (width - len(part))  # negative, and the first by modulo
            entries[kind].append([0, row, start, stop, *part, *padding])
    tables = []
    for tile, rows in zip(tiles, entries, strict=True):
        table = np.array(rows, np.int32).reshape(-1, 4 + tile.queries)
        queries = table[:, 4:]
        tokens = queries % (num_tokens + 1)
        table[:, 2] = np.maximum(table[:, 2], first[tokens].min(axis=1))
        table[:, 3] = np.minimum(table[:, 3], last[tokens].max(axis=1) + 1)
        queries[queries < 0] = num_tokens
        num_blocks = (table[:, 3] - 1) // paging.block_size + 1 - table[:, 2] // paging.block_size
        table[:, 0] = np.cumsum(-(-num_blocks // _pages(tile, paging)))
        tables.append(table)
    return tables


def _write(
    cache: Cache, new: Shaped[Array, "tokens kv_heads parts head_dim"], slots: Int[Array, "tokens"]
) -> Cache:
    planes, num_slots = cache.shape[0] * cache.shape[1], cache.shape[2] * cache.shape[3]
    lines = jnp.where(slots < num_slots, slots, planes * num_slots)[:, None] + jnp.arange(planes) * num_slots
    flat = cache.reshape(-1, cache.shape[-1])
    return flat.at[lines.ravel()].set(new.reshape(lines.size, -1), mode="drop").reshape(cache.shape)


@dataclass(frozen=True)
class _Step:
    cache: Cache
    q: Float[Array, "tokens kv_heads group head_dim"]
    first_visible: Int[Array, "tokens+1"]
    last_visible: Int[Array, "tokens+1"]
    tables: Int[Array, "rows blocks_per_row"]
    scale: float | Float[Array, ""]
    spec: AttentionSpec
    paging: Paging

    def fold_batches(self, state: Softmax, tile: Tile, table: Int[Array, "spans 4+queries"]) -> Softmax:
        """Fold small tiles a batch at a time, whichever spans they belong to."""
        ends = table[:, 0]
        count, pages = ends.max(), _pages(tile, self.paging)

        def fold(batch: Int[Array, ""], state: Softmax) -> Softmax:
            index = batch * tile.batch + jnp.arange(tile.batch)
            behind = (ends > 0) & (ends <= index[:, None])
            spans = jnp.where(index[:, None] < count, table.at[behind.sum(axis=1)].get(mode="clip"), 0)
            within = index - jnp.where(behind, ends, 0).max(axis=1)
            return self._merged(state, spans, self._tiles(self._queries(spans), spans, within, pages))

        return jax.lax.fori_loop(0, -(-count // tile.batch), fold, state)

    def fold_spans(self, state: Softmax, tile: Tile, table: Int[Array, "spans 4+queries"]) -> Softmax:
        """Fold large tiles a span at a time."""
        counts, pages = jnp.diff(table[:, 0], prepend=0), _pages(tile, self.paging)

        def fold(index: Int[Array, ""], state: Softmax) -> Softmax:
            span = table[index][None]
            q = self._queries(span)
            part = jax.lax.fori_loop(
                0,
                counts[index],
                lambda i, part: part.plus(self._tiles(q, span, i[None], pages)),
                Softmax.empty(*q.shape[:-1], self.spec.value_dim),
            )
            return self._merged(state, span, part)

        return jax.lax.fori_loop(0, (table[:, 0] > 0).sum(), fold, state)

    def fold_tokens(self, state: Softmax, spans: Int[Array, "tokens 5"], pages: int) -> Softmax:
        """Fold a span for each token, all in step. A tile past a span's end changes no bit of its result."""
        q, (count, heads, group, _) = self._queries(spans), self.q.shape
        part = jax.lax.fori_loop(
            0,
            -(-spans[:, 0].max() // pages),
            lambda i, part: part.plus(self._tiles(q, spans, jnp.full(count, i), pages)),
            Softmax.empty(*q.shape[:-1], self.spec.value_dim),
        )
        return state.plus(Softmax(*(x.reshape(heads, count, group, -1).swapaxes(0, 1) for x in part)))

    def _queries(
        self, spans: Int[Array, "batch 4+queries"]
    ) -> Float[Array, "kv_heads*batch queries*group head_dim"]:
        # XLA's CPU compiler transposes the operands of any product but one of this plain form.
        q = jnp.moveaxis(self.q.at[spans[:, 4:]].get(mode="clip"), 2, 0)
        return q.reshape(len(q) * len(spans), -1, self.spec.head_dim)

    def _merged(self, state: Softmax, spans: Int[Array, "batch 4+queries"], part: Softmax) -> Softmax:
        tokens, (_, heads, group, _) = spans[:, 4:].ravel(), self.q.shape
        return state.plus_at(
            tokens, Softmax(*(x.reshape(heads, len(tokens), group, -1).swapaxes(0, 1) for x in part))
        )

    def _tiles(
        self,
        q: Float[Array, "kv_heads*batch queries*group head_dim"],
        spans: Int[Array, "batch 4+queries"],
        index: Int[Array, "batch"],
        pages: int,
    ) -> Softmax:
        """Attend over the `index`-th tile of each span."""
        spec, size = self.spec, self.paging.block_size
        row, start, stop = (spans[:, column, None] for column in (1, 2, 3))
        first_block = start // size + index[:, None] * pages
        blocks = self.tables.at[row, first_block + jnp.arange(pages)].get(mode="clip")
        positions, tokens = first_block * size + jnp.arange(pages * size), spans[:, 4:]
        low = jnp.maximum(start, self.first_visible[tokens].repeat(spec.group, axis=1))
        high = jnp.minimum(stop, self.last_visible[tokens].repeat(spec.group, axis=1) + 1)
        visible = (low[:, :, None] <= positions[:, None]) & (positions[:, None] < high[:, :, None])
        keys = self._read(0, blocks)
        values = keys[..., : spec.latent] if spec.latent else self._read(1, blocks)
        # Zero times NaN is NaN, so values are masked too.
        values = jnp.where(((start <= positions) & (positions < stop))[:, :, None], values, 0)
        keys, values = (x.reshape(len(q), -1, x.shape[-1]) for x in (keys, values))

        precision = jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
        scores = jax.lax.dot_general(q, keys, (((2,), (2,)), ((0,), (0,))), precision, jnp.float32)
        by_head = spec.capped(scores * self.scale).reshape(-1, *visible.shape)
        scores = jnp.where(visible, by_head, -jnp.inf).reshape(scores.shape)
        peak = jnp.maximum(scores.max(axis=-1, keepdims=True), _FLOOR)
        weights = jnp.exp(scores - peak)
        mixed = jax.lax.dot_general(
            weights.astype(q.dtype), values, (((2,), (1,)), ((0,), (0,))), precision, jnp.float32
        )
        return Softmax(peak, weights.sum(axis=-1, keepdims=True), mixed)

    def _read(
        self, plane: int, blocks: Int[Array, "batch pages"]
    ) -> Float[Array, "kv_heads batch keys head_dim"]:
        heads, parts, num_blocks, size, head_dim = self.cache.shape
        pages = (parts * jnp.arange(heads)[:, None, None] + plane) * num_blocks + blocks
        bits = self.cache.reshape(-1, size, head_dim).at[pages].get(mode="promise_in_bounds")
        stored = jax.lax.bitcast_convert_type(bits, self.paging.dtype)
        return stored.astype(self.q.dtype).reshape(heads, len(blocks), -1, head_dim)
