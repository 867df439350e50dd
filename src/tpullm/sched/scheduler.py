"""The queues, the block pool and the encoder cache. All of it can be rebuilt from the samples' tokens."""

from collections.abc import Collection, Iterable, Mapping

from sortedcontainers import SortedKeyList

from tpullm.batch.media import Features
from tpullm.batch.plan import NO_BLOCK, NO_STATE, BlockTable, Event, Row, blocks_in
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool, enter_epoch, hash_chain
from tpullm.sched.contents import Contents
from tpullm.sched.encoder_cache import EncoderCache
from tpullm.sched.planner import Decision, PlannedRow, Planner
from tpullm.sched.policies import Policy, Ranking, UserRanking, queue_key
from tpullm.sched.recurrent import StatePool
from tpullm.sched.request import Sample
from tpullm.sched.state import EngineState, RequestView


class Scheduler:
    def __init__(
        self, limits: Limits, policy: str | Policy, caching: bool, max_drafts: int, max_steps: int = 1
    ) -> None:
        self.limits, self.caching, self.max_steps = limits, caching, max_steps
        self._policy, self._max_drafts = policy, max_drafts
        self._key = queue_key(policy)
        self._windowed = any(group.reach for group in limits.groups)
        self.restart([])

    def restart(self, samples: Iterable[Sample]) -> None:
        """Start from an empty pool, with the unfinished `samples` waiting to be computed again."""
        self.pool = BlockPool(self.limits.num_blocks, self.limits.pools)
        self.states = StatePool(self.limits, self.caching) if self.limits.num_states else None
        self.encoded = EncoderCache()
        self._epoch = 0
        self.running = SortedKeyList(key=self._key)
        self.waiting = SortedKeyList(key=self._key)
        self._views: dict[Sample, RequestView] = {}
        """Of those waiting, which do not change, and which a user's policy is shown at every step."""
        for sample in samples:
            _reset(sample)
            self._enter_epoch(sample, 0)
            if not sample.finish:
                self.add(sample)

    def add(self, sample: Sample, parent: Sample | None = None) -> None:
        """A fork names its blocks as its parent does. Any other sample looks for the newest KV alone."""
        if parent:
            sample.epochs, sample.block_hashes = parent.epochs, parent.block_hashes.copy()
            sample.num_inherited = max(parent.num_computed, parent.num_inherited)
        else:
            self._enter_epoch(sample, 0)
        self._views[sample] = RequestView.of(sample)
        self.waiting.add(sample)
        if self.states:
            self.states.reserve(sample)

    def share(self, parent: Sample) -> None:
        """File all its full blocks in the prefix cache, which may have been reset or have had equal ones."""
        indices = range(parent.num_computed // self.limits.block_size)
        chain = hash_chain(parent, self.limits.block_size)
        for group, table in enumerate(parent.tables):
            held = ((table[i], self.pool.block_of.get((group, chain[i]))) for i in indices)
            self.pool.forget([twin for own, twin in held if twin is not None and own not in (twin, NO_BLOCK)])
        self._publish(parent, indices)
        if self.states:
            self.states.keep_latest(parent)

    def begin_epoch(self) -> None:
        """The weights have changed, and samples go on with the KV that they have."""
        self._epoch += 1
        self.encoded = EncoderCache()
        for sample in (*self.running, *self.waiting):
            self._enter_epoch(sample, max(sample.num_computed, sample.num_inherited))

    def names_of(self, sample: Sample) -> list[bytes]:
        """Those that the cache would be asked for, if this new sample were added."""
        self._enter_epoch(sample, 0)
        return hash_chain(sample, self.limits.block_size) if self.caching else []

    def has_dropped(self, sample: Sample) -> bool:
        return self.limits.drops_blocks and any(table.num_dropped for table in sample.tables)

    def remove(self, sample: Sample) -> None:
        (self.running if sample.tables else self.waiting).discard(sample)
        self._views.pop(sample, None)
        self.pool.release(blocks_in(sample.tables))
        if self.states:
            self.states.release(sample)
        _reset(sample)
        self.encoded.trim(self.running, self.limits.encoder_cache)

    def plan(self, num_steps: int) -> Decision:
        if not self.running and not self.waiting:
            return Decision()
        if isinstance(self._policy, str):
            ranking = Ranking(self.running, self.waiting)
        else:
            waiting = self.waiting if len(self.running) < self.limits.max_num_seqs else SortedKeyList()
            ranking = UserRanking(self._policy, self.running, waiting, self.state(num_steps))
        decision = Planner(
            self.limits, self.pool, self.states, self.encoded, ranking, self.caching, self._max_drafts
        ).decide(self.max_steps)
        if not decision.samples and not decision.out_of_kv:
            ranking.explain_idle()
        return decision

    def reserve(self, decision: Decision) -> list[Event]:
        """Apply a plan's preemptions, admissions and allocations.

        This is never undone: an execution that failed may already have overwritten an evicted block.
        """
        events = []
        for sample, tables in decision.cut_tables.items():
            gone = tuple(old for old, new in zip(sample.tables[0], tables[0], strict=True) if old != new)
            events.append(Event("dropped", sample.request.id, None, sample.index, gone))
            self.pool.release(gone)
            sample.tables = tables
        for sample in decision.out_of_kv:
            self.remove(sample)
        for sample in decision.preempted:
            events.append(
                Event("preempted", sample.request.id, "kv_pool_full", sample.index, blocks_in(sample.tables))
            )
            self.remove(sample)
        for planned in decision.planned_rows:
            if planned.tables is not planned.sample.tables:
                events += self._take_blocks(planned)
            if self.states and planned.state:
                self.states.take(planned.sample, planned.state)
        for sample in decision.preempted:  # last, or one might reserve a state that a row overwrites
            self.add(sample)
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
                self._distrust(sample)
            else:
                self._advance(sample, row)
            if sample.finish:
                self.remove(sample)
        self.encoded.trim(self.running, self.limits.encoder_cache)

    def reset_prefix_cache(self) -> None:
        self.pool.forget(list(self.pool.key_of))
        if self.states:
            self.states.slots.forget(list(self.states.slots.key_of))
        self.encoded.trim(self.running, 0)

    def state(self, num_steps: int) -> EngineState:
        return EngineState(
            num_steps,
            tuple(map(self._views.__getitem__, self.waiting)),
            tuple(map(RequestView.of, self.running)),
            self.limits.block_size,
            self.limits.num_blocks,
            self.pool.num_free,
            tuple(self.pool.key_of),
        )

    def _take_blocks(self, planned: PlannedRow) -> list[Event]:
        sample, name, events = planned.sample, planned.sample.request.id, []
        num_old = len(sample.tables[0]) if planned.num_hits is None else planned.num_hits
        if planned.num_hits is not None:
            self.waiting.remove(sample)
            self._views.pop(sample, None)
            self.running.add(sample)
            sample.num_computed, sample.prefix_branch_point = planned.start, planned.prefix_branch_point
            sample.num_inherited = 0
            self._enter_epoch(sample, planned.start)
            hits = blocks_in(tuple(BlockTable(table[:num_old]) for table in planned.tables))
            self.pool.hold(hits)
            events.append(Event("admitted", name, None, sample.index))
            if planned.num_hits:
                events.append(Event("cache_hit", name, None, sample.index, hits))
        fresh = [block for table in planned.tables for block in table[num_old:]]
        if evicted := self.pool.forget(fresh):
            events.append(Event("evicted", name, "least_recently_used", sample.index, evicted))
        self.pool.hold(fresh)
        sample.tables = planned.tables
        return events

    def _distrust(self, sample: Sample) -> None:
        """Whatever it read may be what gave it NaN."""
        self.pool.forget(blocks_in(sample.tables))
        self.encoded.forget([span.input.key for span in sample.request.spec.spans])
        if self.states:
            self.states.slots.forget(sample.state)

    def _advance(self, sample: Sample, row: Row) -> None:
        # The newest token has no KV yet, and the KV of a rejected draft does not count.
        sample.num_computed = min(row.kept_end, sample.num_tokens - 1)
        sample.drafts = ()
        size = self.limits.block_size
        first, stop = row.start // size, sample.num_computed // size
        if first < stop and self.caching and not row.dropped:  # or its tokens alone would give other KV
            self._publish(sample, range(first, stop))
        if self.states:
            self.states.advance(sample, row)
        if self._windowed:
            self._drop_unseen(sample)

    def _publish(self, sample: Sample, indices: range) -> None:
        size = self.limits.block_size
        for index in indices:
            digest, contents = hash_chain(sample, size)[index], Contents.of(sample, index, size)
            for group, table in enumerate(sample.tables):
                if table[index] != NO_BLOCK:
                    self.pool.publish(table[index], (group, digest))
                    self.pool.describe(table[index], contents)

    def _enter_epoch(self, sample: Sample, position: int) -> None:
        enter_epoch(sample, self._epoch, position, self.limits.block_size)

    def _drop_unseen(self, sample: Sample) -> None:
        """Free the blocks that are behind the window of every position still to be computed."""
        tables = list(sample.tables)
        for index, (group, table) in enumerate(zip(self.limits.groups, tables, strict=True)):
            first = group.first_block(sample.num_computed, self.limits.block_size)
            if first > table.num_dropped:
                self.pool.release(table[table.num_dropped : first])
                tables[index] = BlockTable((NO_BLOCK,) * first + table[first:])
        sample.tables = tuple(tables)


def _reset(sample: Sample) -> None:
    sample.tables, sample.state, sample.num_computed, sample.drafts = (), NO_STATE, 0, ()
    sample.num_inherited = 0
