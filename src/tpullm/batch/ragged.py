"""Where a step's tokens sit in their sequences and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int, Int32


@dataclass(frozen=True, slots=True)
class Ragged:
    """The layout of one step, unpadded: its tokens lie end to end, row after row.

    A row's tokens are the last of its sequence. Rows may share blocks that earlier steps filled,
    but a block that a row writes is that row's alone.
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

    @classmethod
    def of(
        cls,
        starts: Sequence[int] | Int[np.ndarray, "rows"],
        counts: Sequence[int] | Int[np.ndarray, "rows"],
        block_tables: Int32[np.ndarray, "rows blocks"],
        block_size: int,
    ) -> "Ragged":
        """The layout of rows that each compute `counts[r]` tokens from position `starts[r]`."""
        first, count = np.array(starts, np.int32), np.array(counts, np.int32)
        query_starts = np.zeros(len(count) + 1, np.int32)
        np.cumsum(count, out=query_starts[1:])
        row = np.repeat(np.arange(len(count)), count)
        positions = np.arange(len(row), dtype=np.int32) + (first - query_starts[:-1])[row]
        block, offset = np.divmod(positions, block_size)
        slots = block_tables[row, block] * block_size + offset
        return cls(query_starts, first + count, block_tables, positions, slots)

    def piece(self, start: int, stop: int) -> "Ragged":
        """The layout of some of the tokens, as a step that follows those before them."""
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
        )

    def from_block(self, first: int, block_size: int) -> "Ragged":
        """With blocks numbered from `first`."""
        if not first:
            return self
        tables = np.maximum(self.block_tables - first, 0)
        return replace(self, block_tables=tables, slots=self.slots - first * block_size)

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
    """A new array with `values` in its first corner. Axes that `shape` leaves out keep their size."""
    full = (*shape, *values.shape[len(shape) :])
    out = np.full(full, fill, values.dtype) if fill else np.zeros(full, values.dtype)
    out[tuple(map(slice, values.shape))] = values
    return out
