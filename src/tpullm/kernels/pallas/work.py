"""The kernel's list of work. An *item* is a run of one row's tokens that fits a query tile.

An item writes its tokens' K and V as it attends. The tokens of a bidirectional stretch need those of later
items, so they come twice: once to write, and once more to read.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Int, Int32

from tpullm.batch.inputs import Ragged, padded
from tpullm.kernels.contract import AttentionSpec

Scalar = Int32[Array, ""]
Field = Int[Array, "*items"]
"""A kernel reads one item, and the host counts over all of them."""


class Item(NamedTuple):
    row: Field
    token: Field
    """Its first token's index in the step."""
    num_tokens: Field
    position: Field
    """Its first token's position in the sequence."""
    first_visible: Field
    """The first position that its first token attends to."""
    stored: Field
    """The pool has the positions before this, and all the item's tokens see them."""
    end: Field
    """The item writes the positions from `stored` up to this, and sees no further."""
    text_position: Field
    """Its first token's position in the text, where windows are measured and dropped blocks count."""
    gap: Field
    """How many positions were dropped before the edge of its tokens' windows."""


def most_items(num_rows: int, num_tokens: int, queries: int, spec: AttentionSpec, block_size: int) -> int:
    items = num_rows + num_tokens // queries
    if spec.window or spec.chunk:  # a run is cut each time that its window's edge enters a dropped block
        items += num_rows + num_tokens // block_size
    if spec.bidirectional:
        # A stretch brings three runs: its own two, and the text after it. A row may begin inside one.
        items = 2 * items + 3 * (num_rows + num_tokens // spec.bidirectional)
    return items


def window_gaps(ragged: Ragged, spec: AttentionSpec) -> Int32[np.ndarray, "tokens"]:
    """Count, for each token, the dropped positions up to the end of the block where its window begins."""
    gaps = np.zeros_like(ragged.positions)
    for row, dropped in enumerate(ragged.dropped if spec.window or spec.chunk else ()):
        tokens = slice(ragged.query_starts[row], ragged.query_starts[row + 1])
        blocks = spec.first_visible(ragged.text_positions[tokens]) // ragged.block_size
        gaps[tokens] = np.searchsorted(dropped, blocks, side="right") * ragged.block_size
    return gaps


def list_items(
    ragged: Ragged, rows: Int32[np.ndarray, "chosen"], queries: int, capacity: int, spec: AttentionSpec
) -> Int32[np.ndarray, "1+9*capacity"]:
    """Cut `rows` into items of up to `queries` tokens: their number, then their fields, flat for SMEM."""
    gaps = window_gaps(ragged, spec)
    rows, starts, ends, rereads, only_writes = _runs(ragged, rows, gaps)
    pieces = -((starts - ends) // queries)
    run = np.repeat(np.arange(len(rows)), pieces)
    token = starts[run] + queries * (np.arange(len(run)) - (np.cumsum(pieces) - pieces)[run])
    count, position = np.minimum(ends[run] - token, queries), ragged.positions[token]
    fields = (
        rows[run],
        token,
        count,
        position,
        np.where(only_writes[run], position, ragged.first_visible(spec)[token]),
        np.where(rereads[run], ragged.last_visible[token] + 1, position),
        np.where(rereads[run], ragged.last_visible[token] + 1, position + count),
        ragged.text_positions[token],
        gaps[token],
    )
    flat = np.concatenate([[len(run)], np.stack(fields, axis=1).ravel()], dtype=np.int32)
    return padded(flat, 1 + len(Item._fields) * capacity)


def _runs(
    ragged: Ragged, rows: Int32[np.ndarray, "chosen"], gaps: Int32[np.ndarray, "tokens"]
) -> Int32[np.ndarray, "5 runs"]:
    """Return each run's row, first token and end, and whether it only reads, or only writes."""
    starts, ends = ragged.query_starts[rows], ragged.query_starts[rows + 1]
    if ragged.ahead is None and not gaps.any():
        return np.stack([rows, starts, ends, np.zeros_like(rows), np.zeros_like(rows)])
    ahead, runs = ragged.last_visible - ragged.positions, []
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        token = start
        while token < end:
            if is_stretch := bool(ahead[token]):
                stop = token + int(ahead[token]) + 1
                runs.append((row, token, stop, False, True))
            else:
                stop = token + int(np.argmax([*(ahead[token:end] > 0), True]))
            cuts = token + 1 + np.flatnonzero(np.diff(gaps[token:stop]))
            runs += [(row, *bounds, is_stretch, False) for bounds in pairwise([token, *cuts, stop])]
            token = stop
    return np.array(runs, np.int32).reshape(-1, 5).T


def quotient(x: Scalar, n: int) -> Scalar:
    """Return `x // n` for `x >= 0`. The operator spends several scalar instructions on the sign."""
    return lax.shift_right_logical(x, n.bit_length() - 1) if n.bit_count() == 1 else lax.div(x, n)


def remainder(x: Scalar, n: int) -> Scalar:
    """Return `x % n` for `x >= 0`."""
    return x & (n - 1) if n.bit_count() == 1 else lax.rem(x, n)
