"""The stages of `Engine.step`, each of which loops over the replicas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tpullm.batch.plan import Event, StepPlan, Transfer
from tpullm.batch.results import CheckedOutput
from tpullm.engine.batching import batch_for, sampling_metadata, with_features
from tpullm.engine.changes import Committed, Executed, Planned, StepInputs
from tpullm.engine.compression import CompressedRow
from tpullm.engine.core import Core, Replica
from tpullm.engine.guard import DRAFTING, EXECUTING, PLANNING
from tpullm.engine.ledger import Outbox
from tpullm.engine.transfers import move_pages
from tpullm.errors import InvariantViolation
from tpullm.outputs import StepResult
from tpullm.sched.planner import Decision


class Launched(NamedTuple):
    inputs: StepInputs
    pending: object
    """The executor's handle on the work that its device has been given."""
    compressed: Sequence[CompressedRow]


class EngineStep:
    """A replica that fails drops out of the later stages. Its error is raised once the others commit."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._errors: list[Exception] = []
        self._taken: Outbox | None = None
        """The outbox that the result reports. It goes back if the result never reaches the caller."""

    def plan(self) -> dict[Replica, Decision]:
        core, decisions = self._core, {}
        for replica in core.replicas:
            try:
                for observer in core.observers:
                    observer.before_plan(replica.index)
                with core.guard.stage(PLANNING):
                    decisions[replica] = replica.scheduler.plan(core.num_steps)
            except Exception as error:
                self._errors.append(error)
        return decisions

    def reserve(self, decisions: Mapping[Replica, Decision]) -> list[StepInputs]:
        number, now = self._core.num_steps + 1, self._core.clock()
        reserved = []
        for replica, decision in decisions.items():
            try:
                if inputs := self._reserve(replica, decision, number, now):
                    reserved.append(inputs)
            except Exception as error:
                self._errors.append(error)
        return reserved

    def execute(self, reserved: Sequence[StepInputs]) -> list[Launched]:
        launched = []
        for inputs in reserved:
            try:
                launched.append(self._execute(self._core.replicas[inputs.replica], inputs))
            except Exception as error:
                self._errors.append(error)
        return launched

    def commit(self, launched: Sequence[Launched]) -> None:
        for work in launched:
            try:
                self._commit(self._core.replicas[work.inputs.replica], work)
            except Exception as error:
                self._errors.append(error)
        if self._errors:
            for other in self._errors[1:]:
                self._errors[0].add_note(f"Another replica failed too: {other!r}")
            raise self._errors[0]
        self._core.notify_settled()

    # One replica's part in each stage

    def _reserve(self, replica: Replica, decision: Decision, number: int, now: float) -> StepInputs | None:
        core, rows = self._core, decision.plan.rows
        core.apply(Planned(replica.index, decision, number, now), [replica])  # ends in Scheduler.reserve
        core.stats.record_plan(decision, now)
        if decision.plan.transfers:  # the scheduler has them as made, so a failure here must rebuild it
            self._transfer(replica, decision.plan.transfers)
        if not rows:
            replica.is_mid_change = False
            if not decision.out_of_kv and (stuck := [request.id for request in replica.requests()]):
                raise InvariantViolation("progress", "nothing ran, with work pending", number, stuck)
            return None
        sampling = sampling_metadata(rows, decision.samples, replica.model.vocabulary.size)
        batch = batch_for(decision, replica.model.limits.block_size)
        # Only now: to mask drafts, `sampling_metadata` advances each grammar and then rolls it back.
        replica.is_mid_change = False
        inputs = StepInputs(replica.index, decision, batch, sampling)
        for observer in core.observers:
            observer.before_execute(inputs)
        return inputs

    def _transfer(self, replica: Replica, transfers: Sequence[Transfer]) -> None:
        tier = replica.scheduler.caches.tier
        pages, tier.underway = tier.underway, []
        move_pages(transfers, pages, replica.model.executors)
        if replica.speculator:
            replica.speculator.note_transfers(transfers)

    def _execute(self, replica: Replica, inputs: StepInputs) -> Launched:
        executor, hidden_size = replica.model.executor, replica.model.shape.hidden_size
        cached_features = replica.scheduler.encoded.features
        batch = with_features(inputs.batch, inputs.decision, cached_features, executor, hidden_size)
        if replica.speculator:
            batch = replica.speculator.with_captures(batch)
        if compressed := replica.compressor.rows(inputs.decision):
            batch = replica.compressor.with_queries(batch, compressed)
        with self._core.guard.stage(EXECUTING):
            if copies := inputs.decision.plan.copies:
                for pool_owner in replica.model.executors:
                    pool_owner.copy_blocks(copies)
            pending = executor.launch(batch, inputs.sampling)
        return Launched(inputs._replace(batch=batch), pending, compressed)

    def _commit(self, replica: Replica, launched: Launched) -> None:
        inputs, pending, compressed = launched
        core, decision, batch = self._core, inputs.decision, inputs.batch
        with core.guard.stage(EXECUTING):
            output = replica.model.executor.collect(pending)
        results = CheckedOutput.of(output, decision.plan, batch, inputs.sampling, core.model.vocabulary)
        chosen = None
        if compressed:
            with core.guard.stage(EXECUTING):
                chosen = replica.compressor.choose(compressed, results)
        now = core.clock()
        lengths_before = [len(sample.output_ids) for sample in decision.samples]
        # The ledger appends the tokens, and Scheduler.commit catches up with them.
        core.apply(Executed(replica.index, decision, results, batch.features, now), [replica])
        if chosen:
            core.ledger.outbox.events += replica.compressor.compress(chosen)
        core.stats.record_commit(decision, lengths_before, now)
        if replica.speculator:
            with core.guard.stage(DRAFTING):
                replica.speculator.propose(decision, results)
        core.notify(Committed(decision))
        replica.is_mid_change = False

    # The end of the step

    def finish(self, decisions: Mapping[Replica, Decision], return_outputs: bool) -> StepResult:
        """Build the step's result, and make the changes that callbacks asked for in mid-step."""
        core = self._core
        plan = StepPlan.joined([decision.plan for decision in decisions.values()])
        result = StepResult(core.num_steps, plan, [], [])
        if return_outputs:
            self._taken = core.ledger.outbox
            core.ledger.outbox = Outbox()
            result.events.extend(self._taken.events)
            for request in self._taken.requests:
                result.outputs.append(output := request.output())
                if output.finished:
                    result.events.append(Event("finished", request.id, request.finish_reason))
                    request.release()
        if core.deferred:
            core.catch_up()
        return result

    def abandon(self) -> None:
        """Keep the outputs of a step that raised for a later one."""
        self._errors.clear()  # their tracebacks hold this object
        if self._taken is not None:
            with self._core.guard.call("step"):
                self._core.ledger.put_back(self._taken)
