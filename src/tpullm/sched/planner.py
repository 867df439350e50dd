"""Decides a step without changing anything.

There are no prefill and decode phases: a step spends its token budget on catching samples up. Whatever else
limits a sample is a `CacheKind`, which the planner asks. A sample's *empty row* says where it stands, and
becomes its part of the plan once it has tokens and blocks.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tpullm.batch.plan import Row, StepPlan, blocks_in
from tpullm.sched.cache_kind import CacheKind, Hit, TentativePlan
from tpullm.sched.caches import Caches
from tpullm.sched.policies import Ranking
from tpullm.sched.request import Sample

MAX_SKIPPED = 256
"""How many samples that wait for a shared prefill are looked past, which bounds the cost of a plan."""


@dataclass(frozen=True)
class Decision:
    """A plan, and what the scheduler must change to run it."""

    plan: StepPlan = field(default_factory=StepPlan)
    samples: Sequence[Sample] = ()
    """The sample of each row."""
    admitted: Mapping[Sample, Hit] = field(default_factory=dict)
    preempted: Sequence[Sample] = ()
    made_way: Mapping[Sample, Sample] = field(default_factory=dict)
    """Those of `preempted` that give way to a waiting sample, each with that sample."""
    trimmed: Mapping[Sample, Row] = field(default_factory=dict)
    """For each running sample that gives up some of its blocks, an empty row without them."""
    out_of_kv: Sequence[Sample] = ()
    """The samples that end, because they need more than the whole pool."""
    policy_choices: Sequence[Sequence[Sample]] = ()
    policy_grants: Sequence[int] = ()
    policy_drops: Sequence[Sequence[int]] = ()
    block_ranks: Mapping[int, float] = field(default_factory=dict)

    def sample_of(self, logits_row: int) -> Sample:
        return self.samples[self.plan.row_of(logits_row)]


class Planner:
    """Plans one step."""

    def __init__(self, caches: Caches, ranking: Ranking, made_way: Mapping[Sample, Sample] = {}) -> None:
        self._caches, self._ranking, self._limits = caches, ranking, caches.limits
        self._tentative = TentativePlan(caches.limits, caches.pool, ranking)
        self._admitted: dict[Sample, Hit] = {}
        self._preempted: list[Sample] = []
        self._made_way = made_way
        self._shut_out: Sample | None = None
        """The waiting sample at which admission stopped, if that was for lack of a vacancy or of room."""

    def decide(self) -> Decision:
        tentative, rows, ranking = self._tentative, self._tentative.rows, self._ranking
        kinds = self._caches.kinds
        for sample in self._made_way:
            tentative.blocks.release(self._caches.held_blocks(tentative, sample))
            for cache in kinds:
                cache.make_way(tentative, sample)
        for cache in kinds:
            cache.trim(tentative)
        self._serve_running()
        self._caches.lookahead.spend_tokens(tentative)
        if not self._preempted:  # or two samples could preempt each other for ever
            self._admit_waiting()
        self._caches.lookahead.spend_blocks(tentative)
        transfers = tuple(transfer for cache in kinds for transfer in cache.transfers(tentative))
        encodes, copies = tuple(tentative.encodes.values()), tuple(tentative.copies)
        return Decision(
            StepPlan(tuple(rows.values()), encodes, copies, transfers),
            list(rows),
            self._admitted,
            [*self._made_way, *self._preempted],
            self._made_way,
            tentative.trimmed,
            tentative.out_of_kv,
            ranking.choices,
            ranking.grants,
            ranking.drops,
            ranking.block_ranks,
        )

    def after_making_way(self, decision: Decision) -> Decision:
        """If `decide` shut a waiting sample out, plan again without those that the policy preempts for it."""
        waiting, ranking = self._shut_out, self._ranking
        # A sample must gain a token before it preempts again, or two could preempt each other for ever.
        if waiting is None or waiting.preempted_others_at == waiting.num_tokens:
            return decision
        if victims := ranking.make_way(waiting, [s for s in ranking.running if s not in decision.out_of_kv]):
            second = Planner(self._caches, ranking, dict.fromkeys(victims, waiting)).decide()
            if waiting in second.admitted:  # nobody is preempted in vain
                return second
        return decision

    def num_cached_tokens(self, sample: Sample) -> int:
        """Count the tokens that a waiting sample would hit, in the pools or on the host."""
        return self._longest_hit(self._caches.kinds, self._reusable_hashes(sample)) * self._limits.block_size

    def _serve_running(self) -> None:
        """Give each running sample a row, and preempt those not yet served when the blocks run out."""
        tentative, size, grants_all = self._tentative, self._limits.block_size, self._ranking.grants_all
        unserved, held_back = deque(self._ranking.running), deque[Sample]()
        for sample in tentative.out_of_kv:
            unserved.remove(sample)
        while unserved and tentative.tokens_left:
            sample = unserved[0]
            start = sample.num_computed
            # Most rows decode a token into a block that they have, and nothing below could change that.
            if grants_all and start % size and sample.output_ids and start + 1 == sample.num_tokens:
                row = sample.row(start, (sample.output_ids[-1],))
                for cache in self._caches.per_token:
                    row = cache.allocate(tentative, sample, row)
                tentative.rows[unserved.popleft()] = row
                tentative.tokens_left -= 1
                continue
            row = tentative.trimmed.get(sample) or sample.row(start)
            if (end := self._furthest_end(sample, row)) == start:  # a cache makes it wait
                unserved.popleft()
            elif (end := self._ranking.grant(sample, row, end)) == start:  # the policy holds it back
                held_back.append(unserved.popleft())
            elif tentative.can_grow(row, end):
                self._add(unserved.popleft(), row, end)
            else:
                victim = self._ranking.victim(unserved + held_back if held_back else unserved)
                (held_back if victim in held_back else unserved).remove(victim)
                tentative.blocks.release(self._caches.held_blocks(tentative, victim))
                self._preempted.append(victim)

    def _admit_waiting(self) -> None:
        """Admit waiting samples in order, until one does not fit."""
        tentative, kinds, size = self._tentative, self._caches.kinds, self._limits.block_size
        vacancies = self._limits.max_num_seqs - len(self._ranking.running)
        if not vacancies:
            self._shut_out = self._ranking.next_in_line()
        if not (self._ranking.waiting and vacancies and tentative.tokens_left):
            return
        underway = set[bytes]()
        for sample, row in tentative.rows.items():
            underway.update(self._hashes_filled(sample, row))
        num_skipped = 0
        for sample in self._ranking.waiting:
            hashes = self._reusable_hashes(sample)
            num_cached_blocks = self._longest_hit(self._caches.groups, hashes)
            num_hit_blocks = self._longest_hit(kinds, hashes[:num_cached_blocks])
            if not underway.isdisjoint(hashes[num_hit_blocks : num_cached_blocks + 1]):
                num_skipped += 1  # a later step has a longer hit
                if num_skipped == MAX_SKIPPED:
                    return
                continue
            row = sample.row(num_hit_blocks * size)
            for cache in kinds:
                row = cache.attach(tentative, sample, row)
            tentative.hits[sample] = Hit(row.start, num_cached_blocks * size)
            if (end := self._furthest_end(sample, row)) == row.start:  # it waits, and so do all behind it
                return
            if (end := self._ranking.grant(sample, row, end)) == row.start:  # the policy lets others pass it
                continue
            is_admitted = all(cache.admits(tentative, sample) for cache in kinds)
            if not (is_admitted and tentative.fits(sample, row, end)):
                self._shut_out = sample
                return
            tentative.blocks.hold(blocks_in(row.tables))
            self._add(sample, row, end)
            self._admitted[sample] = tentative.hits[sample]
            underway.update(self._hashes_filled(sample, tentative.rows[sample]))
            if len(self._admitted) == vacancies or not tentative.tokens_left:
                return

    def _reusable_hashes(self, sample: Sample) -> Sequence[bytes]:
        """Return the hashes to look up. They stop before any position whose logits or captures are due."""
        if not (self._caches.caching and sample.shares_kv):
            return ()
        owed = min(sample.first_logits_position, sample.captures.end, self._limits.pool_capacity - 1)
        return sample.hash_chain(self._limits.block_size)[: owed // self._limits.block_size]

    def _longest_hit(self, caches: Sequence[CacheKind], hashes: Sequence[bytes]) -> int:
        """Count the leading blocks after which all these caches have what the next token needs."""
        while hashes:
            length = min(cache.lookup(self._tentative, hashes) for cache in caches)
            if length == len(hashes):
                break
            hashes = hashes[:length]
        return len(hashes)

    def _furthest_end(self, sample: Sample, row: Row) -> int:
        """Return the position that the token budget and the caches let an empty row go to."""
        end = min(sample.num_tokens, row.start + self._tentative.tokens_left)
        for cache in self._caches.kinds:
            end = cache.furthest_end(self._tentative, sample, row, end)
        return end

    def _add(self, sample: Sample, row: Row, end: int) -> None:
        """Give an empty row its tokens up to `end` and all that they need, and add it to the plan."""
        tentative = self._tentative
        num_logits = max(1, end - max(row.start, sample.first_logits_position))
        row = row._replace(token_ids=sample.tokens(row.start, end), num_logits=num_logits)
        for cache in self._caches.kinds:
            row = cache.allocate(tentative, sample, row)
        tentative.rows[sample] = tentative.grow(row, end)
        tentative.tokens_left -= end - row.start

    def _hashes_filled(self, sample: Sample, row: Row) -> Sequence[bytes]:
        """Name the blocks that the row will add to the prefix cache."""
        size = self._limits.block_size
        first, stop = row.start // size, min(row.end, sample.num_tokens) // size
        if first < stop and self._caches.caching and row.is_shareable:
            return sample.hash_chain(size)[first:stop]
        return ()
