"""The kernel's loops: over items, and within an item over the tiles of KV that it can see."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tpullm.kernels.pallas.layout import Layout
from tpullm.kernels.pallas.softmax import Softmax, State, allocate_state
from tpullm.kernels.pallas.tiles import Tile, Tiles
from tpullm.kernels.pallas.transfers import Buffers, Hbm, Step, Transfers, allocate_buffers, start, wait
from tpullm.kernels.pallas.work import Item, Scalar, count_items, quotient, read_item, remainder

Carry = tuple[Scalar, Scalar]
"""The KV buffer of the coming step, and the number of strips on their way to the pool."""


def attention_kernel(
    decode_items: jax.Ref,
    prefill_items: jax.Ref,
    scalars: jax.Ref,
    tables: jax.Ref,
    queries: jax.Ref,
    new_slots: jax.Ref,
    _aliased_pool: jax.Ref,
    outputs: jax.Ref,
    pool: jax.Ref,
    *,
    layout: Layout,
    tiles: Tiles,
    operand_dtype: np.dtype,
) -> None:
    hbm = Hbm(tables, queries, new_slots, outputs, pool)

    def sweep(items: jax.Ref, tile: Tile, whole_rows: bool) -> None:
        def run(buffers: Buffers, state: State) -> None:
            transfers = Transfers(layout, tile, hbm, buffers, exact=whole_rows)
            _Sweep(items, transfers, Softmax(layout, tile, state, scalars), whole_rows).run()

        scratch = (
            allocate_buffers(layout, tile, tables.shape[-1]),
            allocate_state(layout, tile, operand_dtype),
        )
        pl.run_scoped(run, *scratch)

    # A prefill tile's output overhangs the tokens after it. Their own output must come later, to replace it.
    sweep(prefill_items, tiles.prefill, whole_rows=False)
    if tiles.decode is not None:
        sweep(decode_items, tiles.decode, whole_rows=True)


@dataclass(frozen=True)
class _Sweep:
    """One list of items, run with one tile. Each step prefetches the next, within an item or across two."""

    items: jax.Ref
    transfers: Transfers
    softmax: Softmax
    whole_rows: bool
    """Each item is a whole row, so none reads what another writes."""

    def run(self) -> None:
        count, transfers, zero = count_items(self.items), self.transfers, jnp.int32(0)

        # Not `pl.when`: the fast interpreter of JAX 0.10 copies the pool to pass it through a branch.
        @pl.loop(0, jnp.minimum(count, 1))
        def _(_once: Scalar) -> None:
            pl.loop(0, jnp.minimum(count, 2))(lambda i: transfers.table(start, i, self._item(i)))
            first = self._item(zero)
            transfers.tokens(start, zero, first)
            if self.softmax.has_sinks:
                self.softmax.spread_sinks()
            transfers.table(wait, zero, first)
            transfers.context(start, Step(zero, first, self._origin(first), zero))
            _, in_flight = lax.fori_loop(0, count, self._run_item, (zero, zero))
            transfers.outputs(wait, self._item(count - 1))
            transfers.settle_writes(in_flight)

    def _run_item(self, index: Scalar, carry: Carry) -> Carry:
        count, item, transfers = count_items(self.items), self._item(index), self.transfers
        pl.when(index + 2 < count)(lambda: transfers.table(start, index + 2, self._item(index + 2)))

        @pl.when(index + 1 < count)
        def _() -> None:
            following = self._item(index + 1)
            transfers.tokens(start, index + 1, following)
            transfers.table(wait, index + 1, following)

        transfers.tokens(wait, index, item)
        self.softmax.begin(item, transfers.buffers.queries, remainder(index, 2))
        origin, slots = self._origin(item), transfers.tile.slots(transfers.layout)

        def run_tile(tile: Scalar, carry: Carry) -> Carry:
            buffer, in_flight = carry
            return 1 - buffer, self._run_step(Step(index, item, origin + tile * slots, buffer), in_flight)

        carry = lax.fori_loop(0, quotient(item.end - origin + slots - 1, slots), run_tile, carry)
        pl.when(index > 0)(lambda: transfers.outputs(wait, self._item(index - 1)))
        self.softmax.finish(transfers.buffers.outputs)
        transfers.outputs(start, item)
        return carry

    def _run_step(self, step: Step, in_flight: Scalar) -> Scalar:
        transfers, following = self.transfers, self._after(step)
        if self.whole_rows:  # before waiting, so that HBM always has work queued
            transfers.context(start, following)
        transfers.clear_unused(step)
        transfers.context(wait, step)
        in_flight = transfers.write(step, in_flight)
        if not self.whole_rows:  # the next item of this row reads from the pool what this one wrote
            reads_writes = (following.item_index > step.item_index) & (following.item.row == step.item.row)
            in_flight = transfers.settle_writes(in_flight, when=reads_writes)
            transfers.context(start, following)
        self.softmax.absorb(transfers.buffers.kv, step.buffer, step.start)
        return in_flight

    def _after(self, step: Step) -> Step:
        """Return the next step. After the very last, it lies past its item's end, with nothing to fetch."""
        onward = step.start + self.transfers.tile.slots(self.transfers.layout)
        moves_on = (onward >= step.item.end) & (step.item_index + 1 < count_items(self.items))
        index = jnp.where(moves_on, step.item_index + 1, step.item_index)
        item = self._item(index)
        return Step(index, item, jnp.where(moves_on, self._origin(item), onward), 1 - step.buffer)

    def _item(self, index: Scalar) -> Item:
        return read_item(self.items, index)

    def _origin(self, item: Item) -> Scalar:
        """Return where an item's first tile starts. Earlier blocks are out of its window."""
        return item.first_visible - remainder(item.first_visible, self.transfers.layout.paging.block_size)
