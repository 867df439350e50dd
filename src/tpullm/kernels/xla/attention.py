"""Paged attention in plain XLA operations, for any device.

The host cuts a step into spans. The device cuts those into tiles of a few fixed shapes, and loops over
as many tiles as there are, folding each into a running softmax. So the work follows the live tokens, and
one program serves every mix of rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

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

Cache = Shaped[Array, "kv_heads parts blocks block_size head_dim"]
Positions = Int32[np.ndarray, "tokens"]
Spans = Int[Array, "batch 4+queries"]
"""Some lines of a work list."""
TileQueries = Float[Array, "kv_heads*batch queries*group head_dim"]
_FLOOR = -1e30  # the peak of no scores; -inf would make NaN
_LONGEST_SHARER = 32  # a row with more tokens than this makes good use of the KV that it reads
_SHORTEST_SHARE = 64


class KvSpan(NamedTuple):
    """A few queries, and the stretch of KV that they all read."""

    queries: list[int] | range
    row: int
    """Whose block table to read."""
    start: int
    stop: int


class XlaTile(NamedTuple):
    queries: int
    keys: int
    batch: int
    """How many tiles are computed together."""
    serves: int
    """It takes the spans with up to this many queries that no smaller tile took."""

    def pages(self, paging: Paging) -> int:
        return min(max(1, self.keys // paging.block_size), paging.max_blocks_per_row)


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
        total = self.total * scale + other.total * other_scale
        return Softmax(peak, total, self.weighted * scale + other.weighted * other_scale)

    def plus_at(self, tokens: Int[Array, "n"], other: "Softmax") -> "Softmax":
        """Add each part to its token. A token may come several times, and padding is out of range."""
        peak = self.peak.at[tokens].max(other.peak, mode="drop")
        scale, other_scale = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak[tokens])
        total = (self.total * scale).at[tokens].add(other.total * other_scale, mode="drop")
        weighted = (self.weighted * scale).at[tokens].add(other.weighted * other_scale, mode="drop")
        return Softmax(peak, total, weighted)

    def result(self) -> Float[Array, "*queries value_dim"]:
        return self.weighted / self.total


@dataclass(frozen=True)
class XlaAttention:
    head_axis = 0
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        shape = (spec.num_kv_heads, spec.stored_parts, paging.num_blocks, paging.block_size, spec.head_dim)
        # Held as integers: on a CPU, JAX 0.10 converts a whole bfloat16 array to scatter into it.
        return jax.ShapeDtypeStruct(shape, jnp.dtype(f"uint{8 * paging.dtype.itemsize}"))

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        blocks, offsets = jnp.divmod(slots[..., None], paging.block_size)
        return heads[..., None], jnp.arange(spec.stored_parts), blocks, offsets

    def tiles(self, num_tokens: int) -> list[XlaTile]:
        """Batches of about 2,000 keys keep two cores busy and stay in their caches."""
        if num_tokens <= 4:
            return [XlaTile(1, 256, 1, num_tokens) if num_tokens <= 2 else XlaTile(1, 128, 16, num_tokens)]
        tiles = [XlaTile(1, 64, 32, 1), XlaTile(8, 128, min(8, num_tokens // 4), 32)]
        if num_tokens > 32:
            tiles.append(XlaTile(min(256, num_tokens), 256, 1, num_tokens))
        return tiles

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        tiles, first = self.tiles(num_tokens), ragged.first_visible(spec)
        # Rows alone always fit. Deeply nested prefixes might not, and are then read row by row.
        row_spans = 2 * min(paging.max_rows, num_tokens)
        sizes = [row_spans + min(num_tokens // tile.queries, tile.serves * paging.max_rows) for tile in tiles]
        for share in (True, False):
            spans = spans_of(ragged, spec, paging.block_size, share)
            work = []
            for tile in tiles:
                served = [span for span in spans if len(span.queries) <= tile.serves]
                spans = [span for span in spans if len(span.queries) > tile.serves]
                work.append(_work_list(served, tile, first, ragged.last_visible, paging, num_tokens))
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
        reader = _Reader(cache, q, first, last, tables, scale, spec, paging)
        out = self._fold(reader, state, work).result()
        if params.v_scale is not None:
            out *= params.v_scale
        return out.reshape(len(q), -1, spec.value_dim).astype(q.dtype), cache

    def _fold(self, reader: "_Reader", state: Softmax, work: Sequence[Int[Array, "spans _"]]) -> Softmax:
        for tile, table in zip(self.tiles(len(reader.q)), work, strict=True):
            state = (reader.fold_spans if tile.batch == 1 else reader.fold_batches)(state, tile, table)
        return state


@dataclass(frozen=True)
class GpuXlaAttention(XlaAttention):
    def tiles(self, num_tokens: int) -> list[XlaTile]:
        """Each turn of a loop waits for the host, so it takes about 32,000 keys, or half a million pairs."""
        tiles = [XlaTile(1, 128, 256, 1), XlaTile(8, 256, 64, 32)]
        if num_tokens > 32:
            tiles.append(XlaTile(min(512, num_tokens), 1024, 1, num_tokens))
        return tiles


@dataclass(frozen=True)
class TokenwiseAttention(XlaAttention):
    """Each token folds its own tiles in order, so its rounding owes nothing to the rest of the step."""

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        rows = np.repeat(np.arange(ragged.num_rows), np.diff(ragged.query_starts))
        start, stop = ragged.first_visible(spec), ragged.last_visible + 1
        num_blocks = ragged.last_visible // paging.block_size + 1 - start // paging.block_size
        spans = np.column_stack([num_blocks, rows, start, stop, np.arange(len(rows))]).astype(np.int32)
        return *_layout(ragged, start, num_tokens, paging), padded(spans, num_tokens)

    def _fold(self, reader: "_Reader", state: Softmax, work: Sequence[Int[Array, "spans _"]]) -> Softmax:
        spans, pages = work[0], max(1, 64 // reader.paging.block_size)
        return state.plus(reader.attend_in_order(spans, -(-spans[:, 0].max() // pages), pages))


def spans_of(ragged: Ragged, spec: AttentionSpec, block_size: int, share: bool) -> list[KvSpan]:
    """With `share`, a prefix that several rows hold is one span, and so is read once for all of them."""
    starts, lengths = ragged.query_starts.tolist(), ragged.seq_lens.tolist()
    unshared = [0] * ragged.num_rows
    spans = []
    if share and spec.window is None and spec.chunk is None:
        counts = np.diff(ragged.query_starts)
        filled = (ragged.seq_lens - counts) // block_size
        candidates = np.flatnonzero((counts <= _LONGEST_SHARER) & (filled * block_size >= _SHORTEST_SHARE))
        for rows, end in _common_prefixes(ragged.block_tables, filled, candidates.tolist()):
            start, stop = unshared[rows[0]], end * block_size
            if stop - start >= _SHORTEST_SHARE:
                tokens = [token for row in rows for token in range(starts[row], starts[row + 1])]
                spans.append(KvSpan(tokens, rows[0], start, stop))
                for row in rows:
                    unshared[row] = stop
    for row, length in enumerate(lengths):
        spans.append(KvSpan(range(starts[row], starts[row + 1]), row, unshared[row], length))
    return spans


def _common_prefixes(
    tables: Int[np.ndarray, "rows blocks"], filled: Int[np.ndarray, "rows"], rows: list[int]
) -> Iterator[tuple[list[int], int]]:
    """Yield each set of rows that agree on their first blocks, with how many. Supersets come first."""
    pending = [(rows, 0)]
    while pending:
        rows, depth = pending.pop()
        by_block: dict[int, list[int]] = {}
        for row in rows:
            if filled[row] > depth:
                by_block.setdefault(tables[row, depth], []).append(row)
        for group in by_block.values():
            if len(group) > 1:
                blocks = tables[group, depth : filled[group].min()]
                end = depth + int(np.argmin(np.append((blocks == blocks[0]).all(axis=0), False)))
                yield group, end
                pending.append((group, end))


def _layout(ragged: Ragged, first_visible: Positions, num_tokens: int, paging: Paging) -> HostArrays:
    return (
        padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
        padded(first_visible, num_tokens + 1),
        padded(ragged.last_visible, num_tokens + 1),
        padded_tables(ragged, paging, min(paging.max_rows, num_tokens), paging.max_blocks_per_row),
    )


def _work_list(
    spans: list[KvSpan], tile: XlaTile, first: Positions, last: Positions, paging: Paging, num_tokens: int
) -> Int32[np.ndarray, "spans 4+queries"]:
    """Cut spans to a tile's queries. A line has the tiles so far, the row, start, stop and the queries."""
    lines = []
    for tokens, row, start, stop in spans:
        for offset in range(0, len(tokens), tile.queries):
            part = tokens[offset : offset + tile.queries]
            lines.append([0, row, start, stop, *part, *[num_tokens] * (tile.queries - len(part))])
    table = np.array(lines, np.int32).reshape(-1, 4 + tile.queries)
    queries = table[:, 4:]
    real = np.where(queries < num_tokens, queries, queries[:, :1])  # padding counts as the line's first
    table[:, 2] = np.maximum(table[:, 2], first[real].min(axis=1))
    table[:, 3] = np.minimum(table[:, 3], last[real].max(axis=1) + 1)
    num_blocks = (table[:, 3] - 1) // paging.block_size + 1 - table[:, 2] // paging.block_size
    table[:, 0] = np.cumsum(-(-num_blocks // tile.pages(paging)))
    return table


def _write(
    cache: Cache, new: Shaped[Array, "tokens kv_heads parts head_dim"], slots: Int[Array, "tokens"]
) -> Cache:
    planes, num_slots = cache.shape[0] * cache.shape[1], cache.shape[2] * cache.shape[3]
    lines = jnp.where(slots < num_slots, slots, planes * num_slots)[:, None] + jnp.arange(planes) * num_slots
    flat = cache.reshape(-1, cache.shape[-1])
    return flat.at[lines.ravel()].set(new.reshape(lines.size, -1), mode="drop").reshape(cache.shape)


@dataclass(frozen=True)
class _Reader:
    """One layer's queries, and the cache that they read once it is written."""

    cache: Cache
    q: Float[Array, "tokens kv_heads group head_dim"]
    first_visible: Int[Array, "tokens+1"]
    last_visible: Int[Array, "tokens+1"]
    tables: Int[Array, "rows blocks_per_row"]
    scale: float | Float[Array, ""]
    spec: AttentionSpec
    paging: Paging

    def fold_batches(self, state: Softmax, tile: XlaTile, table: Int[Array, "spans 4+queries"]) -> Softmax:
        """Fold small tiles a batch at a time, whichever spans they belong to."""
        ends = table[:, 0]
        count, pages = ends.max(), tile.pages(self.paging)

        def fold(batch: Int[Array, ""], state: Softmax) -> Softmax:
            index = batch * tile.batch + jnp.arange(tile.batch)
            behind = (ends > 0) & (ends <= index[:, None])
            spans = jnp.where(index[:, None] < count, table.at[behind.sum(axis=1)].get(mode="clip"), 0)
            within = index - jnp.where(behind, ends, 0).max(axis=1)
            part = self._attend(self._queries(spans), spans, within, pages)
            return state.plus_at(spans[:, 4:].ravel(), self._by_token(part))

        return jax.lax.fori_loop(0, -(-count // tile.batch), fold, state)

    def fold_spans(self, state: Softmax, tile: XlaTile, table: Int[Array, "spans 4+queries"]) -> Softmax:
        """Fold large tiles a span at a time."""
        counts, pages = jnp.diff(table[:, 0], prepend=0), tile.pages(self.paging)

        def fold(index: Int[Array, ""], state: Softmax) -> Softmax:
            span = table[index][None]
            return state.plus_at(span[:, 4:].ravel(), self.attend_in_order(span, counts[index], pages))

        return jax.lax.fori_loop(0, (table[:, 0] > 0).sum(), fold, state)

    def attend_in_order(self, spans: Spans, num_tiles: Int[Array, ""], pages: int) -> Softmax:
        """Fold the tiles of all spans in step. A tile past a span's end changes no bit of its result."""
        q = self._queries(spans)

        def fold(index: Int[Array, ""], part: Softmax) -> Softmax:
            return part.plus(self._attend(q, spans, jnp.full(len(spans), index), pages))

        empty = Softmax.empty(*q.shape[:-1], self.spec.value_dim)
        return self._by_token(jax.lax.fori_loop(0, num_tiles, fold, empty))

    def _queries(self, spans: Spans) -> TileQueries:
        # XLA's CPU compiler transposes the operands of any product but one of this plain form.
        q = jnp.moveaxis(self.q.at[spans[:, 4:]].get(mode="clip"), 2, 0)
        return q.reshape(len(q) * len(spans), -1, self.spec.head_dim)

    def _by_token(self, part: Softmax) -> Softmax:
        """Undo the layout of `_queries`."""
        _, heads, group, _ = self.q.shape
        return Softmax(*(x.reshape(heads, -1, group, x.shape[-1]).swapaxes(0, 1) for x in part))

    def _attend(self, q: TileQueries, spans: Spans, index: Int[Array, "batch"], pages: int) -> Softmax:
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
        over_keys = (((2,), (1,)), ((0,), (0,)))
        mixed = jax.lax.dot_general(weights.astype(q.dtype), values, over_keys, precision, jnp.float32)
        return Softmax(peak, weights.sum(axis=-1, keepdims=True), mixed)

    def _read(self, part: int, blocks: Int[Array, "batch pages"]) -> Float[Array, "kv_heads batch keys dim"]:
        heads, parts, num_blocks, size, head_dim = self.cache.shape
        pages = (parts * jnp.arange(heads)[:, None, None] + part) * num_blocks + blocks
        bits = self.cache.reshape(-1, size, head_dim).at[pages].get(mode="promise_in_bounds")
        stored = jax.lax.bitcast_convert_type(bits, self.paging.dtype)
        return stored.astype(self.q.dtype).reshape(heads, len(blocks), -1, head_dim)
