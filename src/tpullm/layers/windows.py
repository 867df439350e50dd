"""A vision tower's attention within square windows of patches, in time linear in the patches.

A program serves pictures of any shape, and the windows at a picture's edges are smaller than the others.
So the patches are sorted by window, with no gaps, and cut into chunks of one whole window's size. A patch's
window then lies within its own chunk and the two beside it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.kernels.xla.products import einsum

Heads = Float[Array, "patches heads head_dim"]


class Windows(NamedTuple):
    ranks: Int[Array, "patches"]
    """Each patch's place in the sorted order. Padding's is out of range."""
    order: Int[Array, "chunks size"]
    """The patch at each place, which is out of range after the last."""
    ids: Int[Array, "chunks size"]
    """The window at each place, which is 0 after the last."""

    @classmethod
    def of(cls, places: Int[Array, "2 patches"], grid: Int[np.ndarray | Array, "2"], side: int) -> "Windows":
        """Lay windows of `side` x `side` patches over a picture, from its top left corner."""
        (row, column), size = places, side**2
        top, left = row // side * side, column // side * side
        height, width = jnp.minimum(side, grid[0] - top), jnp.minimum(side, grid[1] - left)
        first = top * grid[1] + left * height
        total = -(-len(row) // size) * size
        ranks = jnp.where(row < grid[0], first + (row - top) * width + column - left, total)
        order = jnp.full(total, total).at[ranks].set(jnp.arange(len(row)), mode="drop")
        ids = jnp.zeros(total, jnp.int32).at[ranks].set(first + 1, mode="drop")
        return cls(ranks, order.reshape(-1, size), ids.reshape(-1, size))

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """The queries are scaled already. Padding is never read, and its results are zeros."""
        queries, keys, values = (jnp.take(x, self.order, axis=0, fill_value=0) for x in (q, k, v))
        visible = self.ids[:, None, :, None] == _with_neighbours(self.ids)[:, None, None, :]
        scores = einsum("cqhd,ckhd->chqk", queries, _with_neighbours(keys), q.dtype)
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = einsum("chqk,ckhd->cqhd", weights, _with_neighbours(values), q.dtype).astype(q.dtype)
        return jnp.take(mixed.reshape(-1, *q.shape[1:]), self.ranks, axis=0, fill_value=0)


def _with_neighbours(chunks: Array) -> Array:
    """Join each chunk to the one before it and the one after. Zeros lie beyond the ends."""
    padded = jnp.pad(chunks, [(1, 1)] + [(0, 0)] * (chunks.ndim - 1))
    return jnp.concatenate([padded[:-2], chunks, padded[2:]], axis=1)
