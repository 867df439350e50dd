"""The tentative plan, and what the planner asks as it builds one: the kinds of cache, and the lookahead."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpullm.batch.media import EncoderInput
from tpullm.batch.plan import BlockCopy, Row, Transfer, blocks_in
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
        self.blocks = TentativePool(pool, ranking.block_ranks)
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
            self._overlays[pool] = TentativePool(pool, {})
        return self._overlays[pool]

    def fits(self, sample: Sample, row: Row, end: int) -> bool:
        """Check that all of a waiting sample fits, since a first chunk alone would soon be thrown away."""
        length = sample.num_tokens
        if points := sample.request.spec.compression_points:
            length = points.most_slots(length, self.limits.block_size)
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

    def make_way(self, tentative: TentativePlan, sample: Sample) -> None:
        """Give back what a running sample holds besides its blocks, for a waiting one to take."""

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

    def transfers(self, tentative: TentativePlan) -> Iterable[Transfer]:
        """List what must move between the device and the host, once every row has been planned."""
        return ()

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        """Note a sample that begins to wait. A new fork comes with its parent."""

    def reserve(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        """Take what `allocate` chose for a plan's rows."""

    def advance(self, sample: Sample, row: Row) -> None:
        """Catch up with a row that has run."""

    def release(self, sample: Sample) -> None:
        """Let go of a sample that has ended or is preempted."""


@dataclass(frozen=True)
class Lookahead:
    """Lets a row go beyond its sample's tokens, using only what is spare. By default it does not."""

    max_tokens: int = 0
    """How many tokens a row may compute beyond its sample's last."""
    edge_margins: Sequence[int] = ()
    """For each cache that acts at the edges of blocks, how far short of one those tokens must stop."""

    def spend_tokens(self, tentative: TentativePlan) -> None:
        """Use the tokens that the running samples have left, before any sample is admitted."""

    def spend_blocks(self, tentative: TentativePlan) -> None:
        """Use the blocks that every row has left."""

    def _room(self, end: int, block_size: int) -> int:
        room = self.max_tokens
        for margin in self.edge_margins:
            room = min(room, -(end + margin) % block_size)
        return room


class Drafts(Lookahead):
    """Verifies drafts, and makes room for the next ones. A drafter keeps its KV under a row's first table."""

    def spend_tokens(self, tentative: TentativePlan) -> None:
        for sample, row in tentative.rows.items():
            if sample.drafts and row.end == sample.num_tokens:
                room = self._room(row.end, tentative.limits.block_size)
                if points := sample.request.spec.compression_points:  # only a known token may reach one
                    room = min(room, max(0, points.after(row.start) - 1 - row.end))
                drafts = sample.drafts[: min(tentative.tokens_left, room)]
                tentative.tokens_left -= len(drafts)
                tentative.rows[sample] = row._replace(
                    token_ids=row.token_ids + drafts,
                    num_logits=row.num_logits + len(drafts),
                    num_drafts=len(drafts),
                )

    def spend_blocks(self, tentative: TentativePlan) -> None:
        for sample, row in tentative.rows.items():
            if row.end >= sample.num_tokens:
                longest = min(len(sample.prompt_ids) + sample.rules.max_tokens - 1, tentative.farthest(row))
                tentative.rows[sample] = tentative.grow(row, min(row.end + 1 + self.max_tokens, longest))


class SeveralSteps(Lookahead):
    """Lets the device decode on without the host."""

    def spend_blocks(self, tentative: TentativePlan) -> None:
        size = tentative.limits.block_size
        for sample, row in tentative.rows.items():
            end = row.end
            if end < sample.num_tokens or (steps := sample.steps_alone(1 + self._room(end, size))) < 2:
                continue
            grown = tentative.grow(row, end + steps - 1)
            steps = min(steps, len(grown.tables[0]) * size - end + 1)
            tentative.rows[sample] = Row(*grown[:-1], num_steps=steps)  # twice as fast as _replace
