"""Carries out one sample's KV compressions, through an executor that can read and move its entries.

The entries that are kept move, in order, to the slots of the latest positions. So every layer and head has
as many, under one block table, and the blocks before them can be dropped.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32, Int, Int32, Shaped

from tpullm.batch.interventions import query_site
from tpullm.compression import KVCompression, LayerKV

Entries = Float32[np.ndarray, "kv_heads tokens head_dim"]
Queries = Float32[np.ndarray, "queries heads head_dim"]
Positions = Int32[np.ndarray, "kv_heads tokens"]
Sums = Float32[np.ndarray, "kv_heads group tokens"]
Slots = Int[np.ndarray, "tokens"]
_QUERIES_AT_ONCE = 128
"""Attention is summed over this many at a time, so that its memory is linear in the tokens."""


class KVEntries(Protocol):
    """An executor's KV, entry by entry. A slot is block x block_size + offset."""

    @property
    def kv_layers(self) -> Sequence[int]:
        """The layers that own KV."""

    @property
    def kv_obstacle(self) -> str | None:
        """Why this model or back end cannot be compressed, if it cannot."""

    def read_kv(self, layer: int, slots: Slots) -> tuple[Entries, Entries]:
        """Return the keys and the values in these slots, as attention reads them."""

    def move_kv(
        self, layer: int, sources: Int[np.ndarray, "kv_heads kept"], targets: Int[np.ndarray, "kept"]
    ) -> None:
        """Copy each head's entries to `targets`, bit for bit. All are read before any is written."""


class NoEntries:
    """The part of a simulated executor that has no KV. Blocks are freed, and no method is ever asked."""

    kv_layers: Sequence[int] = ()
    kv_obstacle: str | None = None


class Kept(NamedTuple):
    """The outcome of one compression, by layer."""

    end: int
    """How many tokens of the text had been computed."""
    indices: Mapping[int, Int[np.ndarray, "kv_heads budget"]]
    """The places of the kept entries among those that were live, ascending."""
    positions: Mapping[int, Positions]
    sums: Mapping[int, Sums]


class _Observed(NamedTuple):
    """The queries of one row, by layer."""

    start: int
    stop: int
    queries: Mapping[int, Queries]


class KVHistory:
    """What a method needs to know of one sample's past. A sample that is computed anew needs a new one."""

    def __init__(self, method: KVCompression, kv_layers: Sequence[int]) -> None:
        self.method, self._layers = method, tuple(kv_layers)
        wants_scores = method.sums_attention or method.num_queries > 0
        self.sites = tuple(map(query_site, self._layers)) if wants_scores else ()
        self._latest = Kept(0, {}, {}, {})
        self._rows: list[_Observed] = []

    @property
    def positions(self) -> Mapping[int, Positions]:
        """By layer, the positions in the text that the latest compression kept."""
        return self._latest.positions

    def first_query(self, point: int) -> int:
        """Return the first position whose query the compression at `point` needs, or `point` if none."""
        first = max(0, point - self.method.num_queries)
        return min(first, self._latest.end) if self.method.sums_attention else first

    def needs_queries(self, end: int, point: int) -> bool:
        """Say whether a row that ends at `end` has queries for the compression at `point`."""
        return bool(self.sites) and end > self.first_query(point)

    def observe(self, captured: Mapping[str, Shaped[np.ndarray, "..."]], tokens: slice, start: int) -> None:
        """Keep the queries of a row that began at position `start`, in place of any from there on."""
        if not self.sites:
            return
        queries = {layer: captured[query_site(layer)][tokens].copy() for layer in self._layers}
        row = _Observed(start, start + len(queries[self._layers[0]]), queries)
        if self._rows and self._rows[-1].stop > start:
            self._rows = [old._replace(stop=min(old.stop, start)) for old in self._rows if old.start < start]
        self._forget_before(self.first_query(start))
        self._rows.append(row)

    def choose(self, entries: KVEntries, slots: Slots, end: int) -> Kept:
        """Ask the method what each layer keeps, and change nothing.

        `slots` are those of the live entries in order, of which the last is position `end - 1`.
        """
        indices, positions, sums = {}, {}, {}
        for layer in self._layers:
            kv = self._layer_kv(layer, *entries.read_kv(layer, slots), end)
            indices[layer] = chosen = _checked_choice(self.method, kv)
            positions[layer] = np.take_along_axis(kv.positions, chosen, axis=1)
            if kv.attention_sums is not None:
                sums[layer] = np.take_along_axis(kv.attention_sums, chosen[:, None], axis=2)
        return Kept(end, indices, positions, sums)

    def apply(self, entries: KVEntries, kept: Kept, slots: Slots) -> None:
        """Move what `choose` kept to the last of the same `slots`."""
        for layer, indices in kept.indices.items():
            entries.move_kv(layer, slots[indices], slots[-indices.shape[1] :])
        self._latest = kept
        self._forget_before(self.first_query(kept.end))

    def _forget_before(self, position: int) -> None:
        while self._rows and self._rows[0].stop <= position:
            del self._rows[0]

    def _layer_kv(self, layer: int, keys: Entries, values: Entries, end: int) -> LayerKV:
        latest, attention, sums = self._latest, None, None
        positions = np.tile(np.arange(latest.end, end, dtype=np.int32), (len(keys), 1))
        if latest.positions:
            positions = np.concatenate([latest.positions[layer], positions], axis=1)
        assert positions.shape == keys.shape[:2], "the slots are not those of the live entries"
        if self.method.num_queries:
            first = max(0, end - self.method.num_queries)
            attention = _attention(self._queries(layer, first, end), first, keys, positions)
        if self.method.sums_attention:
            sums = _attention_sums(self._queries(layer, latest.end, end), latest.end, keys, positions)
            if latest.sums:
                sums[..., : latest.sums[layer].shape[2]] += latest.sums[layer]
            sums.flags.writeable = False
        positions.flags.writeable = False  # like the sums, they are read again after the method has run
        return LayerKV(layer, keys, values, positions, attention, sums)

    def _queries(self, layer: int, first: int, end: int) -> Queries:
        rows = [row for row in self._rows if row.start < end and row.stop > first]
        parts = [
            row.queries[layer][max(first - row.start, 0) : min(row.stop, end) - row.start] for row in rows
        ]
        assert sum(map(len, parts)) == end - first, f"not every query from {first} to {end} was observed"
        return np.concatenate(parts)


def _attention(
    queries: Queries, first: int, keys: Entries, positions: Positions
) -> Float32[np.ndarray, "kv_heads group queries tokens"]:
    """Return the causal softmax of scaled queries, which begin at position `first`."""
    count, (num_heads, num_tokens, head_dim) = len(queries), keys.shape
    by_head = queries.reshape(count, num_heads, -1, head_dim).transpose(1, 2, 0, 3)
    scores = by_head.reshape(num_heads, -1, head_dim) @ keys.swapaxes(1, 2)
    scores = scores.reshape(num_heads, -1, count, num_tokens)
    # The array is large, so it is changed in place. Only its last entries can come after a query.
    is_ahead = positions[:, None, None, -count:] > np.arange(first, first + count)[:, None]
    np.copyto(scores[..., -count:], -np.inf, where=is_ahead)
    scores -= scores.max(axis=3, keepdims=True, initial=-1e30)
    weights = np.exp(scores, out=scores)
    # A total is at least 1, unless an earlier compression dropped all that the query saw.
    weights /= np.maximum(weights.sum(axis=3, keepdims=True), 1)
    return weights


def _attention_sums(queries: Queries, first: int, keys: Entries, positions: Positions) -> Sums:
    """Sum the attention of the latest queries, whose own entries are the last."""
    sums = np.zeros((len(keys), queries.shape[1] // len(keys), keys.shape[1]), np.float32)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        some = queries[start : start + _QUERIES_AT_ONCE]
        seen = keys.shape[1] - len(queries) + start + len(some)
        sums[..., :seen] += _attention(some, first + start, keys[:, :seen], positions[:, :seen]).sum(axis=2)
    return sums


def _checked_choice(method: KVCompression, kv: LayerKV) -> Int[np.ndarray, "kv_heads kept"]:
    num_heads, num_tokens = kv.positions.shape
    if num_tokens <= method.budget:
        return np.tile(np.arange(num_tokens), (num_heads, 1))
    name, shape = f"{type(method).__name__}.keep", (num_heads, method.budget)
    try:
        chosen = np.asarray(method.keep(kv))
    except Exception as error:
        raise ValueError(f"{name} raised {type(error).__name__} in layer {kv.layer}: {error}") from error
    if chosen.shape != shape or chosen.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must return integers of shape [kv_heads, budget] = {shape}, got {chosen.dtype} of shape "
            f"{chosen.shape} in layer {kv.layer}"
        )
    if (outside := chosen[(chosen < 0) | (chosen >= num_tokens)]).size:
        raise ValueError(
            f"{name} must return indices from 0 to {num_tokens - 1}, got {outside[0]} in layer {kv.layer}"
        )
    chosen = np.sort(chosen, axis=1).astype(np.intp)
    if (repeats := chosen[:, 1:][np.diff(chosen, axis=1) == 0]).size:
        raise ValueError(f"{name} returned index {repeats[0]} twice for one head in layer {kv.layer}")
    return chosen
