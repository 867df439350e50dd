"""The kernel's list of work. An *item* is a run of one row's tokens that fits a query tile.

An item writes its tokens' K and V as it attends. The tokens of a bidirectional stretch need those of later
items, so they come twice: once to write, and once more to read.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Int32

from tpullm.batch.ragged import Ragged, padded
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


def most_items(num_rows: int, num_tokens: int, queries: int, spec: AttentionSpec) -> int:
    if not spec.bidirectional:
        return num_rows + num_tokens // queries
    # A stretch brings three runs: its own two, and the text after it. A row may begin inside one.
    return num_rows + 3 * (num_rows + num_tokens // spec.bidirectional) + 2 * (num_tokens // queries)


def list_items(
    ragged: Ragged, rows: Int32[np.ndarray, "chosen"], queries: int, capacity: int, spec: AttentionSpec
) -> Int32[np.ndarray, "1+7*capacity"]:
    """Cut `rows` into items of up to `queries` tokens: their number, then their fields, flat for SMEM."""
    rows, starts, ends, rereads = _runs(ragged, rows)
    pieces = -((starts - ends) // queries)
    owner = np.repeat(np.arange(len(rows)), pieces)
    token = starts[owner] + queries * (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner])
    count, position = np.minimum(ends[owner] - token, queries), ragged.positions[token]
    last, rereads = ragged.last_visible[token], rereads[owner] > 0
    only_writes = ~rereads & (ragged.last_visible[starts] > ragged.positions[starts])[owner]
    fields = (
        rows[owner],
        token,
        count,
        position,
        np.where(only_writes, position, spec.first_visible(position)),
        np.where(rereads, last + 1, position),
        np.where(rereads, last + 1, position + count),
    )
    flat = np.concatenate([[len(owner)], np.stack(fields, axis=1).ravel()], dtype=np.int32)
    return padded(flat, 1 + len(Item._fields) * capacity)


def _runs(ragged: Ragged, rows: Int32[np.ndarray, "chosen"]) -> Int32[np.ndarray, "4 runs"]:
    """Each run's row, first token and end, and whether its tokens have come before."""
    starts, ends = ragged.query_starts[rows], ragged.query_starts[rows + 1]
    if ragged.ahead is None:
        return np.stack([rows, starts, ends, np.zeros_like(rows)])
    runs = []
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        at = start
        while at < end:
            if ahead := int(ragged.ahead[at]):
                stop = at + ahead + 1
                runs += [(row, at, stop, False), (row, at, stop, True)]
            else:
                stop = at + int(np.argmax(np.append(ragged.ahead[at:end], 1) > 0))
                runs.append((row, at, stop, False))
            at = stop
    return np.array(runs, np.int32).reshape(-1, 4).T


def quotient(x: Scalar, n: int) -> Scalar:
    """`x // n` for `x >= 0`. The operator spends several scalar instructions on the sign."""
    return lax.shift_right_logical(x, n.bit_length() - 1) if n.bit_count() == 1 else lax.div(x, n)


def remainder(x: Scalar, n: int) -> Scalar:
    """`x % n` for `x >= 0`."""
    return x & (n - 1) if n.bit_count() == 1 else lax.rem(x, n)


def count_items(items: jax.Ref) -> Scalar:
    return items[0]


def read_item(items: jax.Ref, index: Scalar | int) -> Item:
    size = len(Item._fields)
    return Item(*(items[1 + size * index + field] for field in range(size)))
