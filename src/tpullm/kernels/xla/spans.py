"""Cuts a step's attention into spans, on the host: a few queries and the stretch of KV that they all read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tpullm.batch.ragged import Ragged
from tpullm.kernels.contract import AttentionSpec

_LONGEST_SHARER = 32  # a row with more tokens than this makes good use of the KV that it reads
_SHORTEST_SHARE = 64


class Span(NamedTuple):
    queries: list[int] | range
    row: int
    """Whose block table to read."""
    start: int
    stop: int


def spans_of(ragged: Ragged, spec: AttentionSpec, block_size: int, share: bool) -> list[Span]:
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
                spans.append(Span(tokens, rows[0], start, stop))
                for row in rows:
                    unshared[row] = stop
    return spans + [
        Span(range(starts[r], starts[r + 1]), r, unshared[r], lengths[r]) for r in range(len(lengths))
    ]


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
