"""The kernel's list of work. An *item* is a run of one row's tokens that fits a query tile."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from tpullm.kernels.contract import AttentionSpec
from tpullm.ragged import Ragged, padded

Scalar = Int32[Array, ""]


class Item(NamedTuple):
    row: Scalar
    token: Scalar
    """Its first token's index in the step."""
    num_tokens: Scalar
    position: Scalar
    """Its first token's position in the sequence."""
    first_visible: Scalar
    """The first position that its first token attends to."""

    @property
    def end(self) -> Scalar:
        return self.position + self.num_tokens


def list_items(
    ragged: Ragged, rows: Int32[np.ndarray, "chosen"], queries: int, capacity: int, spec: AttentionSpec
) -> Int32[np.ndarray, "1+5*capacity"]:
    """Cut `rows` into items of up to `queries` tokens: their number, then their fields, flat for SMEM."""
    starts, ends = ragged.query_starts[rows], ragged.query_starts[rows + 1]
    pieces = -((starts - ends) // queries)
    owner = np.repeat(np.arange(len(rows)), pieces)
    token = starts[owner] + queries * (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner])
    position = ragged.positions[token]
    fields = (
        rows[owner],
        token,
        np.minimum(ends[owner] - token, queries),
        position,
        spec.first_visible(position),
    )
    flat = np.concatenate([[len(owner)], np.stack(fields, axis=1).ravel()], dtype=np.int32)
    return padded(flat, 1 + len(Item._fields) * capacity)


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
