"""What happened in each step and to each sample, found by replaying a trace."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from tpullm.base.display import Owner
from tpullm.batch.plan import Row
from tpullm.bench.report import Timing
from tpullm.engine.changes import Aborted, Added, Change, Executed, Planned, Rebuilt, StepInputs
from tpullm.errors import TraceError
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request, Sample
from tpullm.testing.replay import Source, Watcher, replay

Phase = Literal["waiting", "prefill", "decode", "drafts", "preempted"]
TOKEN_KINDS = ("decode", "drafts", "prefill", "padding")


@dataclass
class StepSummary:
    number: int
    start: float
    end: float
    """The same as `start`, if the step ran nothing or failed."""
    num_rows: int = 0
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TOKEN_KINDS, 0))
    held_blocks: int = 0
    cached_blocks: int = 0
    """Blocks in the prefix cache that nobody holds."""
    num_waiting: int = 0
    num_preempted: int = 0


class Stretch(NamedTuple):
    """Consecutive steps that a sample spent in one phase."""

    phase: Phase
    first: int
    last: int
    start: float
    end: float


class Mark(NamedTuple):
    kind: Literal["cache hit", "preemption", "abort", "error"]
    step: int
    """The step that the mark comes just before."""
    time: float


@dataclass
class Lane:
    """One sample's life. Its stretches cover, without a gap, all steps before `next_step`."""

    owner: Owner
    timing: Timing
    next_step: int
    covered_until: float
    idle: Phase = "waiting"
    ending: str | None = None
    stretches: list[Stretch] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def spend(self, phase: Phase, last: int, end: float) -> None:
        if self.stretches and self.stretches[-1].phase == phase:
            self.stretches[-1] = self.stretches[-1]._replace(last=last, end=end)
        else:
            self.stretches.append(Stretch(phase, self.next_step, last, self.covered_until, end))
        self.next_step, self.covered_until = last + 1, end

    def wait_until(self, step: int, time: float) -> None:
        """A request may arrive in mid-step, and so wait for some time but for no whole step."""
        if step > self.next_step or (not self.stretches and time > self.covered_until):
            self.spend(self.idle, step - 1, max(time, self.covered_until))

    def abort(self, step: int, time: float) -> None:
        self.wait_until(step, time)
        self.marks.append(Mark("abort", self.next_step, self.covered_until))
        self.ending = "abort"

    def preempt(self, step: int, time: float) -> None:
        self.wait_until(step, time)
        self.marks.append(Mark("preemption", step, time))
        self.idle = "preempted"


class History(Watcher):
    def __init__(self, source: Source) -> None:
        self.steps: list[StepSummary] = []
        self.lanes: list[Lane] = []
        self._live: dict[Sample, Lane] = {}
        self._phases: dict[int, list[Phase]] = {}
        replay(source, watcher=self)
        self.limits, self.num_replicas = self.schedulers[0].limits, len(self.schedulers)
        if not self.steps:
            raise TraceError("this trace has no steps yet, so there is nothing to show")
        self.origin = min([self.steps[0].start, *(lane.timing.sent for lane in self.lanes)])
        for lane in self._live.values():
            lane.wait_until(*self._present())

    def apply(self, change: Change) -> None:
        match change:
            case Added(request):
                self._added(request)
            case Aborted(requests):
                for sample in chain.from_iterable(request.samples for request in requests):
                    if lane := self._live.pop(sample, None):
                        lane.abort(*self._present())
            case Planned():
                self._planned(change.step, change.decision, change.time)
            case Executed():
                self._executed(change.replica, change.decision, change.time)
            case Rebuilt(replica):
                self._rebuilt(replica)

    def _added(self, request: Request) -> None:
        for sample in request.samples:
            timing = Timing(request.arrival_time, len(sample.prompt_ids))
            self.lanes.append(Lane(Owner(request.id, sample.index), timing, len(self.steps) + 1, timing.sent))
            self._live[sample] = self.lanes[-1]

    def _planned(self, step: int, decision: Decision, now: float) -> None:
        if not self.steps or self.steps[-1].number != step:
            self.steps.append(StepSummary(step, now, now))
        self.steps[-1].num_rows += len(decision.samples)
        self.steps[-1].num_preempted += len(decision.preempted)
        self._count_blocks()
        for sample in decision.preempted:
            self._live[sample].preempt(step, now)
        for sample in decision.samples:
            lane = self._live[sample]
            lane.wait_until(step, now)
            lane.idle = "waiting"
        for sample, hit in decision.admitted.items():
            if hit.num_tokens:
                self._live[sample].marks.append(Mark("cache hit", step, now))

    def before_execute(self, inputs: StepInputs) -> None:
        self._count_blocks()
        tokens, plan = self.steps[-1].tokens, inputs.decision.plan
        phases = self._phases[inputs.replica] = list(map(_phase, plan.rows, inputs.decision.samples))
        tokens["padding"] += self.schedulers[0].limits.padded(plan.num_tokens) - plan.num_tokens
        for row, phase in zip(plan.rows, phases, strict=True):
            tokens["prefill"] += row.num_tokens if phase == "prefill" else 0
            tokens["decode"] += phase != "prefill"
            tokens["drafts"] += row.num_drafts

    def _executed(self, replica: int, decision: Decision, now: float) -> None:
        step = self.steps[-1]
        step.end = now
        for sample, phase in zip(decision.samples, self._phases[replica], strict=True):
            if (lane := self._live.get(sample)) is None:  # aborted in mid-step
                continue
            lane.spend(phase, step.number, now)
            if len(sample.output_ids) > lane.timing.num_output_tokens:
                lane.timing.num_output_tokens = len(sample.output_ids)
                lane.timing.times.append(now)
            if sample.finish:
                lane.ending = sample.finish.reason
                del self._live[sample]
            if lane.ending == "error":
                lane.marks.append(Mark("error", step.number + 1, now))

    def _rebuilt(self, replica: int) -> None:
        """The pool was lost, so whatever had begun is computed again."""
        for sample, lane in self._live.items():
            has_begun = any(stretch.phase != "waiting" for stretch in lane.stretches)
            if sample.request.replica == replica and lane.idle == "waiting" and has_begun:
                lane.preempt(*self._present())

    def _present(self) -> tuple[int, float]:
        return len(self.steps) + 1, self.steps[-1].end if self.steps else float("-inf")

    def _count_blocks(self) -> None:
        step, pools = self.steps[-1], [scheduler.pool for scheduler in self.schedulers]
        step.held_blocks = sum(len(pool.ref_counts) - pool.num_free for pool in pools)
        step.cached_blocks = sum(len(p.key_of.keys() & free.keys()) for p in pools for free in p.free_in)
        step.num_waiting = sum(len(scheduler.waiting) for scheduler in self.schedulers)


def _phase(row: Row, sample: Sample) -> Phase:
    if row.num_drafts:
        return "drafts"
    return "decode" if sample.output_ids and row.start == sample.num_tokens - 1 else "prefill"
