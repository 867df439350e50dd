"""The state machine under `Engine`: who may call when, and each change across all the replicas."""

import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar
from weakref import WeakSet

from tpullm.base.resources import trim_heap
from tpullm.batch.plan import Event, Row, StepPlan
from tpullm.config import EngineConfig, Resume
from tpullm.engine.guard import never
from tpullm.engine.ledger import Ledger
from tpullm.engine.model import LoadedModel
from tpullm.engine.replica import DRAFTING, EXECUTING, Change, Replica, Shared, nothing
from tpullm.engine.router import Router
from tpullm.errors import RequestError, TpullmError
from tpullm.outputs import StepResult
from tpullm.sched.planner import Decision
from tpullm.sched.policies import Policy
from tpullm.sched.request import Request, RequestSpec, Sample
from tpullm.sched.scheduler import Scheduler
from tpullm.sched.state import EngineState

T = TypeVar("T")
U = TypeVar("U")

_MOST_WAITS = 8
"""How often a step is put off for other threads' calls. A driver makes fewer between two of its steps."""


class Core:
    """Any line may be the one where a callback, a signal handler or a finalizer calls the engine.

    So whoever looks at it or changes it does so in a `call`, and starts with `visible`, `steady`, `open` or
    `ready`. Each of those asks for more than the last, and `ready` is refused inside any other call.
    """

    def __init__(
        self, model: LoadedModel, config: EngineConfig, policy: str | Policy, clock: Callable[[], float]
    ) -> None:
        shared = Shared(Ledger(model.tokenizer, model.resume), clock, list(model.observers))
        self.model, self.clock, self.ledger = model, clock, shared.ledger
        self.turns, self.tally, self.observers = shared.turns, shared.tally, shared.observers
        self.replicas = [Replica(i, own, config, policy, shared) for i, own in enumerate(model.replicas)]
        self.closed = False
        self._num_calls = 0
        self._seed = model.resume.seed if config.seed is None else config.seed
        self._borrowers: WeakSet[Generator[None, None, None]] = WeakSet()
        self._router = Router(self.schedulers) if model.others else None
        if self._router:
            self.observers.append(self._router)

    @property
    def schedulers(self) -> list[Scheduler]:
        return [replica.scheduler for replica in self.replicas]

    @property
    def num_steps(self) -> int:
        return self.ledger.num_steps

    # Calls

    def call(self, name: str, action: Callable[[], T]) -> T:
        self._num_calls += 1
        return self._in_turn(name, action)

    def _in_turn(self, name: str, action: Callable[[], T]) -> T:
        result = self.turns.take(name, action)
        if self.turns.put_off:
            self.turns.take(name, self.catch_up)
        return result

    def catch_up(self) -> None:
        """Put right what earlier calls left: a failure, abandoned requests, changes that were put off."""
        if not self.closed and not self.turns.outer():
            self.recover()
            self.turns.catch_up(self.discard)

    def visible(self) -> "Core":
        self.catch_up()
        if self.closed:
            raise TpullmError("this engine has been closed; build a new one")
        return self

    def steady(self) -> "Core":
        """With no change half made, as it is in every callback."""
        self.turns.require(lambda outer: self._is_whole() or DRAFTING in outer)
        return self.visible()

    def open(self) -> "Core":
        self.turns.require(self._is_open)
        return self.visible()

    def ready(self) -> "Core":
        self.turns.require(never)
        return self.visible()

    def _is_open(self, outer: list[str]) -> bool:
        """The executor knows no requests, so they may come and go while it runs."""
        return outer[0] == EXECUTING and self._is_whole()

    def _is_whole(self) -> bool:
        return not any(replica.unfinished for replica in self.replicas)

    # Stepping

    def step(self) -> StepResult:
        taken: list[tuple[dict[Request, None], list[Event]]] = []

        def hand_over() -> StepResult:
            result = self._result(self.ready().advance())
            taken.append((self.ledger.outbox, self.ledger.events))
            self.ledger.outbox, self.ledger.events = {}, []
            return result

        def put_back() -> None:
            outbox, events = taken[0]
            if self.ledger.outbox is not outbox:
                self.ledger.outbox, self.ledger.events = (
                    outbox | self.ledger.outbox,
                    events + self.ledger.events,
                )

        try:
            return self.call("step", hand_over)
        except BaseException:  # outputs stay in the outbox until they have really been returned
            if taken:
                self.turns.take("step", put_back)
            raise

    def share_step(self, name: str, awaited: Sequence[Request]) -> Sequence[Row]:
        """Run a step and return its rows, unless another thread runs one first or one of `awaited` ends.

        Other threads' calls go first, so that the requests which they are about to add join the step.
        """
        num_steps = self.num_steps

        def attempt(num_calls: int, may_wait: bool) -> Sequence[Row] | None:
            self.ready()
            if self.num_steps != num_steps or any(request.finished for request in awaited):
                return ()
            if may_wait and self._num_calls != num_calls:
                return None
            return self.advance().rows

        rows, num_waits = None, 0
        while rows is None:
            rows = self._in_turn(name, partial(attempt, self._num_calls, num_waits < _MOST_WAITS))
            num_waits += 1
        return rows

    def plan(self) -> StepPlan:
        return StepPlan.joined([replica.plan().plan for replica in self.replicas])

    def state(self) -> EngineState:
        return EngineState.joined([scheduler.state(self.num_steps) for scheduler in self.schedulers])

    def _result(self, plan: StepPlan) -> StepResult:
        outbox = self.ledger.outbox
        outputs = [request.output() for request in outbox]
        ended = [request for request, output in zip(outbox, outputs, strict=True) if output.finished]
        endings = [Event("finished", request.id, request.finish_reason) for request in ended]
        for request in ended:
            request.release()
        return StepResult(self.num_steps, plan, outputs, self.ledger.events + endings)

    def advance(self) -> StepPlan:
        """Run one step, and leave its outputs in the ledger's outbox."""
        self._require_pool()
        step, replicas = self.num_steps + 1, self.replicas
        errors: list[Exception] = []
        try:
            decisions = _each(self._decide, replicas, errors)
            with self.model.instruments.step(step):
                now = self.clock()
                reserved = _each(lambda d: replicas[d.replica].reserve(d, step, now), decisions, errors)
                launched = _each(lambda w: replicas[w.decision.replica].launch(w), reserved, errors)
                _each(lambda w: replicas[w.decision.replica].collect(w, replicas), launched, errors)
                if errors:
                    for other in errors[1:]:
                        errors[0].add_note(f"Another replica failed too: {other!r}")
                    raise errors[0]
                self._notify_settled()
        finally:
            errors.clear()  # their tracebacks hold this frame
        return StepPlan.joined([decision.plan for decision in decisions])

    def _decide(self, replica: Replica) -> Decision:
        for observer in self.observers:
            observer.planning(replica.index)
        return replica.plan()

    # Changes

    def new_request(
        self,
        spec: RequestSpec,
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
        seed = (self._seed, arrival) if spec.params.seed is None else spec.params.seed
        time = self.clock() if arrival_time is None else arrival_time
        return Request(request_id, spec, arrival, time, seed, priority, metadata, self.ledger.weight_version)

    def add(self, request: Request, parent: Sample | None = None) -> None:
        index = parent.request.replica if parent else 0
        if self._router and not parent:
            index = self._router.choose(request)
        self.replicas[index].add(request, parent)
        self._notify_settled()

    def abort(self, requests: Sequence[Request]) -> None:
        self.turns.soon(partial(self._abort, requests), self._is_open)

    def _abort(self, named: Sequence[Request]) -> None:
        requests = [request for request in named if self.ledger.live.get(request.id) is request]
        for index, own in groupby(sorted(requests, key=_replica_of), _replica_of):
            self.replicas[index].abort(list(own))
        if requests:
            self._notify_settled()

    def discard(self, requests: Sequence[Request]) -> None:
        """Abort requests, and report nothing more of them."""
        self._abort(requests)
        for request in requests:
            self.ledger.outbox.pop(request, None)
            request.release()
        if self.ledger.events:
            ids = {request.id for request in requests}
            self.ledger.events = [event for event in self.ledger.events if event.request_id not in ids]

    def reset_prefix_cache(self) -> None:
        self.turns.soon(self._reset_prefix_cache, self._is_open)

    def _reset_prefix_cache(self) -> None:
        def keep() -> None:
            for observer in self.observers:
                observer.cache_reset()

        self._change_all(keep, lambda replica: replica.scheduler.reset_prefix_cache())

    def update_weights(self, params: object, keep_kv: bool) -> None:
        """All KV and features are of the old weights, so unless KV is kept the schedulers start again."""
        stores = [replica.model.weights for replica in self.replicas if replica.model.weights]
        conformed, version = [store.conform(params) for store in stores], self.ledger.weight_version + 1

        def keep() -> None:
            for store, own in zip(stores, conformed, strict=True):
                store.install(own)
            self.ledger.new_weights(version)
            for observer in self.observers:
                observer.weights_updated(version, keep_kv)

        if keep_kv:
            self._change_all(keep, lambda replica: replica.scheduler.begin_epoch())
        else:
            self._change_all(keep, lambda replica: replica.scheduler.restart(replica.samples()))

    def _change_all(self, keep: Change, follow: Callable[[Replica], None]) -> None:
        """The first replica sees the change through, and from its first line each of the rest is in doubt."""

        def keep_for_all() -> None:
            for other in self.replicas[1:]:
                other.begin(nothing)
            keep()

        self.replicas[0].begin(keep_for_all)
        for replica in self.replicas:
            follow(replica)
            replica.end()
        self._notify_settled()

    def release_pool(self, borrower: Generator[None, None, None]) -> None:
        """Until `borrower` ends, however that is. The pools are then found lost, and are made again."""
        self._borrowers.add(borrower)
        for replica in self.replicas:
            replica.release_pool()
        self.recover()
        self._notify_settled()

    def _is_released(self) -> bool:
        return any(inspect.getgeneratorstate(g) != inspect.GEN_CLOSED for g in self._borrowers)

    def _require_pool(self) -> None:
        if self._borrowers and self.model.executor.pool_lost():
            raise TpullmError("nothing can run inside released_pool(); leave that block first")

    @property
    def resume(self) -> Resume:
        return Resume(self._seed, self.ledger.num_arrivals, self.ledger.weight_version)

    def warmup(self) -> None:
        self._require_pool()
        for observer in self.observers:
            observer.warming_up()
        with self.model.instruments.warmup():
            for executor in self.model.all_executors:
                executor.warmup()

    def close(self) -> None:
        self.turns.soon(self._close, never)

    def _close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for executor in self.model.all_executors:
            executor.close()
        for request in (*self.ledger.live.values(), *self.ledger.outbox):
            request.release()
        self.ledger.clear()
        for scheduler in self.schedulers:
            scheduler.restart([])
        self.turns.forget()
        for observer in self.observers:
            observer.closed()
        if self.model.device_memory:
            trim_heap()

    def recover(self) -> None:
        for replica in self.replicas:
            replica.recover(self._is_released)

    def _notify_settled(self) -> None:
        for observer in self.observers:
            observer.settled()


def _each(action: Callable[[T], U | None], items: Iterable[T], errors: list[Exception]) -> list[U]:
    """One phase of a step, for each replica. One that fails drops out, and the others go on."""
    results = []
    for item in items:
        try:
            if (result := action(item)) is not None:
                results.append(result)
        except Exception as error:
            errors.append(error)
    return results


def _replica_of(request: Request) -> int:
    return request.replica
