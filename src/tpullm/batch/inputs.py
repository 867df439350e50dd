"""A batch, and where its tokens sit in their sequences and in the KV pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int, Int32

from tpullm.batch.interventions import NO_INTERVENTIONS, Interventions
from tpullm.batch.media import Features
from tpullm.batch.plan import Row
from tpullm.batch.sampling import Loop

NO_ADAPTER = -1


class Mask(Protocol):
    """An attention spec or a cache group: whatever says how far back a token sees."""

    def first_visible(self, position: Int[np.ndarray, "tokens"]) -> Int[np.ndarray, "tokens"]: ...


@dataclass(frozen=True, slots=True)
class Ragged:
    """The layout of one step, unpadded: its tokens lie end to end, row after row.

    A row's tokens are the last of its sequence. Rows may share blocks that earlier steps filled,
    but a block that a row writes is that row's alone. A sequence is a sample's text, less any blocks that
    were dropped from it, and `positions` count in the sequence.
    """

    query_starts: Int32[np.ndarray, "rows+1"]
    """Row `r` has the tokens from `query_starts[r]` up to `query_starts[r + 1]`, at least one."""
    seq_lens: Int32[np.ndarray, "rows"]
    """Each sequence's length, this step's tokens included."""
    block_tables: Int32[np.ndarray, "rows blocks"]
    """Each sequence's blocks in order. Entries behind its window or past its end are arbitrary valid ids."""
    positions: Int32[np.ndarray, "tokens"]
    slots: Int32[np.ndarray, "tokens"]
    """Where each token's K and V go: block x block_size + offset."""
    ahead: Int32[np.ndarray, "tokens"] | None = None
    """How many of the tokens after it each one sees: the rest of a bidirectional stretch, all in its row."""
    dropped: Sequence[Sequence[int]] = ()
    """If any row has dropped blocks: for each row, their indices in its text, ascending."""
    block_size: int = 0
    floors: Int32[np.ndarray, "rows"] | None = None
    """If any row was compressed: the first position that each sees, which lies in its first block."""

    @classmethod
    def of(
        cls,
        starts: Sequence[int] | Int[np.ndarray, "rows"],
        counts: Sequence[int] | Int[np.ndarray, "rows"],
        block_tables: Int32[np.ndarray, "rows blocks"],
        block_size: int,
        dropped: Sequence[Sequence[int]] = (),
        floors: Sequence[int] | Int[np.ndarray, "rows"] | None = None,
    ) -> "Ragged":
        """Lay out rows that each compute `counts[r]` tokens from position `starts[r]` of their sequence."""
        first, count = np.array(starts, np.int32), np.array(counts, np.int32)
        query_starts = np.fromiter(accumulate(counts, initial=0), np.int32)
        row = np.arange(len(count)).repeat(count)
        positions = np.arange(len(row), dtype=np.int32) + (first - query_starts[:-1])[row]
        block, offset = np.divmod(positions, block_size)
        slots = block_tables[row, block] * block_size + offset
        lengths, lowest = first + count, None if floors is None else np.array(floors, np.int32)
        return cls(query_starts, lengths, block_tables, positions, slots, None, dropped, block_size, lowest)

    def piece(self, start: int, stop: int) -> "Ragged":
        """Lay out some of the tokens, as a step that follows those before them."""
        assert self.ahead is None or not self.ahead[stop - 1], "a bidirectional stretch cannot be cut"
        bounds = self.query_starts.clip(start, stop)
        rows = np.flatnonzero(np.diff(bounds))
        return Ragged(
            np.append(bounds[rows], bounds[-1:]) - start,
            self.positions[bounds[rows + 1] - 1] + 1,
            self.block_tables[rows],
            self.positions[start:stop],
            self.slots[start:stop],
            None if self.ahead is None else self.ahead[start:stop],
            self.dropped[rows[0] : rows[-1] + 1] if self.dropped else (),
            self.block_size,
            None if self.floors is None else self.floors[rows],
        )

    def from_block(self, first: int, block_size: int) -> "Ragged":
        """Number the blocks from `first`, as a pool that begins there does."""
        if not first:
            return self
        tables = np.maximum(self.block_tables - first, 0)
        return replace(self, block_tables=tables, slots=self.slots - first * block_size)

    @property
    def text_positions(self) -> Int32[np.ndarray, "tokens"]:
        """Each token's position in its text, which counts the dropped blocks."""
        if not self.dropped:
            return self.positions
        num_dropped = np.array(list(map(len, self.dropped)), np.int32)
        return self.positions + self.block_size * num_dropped.repeat(np.diff(self.query_starts))

    def first_visible(self, mask: Mask) -> Int32[np.ndarray, "tokens"]:
        """Return the first position that each token sees. A window or a chunk is measured in the text."""
        first = mask.first_visible(self.text_positions)
        for row, dropped in enumerate(self.dropped):
            tokens = slice(self.query_starts[row], self.query_starts[row + 1])
            block, offset = np.divmod(first[tokens], self.block_size)
            # An edge that lies in a dropped block moves to the start of the next one that was kept.
            offset[np.isin(block, dropped)] = 0
            first[tokens] = (block - np.searchsorted(dropped, block)) * self.block_size + offset
        if self.floors is not None:
            first = np.maximum(first, self.floors.repeat(np.diff(self.query_starts)))
        return first

    @property
    def last_visible(self) -> Int32[np.ndarray, "tokens"]:
        return self.positions if self.ahead is None else self.positions + self.ahead

    @property
    def num_rows(self) -> int:
        return len(self.seq_lens)

    @property
    def num_tokens(self) -> int:
        return len(self.positions)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(values: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    """Pad `values` at the end of each axis. Axes that `shape` leaves out keep their size."""
    full = (*shape, *values.shape[len(shape) :])
    out = np.full(full, fill, values.dtype) if fill else np.zeros(full, values.dtype)
    out[tuple(map(slice, values.shape))] = values
    return out


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, as the host knows it."""

    key: bytes
    """A digest of its weights and scale. Equal adapters share a slot and their cached blocks."""
    weights: object = field(default=None, repr=False, compare=False)
    """The factors, in whatever form the executor that read them wants."""
    version: int = field(default=0, compare=False)
    """How many adapters had its name before it."""
    changes_tower: bool = field(default=False, compare=False)
    """Its part for a vision tower is left out, so it serves only requests with no image."""


class Insert(NamedTuple):
    """These tokens of a batch take the features under `key`, from their `first` on."""

    tokens: range
    key: bytes
    first: int


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of a forward pass."""

    token_ids: Int32[np.ndarray, "tokens"]
    groups: tuple[Ragged, ...]
    """The layout in each cache group. They differ only in their blocks."""
    logits_indices: Int32[np.ndarray, "logits_rows"]
    """The places in `token_ids` whose logits are wanted, ascending."""
    rope_positions: Int32[np.ndarray, "3 tokens"] | None = None
    """The positions for M-RoPE, if any differ from `positions`."""
    inserts: tuple[Insert, ...] = ()
    features: Mapping[bytes, Features] = field(default_factory=dict)
    adapters: tuple[Adapter, ...] = ()
    adapter_indices: Int32[np.ndarray, "tokens"] | None = None
    """Each token's place in `adapters`, or NO_ADAPTER."""
    states: Int32[np.ndarray, "rows 3"] | None = None
    """How many of each row's tokens enter its recurrent state, and then its `StateSlots`."""
    interventions: Interventions = NO_INTERVENTIONS
    loop: Loop | None = None

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int) -> "Batch":
        groups = _layouts(rows, block_size)
        token_ids = np.fromiter(chain.from_iterable([row.token_ids for row in rows]), np.int32)
        ends = groups[0].query_starts[1:].tolist()
        with_logits = [range(end - row.num_logits, end) for row, end in zip(rows, ends, strict=True)]
        logits_indices = np.fromiter(chain.from_iterable(with_logits), np.int32)
        states = [(len(row.token_ids) - row.num_drafts, *row.state) for row in rows if row.state]
        return cls(token_ids, groups, logits_indices, states=np.array(states, np.int32) if states else None)

    def continued(
        self, token_indices: Int[np.ndarray, "some"], offset: int, counts: Int[np.ndarray, "some"] | int = 1
    ) -> "Batch":
        """Lay out a later pass: `counts` blank tokens that begin `offset` positions after each of these.

        Logits are wanted at all of them, and a recurrent state is updated in the slot that this pass wrote.
        """
        first = self.groups[0]
        rows = first.query_starts.searchsorted(token_indices, "right") - 1
        starts, counts = first.positions[token_indices] + offset, np.full(len(rows), counts, np.int32)
        dropped = [first.dropped[row] for row in rows] if first.dropped else ()
        floors = None if first.floors is None else first.floors[rows]
        groups = tuple(
            Ragged.of(starts, counts, ragged.block_tables[rows], ragged.block_size, dropped, floors)
            for ragged in self.groups
        )
        origins = token_indices.repeat(counts)
        rope_positions = states = None
        if self.rope_positions is not None:  # text goes on from the largest position of any axis
            distances = groups[0].positions - first.positions[origins]
            rope_positions = np.tile(self.rope_positions[:, origins].max(axis=0) + distances, (3, 1))
        if self.states is not None:
            targets = self.states[rows, 2]
            states = np.column_stack([counts, targets, targets])
        return Batch(
            np.zeros(len(origins), np.int32),
            groups,
            np.arange(len(origins), dtype=np.int32),
            rope_positions,
            adapters=self.adapters,
            adapter_indices=None if self.adapter_indices is None else self.adapter_indices[origins],
            states=states,
        )

    @property
    def positions(self) -> Int32[np.ndarray, "tokens"]:
        """Each token's position in its text."""
        return self.groups[0].text_positions

    def features_of(self, insert: Insert) -> Features:
        return self.features[insert.key][:, insert.first : insert.first + len(insert.tokens)]


def later_pass(batch: Batch, loop: Loop, step: int) -> Batch:
    """Lay out the pass that gives a loop's rows their token number `step`, from 0, with blank token ids."""
    return batch.continued(batch.logits_indices[loop.logits_rows[loop.num_steps > step]], step)


def _layouts(rows: Sequence[Row], block_size: int) -> tuple[Ragged, ...]:
    """Lay the rows out in each cache group. Attention sees a shorter sequence where blocks were dropped."""
    starts, lengths = [row.start for row in rows], [len(row.token_ids) for row in rows]
    dropped = [row.dropped for row in rows]
    if any(dropped):
        starts = [row.start - len(row.dropped) * block_size for row in rows]
    else:
        dropped = []
    floors = None
    if any(row.kept_from for row in rows):
        floors = [(row.kept_from or 0) % block_size for row in rows]
    groups = []
    for group in range(len(rows[0].tables)):
        tables = [row.tables[group].array for row in rows]
        if dropped:
            tables = list(map(np.delete, tables, dropped))
        block_tables = np.zeros((len(rows), max(map(len, tables))), np.int32)
        for index, table in enumerate(tables):
            block_tables[index, : len(table)] = table
        groups.append(Ragged.of(starts, lengths, block_tables, block_size, dropped, floors))
    return tuple(groups)
