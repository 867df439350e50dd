"""Copies blocks and recurrent states between the devices and the host's memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, Int32, Shaped

Page = list[np.ndarray]
"""One block's slice of each array of its pool."""


class Striping(NamedTuple):
    """Where an array keeps its blocks: each is `size` entries of `axis`."""

    axis: int
    size: int


class PageMover:
    """Moves the pages of one pool. A call takes `width` of them, so that one program each way serves."""

    def __init__(self, stripings: Sequence[Striping], split: PartitionSpec, mesh: Mesh, width: int) -> None:
        self._stripings, self._width = stripings, width
        on_each_device = partial(jax.shard_map, mesh=mesh, check_vma=False)
        whole, stacked = PartitionSpec(), PartitionSpec(None, *split)
        self._read = jax.jit(on_each_device(self._take, in_specs=(split, whole), out_specs=stacked))
        put = on_each_device(self._put, in_specs=(split, whole, stacked), out_specs=split)
        self._write = jax.jit(put, donate_argnums=0)

    def read(self, arrays: list[Array], blocks: Sequence[int]) -> list[Page]:
        pages: list[Page] = []
        for indices in self._calls(len(blocks)):
            stacks = jax.device_get(self._read(arrays, np.array([blocks[i] for i in indices], np.int32)))
            # A view would keep the whole stack alive, beyond the tier's bound.
            pages += [[stack[i].copy() for stack in stacks] for i in range(len(set(indices)))]
        return pages

    def write(self, arrays: list[Array], blocks: Sequence[int], pages: Sequence[Page]) -> list[Array]:
        """Return the arrays with these pages in their blocks. The old arrays are donated."""
        for indices in self._calls(len(blocks)):
            stacks = [np.stack(parts) for parts in zip(*(pages[i] for i in indices), strict=True)]
            arrays = self._write(arrays, np.array([blocks[i] for i in indices], np.int32), stacks)
        return arrays

    def _calls(self, count: int) -> Iterator[Int[np.ndarray, "width"]]:
        """Yield the indices of each call's pages. The last page is repeated as padding."""
        for first in range(0, count, self._width):
            yield np.minimum(np.arange(first, first + self._width), count - 1)

    # Both loop over slices, because a gather or a scatter may copy the whole pool to bring its axis first.

    def _take(self, arrays: list[Array], blocks: Int32[Array, "width"]) -> list[Shaped[Array, "width ..."]]:
        def page(block: Int32[Array, ""]) -> list[Array]:
            pairs = zip(arrays, self._stripings, strict=True)
            return [jax.lax.dynamic_slice_in_dim(x, block * size, size, axis) for x, (axis, size) in pairs]

        return jax.lax.map(page, blocks)

    def _put(
        self, arrays: list[Array], blocks: Int32[Array, "width"], stacks: list[Shaped[Array, "width ..."]]
    ) -> list[Array]:
        def put(i: Int[Array, ""], arrays: list[Array]) -> list[Array]:
            return [
                jax.lax.dynamic_update_slice_in_dim(x, stack[i], blocks[i] * size, axis)
                for x, stack, (axis, size) in zip(arrays, stacks, self._stripings, strict=True)
            ]

        return jax.lax.fori_loop(0, self._width, put, arrays)
