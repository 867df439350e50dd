"""Decides a step without changing anything.

There are no prefill and decode phases: a step spends its token budget on catching samples up.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tpullm.config import Limits
from tpullm.plan import Row, StepPlan, Tables, blocks_in
from tpullm.request import Sample
from tpullm.sched.blocks import BlockPool, PoolSketch, hash_chain
from tpullm.sched.encoder_cache import EncoderCache, EncoderWork
from tpullm.sched.policies import Ranking

MAX_SKIPPED = 256
"""How many samples that wait for a shared prefill are looked past, which bounds the cost of a plan."""


@dataclass(slots=True)
class Seat:
    """A sample's place in the step being planned."""

    sample: Sample
    start: int
    end: int
    tables: Tables
    num_hits: int | None = None
    """For a sample that is being admitted, how many of its blocks come from the prefix cache."""
    num_drafts: int = 0

    def row(self) -> Row:
        sample, start, end = self.sample, self.start, self.end
        return Row(
            sample.request.id,
            sample.index,
            start,
            sample.tokens(start, end) + sample.drafts[: self.num_drafts],
            len(sample.prompt_ids),
            self.tables,
            max(1, end - max(start, sample.first_owed)) + self.num_drafts,
            self.num_drafts,
        )


@dataclass(frozen=True)
class Decision:
    """A plan, and what the scheduler must change to run it. `seats` and `samples` follow its rows."""

    plan: StepPlan = field(default_factory=StepPlan)
    seats: Sequence[Seat] = ()
    samples: Sequence[Sample] = ()
    preempted: Sequence[Sample] = ()
    policy_choices: Sequence[Sequence[Sample]] = ()

    def sample_of(self, draw: int) -> Sample:
        return self.samples[self.plan.row_of(draw)]


class Planner:
    """Plans one step."""

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        encoded: EncoderCache,
        ranking: Ranking,
        caching: bool,
        max_drafts: int,
    ) -> None:
        self._limits, self._ranking, self._caching, self._max_drafts = limits, ranking, caching, max_drafts
        self._pool = PoolSketch(pool)
        self._encoder = EncoderWork(encoded, limits.encoder_budget)
        self._budget = limits.max_num_batched_tokens
        self._seats: list[Seat] = []
        self._preempted: list[Sample] = []

    def decide(self) -> Decision:
        self._serve_running()
        if self._max_drafts:
            self._add_drafts()
        if self._ranking.waiting and not self._preempted:
            self._admit_waiting()
        if self._max_drafts:
            self._look_ahead()
        seats = self._seats
        plan = StepPlan(tuple([seat.row() for seat in seats]), tuple(self._encoder.inputs.values()))
        return Decision(plan, seats, [seat.sample for seat in seats], self._preempted, self._ranking.choices)

    def _serve_running(self) -> None:
        # Victims come from the samples not yet served, so none is scheduled and preempted at once.
        unserved = deque(self._ranking.running)
        while unserved and self._budget:
            sample = unserved[0]
            end = self._reach(sample, sample.num_computed)
            missing = self._limits.blocks_for(end) - len(sample.tables[0])
            if end == sample.num_computed:  # it waits for the encoder
                unserved.popleft()
            elif missing <= 0 or missing <= self._spare():
                self._seat(Seat(unserved.popleft(), sample.num_computed, end, sample.tables), missing)
            else:
                victim = self._ranking.victim(unserved)
                unserved.remove(victim)
                self._pool.release(blocks_in(victim.tables))
                self._preempted.append(victim)

    def _admit_waiting(self) -> None:
        size = self._limits.block_size
        vacancies = self._limits.max_num_seqs - len(self._ranking.running)
        if not vacancies or not self._budget:
            return
        underway = {key for seat in self._seats for key in self._hashes_filled(seat)}
        skipped = 0
        for sample in self._ranking.waiting:
            # A hit stops short of the first results that are owed, so no row writes to a shared block.
            owed = min(sample.first_owed, sample.first_untapped)
            reusable = hash_chain(sample, size)[: owed // size] if self._caching else []
            tables = self._pool.lookup(reusable, self._limits)
            num_hits, blocks = len(tables[0]), blocks_in(tables)
            start = num_hits * size
            if num_hits < len(reusable) and reusable[num_hits] in underway:
                skipped += 1
            elif self._fits(sample, blocks) and (end := self._reach(sample, start)) > start:
                self._pool.hold(blocks)
                self._seat(
                    Seat(sample, start, end, tables, num_hits), self._limits.blocks_for(end) - num_hits
                )
                underway.update(self._hashes_filled(self._seats[-1]))
                vacancies -= 1
            else:
                return
            if not vacancies or not self._budget or skipped == MAX_SKIPPED:
                return

    def _fits(self, sample: Sample, hits: Sequence[int]) -> bool:
        """Whether all of a sample's tokens fit, not just its first chunk, which would soon be thrown away."""
        missing = self._limits.peak_blocks(sample.num_tokens) - len(hits)
        taken = missing + sum(map(self._pool.is_free, hits))
        return taken <= self._pool.num_free and self._adapter_fits(sample)

    def _adapter_fits(self, sample: Sample) -> bool:
        if sample.request.order.adapter is None:
            return True
        together = [sample, *self._ranking.running, *(seat.sample for seat in self._seats)]
        return len({s.request.order.adapter for s in together} - {None}) <= self._limits.max_loras

    def _reach(self, sample: Sample, start: int) -> int:
        """How far the token budget and the encoder's let a sample go."""
        end = min(sample.num_tokens, start + self._budget)
        return self._encoder.reach(sample, start, end) if sample.request.order.spans else end

    def _hashes_filled(self, seat: Seat) -> Sequence[bytes]:
        first, last = seat.start // self._limits.block_size, seat.end // self._limits.block_size
        return (
            hash_chain(seat.sample, self._limits.block_size)[first:last]
            if self._caching and first < last
            else ()
        )

    def _add_drafts(self) -> None:
        """Drafts get what the running samples leave of the budget, and already have their blocks."""
        for seat in self._seats:
            seat.num_drafts = min(len(seat.sample.drafts), self._budget)
            self._budget -= seat.num_drafts

    def _look_ahead(self) -> None:
        """Spare blocks make room for the next step's drafts: a draft model writes there to propose them."""
        for seat in self._seats:
            sample = seat.sample
            if seat.end < sample.num_tokens:
                continue
            longest = len(sample.prompt_ids) + sample.rules.max_tokens - 1
            ahead = min(seat.end + seat.num_drafts + 1 + self._max_drafts, longest)
            self._grow(seat, min(self._limits.blocks_for(ahead) - len(seat.tables[0]), self._spare()))

    def _seat(self, seat: Seat, num_new_blocks: int) -> None:
        self._grow(seat, num_new_blocks)
        if seat.sample.request.order.spans:
            self._encoder.take(seat.sample, seat.start, seat.end)
        self._budget -= seat.end - seat.start
        self._seats.append(seat)

    def _grow(self, seat: Seat, num_blocks: int) -> None:
        if num_blocks > 0:
            seat.tables = tuple(table.extended(self._pool.allocate(num_blocks)) for table in seat.tables)

    def _spare(self) -> int:
        """How many blocks every one of a sample's tables could gain."""
        return self._pool.num_free // len(self._limits.groups)
