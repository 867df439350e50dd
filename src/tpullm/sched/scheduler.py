"""The queues, the block pool and the encoder cache. All of it can be rebuilt from the samples' tokens."""

from collections.abc import Collection, Iterable, Mapping

from sortedcontainers import SortedKeyList

from tpullm.config import Limits
from tpullm.media import Features
from tpullm.plan import NO_BLOCK, BlockTable, Event, Row, blocks_in
from tpullm.request import Sample
from tpullm.sched.blocks import BlockPool, hash_chain
from tpullm.sched.encoder_cache import EncoderCache
from tpullm.sched.planner import Decision, Planner, Seat
from tpullm.sched.policies import Policy, Ranking, UserRanking, queue_key
from tpullm.sched.state import EngineState, RequestView


class Scheduler:
    def __init__(self, limits: Limits, policy: str | Policy, caching: bool, max_drafts: int) -> None:
        self.limits, self.caching = limits, caching
        self._policy, self._max_drafts = policy, max_drafts
        self._key = queue_key(policy)
        self._windowed = any(group.reach for group in limits.groups)
        self.restart([])

    def restart(self, samples: Iterable[Sample]) -> None:
        """Start from an empty pool, with the unfinished `samples` waiting to be computed again."""
        self.pool = BlockPool(self.limits.num_blocks)
        self.encoded = EncoderCache()
        self.running = SortedKeyList(key=self._key)
        self.waiting = SortedKeyList(key=self._key)
        for sample in samples:
            _unseat(sample)
            if not sample.finish:
                self.add(sample)

    def add(self, sample: Sample) -> None:
        self.waiting.add(sample)

    def remove(self, sample: Sample) -> None:
        (self.running if sample.tables else self.waiting).discard(sample)
        self.pool.release(blocks_in(sample.tables))
        _unseat(sample)
        self.encoded.trim(self.running, self.limits.encoder_cache)

    def plan(self, num_steps: int) -> Decision:
        if not self.running and not self.waiting:
            return Decision()
        if isinstance(self._policy, str):
            ranking = Ranking(self.running, self.waiting)
        else:
            ranking = UserRanking(self._policy, self.running, self.waiting, self.state(num_steps))
        return Planner(self.limits, self.pool, self.encoded, ranking, self.caching, self._max_drafts).decide()

    def reserve(self, decision: Decision) -> list[Event]:
        """Apply a plan's preemptions, admissions and allocations.

        This is never undone: an execution that failed may already have overwritten an evicted block.
        """
        events = []
        for sample in decision.preempted:
            events.append(
                Event("preempted", sample.request.id, "kv_pool_full", sample.index, blocks_in(sample.tables))
            )
            self.remove(sample)
            self.add(sample)
        for seat in decision.seats:
            if seat.tables is not seat.sample.tables:
                events += self._take_blocks(seat)
        return events

    def commit(
        self, decision: Decision, corrupt: Collection[Sample], features: Mapping[bytes, Features]
    ) -> None:
        """Catch up with the tokens that the step's samples have gained."""
        self.encoded.keep(features)
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            if not sample.tables:  # a logits processor aborted it in mid-step
                continue
            if sample in corrupt:
                self.pool.forget(blocks_in(sample.tables))
                self.encoded.forget([span.input.key for span in sample.request.order.spans])
            else:
                self._advance(sample, row)
            if sample.finish:
                self.remove(sample)
        self.encoded.trim(self.running, self.limits.encoder_cache)

    def reset_prefix_cache(self) -> None:
        self.pool.forget(list(self.pool.key_of))
        self.encoded.trim(self.running, 0)

    def state(self, num_steps: int) -> EngineState:
        return EngineState(
            num_steps,
            tuple(map(RequestView.of, self.waiting)),
            tuple(map(RequestView.of, self.running)),
            self.limits.block_size,
            self.limits.num_blocks,
            len(self.pool.free),
            tuple(self.pool.key_of),
        )

    def _take_blocks(self, seat: Seat) -> list[Event]:
        sample, name, events = seat.sample, seat.sample.request.id, []
        num_old = len(sample.tables[0]) if seat.num_hits is None else seat.num_hits
        if seat.num_hits is not None:
            self.waiting.remove(sample)
            self.running.add(sample)
            sample.num_computed = seat.start
            hits = blocks_in(tuple(BlockTable(table[:num_old]) for table in seat.tables))
            self.pool.hold(hits)
            events.append(Event("admitted", name, None, sample.index))
            if seat.num_hits:
                events.append(Event("cache_hit", name, None, sample.index, hits))
        fresh = [block for table in seat.tables for block in table[num_old:]]
        if evicted := self.pool.forget(fresh):
            events.append(Event("evicted", name, "least_recently_used", sample.index, evicted))
        self.pool.hold(fresh)
        sample.tables = seat.tables
        return events

    def _advance(self, sample: Sample, row: Row) -> None:
        # The newest token has no KV yet, and the KV of a rejected draft does not count.
        sample.num_computed = min(row.end, sample.num_tokens - 1)
        sample.drafts = ()
        size = self.limits.block_size
        if self.caching:
            for index in range(row.start // size, sample.num_computed // size):
                for group, table in enumerate(sample.tables):
                    self.pool.publish(table[index], (group, hash_chain(sample, size)[index]))
        if self._windowed:
            self._drop_unseen(sample)

    def _drop_unseen(self, sample: Sample) -> None:
        """Free the blocks that are behind the window of every position still to be computed."""
        tables = list(sample.tables)
        for index, (group, table) in enumerate(zip(self.limits.groups, tables, strict=True)):
            first = group.first_visible(sample.num_computed) // self.limits.block_size
            if first > table.num_dropped:
                self.pool.release(table[table.num_dropped : first])
                tables[index] = BlockTable((NO_BLOCK,) * first + table[first:])
        sample.tables = tuple(tables)


def _unseat(sample: Sample) -> None:
    sample.tables, sample.num_computed, sample.drafts = (), 0, ()
