"""The interface of a kind of cache, and the tentative plan that the planner builds with them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tpullm.batch.media import EncoderInput
from tpullm.batch.plan import BlockCopy, Row, blocks_in
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool, TentativePool
from tpullm.sched.policies import Ranking
from tpullm.sched.request import Sample


class Hit(NamedTuple):
    """What the caches have for a waiting sample."""

    num_tokens: int
    branch_point: int
    """Where its tokens part from all the cached blocks. A hit ends sooner if it needs more than blocks."""


class TentativePlan:
    """The step being planned, which becomes a `Decision`. It lies over the pools and changes nothing."""

    def __init__(self, limits: Limits, pool: BlockPool, ranking: Ranking) -> None:
        self.limits, self.ranking = limits, ranking
        self.tokens_left = limits.max_num_batched_tokens
        self.blocks = TentativePool(pool)
        self._groups_in_pool = Counter(group.pool for group in limits.groups)
        self._overlays = {pool: self.blocks}
        self.rows: dict[Sample, Row] = {}
        self.hits: dict[Sample, Hit] = {}
        self.trimmed: dict[Sample, Row] = {}
        self.out_of_kv: list[Sample] = []
        self.encodes: dict[bytes, EncoderInput] = {}
        self.copies: list[BlockCopy] = []

    def over(self, pool: BlockPool) -> TentativePool:
        """Return the pool as this step would leave it."""
        if pool not in self._overlays:
            self._overlays[pool] = TentativePool(pool)
        return self._overlays[pool]

    def fits(self, sample: Sample, row: Row, end: int) -> bool:
        """Check that all of a waiting sample fits, since a first chunk alone would soon be thrown away."""
        length = sample.num_tokens
        if length > self.limits.pool_capacity:  # it will never hold all its blocks at once
            length = end - len(row.dropped) * self.limits.block_size
        return self.blocks.has_room(self.limits.peak_blocks_by_pool(length), blocks_in(row.tables))

    def can_grow(self, row: Row, end: int) -> bool:
        missing = self.limits.blocks_for(end) - len(row.tables[0])
        return missing <= 0 or missing <= self._num_spare()

    def grow(self, row: Row, end: int) -> Row:
        """Extend every table of the row to hold `end` tokens, or as far as the free blocks go."""
        missing = self.limits.blocks_for(end) - len(row.tables[0])
        if missing <= 0 or not (count := min(missing, self._num_spare())):
            return row
        pairs = zip(self.limits.groups, row.tables, strict=True)
        tables = [table.extended(self.blocks.allocate(group.pool, count)) for group, table in pairs]
        return row._replace(tables=tuple(tables))

    def farthest(self, row: Row) -> int:
        """Return the position at which the row's sample would need more than the whole pool."""
        return len(row.dropped) * self.limits.block_size + self.limits.pool_capacity

    def _num_spare(self) -> int:
        """Count the blocks that each of a sample's tables could gain."""
        return min([self.blocks.num_free[pool] // count for pool, count in self._groups_in_pool.items()])


class CacheKind:
    """Something that a sample needs in order to run: a group's KV, a recurrent state, an image's features.

    Each kind is asked in turn, and by default it has no objection and nothing to do. The planner calls the
    methods that take a tentative plan, which may change only that. The scheduler calls the other four.
    """

    follows_every_token = False
    """If not, it is never asked to `advance`, nor to `allocate` for a token that is decoded in mid-block."""

    def trim(self, tentative: TentativePlan) -> None:
        """Take blocks from the running samples, before any is served."""

    def lookup(self, tentative: TentativePlan, hashes: Sequence[bytes]) -> int:
        """Return an upper bound on the hit, in blocks. It is `len(hashes)` only if a hit can end there."""
        return len(hashes)

    def attach(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        """Add this cache's part of a hit to the empty row of a waiting sample."""
        return row

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        """Return `end`, or an earlier position at which the row must stop."""
        return end

    def admits(self, tentative: TentativePlan, sample: Sample) -> bool:
        return True

    def allocate(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        """Give a row that will run what it needs. The planner then adds any blocks that it still lacks."""
        return row

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        """Note a sample that begins to wait. A new fork comes with its parent."""

    def reserve(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        """Take what `allocate` chose for a plan's rows."""

    def advance(self, sample: Sample, row: Row) -> None:
        """Catch up with a row that has run."""

    def release(self, sample: Sample) -> None:
        """Let go of a sample that has ended or is preempted."""
