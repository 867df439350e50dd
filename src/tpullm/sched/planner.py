"""Decides a step without changing anything.

There are no prefill and decode phases: a step spends its token budget on catching samples up.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import floordiv
from typing import NamedTuple

from tpullm.batch.plan import Row, StateSlots, StepPlan, Tables, blocks_in
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool, PoolSketch, hash_chain
from tpullm.sched.encoder_cache import EncoderCache, EncoderWork
from tpullm.sched.policies import Ranking, UserRanking
from tpullm.sched.recurrent import StatePool, StateSketch
from tpullm.sched.request import Sample

MAX_SKIPPED = 256
"""How many samples that wait for a shared prefill are looked past, which bounds the cost of a plan."""


class Hit(NamedTuple):
    num_tokens: int
    branch_point: int


@dataclass(slots=True)
class PlannedRow:
    """A sample's place in the step being planned."""

    sample: Sample
    start: int
    end: int
    tables: Tables
    num_hits: int | None = None
    """For a sample that is being admitted, how many of its blocks come from the prefix cache."""
    prefix_branch_point: int = 0
    num_drafts: int = 0
    state: StateSlots | None = None
    dropped: tuple[int, ...] = ()
    num_steps: int = 1

    def row(self) -> Row:
        sample, start, end = self.sample, self.start, self.end
        token_ids, num_logits = sample.tokens(start, end), 1
        if end - start > 1 or self.num_drafts:
            token_ids += sample.drafts[: self.num_drafts]
            num_logits = max(1, end - max(start, sample.first_logits_position)) + self.num_drafts
        return Row(
            sample.request.id,
            sample.index,
            start,
            token_ids,
            len(sample.prompt_ids),
            self.tables,
            num_logits,
            self.num_drafts,
            self.state,
            self.dropped,
            self.num_steps,
            sample.request.replica,
        )


@dataclass(frozen=True)
class Decision:
    """A plan, and what the scheduler must change to run it. `planned_rows` and `samples` follow its rows."""

    plan: StepPlan = field(default_factory=StepPlan)
    planned_rows: Sequence[PlannedRow] = ()
    samples: Sequence[Sample] = ()
    preempted: Sequence[Sample] = ()
    policy_choices: Sequence[Sequence[Sample]] = ()
    policy_grants: Sequence[int] = ()
    policy_drops: Sequence[Sequence[int]] = ()
    cut_tables: Mapping[Sample, Tables] = field(default_factory=dict)
    """Of the running samples that drop blocks."""
    out_of_kv: Sequence[Sample] = ()
    """Those that end, because they hold the whole pool and dropped none of it."""
    loops: bool = False
    """Whether any row has several steps."""
    replica: int = 0

    @property
    def admitted(self) -> Mapping[Sample, Hit]:
        rows = [row for row in self.planned_rows if row.num_hits is not None]
        return {row.sample: Hit(row.start, row.prefix_branch_point) for row in rows}

    def sample_of(self, draw: int) -> Sample:
        return self.samples[self.plan.row_of(draw)]


class Planner:
    """Plans one step."""

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        states: StatePool | None,
        encoded: EncoderCache,
        ranking: Ranking,
        caching: bool,
        max_drafts: int,
    ) -> None:
        self._limits, self._ranking, self._caching, self._max_drafts = limits, ranking, caching, max_drafts
        self._pool = PoolSketch(pool)
        self._states = states and StateSketch(states)
        self._encoder = EncoderWork(encoded, limits.encoder_budget)
        self._budget = limits.max_num_batched_tokens
        self._planned_rows: list[PlannedRow] = []
        self._preempted: list[Sample] = []
        self._cut_tables: dict[Sample, Tables] = {}
        self._outgrown: list[Sample] = []

    def decide(self, max_steps: int) -> Decision:
        if self._limits.drops_blocks:
            self._drop_blocks()
        self._serve_running()
        if self._max_drafts:
            self._add_drafts()
        if self._ranking.waiting and not self._preempted:
            self._admit_waiting()
        if self._max_drafts:
            self._look_ahead()
        loops = max_steps > 1 and self._add_steps(max_steps)
        planned_rows = self._planned_rows
        plan = StepPlan(
            tuple([planned.row() for planned in planned_rows]), tuple(self._encoder.inputs.values())
        )
        return Decision(
            plan,
            planned_rows,
            [planned.sample for planned in planned_rows],
            self._preempted,
            self._ranking.choices,
            self._ranking.grants,
            self._ranking.drops,
            self._cut_tables,
            self._outgrown,
            loops,
        )

    def _drop_blocks(self) -> None:
        for sample in self._ranking.running:
            (table,) = tables = sample.tables
            if indices := self._ranking.dropped(sample, sample.num_computed, table):
                self._pool.release([table[index] for index in indices])
                tables = self._cut_tables[sample] = (table.without(indices),)
            if sample.num_computed == self._farthest(tables):
                self._outgrown.append(sample)

    def _serve_running(self) -> None:
        # Victims come from the samples not yet served, so none is scheduled and preempted at once.
        unserved = deque(self._ranking.running)
        for sample in self._outgrown:
            unserved.remove(sample)
        held_back: deque[Sample] = deque()
        size = self._limits.block_size
        is_plain = not (self._states or self._limits.drops_blocks or isinstance(self._ranking, UserRanking))
        while unserved and self._budget:
            sample = unserved[0]
            # Most rows decode a token into a block that they have, and nothing below could change that.
            if (
                is_plain
                and (start := sample.num_computed) % size
                and sample.output_ids
                and start + 1 == sample.num_tokens
            ):
                self._planned_rows.append(PlannedRow(unserved.popleft(), start, start + 1, sample.tables))
                self._budget -= 1
                continue
            start, tables = sample.num_computed, self._cut_tables.get(sample, sample.tables)
            end = self._reach(sample, start, sample.prefix_branch_point, tables)
            if end == start:  # it waits for the encoder
                unserved.popleft()
            elif (end := self._granted(sample, start, end, tables)) == start:
                held_back.append(unserved.popleft())
            elif (missing := self._limits.blocks_for(end) - len(tables[0])) <= 0 or missing <= self._spare():
                self._add_row(PlannedRow(unserved.popleft(), start, end, tables), missing)
            else:
                victim = self._ranking.victim(unserved + held_back if held_back else unserved)
                (held_back if victim in held_back else unserved).remove(victim)
                self._pool.release(blocks_in(self._cut_tables.get(victim, victim.tables)))
                self._preempted.append(victim)

    def _admit_waiting(self) -> None:
        size = self._limits.block_size
        vacancies = self._limits.max_num_seqs - len(self._ranking.running)
        if not vacancies or not self._budget:
            return
        underway = {key for planned in self._planned_rows for key in self._hashes_filled(planned)}
        skipped = 0
        for sample in self._ranking.waiting:
            # A hit stops short of the first results that are owed, so no row writes to a shared block.
            owed = min(sample.first_logits_position, sample.captures.end)
            if self._limits.drops_blocks:  # a hit must leave it a block to write
                owed = min(owed, (self._limits.num_blocks - 1) * size)
            reusable = hash_chain(sample, size)[: owed // size] if self._caching else []
            tables, num_cached = self._lookup(reusable)
            num_hits = len(tables[0])
            start, prefix_branch_point = num_hits * size, num_cached * size
            if not underway.isdisjoint(reusable[num_hits : num_cached + 1]):
                if (skipped := skipped + 1) == MAX_SKIPPED:
                    return
                continue
            if self._limits.drops_blocks and start:
                tables = (tables[0].without(self._ranking.dropped(sample, start, tables[0])),)
            if (end := self._reach(sample, start, prefix_branch_point, tables)) == start:
                return
            if (end := self._granted(sample, start, end, tables)) == start:
                continue
            planned = PlannedRow(sample, start, end, tables, num_hits, prefix_branch_point)
            if not self._fits(planned):
                return
            self._pool.hold(blocks_in(tables))
            self._add_row(planned, self._limits.blocks_for(planned.end) - num_hits)
            underway.update(self._hashes_filled(planned))
            if not (vacancies := vacancies - 1) or not self._budget:
                return

    def _lookup(self, hashes: Sequence[bytes]) -> tuple[Tables, int]:
        """A hit, and how many blocks have their KV cached. A hit also needs the state at its end."""
        tables = self._pool.lookup(hashes, self._limits)
        num_cached = len(tables[0])
        while self._states and (n := self._states.last_snapshot(hashes[: len(tables[0])])) < len(tables[0]):
            tables = self._pool.lookup(hashes[:n], self._limits)
        return tables, num_cached

    def _fits(self, planned: PlannedRow) -> bool:
        """Whether all of a sample's tokens fit, not just its first chunk, which would soon be thrown away."""
        limits, sample = self._limits, planned.sample
        needed = limits.peak_blocks_by_pool(sample.num_tokens)
        if limits.drops_blocks and needed[0] > limits.num_blocks:  # only the policy knows what it will hold
            needed = [limits.blocks_for(planned.end) - planned.tables[0].num_dropped]
        return self._pool.has_room(needed, blocks_in(planned.tables)) and self._adapter_fits(sample)

    def _adapter_fits(self, sample: Sample) -> bool:
        if sample.request.spec.adapter is None:
            return True
        together = [sample, *self._ranking.running, *(planned.sample for planned in self._planned_rows)]
        return len({s.request.spec.adapter for s in together} - {None}) <= self._limits.max_loras

    def _reach(self, sample: Sample, start: int, prefix_branch_point: int, tables: Tables) -> int:
        """How far the token budget and the encoder's let a sample go."""
        end = min(sample.num_tokens, start + self._budget)
        if self._limits.drops_blocks:
            end = min(end, self._farthest(tables))
        if self._states:
            end = self._states.reach(sample, start, end, prefix_branch_point)
        return self._encoder.reach(sample, start, end) if sample.request.spec.spans else end

    def _granted(self, sample: Sample, start: int, end: int, tables: Tables) -> int:
        """How far the policy lets it go, or to the end of a picture there that cannot be cut."""
        granted = start + self._ranking.grant(sample, start, tables, end - start)
        if start < granted < end:
            spans = sample.request.spec.spans_in(granted - 1, granted)
            return max([granted, *(span.end for span in spans if span.bidirectional)])
        return granted

    def _farthest(self, tables: Tables) -> int:
        """How many tokens a sample would have computed once it held the whole pool."""
        return (tables[0].num_dropped + self._limits.num_blocks) * self._limits.block_size

    def _hashes_filled(self, planned: PlannedRow) -> Sequence[bytes]:
        first, last = planned.start // self._limits.block_size, planned.end // self._limits.block_size
        return (
            hash_chain(planned.sample, self._limits.block_size)[first:last]
            if self._caching and first < last and not planned.dropped
            else ()
        )

    def _add_drafts(self) -> None:
        """Drafts get what the running samples leave of the budget, and already have their blocks."""
        for planned in self._planned_rows:
            if planned.end == planned.sample.num_tokens:
                most = min(self._budget, self._room_for_drafts(planned.end))
                planned.num_drafts = min(len(planned.sample.drafts), most)
                self._budget -= planned.num_drafts

    def _room_for_drafts(self, end: int) -> int:
        """Drafts must not carry a sample past a block's edge if something happens there."""
        if self._limits.drops_blocks:
            return -end % self._limits.block_size
        if self._states and self._caching:  # a snapshot, for a fork to start from
            return -(end + 1) % self._limits.block_size
        return self._max_drafts

    def _look_ahead(self) -> None:
        """Spare blocks make room for the next step's drafts: a draft model writes there to propose them."""
        for planned in self._planned_rows:
            sample = planned.sample
            if planned.end < sample.num_tokens:
                continue
            longest = len(sample.prompt_ids) + sample.rules.max_tokens - 1
            ahead = min(planned.end + planned.num_drafts + 1 + self._max_drafts, longest)
            self._grow(planned, min(self._limits.blocks_for(ahead) - len(planned.tables[0]), self._spare()))

    def _add_steps(self, most: int) -> bool:
        """Later steps get only the blocks that are spare, so they never preempt or keep a sample waiting."""
        size, loops = self._limits.block_size, False
        for planned in self._planned_rows:
            if planned.end < planned.sample.num_tokens or (steps := planned.sample.steps_alone(most)) < 2:
                continue
            if (missing := self._limits.blocks_for(planned.end + steps - 1) - len(planned.tables[0])) > 0:
                self._grow(planned, min(missing, self._spare()))
                steps = min(steps, len(planned.tables[0]) * size - planned.end + 1)
            planned.num_steps, loops = steps, loops or steps > 1
        return loops

    def _add_row(self, planned: PlannedRow, num_new_blocks: int) -> None:
        if self._limits.drops_blocks:
            planned.dropped = tuple(i for i, block in enumerate(planned.tables[0]) if block < 0)
        self._grow(planned, num_new_blocks)
        if self._states:
            hits = planned.sample.block_hashes[: planned.num_hits or 0]
            planned.state = self._states.slots(planned.sample, hits)
        if planned.sample.request.spec.spans:
            self._encoder.take(planned.sample, planned.start, planned.end)
        self._budget -= planned.end - planned.start
        self._planned_rows.append(planned)

    def _grow(self, planned: PlannedRow, num_blocks: int) -> None:
        if num_blocks > 0:
            planned.tables = tuple(
                table.extended(self._pool.allocate(group.pool, num_blocks))
                for group, table in zip(self._limits.groups, planned.tables, strict=True)
            )

    def _spare(self) -> int:
        """How many blocks every one of a sample's tables could gain."""
        return min(map(floordiv, self._pool.num_free, self._limits.peak_blocks_by_pool(1)))
