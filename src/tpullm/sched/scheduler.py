"""The queues and the block pool. All of it can be rebuilt from the samples' tokens."""

from collections.abc import Collection, Iterable

from sortedcontainers import SortedKeyList

from tpullm.config import Limits
from tpullm.plan import Event, Row
from tpullm.request import NO_BLOCKS, Sample
from tpullm.sched.blocks import BlockPool, hash_chain
from tpullm.sched.planner import Decision, Planner, Seat
from tpullm.sched.policies import Policy, Ranking, UserRanking, queue_key
from tpullm.sched.state import EngineState, RequestView


class Scheduler:
    def __init__(self, limits: Limits, policy: str | Policy, caching: bool, max_drafts: int) -> None:
        self.limits, self.caching = limits, caching
        self._policy, self._max_drafts = policy, max_drafts
        self._key = queue_key(policy)
        self.restart([])

    def restart(self, samples: Iterable[Sample]) -> None:
        """Start from an empty pool, with `samples` waiting to be computed again."""
        self.pool = BlockPool(self.limits.num_blocks)
        self.running = SortedKeyList(key=self._key)
        self.waiting = SortedKeyList(samples, key=self._key)
        for sample in self.waiting:
            _unseat(sample)

    def add(self, sample: Sample) -> None:
        self.waiting.add(sample)

    def remove(self, sample: Sample) -> None:
        (self.running if sample.block_ids else self.waiting).discard(sample)
        self.pool.release(sample.block_ids)
        _unseat(sample)

    def plan(self, num_steps: int) -> Decision:
        if not self.running and not self.waiting:
            return Decision()
        if isinstance(self._policy, str):
            ranking = Ranking(self.running, self.waiting)
        else:
            ranking = UserRanking(self._policy, self.running, self.waiting, self.state(num_steps))
        return Planner(self.limits, self.pool, ranking, self.caching, self._max_drafts).decide()

    def reserve(self, decision: Decision) -> list[Event]:
        """Apply a plan's preemptions, admissions and allocations.

        This is never undone: an execution that failed may already have overwritten an evicted block.
        """
        events = []
        for sample in decision.preempted:
            events.append(
                Event("preempted", sample.request.id, "kv_pool_full", sample.index, sample.block_ids)
            )
            self.remove(sample)
            self.add(sample)
        for seat in decision.seats:
            if seat.block_ids is not seat.sample.block_ids:
                events += self._take_blocks(seat)
        return events

    def commit(self, decision: Decision, corrupt: Collection[Sample]) -> None:
        """Catch up with the tokens that the step's samples have gained."""
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            if not sample.block_ids:  # a logits processor aborted it in mid-step
                continue
            if sample in corrupt:
                self.pool.forget(sample.block_ids)
            else:
                self._advance(sample, row)
            if sample.finish:
                self.remove(sample)

    def reset_prefix_cache(self) -> None:
        self.pool.forget(list(self.pool.hash_of))

    def state(self, num_steps: int) -> EngineState:
        return EngineState(
            num_steps,
            tuple(map(RequestView.of, self.waiting)),
            tuple(map(RequestView.of, self.running)),
            self.limits.block_size,
            self.limits.num_blocks,
            len(self.pool.free),
            len(self.pool.hash_of),
        )

    def _take_blocks(self, seat: Seat) -> list[Event]:
        sample, events = seat.sample, []
        name, num_filled = sample.request.id, len(sample.block_ids)
        if seat.num_hits is not None:
            self.waiting.remove(sample)
            self.running.add(sample)
            sample.num_computed, num_filled = seat.start, seat.num_hits
            events.append(Event("admitted", name, None, sample.index))
            if seat.num_hits:
                events.append(Event("cache_hit", name, None, sample.index, seat.block_ids[:num_filled]))
        if evicted := self.pool.forget(seat.block_ids[num_filled:]):
            events.append(Event("evicted", name, "least_recently_used", sample.index, evicted))
        self.pool.hold(seat.block_ids[len(sample.block_ids) :])
        sample.block_ids = seat.block_ids
        return events

    def _advance(self, sample: Sample, row: Row) -> None:
        # The newest token has no KV yet, and the KV of a rejected draft does not count.
        sample.num_computed = min(row.end, sample.num_tokens - 1)
        sample.drafts = ()
        size = self.limits.block_size
        if self.caching:
            for index in range(row.start // size, sample.num_computed // size):
                self.pool.publish(sample.block_ids[index], hash_chain(sample, size)[index])


def _unseat(sample: Sample) -> None:
    sample.block_ids, sample.num_computed, sample.drafts = NO_BLOCKS, 0, ()
