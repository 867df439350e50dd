"""Everything that moves between HBM and the chip, the KV write included.

Methods that take an `action` describe their DMAs to it: `start` begins them, and a second call with
`wait` ends them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpullm.kernels.pallas.layout import LANES, Layout
from tpullm.kernels.pallas.tiles import TABLE_BUFFERS, Tile
from tpullm.kernels.pallas.work import Item, Scalar, quotient, remainder

Action = Callable[[jax.Ref, jax.Ref, jax.Ref], None]


def start(source: jax.Ref, target: jax.Ref, semaphore: jax.Ref) -> None:
    pltpu.make_async_copy(source, target, semaphore).start()


def wait(source: jax.Ref, target: jax.Ref, semaphore: jax.Ref) -> None:
    pltpu.make_async_copy(source, target, semaphore).wait()


class Hbm(NamedTuple):
    tables: jax.Ref
    queries: jax.Ref
    new_slots: jax.Ref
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


def allocate_buffers(layout: Layout, tile: Tile, table_width: int) -> Buffers:
    heads, strips, dma = layout.spec.num_kv_heads, tile.strips_written(layout), pltpu.SemaphoreType.DMA
    queries, outputs = (
        (heads, len(p), tile.rows(layout), LANES) for p in (layout.key_planes, layout.value_planes)
    )
    return Buffers._make(
        (
            pltpu.SMEM((TABLE_BUFFERS, 1, table_width), jnp.int32),
            pltpu.VMEM((2, *queries), jnp.float32),
            pltpu.VMEM((2, *layout.slots_shape(strips * layout.strip)), jnp.int32),
            pltpu.VMEM((2, *layout.slots_shape(tile.slots(layout))), layout.bits),
            pltpu.VMEM((strips, *layout.slots_shape(layout.strip)), layout.bits),
            pltpu.VMEM(outputs, jnp.float32),
            dma((TABLE_BUFFERS,)),
            dma((2,)),
            dma((2,)),
            dma(()),
            dma(()),
        )
    )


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
    layout: Layout
    tile: Tile
    hbm: Hbm
    buffers: Buffers
    exact: bool
    """Move an item's tokens one by one. Otherwise a whole tile moves, overhanging the tokens after it."""

    def table(self, action: Action, index: Scalar, item: Item) -> None:
        buffer = remainder(index, TABLE_BUFFERS)
        action(
            self.hbm.tables.at[item.row],
            self.buffers.tables.at[buffer],
            self.buffers.table_arrived.at[buffer],
        )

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
        if self.exact:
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


def _around(
    first: Scalar | int, gap: Scalar, gap_size: Scalar, last: Scalar | int, body: Callable[[Scalar], None]
) -> None:
    """Run `body` from `first` up to `last`, but for `gap_size` indices from `gap`."""
    pl.loop(first, last - gap_size)(lambda i: body(jnp.where(i < gap, i, i + gap_size)))
