"""Ragged paged attention on tensor cores.

XLA scatters the new keys and values. The host cuts each row's queries into tiles, and a tile with many keys
into several work items. A second kernel merges the results of those, in a fixed order.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

from tpullm.batch.inputs import Ragged, padded, round_up
from tpullm.errors import ConfigError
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
from tpullm.kernels.cuda.cards import Card
from tpullm.kernels.cuda.launch import WARP, Launcher, floats
from tpullm.kernels.cuda.source import Constants
from tpullm.kernels.tables import padded_tables

Cache = Shaped[Array, "slots kv_heads parts padded_dim"]
Counts = Int[np.ndarray, "groups"]
FRAGMENT = 16
"""A warp multiplies squares of this size."""
_WIDE_TILE = 128
"""A step has tiles of this many queries if it has enough of them for every SM."""
_BLOCKS_PER_SM = 2
"""Keys are split until a step has about this many thread blocks for each SM."""
_MERGE_THREADS = 256


class Tile(NamedTuple):
    """A thread block takes 16 keys at a time for each of its warps."""

    warps: int
    fragments: int
    """A warp takes 16 queries this many times."""
    stages: int
    """How many tiles of keys are in shared memory, or on their way."""
    value_dims: int
    """Wider values would not fit in registers, and are shared out between thread blocks."""
    shared_bytes: int

    @property
    def size(self) -> int:
        return FRAGMENT * self.fragments * self.warps

    def num_value_tiles(self, spec: AttentionSpec) -> int:
        return round_up(spec.value_dim, FRAGMENT) // self.value_dims


@dataclass(frozen=True)
class CudaAttention:
    launch: Launcher
    keys_per_query: int = 16
    """Fewer keys than this for each of a tile's queries do not repay a thread block of their own."""

    head_axis = 1
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        self._tile(spec, paging, 1)
        slots = paging.num_blocks * paging.block_size
        shape = (slots, spec.num_kv_heads, spec.stored_parts, round_up(spec.head_dim, FRAGMENT))
        # Held as integers: on a CPU, JAX 0.10 converts a whole bfloat16 array to scatter into it.
        return jax.ShapeDtypeStruct(shape, jnp.dtype(f"uint{8 * paging.dtype.itemsize}"))

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        return slots, heads

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        tile, max_rows = self._tile(spec, paging, num_tokens), min(paging.max_rows, num_tokens)
        size, first_visible, wanted = tile.size, ragged.first_visible(spec), self._wanted_items(spec)
        tiles = _query_tiles(ragged, first_visible, spec.group, size)
        fair_share = -(-int((tiles[:, 4] - tiles[:, 3]).sum()) // wanted)
        # The more queries a tile has, the more a split leaves to merge.
        shortest = self.keys_per_query * int(tiles[:, 2].max(initial=0))
        items, merges = _split(tiles, round_up(max(fair_share, shortest, 1), FRAGMENT * tile.warps))
        most_tiles = max_rows + max(0, num_tokens * spec.group - max_rows) // size
        return (
            padded(ragged.slots, num_tokens, fill=paging.num_blocks * paging.block_size),
            padded(first_visible, num_tokens),
            padded(ragged.last_visible, num_tokens),
            padded_tables(ragged, paging, max_rows, paging.max_blocks_per_row),
            padded(items, most_tiles + wanted),
            padded(merges, min(most_tiles, wanted)),
        )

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
        slots, first_visible, last_visible, tables, items, merges = metadata
        cache = _written(cache, slots, k, v, params, spec, paging)
        tile = self._tile(spec, paging, len(q))
        learned = jax.tree.map(lambda x: x.astype(jnp.float32), params)
        shared = _shared_constants(spec, q.dtype, tile)
        constants = _attention_constants(spec, paging, tile, cache)
        out_type = jax.ShapeDtypeStruct((*q.shape[:2], spec.value_dim), q.dtype)
        partials_type = floats(2 * self._wanted_items(spec), spec.num_kv_heads, tile.size, spec.value_dim + 4)
        places = {"first_visible": first_visible, "last_visible": last_visible, "tables": tables}
        out, partials = self.launch(
            "attention",
            {"q": q, "cache": cache, "items": items, **places, **vars(learned)},
            {"out": out_type, "partials": partials_type},
            {**shared, **constants, "TABLE_WIDTH": tables.shape[1]},
            grid=[len(items) * spec.num_kv_heads * tile.num_value_tiles(spec)],
            threads=WARP * tile.warps,
            shared_bytes=tile.shared_bytes,
        )
        to_merge = {"out": out, "partials": partials, "merges": merges}
        (out,) = self.launch(
            "merge_attention",
            {**to_merge, "sinks": learned.sinks, "v_scale": learned.v_scale},
            {"new_out": out_type},
            shared,
            grid=[len(merges), spec.num_kv_heads],
            threads=_MERGE_THREADS,
        )
        return out, cache

    def partial_bytes(self, ragged: Ragged, spec: AttentionSpec, paging: Paging) -> int:
        """Count the bytes of partial results that a step writes, and then reads back."""
        *_, merges = self.prepare(ragged, ragged.num_tokens, spec, paging)
        return int(merges[:, 1] @ merges[:, 3]) * spec.num_kv_heads * (spec.value_dim + 2) * 4

    def _tile(self, spec: AttentionSpec, paging: Paging, num_tokens: int) -> Tile:
        card = self.launch.card
        fills_card = num_tokens * spec.num_heads >= _WIDE_TILE * card.num_sms
        return _largest_tile(card, spec, paging.dtype.itemsize, fills_card)

    def _wanted_items(self, spec: AttentionSpec) -> int:
        """Splitting adds at most this many items to a step, and leaves at most twice as many partial."""
        return -(-_BLOCKS_PER_SM * self.launch.card.num_sms // spec.num_kv_heads)


def _written(
    cache: Cache,
    slots: Int[Array, "tokens"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    params: AttentionParams,
    spec: AttentionSpec,
    paging: Paging,
) -> Cache:
    parts = [to_stored(k, paging.dtype, params.k_scale), to_stored(v, paging.dtype, params.v_scale)]
    new = jax.lax.bitcast_convert_type(jnp.stack(parts[: spec.stored_parts], 2), cache.dtype)
    new = jnp.pad(new, [(0, 0)] * 3 + [(0, cache.shape[3] - spec.head_dim)])
    return cache.at[slots].set(new, mode="drop", wrap_negative_indices=False)


def _shared_constants(spec: AttentionSpec, dtype: np.dtype, tile: Tile) -> Constants:
    """Return the constants that attention.cu and merge_attention.cu both have."""
    return {
        "T": dtype,
        "KV_HEADS": spec.num_kv_heads,
        "GROUP": spec.group,
        "VALUE_DIM": spec.value_dim,
        "QUERY_TILE": tile.size,
    }


def _attention_constants(spec: AttentionSpec, paging: Paging, tile: Tile, cache: Cache) -> Constants:
    return {
        "Stored": paging.dtype,
        "Slot": cache.dtype,
        "HEAD_DIM": spec.head_dim,
        "PADDED_DIM": cache.shape[3],
        "PARTS": spec.stored_parts,
        "VALUE_TILE": tile.value_dims,
        "VALUE_TILES": tile.num_value_tiles(spec),
        "STAGES": tile.stages,
        "FRAGMENTS": tile.fragments,
        "BLOCK_SIZE": paging.block_size,
        "SCALE": float(spec.scale),
        "SOFT_CAP": float(spec.soft_cap or 0),
    }


@cache
def _largest_tile(card: Card, spec: AttentionSpec, stored_bytes: int, may_be_wide: bool) -> Tile:
    padded_dim, value_fragments = round_up(spec.head_dim, FRAGMENT), -(-spec.value_dim // FRAGMENT)
    query_bytes = 2 if stored_bytes == 2 else 4  # an fp8 cache does not say what its queries are
    # Float32 operands take registers from the results, and so do copies that pass through registers.
    most_fragments = 8 if stored_bytes == 4 or not card.has_async_copies else 16
    value_dims = FRAGMENT * max(n for n in range(1, most_fragments + 1) if value_fragments % n == 0)
    stages = 2 if card.has_async_copies else 1
    shapes = [(4, 1, stages), (2, 1, stages), (1, 1, stages), (1, 1, 1)]
    if may_be_wide and stored_bytes == 2 and padded_dim <= 128 and card.has_async_copies:
        shapes.insert(0, (4, 2, stages))  # wider heads would not fit in registers
    query_pitch, slot_pitch = (
        table_pitch(padded_dim * query_bytes),
        table_pitch(spec.stored_parts * padded_dim * stored_bytes),
    )
    for warps, fragments, count in shapes:
        operands, results = fragments * query_pitch + count * slot_pitch, fragments * 4 * (value_dims + 8)
        shared_bytes = FRAGMENT * warps * max(operands, results)
        if shared_bytes <= card.shared_bytes:
            return Tile(warps, fragments, count, value_dims, shared_bytes)
    raise ConfigError(
        f"CUDA attention with heads of {spec.head_dim} needs {shared_bytes:,} bytes of shared memory, and "
        f"this card has {card.shared_bytes:,}; use a 16-bit dtype, or kernels='xla'"
    )


def table_pitch(row_bytes: int) -> int:
    """That of csrc/common.h's Table."""
    return row_bytes + 16 * bool(row_bytes % 128)


def _query_tiles(
    ragged: Ragged, first_visible: Int32[np.ndarray, "tokens"], group: int, size: int
) -> Int[np.ndarray, "tiles 5"]:
    """List each tile's row, first query, number of queries, first key and last key plus one."""
    bounds = ragged.query_starts * group
    rows, within = _numbered(-(-np.diff(bounds) // size))
    first = bounds[rows] + within * size
    stop = np.minimum(first + size, bounds[rows + 1])
    # Neither end of what a token sees ever moves back along a row.
    keys = first_visible[first // group], ragged.last_visible[(stop - 1) // group] + 1
    return np.column_stack([rows, first, stop - first, *keys])


def _split(
    tiles: Int[np.ndarray, "tiles 5"], most_keys: int
) -> tuple[Int32[np.ndarray, "items 6"], Int32[np.ndarray, "merges 4"]]:
    """Cut tiles into attention.cu's items, the longest first, and list what merge_attention.cu must merge."""
    counts = -(-(tiles[:, 4] - tiles[:, 3]) // most_keys)
    owners, within = _numbered(counts)
    is_partial = counts[owners] > 1
    items = np.column_stack([tiles[owners], np.where(is_partial, np.cumsum(is_partial) - 1, -1)])
    items[:, 3] += within * most_keys
    items[:, 4] = np.minimum(items[:, 4], items[:, 3] + most_keys)
    firsts = is_partial & (within == 0)
    merges = np.column_stack([items[firsts, 1:3], items[firsts, 5], counts[counts > 1]])
    longest_first = np.argsort(items[:, 3] - items[:, 4], kind="stable")
    return items[longest_first].astype(np.int32), merges.astype(np.int32)


def _numbered(counts: Counts) -> tuple[Int[np.ndarray, "members"], Int[np.ndarray, "members"]]:
    """For groups of these sizes, return each member's group and its place in that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
