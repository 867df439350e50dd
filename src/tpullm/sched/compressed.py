"""Samples whose KV is compressed: where their rows must end, and which blocks they then give up.

A compression moves the entries that are kept to the slots of the latest `budget` positions. So the sample
holds one unbroken stretch of its text, from `kept_from` on, and the blocks before that are dropped. Its
blocks are rewritten, so it shares none: it has no hit, caches nothing, and its forks start from nothing.
"""

from tpullm.batch.compression import KVHistory
from tpullm.batch.plan import Row, blocks_lost
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, TentativePlan
from tpullm.sched.request import Sample


class CompressedCache(CacheKind):
    def __init__(self, block_size: int, pool: BlockPool) -> None:
        self._block_size, self._pool = block_size, pool
        self.histories: dict[Sample, KVHistory | None] = {}
        """Each queued sample that has a method, with what the method knows of it once it has run."""

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        points = sample.request.spec.compression_points
        return min(end, points.after(row.start)) if points else end

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        if not sample.shares_kv:
            self.histories[sample] = None

    def release(self, sample: Sample) -> None:
        self.histories.pop(sample, None)

    def drop_all_but(self, sample: Sample, num_kept: int) -> tuple[int, ...]:
        """Free the blocks before a sample's latest entries, and return them."""
        sample.kept_from = sample.num_computed - num_kept
        indices = range(sample.kept_from // self._block_size)
        tables = tuple(table.without(indices[len(sample.dropped) :]) for table in sample.tables)
        lost = blocks_lost(sample.tables, tables)
        self._pool.release(lost)
        sample.tables, sample.dropped = tables, tuple(indices)
        return lost
