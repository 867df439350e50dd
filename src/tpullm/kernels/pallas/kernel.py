"""The attention kernel: its loops, and everything that moves between HBM and the chip, the KV write included.

It loops over items, and within an item over the tiles of KV that it can see.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpullm.kernels.pallas.layout import LANES, TABLE_BUFFERS, PoolLayout, Tile, Tiles
from tpullm.kernels.pallas.softmax import OnlineSoftmax, SoftmaxState, allocate_state
from tpullm.kernels.pallas.work import Item, Scalar, quotient, remainder

Action = Callable[[jax.Ref, jax.Ref, jax.Ref], None]
Carry = tuple[Scalar, Scalar]
"""The KV buffer of the coming step, and the number of strips on their way to the pool."""


def start(source: jax.Ref, target: jax.Ref, semaphore: jax.Ref) -> None:
    pltpu.make_async_copy(source, target, semaphore).start()


def wait(source: jax.Ref, target: jax.Ref, semaphore: jax.Ref) -> None:
    pltpu.make_async_copy(source, target, semaphore).wait()


class Hbm(NamedTuple):
    tables: jax.Ref
    queries: jax.Ref
    new_slots: jax.Ref
    aliased_pool: jax.Ref
    """The pool as an input. It is the same memory as `pool`, through which it is used."""
    outputs: jax.Ref
    pool: jax.Ref


class Buffers(NamedTuple):
    tables: jax.Ref
    """The block tables of this item, of the next, whose KV is prefetched, and of the one after that."""
    queries: jax.Ref
    new_slots: jax.Ref
    kv: jax.Ref
    outbox: jax.Ref
    """Strips on their way to the pool. Sending them from `kv` would hold up the next prefetch into it."""
    outputs: jax.Ref
    table_arrived: jax.Ref
    tokens_arrived: jax.Ref
    kv_arrived: jax.Ref
    outbox_sent: jax.Ref
    outputs_sent: jax.Ref


def allocate_buffers(layout: PoolLayout, tile: Tile, table_width: int) -> Buffers:
    heads, strips, dma = layout.spec.num_kv_heads, tile.strips_written(layout), pltpu.SemaphoreType.DMA
    queries = (heads, len(layout.key_planes), tile.rows(layout), LANES)
    outputs = (heads, len(layout.value_planes), tile.rows(layout), LANES)
    memory = (
        pltpu.SMEM((TABLE_BUFFERS, 1, table_width), jnp.int32),
        pltpu.VMEM((2, *queries), jnp.float32),
        pltpu.VMEM((2, *layout.slots_shape(strips * layout.strip)), jnp.int32),
        pltpu.VMEM((2, *layout.slots_shape(tile.slots(layout))), layout.bits),
        pltpu.VMEM((strips, *layout.slots_shape(layout.strip)), layout.bits),
        pltpu.VMEM(outputs, jnp.float32),
    )
    semaphores = (dma((TABLE_BUFFERS,)), dma((2,)), dma((2,)), dma(()), dma(()))
    return Buffers._make(memory + semaphores)


class Step(NamedTuple):
    """One tile of KV for one item."""

    item_index: Scalar
    """The item's place in its list."""
    item: Item
    start: Scalar
    """The tile's first position, at the start of a block."""
    buffer: Scalar


@dataclass(frozen=True)
class Transfers:
    """A method describes its DMAs to its `action`: `start` begins them, and a call with `wait` ends them."""

    layout: PoolLayout
    tile: Tile
    hbm: Hbm
    buffers: Buffers
    whole_rows: bool
    """Each item is a whole row, so none reads what another writes, and its tokens move one by one.

    Otherwise a whole tile of tokens moves, overhanging those after the item.
    """

    def table(self, action: Action, index: Scalar, item: Item) -> None:
        buffer = remainder(index, TABLE_BUFFERS)
        arrived = self.buffers.table_arrived.at[buffer]
        action(self.hbm.tables.at[item.row], self.buffers.tables.at[buffer], arrived)

    def tokens(self, action: Action, index: Scalar, item: Item) -> None:
        """Move an item's queries, and its new K and V, which land at their offset within a strip."""
        hbm, buffers, group = self.hbm, self.buffers, self.layout.spec.group
        buffer, offset = remainder(index, 2), remainder(item.position, self.layout.strip)

        def move(first: Scalar | int, count: int) -> None:
            action(
                hbm.queries.at[:, :, pl.ds((item.token + first) * group, count * group)],
                buffers.queries.at[buffer, :, :, pl.ds(first * group, count * group)],
                buffers.tokens_arrived.at[buffer],
            )
            action(
                hbm.new_slots.at[:, :, pl.ds(item.token + first, count)],
                buffers.new_slots.at[buffer, :, :, pl.ds(offset + first, count)],
                buffers.tokens_arrived.at[buffer],
            )

        self._in_pieces(item, move)

    def outputs(self, action: Action, item: Item) -> None:
        group = self.layout.spec.group

        def move(first: Scalar | int, count: int) -> None:
            action(
                self.buffers.outputs.at[:, :, pl.ds(first * group, count * group)],
                self.hbm.outputs.at[:, :, pl.ds((item.token + first) * group, count * group)],
                self.buffers.outputs_sent,
            )

        self._in_pieces(item, move)

    def context(self, action: Action, step: Step) -> None:
        """Move the strips that the item sees and earlier tokens filled, as whole blocks where it can."""
        size, strip = self.layout.paging.block_size, self.layout.strip
        first = self._strips_before(step, step.item.first_visible)
        last = self._strips_before(step, step.item.stored + strip - 1)

        def move(offset: Scalar, count: int) -> None:
            action(
                self._in_pool(step, offset, count),
                self.buffers.kv.at[step.buffer, :, :, pl.ds(pl.multiple_of(offset, count), count)],
                self.buffers.kv_arrived.at[step.buffer],
            )

        per_block = size // strip
        first_block, last_block = quotient(first + per_block - 1, per_block), quotient(last, per_block)
        pl.loop(first_block, last_block)(lambda block: move(block * size, size))
        if per_block > 1:
            whole = jnp.maximum(last_block - first_block, 0) * per_block
            _around(first, first_block * per_block, whole, last, lambda i: move(i * strip, strip))

    def clear_unused(self, step: Step) -> None:
        """Zero the values that no DMA or new token fills: their weight is zero, but zero times NaN is NaN."""
        layout, kv, strip = self.layout, self.buffers.kv, self.layout.strip
        first = self._strips_before(step, step.item.first_visible)
        used = self._strips_before(step, step.item.end + strip - 1) - first
        planes = layout.value_planes
        zeros = jnp.zeros((kv.shape[1], len(planes), strip, LANES), kv.dtype)

        def clear(i: Scalar) -> None:
            kv[step.buffer, :, planes.start : planes.stop, self._strip(i)] = zeros

        _around(0, first, used, self.tile.slots(layout) // strip, clear)

    def write(self, step: Step, in_flight: Scalar) -> Scalar:
        """Put the item's new tokens into the tile and send them to the pool. Return the strips in flight."""
        buffers, strip = self.buffers, self.layout.strip
        first = self._strips_before(step, step.item.stored)
        count = self._strips_before(step, step.item.end + strip - 1) - first
        in_flight = self.settle_writes(in_flight, when=count > 0)

        @pl.loop(0, count)
        def _(i: Scalar) -> None:
            self._merge(step, first + i, i)
            start(buffers.outbox.at[i], self._in_pool(step, (first + i) * strip, strip), buffers.outbox_sent)

        return in_flight + count

    def settle_writes(self, in_flight: Scalar, when: jax.Array | bool = True) -> Scalar:
        """Wait, if `when`, until the pool has all that was sent to it. Return the strips still in flight."""
        count = jnp.where(when, in_flight, 0)
        any_strip = self.hbm.pool.at[0, :, :, pl.ds(0, self.layout.strip)]  # a wait needs only the size
        pl.loop(0, count)(lambda i: wait(self.buffers.outbox.at[i], any_strip, self.buffers.outbox_sent))
        return in_flight - count

    def _merge(self, step: Step, in_tile: Scalar, in_outbox: Scalar) -> None:
        """A strip is its old slots, then the new ones, then zeros where the sequence has yet to reach."""
        buffers, item, strip = self.buffers, step.item, self.layout.strip
        begins = step.start + in_tile * strip
        among_new = self._strip(quotient(begins, strip) - quotient(item.stored, strip))
        old = buffers.kv[step.buffer, :, :, self._strip(in_tile)].astype(jnp.int32)
        new = buffers.new_slots[remainder(step.item_index, 2), :, :, among_new]
        position = begins + lax.broadcasted_iota(jnp.int32, new.shape, 2)
        merged = jnp.where(position < item.stored, old, jnp.where(position < item.end, new, 0))
        merged = merged.astype(buffers.kv.dtype)
        buffers.kv[step.buffer, :, :, self._strip(in_tile)] = merged
        buffers.outbox[in_outbox] = merged

    def _in_pieces(self, item: Item, move: Callable[[Scalar | int, int], None]) -> None:
        if self.whole_rows:
            pl.loop(0, item.num_tokens)(lambda token: move(token, 1))
        else:
            move(0, self.tile.queries)

    def _in_pool(self, step: Step, offset: Scalar, count: int) -> jax.Ref:
        """Return where the pool keeps `count` slots of one block, from `offset` in the tile."""
        size, position = self.layout.paging.block_size, step.start + offset
        block = self.buffers.tables[remainder(step.item_index, TABLE_BUFFERS), 0, quotient(position, size)]
        if count == size:
            return self.hbm.pool.at[block]
        return self.hbm.pool.at[block, :, :, pl.ds(pl.multiple_of(remainder(position, size), count), count)]

    def _strips_before(self, step: Step, position: Scalar) -> Scalar:
        """Count the tile's strips that lie wholly before `position`."""
        return quotient(lax.clamp(0, position - step.start, self.tile.slots(self.layout)), self.layout.strip)

    def _strip(self, i: Scalar) -> pl.Slice | slice:
        return pl.ds(pl.multiple_of(i * self.layout.strip, self.layout.strip), self.layout.strip)


def attention_kernel(
    decode_items: jax.Ref,
    prefill_items: jax.Ref,
    scalars: jax.Ref,
    *in_hbm: jax.Ref,
    layout: PoolLayout,
    tiles: Tiles,
    operand_dtype: np.dtype,
) -> None:
    hbm = Hbm(*in_hbm)

    def sweep(items: jax.Ref, tile: Tile, whole_rows: bool) -> None:
        def run(buffers: Buffers, state: SoftmaxState) -> None:
            transfers = Transfers(layout, tile, hbm, buffers, whole_rows)
            _Sweep(items, transfers, OnlineSoftmax(layout, tile, state, scalars)).run()

        buffers = allocate_buffers(layout, tile, hbm.tables.shape[-1])
        pl.run_scoped(run, buffers, allocate_state(layout, tile, operand_dtype))

    # A prefill tile's output overhangs the tokens after it. Their own output must come later, to replace it.
    sweep(prefill_items, tiles.prefill, whole_rows=False)
    if tiles.decode is not None:
        sweep(decode_items, tiles.decode, whole_rows=True)


@dataclass(frozen=True)
class _Sweep:
    """One list of items, run with one tile. Each step prefetches the next, within an item or across two."""

    items: jax.Ref
    """Their number, and then their fields."""
    transfers: Transfers
    softmax: OnlineSoftmax

    def run(self) -> None:
        count, transfers, zero = self.items[0], self.transfers, jnp.int32(0)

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
        count, item, transfers = self.items[0], self._item(index), self.transfers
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
        if transfers.whole_rows:  # before waiting, so that HBM always has work queued
            transfers.context(start, following)
        transfers.clear_unused(step)
        transfers.context(wait, step)
        in_flight = transfers.write(step, in_flight)
        if not transfers.whole_rows:  # the next item of this row reads from the pool what this one wrote
            reads_writes = (following.item_index > step.item_index) & (following.item.row == step.item.row)
            in_flight = transfers.settle_writes(in_flight, when=reads_writes)
            transfers.context(start, following)
        self.softmax.absorb(transfers.buffers.kv, step.buffer, step.start, step.item.first_visible)
        return in_flight

    def _after(self, step: Step) -> Step:
        """Return the next step. After the very last, it lies past its item's end, with nothing to fetch."""
        onward = step.start + self.transfers.tile.slots(self.transfers.layout)
        moves_on = (onward >= step.item.end) & (step.item_index + 1 < self.items[0])
        index = jnp.where(moves_on, step.item_index + 1, step.item_index)
        item = self._item(index)
        return Step(index, item, jnp.where(moves_on, self._origin(item), onward), 1 - step.buffer)

    def _item(self, index: Scalar) -> Item:
        size = len(Item._fields)
        return Item(*(self.items[1 + size * index + field] for field in range(size)))

    def _origin(self, item: Item) -> Scalar:
        """Return where an item's first tile starts. Earlier blocks are out of its window."""
        return item.first_visible - remainder(item.first_visible, self.transfers.layout.paging.block_size)


def _around(
    first: Scalar | int, gap: Scalar, gap_size: Scalar, last: Scalar | int, body: Callable[[Scalar], None]
) -> None:
    """Run `body` from `first` up to `last`, but for `gap_size` indices from `gap`."""
    pl.loop(first, last - gap_size)(lambda i: body(jnp.where(i < gap, i, i + gap_size)))
