"""What a fork takes from a parent whose KV the prefix cache cannot have."""

from collections.abc import Sequence
from operator import add

from tpullm.batch.plan import BlockCopy, BlockTable, Row, StateSlots, blocks_in
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, Sketch
from tpullm.sched.request import Sample


class InheritedCache(CacheKind):
    """Starts a fork exactly where its parent stood, if caching is off or the parent has dropped blocks.

    The fork shares its parent's full blocks and recurrent state, and gets a copy of a partly filled block.
    While it waits it only has a claim on them, so it keeps nobody from running. If one is overwritten
    meanwhile, it starts as a preempted sample does.
    """

    follows_every_token = True

    def __init__(self, limits: Limits, caching: bool, pool: BlockPool, slots: BlockPool | None) -> None:
        self._limits, self._caching, self._pool, self._slots = limits, caching, pool, slots
        self._origins: dict[Sample, Row] = {}
        """For each fork that has yet to finish a step, an empty row of its parent's."""
        self.sources: dict[Sample, list[int]] = {}
        """The blocks that each admitted fork holds until a step has copied them."""

    def attach(self, sketch: Sketch, sample: Sample, row: Row) -> Row:
        if (origin := self._origins.get(sample)) is None:
            return row
        is_intact = all(sketch.over(pool).keeps(blocks, sample) for pool, blocks in self._claims(origin))
        if not (is_intact and self._has_room(sketch, sample, origin)):
            return row
        tables = tuple(
            BlockTable(table[: origin.start // self._limits.block_size]) for table in origin.tables
        )
        return row._replace(start=origin.start, tables=tables, state=origin.state, dropped=origin.dropped)

    def allocate(self, sketch: Sketch, sample: Sample, row: Row) -> Row:
        if sample in self._origins and (sources := self._partial_blocks(sample, row)):
            if sample not in self.sources:
                sketch.blocks.hold(sources)
            targets = [table[row.start // self._limits.block_size] for table in row.tables]
            sketch.copies += map(BlockCopy, sources, targets)
        return row

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        if parent and (origin := self._standing_of(parent)):
            self._origins[sample] = origin
            for pool, blocks in self._claims(origin):
                pool.claim(blocks, sample)

    def reserve(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        for sample, row in zip(samples, rows, strict=True) if self._origins else ():
            if sample in self._origins and sample not in self.sources:
                self.sources[sample] = self._partial_blocks(sample, row)
                self._pool.hold(self.sources[sample])

    def advance(self, sample: Sample, row: Row) -> None:
        if sample in self._origins:
            self.release(sample)

    def release(self, sample: Sample) -> None:
        if origin := self._origins.pop(sample, None):
            for pool, blocks in self._claims(origin):
                pool.unclaim(blocks, sample)
            self._pool.release(self.sources.pop(sample, ()))

    def _standing_of(self, parent: Sample) -> Row | None:
        """Describe what a fork can take from the parent, unless the prefix cache has all there is."""
        if origin := self._origins.get(parent):  # its own blocks may not have been written yet
            is_intact = all(pool.keeps(blocks, parent) for pool, blocks in self._claims(origin))
            return origin if is_intact else None
        if not parent.num_computed or (self._caching and not parent.dropped):
            return None
        row, num_blocks = parent.row(parent.num_computed), self._limits.blocks_for(parent.num_computed)
        tables = tuple(BlockTable(table[:num_blocks]) for table in row.tables)
        return row._replace(tables=tables, state=row.state and StateSlots(row.state.source))

    def _claims(self, origin: Row) -> list[tuple[BlockPool, Sequence[int]]]:
        state = [(self._slots, [origin.state.source])] if self._slots and origin.state else []
        return [(self._pool, blocks_in(origin.tables)), *state]

    def _has_room(self, sketch: Sketch, sample: Sample, origin: Row) -> bool:
        """Check that the fork fits while it also holds the blocks that it copies."""
        limits = self._limits
        length = min(sample.num_tokens - len(origin.dropped) * limits.block_size, limits.pool_capacity)
        for_sources = limits.peak_blocks_by_pool(origin.start % limits.block_size)
        needed = list(map(add, limits.peak_blocks_by_pool(length), for_sources))
        return sketch.blocks.has_room(needed, blocks_in(origin.tables))

    def _partial_blocks(self, sample: Sample, row: Row) -> list[int]:
        """List the blocks to copy. A row that starts from the prefix cache starts at a block's edge."""
        is_partial = row.start % self._limits.block_size
        return [table[-1] for table in self._origins[sample].tables] if is_partial else []
