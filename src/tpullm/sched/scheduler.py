"""The queues and the caches. All of it can be rebuilt from the samples' tokens."""

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sortedcontainers import SortedKeyList

from tpullm.batch.media import Features
from tpullm.batch.plan import NO_BLOCK, Event, Row, blocks_in, blocks_lost, first_blocks
from tpullm.config import Limits
from tpullm.errors import PolicyError
from tpullm.sched.cache_kind import Hit
from tpullm.sched.caches import Caches
from tpullm.sched.eviction import EvictionPolicy, new_pool
from tpullm.sched.planner import Decision, Planner
from tpullm.sched.policies import Policy, Ranking, UserRanking, preempts, queue_key
from tpullm.sched.request import Sample
from tpullm.sched.state import EngineState, PlanningState, RequestView


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        policy: str | Policy,
        eviction: str | EvictionPolicy,
        caching: bool,
        max_drafts: int,
        max_steps: int = 1,
    ) -> None:
        self.limits, self.caching, self.max_steps = limits, caching, max_steps
        self._policy, self._eviction, self._max_drafts = policy, eviction, max_drafts
        self.restart([])

    # A step

    def plan(self, num_steps: int) -> Decision:
        """Decide the next step, and change nothing."""
        if not self.running and not self.waiting:
            return Decision()
        ranking = self._ranking(num_steps)
        try:
            ranking.block_ranks = self.pool.rank_freed()
            planner = Planner(self.caches, ranking)
            decision = planner.after_making_way(planner.decide())
        finally:
            ranking.close()
        if not decision.samples and not decision.out_of_kv and 0 in ranking.grants:
            name = type(self._policy).__name__
            raise PolicyError(f"{name}.grant held requests back until nothing could run in this step")
        return decision

    def reserve(self, decision: Decision) -> list[Event]:
        """Apply a plan's preemptions, admissions and allocations.

        This is never undone: an execution that failed may already have overwritten an evicted block.
        """
        events = []
        self.pool.keep_ranks(decision.block_ranks)
        for sample, row in decision.trimmed.items():
            lost = blocks_lost(sample.tables, row.tables)
            events.append(Event("dropped", row.request_id, None, sample.index, lost))
            self.pool.release(lost)
            sample.tables, sample.dropped = row.tables, row.dropped
        for sample in decision.out_of_kv:
            self._dequeue(sample)
        for sample in decision.preempted:
            reason = "made_way" if sample in decision.made_way else "kv_pool_full"
            events.append(
                Event("preempted", sample.request.id, reason, sample.index, blocks_in(sample.tables))
            )
            self._dequeue(sample)
        for sample in decision.made_way.values():
            sample.preempted_others_at = sample.num_tokens
        self.caches.tier.move(decision.plan.transfers)
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            if row.tables is not sample.tables:
                if sample in decision.admitted:
                    events += self._admit(sample, row, decision.admitted[sample])
                events += self._take_new_blocks(sample, row)
        for cache in self.caches.kinds:
            cache.reserve(decision.samples, decision.plan.rows)
        # Queue these last. Queuing pins a sample's snapshot, and must not pin one that this step overwrites.
        for sample in decision.preempted:
            self.add(sample)
        if decision.preempted or decision.out_of_kv:  # only now are the features of the admitted pinned
            self.encoded.shrink(self.limits.encoder_cache)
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
                self.caches.distrust(sample)
            else:
                self._advance(sample, row)
            if sample.finish:
                self.remove(sample)
        self.encoded.shrink(self.limits.encoder_cache)

    def _ranking(self, num_steps: int) -> Ranking:
        if isinstance(self._policy, str):
            return Ranking(self.running, self.waiting)
        view_of = self._views.__getitem__
        state = PlanningState(self._state_of_running(num_steps), self.waiting, view_of, self.pool.key_of)
        may_admit = len(self.running) < self.limits.max_num_seqs or preempts(self._policy)
        views = map(view_of, self.waiting if may_admit else ())
        return UserRanking(self._policy, self.running, self.waiting, views, state)

    def _admit(self, sample: Sample, row: Row, hit: Hit) -> list[Event]:
        """Move a sample to the running queue, with the blocks of its hit."""
        self.waiting.remove(sample)
        self._views.pop(sample, None)
        self.running.add(sample)
        sample.tables = first_blocks(row.tables, row.start // self.limits.block_size)
        sample.num_computed, sample.dropped, sample.num_inherited = row.start, row.dropped, 0
        sample.num_hit_tokens, sample.prefix_branch_point = hit
        sample.use_newest_weights(row.start, self.limits.block_size)
        hits = blocks_in(sample.tables)
        self.pool.hold(hits)
        self.pool.note_use(sample, range(row.start // self.limits.block_size), is_hit=True)
        events = [Event("admitted", row.request_id, None, sample.index)]
        if row.start:
            events.append(Event("cache_hit", row.request_id, None, sample.index, hits))
        return events

    def _take_new_blocks(self, sample: Sample, row: Row) -> list[Event]:
        new_blocks = [block for table in row.tables for block in table[len(sample.tables[0]) :]]
        evicted = self.pool.forget(new_blocks)
        self.pool.hold(new_blocks)
        sample.tables = row.tables
        if not evicted:
            return []
        return [Event("evicted", row.request_id, self.pool.eviction_reason, sample.index, evicted)]

    def _advance(self, sample: Sample, row: Row) -> None:
        # The newest token has no KV yet, and the KV of a rejected draft does not count.
        sample.num_computed = min(row.kept_end, sample.num_tokens - 1)
        sample.drafts = ()
        size = self.limits.block_size
        first, stop = row.start // size, sample.num_computed // size
        if first < stop and self.caching and row.is_shareable:
            self._publish(sample, range(first, stop))
        for cache in self.caches.per_token:
            cache.advance(sample, row)

    def _publish(self, sample: Sample, indices: range) -> None:
        for index in indices:
            identity = sample.block_identity(index, self.limits.block_size)
            for group, table in enumerate(sample.tables):
                if table[index] != NO_BLOCK:
                    self.pool.publish(table[index], (group, sample.block_hashes[index]), identity)
        self.pool.note_use(sample, indices, is_hit=False)

    # Between steps

    def add(self, sample: Sample, parent: Sample | None = None) -> None:
        """Queue a sample. A fork names its blocks as its parent does, and any other wants the newest KV."""
        if parent and not (parent.shares_kv and sample.shares_kv):
            parent = None
        if parent:
            sample.kv_versions, sample.block_hashes = parent.kv_versions, parent.block_hashes.copy()
            sample.num_inherited = max(parent.num_computed, parent.num_inherited)
            if sample.index == 0 and self.caching and not parent.dropped:
                self._republish(parent)
        else:
            sample.use_newest_weights(0, self.limits.block_size)
        if not isinstance(self._policy, str):  # it may ask for the hit at every step
            self.names_of(sample)
        self._views[sample] = RequestView.of(sample, _CachedLength(self.caches, sample))
        self.waiting.add(sample)
        for cache in self.caches.kinds:
            cache.enqueue(sample, parent)

    def _republish(self, parent: Sample) -> None:
        """File all its full blocks in the prefix cache, which may have been reset or have had equal ones."""
        indices = range(parent.num_computed // self.limits.block_size)
        hashes = parent.hash_chain(self.limits.block_size)
        for group, table in enumerate(parent.tables):
            for index in indices:
                twin = self.pool.block_of.get((group, hashes[index]))
                if twin is not None and table[index] not in (twin, NO_BLOCK):
                    self.pool.forget([twin])
        self._publish(parent, indices)

    def remove(self, sample: Sample) -> None:
        self._dequeue(sample)
        self.encoded.shrink(self.limits.encoder_cache)

    def _dequeue(self, sample: Sample) -> None:
        (self.running if sample.tables else self.waiting).discard(sample)
        self._views.pop(sample, None)
        self.pool.release(blocks_in(sample.tables))
        for cache in self.caches.kinds:
            cache.release(sample)
        sample.lose_kv()

    def restart(self, samples: Iterable[Sample]) -> None:
        """Start from an empty pool, with the unfinished `samples` waiting to be computed again."""
        self.running = SortedKeyList(key=queue_key(self._policy))
        self.waiting = SortedKeyList(key=queue_key(self._policy))
        self.pool = pool = new_pool(self.limits, self._eviction)
        self.caches = Caches(self.limits, pool, self.caching, self._max_drafts, self.max_steps, self.running)
        self.encoded = self.caches.encoded
        self._views: dict[Sample, RequestView] = {}
        """A view of each waiting sample, which does not change, and which a policy is shown at every step."""
        for sample in samples:
            sample.lose_kv()
            sample.preempted_others_at = 0
            if not sample.finish:
                self.add(sample)

    def keep_kv(self) -> None:
        """Let samples go on with the KV that they have, after the weights have changed."""
        self.encoded.forget(list(self.encoded.features))
        for sample in (*self.running, *self.waiting):
            sample.use_newest_weights(max(sample.num_computed, sample.num_inherited), self.limits.block_size)

    def names_of(self, sample: Sample) -> list[bytes]:
        """Return the hashes that the prefix cache would be asked for, if this new sample were added."""
        return sample.hash_chain(self.limits.block_size) if self.caching and sample.shares_kv else []

    def num_cached_tokens(self, sample: Sample) -> int:
        return int(_CachedLength(self.caches, sample))

    def state(self, num_steps: int) -> EngineState:
        waiting = tuple(map(self._views.__getitem__, self.waiting))
        state = self._state_of_running(num_steps)
        return replace(state, waiting=waiting, cached_block_ids=tuple(self.pool.key_of))

    def _state_of_running(self, num_steps: int) -> EngineState:
        """Leave out the two lists that grow with the queue and with the pool."""
        return EngineState(
            num_steps,
            (),
            tuple(map(RequestView.of, self.running)),
            self.limits.block_size,
            self.limits.num_blocks,
            self.pool.num_free,
            (),
            num_offloaded_bytes=self.caches.tier.num_bytes,
        )


class _CachedLength:
    """A waiting sample's hit, which is looked up only when it is read. It keeps nothing alive."""

    __slots__ = ("_caches", "_sample")

    def __init__(self, caches: Caches, sample: Sample) -> None:
        self._caches, self._sample = weakref.ref(caches), weakref.ref(sample)

    def __int__(self) -> int:
        caches, sample = self._caches(), self._sample()
        if caches is None or sample is None:
            return 0
        # Another thread may be stepping, so the hashes that it lacks are added to a copy.
        sample = copy.copy(sample)
        sample.block_hashes = sample.block_hashes.copy()
        return Planner(caches, Ranking((), ())).num_cached_tokens(sample)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
