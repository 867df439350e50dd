"""Where a step's tokens sit in their sequences and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from jaxtyping import Int, Int32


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

    @classmethod
    def of(
        cls,
        starts: Sequence[int] | Int[np.ndarray, "rows"],
        counts: Sequence[int] | Int[np.ndarray, "rows"],
        block_tables: Int32[np.ndarray, "rows blocks"],
        block_size: int,
        dropped: Sequence[Sequence[int]] = (),
    ) -> "Ragged":
        """Lay out rows that each compute `counts[r]` tokens from position `starts[r]` of their sequence."""
        first, count = np.array(starts, np.int32), np.array(counts, np.int32)
        query_starts = np.zeros(len(count) + 1, np.int32)
        np.cumsum(count, out=query_starts[1:])
        row = np.repeat(np.arange(len(count)), count)
        positions = np.arange(len(row), dtype=np.int32) + (first - query_starts[:-1])[row]
        block, offset = np.divmod(positions, block_size)
        slots = block_tables[row, block] * block_size + offset
        return cls(query_starts, first + count, block_tables, positions, slots, None, dropped, block_size)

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


def padded(values: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    """Pad `values` at the end of each axis. Axes that `shape` leaves out keep their size."""
    full = (*shape, *values.shape[len(shape) :])
    out = np.full(full, fill, values.dtype) if fill else np.zeros(full, values.dtype)
    out[tuple(map(slice, values.shape))] = values
    return out
