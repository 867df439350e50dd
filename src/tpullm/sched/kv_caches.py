"""The kinds of cache that keep KV in blocks: all of it, a window of it, or what a policy has not dropped."""

from collections.abc import Sequence

from tpullm.batch.plan import NO_BLOCK, BlockTable, Row, blocks_lost
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, Sketch
from tpullm.sched.request import Sample


class FullCache(CacheKind):
    """The KV of one cache group, whose table is a sample's `tables[index]`."""

    def __init__(self, index: int, limits: Limits, pool: BlockPool) -> None:
        self._index, self._group = index, limits.groups[index]
        self._block_size, self._pool = limits.block_size, pool

    def lookup(self, sketch: Sketch, hashes: Sequence[bytes]) -> int:
        return len(self._cached_table(sketch, hashes))

    def attach(self, sketch: Sketch, sample: Sample, row: Row) -> Row:
        table = self._cached_table(sketch, sample.block_hashes[: row.start // self._block_size])
        return row._replace(tables=(*row.tables[: self._index], BlockTable(table)))

    def _cached_table(self, sketch: Sketch, hashes: Sequence[bytes]) -> list[int]:
        """Find the blocks that the token after `hashes` would see, up to the first that is not cached."""
        first = self._group.first_block(len(hashes) * self._block_size, self._block_size)
        return [NO_BLOCK] * first + sketch.blocks.cached_run(self._index, hashes[first:])


class WindowCache(FullCache):
    """The KV of a group with a sliding window or a chunk. It frees what no token will see again."""

    follows_every_token = True

    def advance(self, sample: Sample, row: Row) -> None:
        old_first = self._group.first_block(row.start, self._block_size)
        new_first = self._group.first_block(sample.num_computed, self._block_size)
        if old_first < new_first:
            tables = list(sample.tables)
            table = tables[self._index]
            self._pool.release([block for block in table[old_first:new_first] if block != NO_BLOCK])
            tables[self._index] = table.without(range(old_first, new_first))
            sample.tables = tuple(tables)


class EvictingCache(CacheKind):
    """Drops the blocks that a policy names from every group, so that a text may be longer than the pool.

    No attention layer sees a dropped block. Tokens keep their positions, in which windows and chunks are
    measured, and a recurrent state keeps what it has taken in.
    """

    def begin(self, sketch: Sketch) -> None:
        for sample in sketch.ranking.running:
            row = self.attach(sketch, sample, sample.row(sample.num_computed))
            if row.tables is not sample.tables:
                sketch.blocks.release(blocks_lost(sample.tables, row.tables))
                sketch.trimmed[sample] = row
            if row.start == sketch.farthest(row):
                sketch.out_of_kv.append(sample)

    def attach(self, sketch: Sketch, sample: Sample, row: Row) -> Row:
        # A waiting sample with no hit has nothing to drop, and the policy is not asked about it.
        if (row.start or sample.tables) and (indices := sketch.ranking.dropped(sample, row)):
            tables = tuple(table.without(indices) for table in row.tables)
            return row._replace(tables=tables, dropped=tuple(sorted([*row.dropped, *indices])))
        return row

    def reach(self, sketch: Sketch, sample: Sample, row: Row, end: int) -> int:
        return min(end, sketch.farthest(row))
