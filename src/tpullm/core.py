"""The state machine under `Engine`: add, abort, and a step's plan, reserve, execute and commit."""

from collections.abc import Callable, Sequence

from tpullm.batching import batch_for, with_features
from tpullm.config import EngineConfig, Resume
from tpullm.errors import InvariantViolation, RequestError
from tpullm.executor import Batch, Selection
from tpullm.ledger import Ledger
from tpullm.model_source import LoadedModel, Weights
from tpullm.observer import Observer
from tpullm.outputs import StepResult
from tpullm.plan import Event, StepPlan
from tpullm.request import Order, Request
from tpullm.results import Results
from tpullm.sampling.sampler import Sampler
from tpullm.sched.planner import Decision
from tpullm.sched.policies import Policy
from tpullm.sched.scheduler import Scheduler
from tpullm.speculation import Speculator
from tpullm.stats import Tally


class Core:
    """Any line here may be the one that Ctrl-C interrupts.

    So each change has two halves. The first touches the ledger and can be repeated; the second touches
    what can be rebuilt from the ledger. `_begin` runs the first half. If `recover` finds a change with
    no `_end`, it runs whatever `_begin` had not finished, and rebuilds the rest.
    """

    def __init__(
        self, model: LoadedModel, config: EngineConfig, policy: str | Policy, clock: Callable[[], float]
    ) -> None:
        speculation = config.speculation
        max_drafts = speculation.num_speculative_tokens if speculation else 0
        self.model, self.clock = model, clock
        self._seed = model.resume.seed if config.seed is None else config.seed
        self.ledger = Ledger(model.tokenizer, model.resume)
        self.scheduler = Scheduler(model.limits, policy, config.enable_prefix_caching, max_drafts)
        self.tally = Tally()
        self.observers: list[Observer] = list(model.observers)
        self.num_steps = 0
        self.closed = False
        self._sampler = Sampler(model.vocabulary.size)
        self._speculator = Speculator(speculation, model, self._sampler) if speculation else None
        self._events: list[Event] = []
        self._unfinished: Callable[[], None] | None = None

    def step(self) -> StepResult:
        plan = self.advance()
        outbox, events = self.ledger.outbox, self._events
        outputs = [request.output() for request in outbox]
        endings = [
            Event("finished", r.id, r.finish_reason)
            for r, o in zip(outbox, outputs, strict=True)
            if o.finished
        ]
        result = StepResult(self.num_steps, plan, outputs, events + endings)
        try:
            self.ledger.outbox, self._events = {}, []
            return result
        except BaseException:  # outputs stay in the outbox until they have really been returned
            self.ledger.outbox, self._events = outbox, events
            raise

    def advance(self) -> StepPlan:
        """Run one step, and leave its outputs in the ledger's outbox."""
        decision = self.scheduler.plan(self.num_steps)
        if work := self._reserve(decision):
            with self.model.instruments.step(self.num_steps):
                self._commit(decision, *self._execute(decision, *work))
        elif self.ledger.live:  # always checked, because the caller would otherwise loop for ever
            raise InvariantViolation(
                "progress", "nothing ran, with work pending", self.num_steps, self.ledger.live
            )
        self._notify_settled()
        return decision.plan

    def new_request(
        self,
        order: Order,
        request_id: str | None = None,
        priority: int = 0,
        arrival_time: float | None = None,
        metadata: object = None,
    ) -> Request:
        """The request that would be the next to arrive."""
        arrival, live = self.ledger.num_arrivals, self.ledger.live
        if request_id is None:
            request_id = str(arrival)
            while request_id in live:  # a user chose this name
                request_id += "'"
        elif request_id in live:
            raise RequestError(f"request_id {request_id!r} is in use; abort that request or wait for its end")
        seed = (self._seed, arrival) if order.params.seed is None else order.params.seed
        time = self.clock() if arrival_time is None else arrival_time
        return Request(request_id, order, arrival, time, seed, priority, metadata, self.ledger.weight_version)

    def add(self, request: Request) -> None:
        def keep() -> None:
            self.ledger.add(request)
            for observer in self.observers:
                observer.added(request)

        self._begin(keep)
        for sample in request.samples:
            self.scheduler.add(sample)
        self._end()
        self._notify_settled()

    def abort(self, requests: Sequence[Request]) -> None:
        def keep() -> None:
            self.ledger.abort(requests)
            for observer in self.observers:
                observer.aborted(requests)

        samples = [sample for request in requests for sample in request.samples if not sample.finish]
        self._begin(keep)
        for sample in samples:
            self.scheduler.remove(sample)
        self._end()
        self._notify_settled()

    def discard(self, requests: Sequence[Request]) -> None:
        """Abort requests, and report nothing more of them."""
        if self.closed:
            return
        self.recover()
        if live := [request for request in requests if self.ledger.live.get(request.id) is request]:
            self.abort(live)
        for request in requests:
            self.ledger.outbox.pop(request, None)
        if self._events:
            ids = {request.id for request in requests}
            self._events = [event for event in self._events if event.request_id not in ids]

    def reset_prefix_cache(self) -> None:
        def keep() -> None:
            for observer in self.observers:
                observer.cache_reset()

        self._begin(keep)
        self.scheduler.reset_prefix_cache()
        self._end()
        self._notify_settled()

    def update_weights(self, weights: Weights, params: object) -> None:
        """All KV and features are of the old weights, so the scheduler starts again."""
        conformed, version = weights.conform(params), self.ledger.weight_version + 1

        def keep() -> None:
            weights.install(conformed)
            self.ledger.new_weights(version)
            for observer in self.observers:
                observer.weights_updated(version)

        self._begin(keep)
        self.scheduler.restart(self.ledger.live_samples())
        self._end()
        self._notify_settled()

    @property
    def resume(self) -> Resume:
        return Resume(self._seed, self.ledger.num_arrivals, self.ledger.weight_version)

    def warmup(self) -> None:
        for observer in self.observers:
            observer.warming_up()
        with self.model.instruments.warmup():
            for executor in self.model.executors:
                executor.warmup()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for executor in self.model.executors:
            executor.close()
        self.ledger = Ledger(None, self.resume)
        self.scheduler.restart([])
        for observer in self.observers:
            observer.closed()

    def recover(self) -> None:
        """Put right whatever the last operation left behind, if it failed. This may be interrupted too."""
        lost = [executor for executor in self.model.executors if executor.pool_lost()]
        if not lost and not self._unfinished:
            return
        self._unfinished = self._unfinished or _nothing
        for executor in lost:
            executor.reset_pool()
        for sample in self.ledger.live_samples():
            sample.repair()
        self._begin(self._unfinished)
        self.scheduler.restart(self.ledger.live_samples())
        for observer in self.observers:
            observer.rebuilt()
        self._end()

    def _reserve(self, decision: Decision) -> tuple[Batch, Selection] | None:
        step, now, rows = self.num_steps + 1, self.clock(), decision.plan.rows

        def keep() -> None:
            self.num_steps = step
            for observer in self.observers:
                observer.planned(step, decision, now)

        self._begin(keep)
        self._events += self.scheduler.reserve(decision)
        self.tally.reserved(decision, now)
        if not rows:
            self._end()
            return None
        work = (
            batch_for(decision, self.model.limits.block_size),
            self._sampler.selection(rows, decision.samples),
        )
        self._end()
        for observer in self.observers:
            observer.reserved(decision, *work)
        return work

    def _execute(self, decision: Decision, batch: Batch, selection: Selection) -> tuple[Batch, Results]:
        executor, cached = self.model.executor, self.scheduler.encoded.features
        batch = with_features(batch, decision, cached, executor, self.model.shape.hidden_size)
        selected = executor.select(executor.forward(batch), selection)
        return batch, Results.of(selected, decision.plan, batch, selection, self.model.vocabulary)

    def _commit(self, decision: Decision, batch: Batch, results: Results) -> None:
        now, lengths = self.clock(), [len(sample.output_ids) for sample in decision.samples]

        def keep() -> None:
            self.ledger.commit(decision, results, now)
            for observer in self.observers:
                observer.executed(decision, results, now)

        self._begin(keep)
        self.scheduler.commit(
            decision, {decision.sample_of(draw) for draw in results.corrupt}, batch.features
        )
        self.tally.committed(decision, lengths, now)
        if self._speculator:
            self._speculator.propose(decision)
        for observer in self.observers:
            observer.committed(decision)
        self._end()

    def _begin(self, keep: Callable[[], None]) -> None:
        self._unfinished = keep
        keep()
        self._unfinished = _nothing

    def _end(self) -> None:
        self._unfinished = None

    def _notify_settled(self) -> None:
        for observer in self.observers:
            observer.settled()


def _nothing() -> None:
    """The first half of a change, once it is done."""
