"""One scheduler and its executor: a step's plan, reserve, execute and commit, and recovery from a failure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tpullm.batch.inputs import Batch
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import SamplingMetadata
from tpullm.config import EngineConfig
from tpullm.engine.batching import batch_for, with_features
from tpullm.engine.drafting.speculator import Speculator
from tpullm.engine.guard import CallGuard
from tpullm.engine.ledger import Ledger
from tpullm.engine.model import LoadedModel
from tpullm.engine.observer import Observer
from tpullm.engine.sampling import SamplingMetadataBuilder
from tpullm.engine.stats import Stats
from tpullm.errors import InvariantViolation, TpullmError
from tpullm.sched.planner import Decision
from tpullm.sched.policies import Policy
from tpullm.sched.request import Request, Sample
from tpullm.sched.scheduler import Scheduler

# The parts of a step that run a user's code. Each is a turn, so that a call can tell where it comes from.
PLANNING, EXECUTING, DRAFTING = "planning", "executing", "drafting"

Change = Callable[[], None]


@dataclass
class Shared:
    """What an engine has one of, however many replicas it has."""

    ledger: Ledger
    clock: Callable[[], float]
    observers: list[Observer]
    turns: CallGuard = field(default_factory=CallGuard)
    tally: Stats = field(default_factory=Stats)


@dataclass(frozen=True, slots=True)
class Work:
    """A step that has been reserved."""

    decision: Decision
    batch: Batch
    sampling: SamplingMetadata
    hidden: object = None
    """The executor's handle, once it has been launched."""


class Replica:
    """Any line here may be the one that Ctrl-C interrupts.

    So each change has two halves. The first touches the ledger and can be repeated; the second touches
    what can be rebuilt from the ledger. `begin` runs the first half. If `recover` finds a change with
    no `end`, it runs whatever `begin` had not finished, and rebuilds the rest.
    """

    def __init__(
        self, index: int, model: LoadedModel, config: EngineConfig, policy: str | Policy, shared: Shared
    ) -> None:
        speculation = config.speculation
        max_drafts = speculation.num_speculative_tokens if speculation else 0
        self.index, self.model = index, model
        self.scheduler = Scheduler(
            model.limits, policy, config.enable_prefix_caching, max_drafts, config.num_scheduler_steps
        )
        self.unfinished: Change | None = None
        self._ledger, self._clock, self._observers = shared.ledger, shared.clock, shared.observers
        self._turns, self._tally = shared.turns, shared.tally
        self._sampler = SamplingMetadataBuilder(model.vocabulary.size)
        self._speculator = Speculator(speculation, model, self._sampler) if speculation else None

    def requests(self) -> Iterator[Request]:
        return (request for request in self._ledger.live.values() if request.replica == self.index)

    def samples(self) -> Iterator[Sample]:
        return (sample for request in self.requests() for sample in request.samples)

    # A step

    def plan(self) -> Decision:
        self._turns.require(lambda outer: PLANNING not in outer)  # a policy would be asked without end
        decision = self._turns.take(PLANNING, partial(self.scheduler.plan, self._ledger.num_steps))
        return replace(decision, replica=self.index) if self.index else decision

    def reserve(self, decision: Decision, step: int, now: float) -> Work | None:
        def keep() -> None:
            self._ledger.num_steps = step
            self._ledger.outgrow(decision.out_of_kv)
            for observer in self._observers:
                observer.planned(step, decision, now)

        self.begin(keep)
        self._ledger.events += self.scheduler.reserve(decision)
        self._tally.reserved(decision, now)
        if not (rows := decision.plan.rows):
            self.end()
            if not decision.out_of_kv and (stuck := [request.id for request in self.requests()]):
                raise InvariantViolation("progress", "nothing ran, with work pending", step, stuck)
            return None
        sampling = self._sampler.sampling(rows, decision.samples)
        batch = batch_for(decision, sampling, self.model.limits.block_size)
        self.end()
        for observer in self._observers:
            observer.reserved(decision, batch, sampling)
        return Work(decision, batch, sampling)

    def launch(self, work: Work) -> Work:
        """Set the device going."""
        executor, cached = self.model.executor, self.scheduler.encoded.features
        batch = with_features(work.batch, work.decision, cached, executor, self.model.shape.hidden_size)
        if self._speculator:
            batch = self._speculator.tapped(batch)
        hidden = self._turns.take(
            EXECUTING, lambda: executor.start_sampling(executor.forward(batch), work.sampling)
        )
        return Work(work.decision, batch, work.sampling, hidden)

    def collect(self, work: Work, replicas: Sequence["Replica"]) -> None:
        """Wait for the device, and commit."""
        sampler_output = self._turns.take(
            EXECUTING, partial(self.model.executor.sample, work.hidden, work.sampling)
        )
        if self.unfinished or any(other.unfinished not in (None, nothing) for other in replicas):
            raise TpullmError("a call to the engine was cut short in mid-step, so the step will be run again")
        plan, vocabulary = work.decision.plan, self.model.vocabulary
        self._commit(
            work.decision,
            work.batch,
            CheckedOutput.of(sampler_output, plan, work.batch, work.sampling, vocabulary),
        )

    def _commit(self, decision: Decision, batch: Batch, results: CheckedOutput) -> None:
        now, lengths = self._clock(), [len(sample.output_ids) for sample in decision.samples]

        def keep() -> None:
            self._ledger.commit(decision, results, now)
            for observer in self._observers:
                observer.executed(decision, results, now)

        self.begin(keep)
        self.scheduler.commit(
            decision, {decision.sample_of(draw) for draw in results.corrupt}, batch.features
        )
        self._tally.committed(decision, lengths, now)
        if self._speculator:
            self._turns.take(DRAFTING, partial(self._speculator.propose, decision, results))
        for observer in self._observers:
            observer.committed(decision)
        self.end()

    # Other changes

    def add(self, request: Request, parent: Sample | None) -> None:
        def keep() -> None:
            self._ledger.add(request)
            for observer in self._observers:
                observer.added(request)

        request.replica = self.index
        self.begin(keep)
        if parent:
            self.scheduler.share(parent)
        for sample in request.samples:
            self.scheduler.add(sample, parent)
        self.end()

    def abort(self, requests: Sequence[Request]) -> None:
        def keep() -> None:
            self._ledger.abort(requests)
            for observer in self._observers:
                observer.aborted(requests)

        samples = [sample for request in requests for sample in request.samples if not sample.finish]
        self.begin(keep)
        for sample in samples:
            self.scheduler.remove(sample)
        self.end()

    def release_pool(self) -> None:
        self.unfinished = nothing
        for executor in self.model.executors:
            executor.release_pool()

    def recover(self, without_pool: Callable[[], bool]) -> None:
        """Put right whatever the last operation left behind, if it failed. This may be interrupted too."""
        lost = [executor for executor in self.model.executors if executor.pool_lost()]
        if lost and without_pool():
            lost = []
        if not lost and not self.unfinished:
            return
        self.unfinished = self.unfinished or nothing
        for executor in lost:
            executor.reset_pool()
        for sample in self.samples():
            sample.repair()
        self.begin(self.unfinished)
        self.scheduler.restart(self.samples())
        for observer in self._observers:
            observer.rebuilt(self.index)
        self.end()

    def begin(self, keep: Change) -> None:
        self.unfinished = keep
        keep()
        self.unfinished = nothing

    def end(self) -> None:
        self.unfinished = None


def nothing() -> None:
    """The first half of a change, once it is done."""
