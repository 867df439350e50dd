"""Indexed attention in plain XLA operations, over pages and with no cache.

Both take a few tokens at a time. They score the keys, keep the best, and gather only those entries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from tpullm.batch.inputs import Ragged, padded, round_up
from tpullm.kernels.contract import AttentionParams, AttentionSpec, HostArrays, Paging, to_stored
from tpullm.kernels.indexing import NO_ENTRY, Index, IndexedSpec, Selection
from tpullm.kernels.operands import Texts
from tpullm.kernels.tables import padded_tables
from tpullm.kernels.xla.attention import Softmax, XlaAttention
from tpullm.kernels.xla.dense import SoftmaxHooks, attention_pattern, in_pieces
from tpullm.kernels.xla.products import einsum

Cache = Shaped[Array, "1 slots width"]
"""A slot has the indexer's key, if the layer has an indexer, and then the latent."""
Queries = Float[Array, "tokens heads head_dim"]
Latents = Float[Array, "tokens 1 head_dim"]
Mixed = Float[Array, "tokens heads value_dim"]
Tile = Int[Array, "some"]
"""Some of a step's tokens. Padding is out of range."""

_MASKED = -1e30  # not -inf: padding may see nothing, and its NaN would reach the gradients
_KEYS_PER_KEPT = 3
"""A tile of keys is this many times `top_k`, so that little of each sort is spent on those already kept."""
_TILES_OF_ENTRIES = 4
"""A selection is read in this many parts, so that a short text does not pay for all of `top_k`."""
_DENSE_TOKENS_AT_ONCE = 32


class _Ranking(NamedTuple):
    """Entries and their negated scores, so that the best sort first."""

    costs: Float[Array, "some entries"]
    entries: Int[Array, "some entries"]

    @classmethod
    def of(
        cls,
        queries: Float[Array, "some index_heads index_dim"],
        weights: Float[Array, "some index_heads"],
        keys: Float[Array, "some entries index_dim"],
        entries: Int[Array, "some entries"],
    ) -> "_Ranking":
        products = einsum("thd,tkd->thk", queries, keys, queries.dtype)
        scores = (weights[:, :, None] * jax.nn.relu(products)).sum(axis=1)
        return cls(jnp.where(entries == NO_ENTRY, jnp.inf, -jnp.nan_to_num(scores)), entries)

    def followed_by(self, later: "_Ranking") -> "_Ranking":
        return _Ranking(*map(jnp.hstack, zip(self, later, strict=True)))

    def best(self, count: int) -> "_Ranking":
        """The sort is stable, so equal scores stay in the order of their positions."""
        costs, entries = jax.lax.sort(tuple(self), is_stable=True, num_keys=1)
        return _Ranking(costs[:, :count], entries[:, :count])


@dataclass(frozen=True)
class IndexedAttention(XlaAttention):
    """The attention back end of a model with indexed layers, on every platform."""

    tokens_at_once: int = 64
    lanes: int = 1
    """A slot is padded to a multiple of this. A TPU's arrays take whole tiles of 128, used or not."""

    @classmethod
    def on(cls, platform: str) -> "IndexedAttention":
        return {"cpu": cls(tokens_at_once=4), "tpu": cls(lanes=128)}.get(platform, cls())

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        plain = super().cache_type(spec, paging)
        if not isinstance(spec, IndexedSpec):
            return plain
        width = round_up(spec.index_dim + spec.head_dim, self.lanes)
        return jax.ShapeDtypeStruct((1, paging.num_blocks * paging.block_size, width), plain.dtype)

    def scratch_bytes(self, spec: IndexedSpec, num_tokens: int) -> int:
        """Estimate the memory of a step's selection, and of one tile's keys, products and sort."""
        num_keys = min(self.tokens_at_once, num_tokens) * _KEYS_PER_KEPT * spec.top_k
        return 4 * (num_tokens * spec.top_k + num_keys * (spec.index_dim + spec.index_heads + 4))

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        if not isinstance(spec, IndexedSpec):
            return super().prepare(ragged, num_tokens, spec, paging)
        # A tile takes as long as its longest text, so tokens of like positions go together.
        size, order = min(self.tokens_at_once, num_tokens), np.argsort(ragged.positions).astype(np.int32)
        layout = (
            padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
            padded(ragged.positions + 1, num_tokens + 1),
            padded(order, round_up(num_tokens, size), fill=num_tokens).reshape(-1, size),
        )
        if not spec.index_heads:
            return layout
        rows = np.repeat(np.arange(ragged.num_rows, dtype=np.int32), np.diff(ragged.query_starts))
        tables = padded_tables(ragged, paging, min(paging.max_rows, num_tokens), paging.max_blocks_per_row)
        return *layout, padded(rows, num_tokens), tables

    def attend_indexed(
        self,
        cache: Cache,
        q: Queries,
        k: Latents,
        index: Index | Selection,
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: IndexedSpec,
        paging: Paging,
    ) -> tuple[Mixed, Cache, Selection]:
        """Do as `attend` does. `index` is the layer's own, or what an earlier layer selected."""
        slots, lengths, tiles, *tables = metadata
        new = to_stored(k[:, 0], paging.dtype, params.k_scale)
        if isinstance(index, Index):
            new = jnp.hstack([to_stored(index.keys, paging.dtype, None), new])
        bits = jax.lax.bitcast_convert_type(new, cache.dtype)
        bits = jnp.pad(bits, ((0, 0), (0, cache.shape[2] - new.shape[1])))
        written = cache.reshape(cache.shape[1:]).at[slots].set(bits, mode="drop")
        reader = _Reader(written, lengths, tiles, spec, paging)
        selection = reader.select(index, *tables) if isinstance(index, Index) else index
        return reader.attend(q, selection, params), written.reshape(cache.shape), selection


@dataclass(frozen=True)
class _Reader:
    """One layer's cache, once it is written, and the tokens that read it."""

    slots: Shaped[Array, "slots width"]
    lengths: Int[Array, "tokens+1"]
    """How many positions each token sees."""
    tiles: Int[Array, "tiles some"]
    spec: IndexedSpec
    paging: Paging

    def select(
        self, index: Index, rows: Int[Array, "tokens"], tables: Int[Array, "rows blocks"]
    ) -> Selection:
        size, top_k = self.paging.block_size, min(self.spec.top_k, tables.shape[1] * self.paging.block_size)
        pages = min(-(-_KEYS_PER_KEPT * top_k // size), tables.shape[1])

        def of_tile(tile: Tile) -> Int[Array, "some top_k"]:
            lengths, queries, weights = self.lengths[tile], index.queries[tile], index.weights[tile]

            def locate(number: Int[Array, ""] | int) -> tuple[Array, Array]:
                """Return the blocks of one tile of keys, and the slots in them that each token sees."""
                blocks = tables.at[rows[tile, None], number * pages + jnp.arange(pages)].get(mode="clip")
                slots = (blocks[:, :, None] * size + jnp.arange(size)).reshape(len(tile), -1)
                visible = number * pages * size + jnp.arange(pages * size) < lengths[:, None]
                return blocks, jnp.where(visible, slots, NO_ENTRY)

            def fold(number: Int[Array, ""], kept: _Ranking) -> _Ranking:
                blocks, slots = locate(number)
                keys = self._index_keys(blocks).astype(queries.dtype)
                return kept.followed_by(_Ranking.of(queries, weights, keys, slots)).best(top_k)

            def best() -> Array:
                shape = len(tile), top_k
                none = _Ranking(jnp.full(shape, jnp.inf, jnp.float32), jnp.full(shape, NO_ENTRY, jnp.int32))
                return jax.lax.fori_loop(0, -(-lengths.max() // (pages * size)), fold, none).entries

            return jax.lax.cond(lengths.max() > top_k, best, lambda: locate(0)[1][:, :top_k])

        return self._by_tile(of_tile, jnp.full((len(rows), top_k), NO_ENTRY, jnp.int32))

    def attend(self, q: Queries, selection: Selection, params: AttentionParams) -> Mixed:
        spec, top_k = self.spec, selection.shape[1]
        k_scale, size = 1 if params.k_scale is None else params.k_scale, -(-top_k // _TILES_OF_ENTRIES)

        def of_tile(tile: Tile) -> Float[Array, "some heads value_dim"]:
            queries = q[tile]
            selected = jnp.pad(selection[tile], ((0, 0), (0, -top_k % size)), constant_values=NO_ENTRY)

            def fold(number: Int[Array, ""], state: Softmax) -> Softmax:
                slots = jax.lax.dynamic_slice_in_dim(selected, number * size, size, axis=1)
                stored = self.slots.at[slots].get(mode="clip", wrap_negative_indices=False)
                latents = self._numbers(stored[..., spec.index_dim : spec.index_dim + spec.head_dim])
                # Zero times NaN is NaN, so a slot that stands for no entry is masked too.
                latents = jnp.where((slots != NO_ENTRY)[..., None], latents.astype(q.dtype), 0)
                scores = _scores(queries, latents, slots != NO_ENTRY, spec.scale * k_scale)
                peak = scores.max(axis=-1, keepdims=True)
                weights = jnp.exp(scores - peak)
                mixed = einsum("thk,tkd->thd", weights, latents[..., : spec.value_dim], q.dtype)
                return state.plus(Softmax(peak, weights.sum(axis=-1, keepdims=True), mixed))

            count = -(-jnp.minimum(self.lengths[tile].max(), top_k) // size)
            state = jax.lax.fori_loop(0, count, fold, Softmax.empty(*queries.shape[:2], spec.value_dim))
            return (state.result() * k_scale).astype(q.dtype)

        return self._by_tile(of_tile, jnp.zeros((*q.shape[:2], spec.value_dim), q.dtype))

    def _by_tile(self, function: Callable[[Tile], Array], out: Shaped[Array, "tokens ..."]) -> Array:
        def fill(number: Int[Array, ""], out: Array) -> Array:
            return out.at[self.tiles[number]].set(function(self.tiles[number]), mode="drop")

        return jax.lax.fori_loop(0, (self.tiles[:, 0] < len(out)).sum(), fill, out)

    def _index_keys(self, blocks: Int[Array, "some pages"]) -> Float[Array, "some keys index_dim"]:
        """Gather the keys alone. To slice them from the pool first would copy them all."""
        size, dim = self.paging.block_size, self.spec.index_dim
        pages = self.slots.reshape(-1, size, self.slots.shape[1])
        by_block = jax.lax.GatherDimensionNumbers((2, 3), collapsed_slice_dims=(0,), start_index_map=(0,))
        bits = jax.lax.gather(pages, blocks[..., None], by_block, (1, size, dim), mode="clip")
        return self._numbers(bits).reshape(len(blocks), -1, dim)

    def _numbers(self, bits: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jax.lax.bitcast_convert_type(bits, self.paging.dtype)


def dense_select(index: Index, top_k: int, texts: Texts) -> Selection:
    """Select within each text. The choice has no gradient."""
    batch, length = texts.positions.shape
    queries, weights, keys = jax.lax.stop_gradient(index)
    keys, columns = keys.reshape(batch, length, -1), jnp.arange(length, dtype=jnp.int32)
    ends, last_visible = jnp.asarray(texts.ends), jnp.ravel(texts.last_visible)

    def select(tokens: Int[Array, "some"]) -> Int[Array, "some top_k"]:
        row, column = jnp.divmod(tokens[:, None], length)
        visible = (columns <= last_visible[tokens, None]) & (column < ends[row[:, 0]])
        entries = jnp.where(visible, row * length + columns, NO_ENTRY)
        return _Ranking.of(queries[tokens], weights[tokens], keys[row[:, 0]], entries).best(top_k).entries

    return in_pieces(select, _DENSE_TOKENS_AT_ONCE, jnp.arange(batch * length, dtype=jnp.int32))


def dense_attend(
    q: Queries,
    k: Latents,
    selection: Selection,
    spec: IndexedSpec,
    texts: Texts,
    hooks: SoftmaxHooks | None = None,
) -> Mixed:
    """`hooks` are given all pairs, and those that were not selected are hidden."""

    def attend(queries: Array, selected: Array) -> Float[Array, "some heads value_dim"]:
        is_entry = selected != NO_ENTRY
        latents = jnp.where(is_entry[..., None], k[selected, 0], 0)
        pattern = jax.nn.softmax(_scores(queries, latents, is_entry, spec.scale))
        pattern = jnp.where(is_entry[:, None], pattern, 0)
        return einsum("thk,tkd->thd", pattern, latents[..., : spec.value_dim], q.dtype).astype(q.dtype)

    if hooks is None:
        return in_pieces(attend, _DENSE_TOKENS_AT_ONCE, q, selection)
    batch, length = texts.positions.shape
    visible = jnp.zeros((len(q), length), bool)
    visible = visible.at[jnp.arange(len(q))[:, None], selection % length].max(selection != NO_ENTRY)
    latents = k.reshape(batch, length, -1)
    scores = einsum("bqhd,bkd->bhqk", q.reshape(batch, length, *q.shape[1:]), latents, q.dtype) * spec.scale
    pattern = attention_pattern(scores, visible.reshape(batch, 1, length, length), None, hooks)
    mixed = einsum("bhqk,bkd->bqhd", pattern, latents[..., : spec.value_dim], q.dtype)
    return mixed.reshape(*q.shape[:2], -1).astype(q.dtype)


def _scores(
    q: Float[Array, "some heads head_dim"],
    latents: Float[Array, "some entries head_dim"],
    is_entry: Bool[Array, "some entries"],
    scale: float | Float[Array, ""],
) -> Float[Array, "some heads entries"]:
    return jnp.where(is_entry[:, None], einsum("thd,tkd->thk", q, latents, q.dtype) * scale, _MASKED)
