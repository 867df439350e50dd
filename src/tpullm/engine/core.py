"""The state under `Engine`: what a call may do when, how a change is applied, and recovery from a failure."""

import inspect
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TypeVar

from tpullm.base.resources import trim_heap
from tpullm.batch.plan import StepPlan
from tpullm.config import EngineConfig, Resume
from tpullm.engine import changes
from tpullm.engine.compression import Compressor
from tpullm.engine.guard import DRAFTING, EXECUTING, PLANNING, CallGuard
from tpullm.engine.ledger import Ledger
from tpullm.engine.model import LoadedModel
from tpullm.engine.policies import Policies
from tpullm.engine.speculation import Speculator
from tpullm.engine.stats import Stats
from tpullm.engine.transfers import warmup_transfers
from tpullm.errors import RequestError, TpullmError
from tpullm.sched.request import Request, RequestSpec, Sample
from tpullm.sched.scheduler import Scheduler
from tpullm.sched.state import EngineState


class Replica:
    """One copy of the model, with the scheduler of its KV pool. Most engines have one."""

    def __init__(
        self, index: int, model: LoadedModel, config: EngineConfig, policies: Policies, ledger: Ledger
    ) -> None:
        self.index, self.model, self._ledger = index, model, ledger
        speculation = config.speculation
        max_drafts = speculation.num_speculative_tokens if speculation else 0
        caching, max_steps = config.enable_prefix_caching, config.num_scheduler_steps
        self.scheduler = Scheduler(
            model.limits, policies.scheduling, policies.eviction, caching, max_drafts, max_steps
        )
        self.compressor = Compressor(self.scheduler, model)
        self.speculator = Speculator(speculation, model) if speculation else None
        self.is_mid_change = False
        """If the next call finds this set, it rebuilds the scheduler from the ledger."""

    def requests(self) -> list[Request]:
        return [request for request in self._ledger.live.values() if request.replica == self.index]

    def samples(self) -> list[Sample]:
        return [sample for request in self.requests() for sample in request.samples]

    def apply(self, change: changes.Change) -> None:
        """Bring the scheduler up to date with a change that the ledger has applied."""
        scheduler = self.scheduler
        match change:
            case changes.Planned(decision=decision):
                self._ledger.outbox.events += scheduler.reserve(decision)
            case changes.Executed(decision=decision, results=results):
                corrupt = {decision.sample_of(logits_row) for logits_row in results.corrupt}
                scheduler.commit(decision, corrupt, change.features)
            case changes.Added(request, parent):
                for sample in request.samples:
                    scheduler.add(sample, parent)
            case changes.Aborted(requests):
                for request in requests:
                    if request.replica == self.index:
                        self._remove_aborted(request)
            case changes.WeightsUpdated(keep_kv=True):
                scheduler.keep_kv()
            case changes.WeightsUpdated():
                scheduler.restart(self.samples())
            case changes.CacheReset():
                scheduler.caches.reset()

    def _remove_aborted(self, request: Request) -> None:
        for sample in request.samples:
            if sample.finish and sample.finish.reason == "abort":  # the others left when they ended
                self.scheduler.remove(sample)


T = TypeVar("T")


class Core:
    """A caller holds `guard.call(name)` throughout, and begins with one of the `require_` methods."""

    def __init__(
        self, model: LoadedModel, config: EngineConfig, policies: Policies, clock: Callable[[], float]
    ) -> None:
        self.model, self.clock = model, clock
        self.guard = CallGuard()
        self.ledger = Ledger(model.tokenizer, model.resume)
        self.stats = Stats()
        self.replicas = [
            Replica(index, copy, config, policies, self.ledger) for index, copy in enumerate(model.replicas)
        ]
        self.observers = list(model.observers)
        self.choose_replica: Callable[[Request], int] = lambda request: 0  # with several, the router's
        self.is_closed = False
        self.pending_change: changes.Change | None = None
        """The change that the ledger and the observers have begun to apply, and have not finished."""
        self.deferred: list[Callable[[], None]] = []
        """What was asked for in the middle of another call, at a point where it could not be done."""
        self._seed = model.resume.seed if config.seed is None else config.seed
        self._stream_offset = 0
        """How far the stream of unseeded requests is ahead of the count of arrivals."""
        self._requests_by_owner: dict[weakref.ref[Generator], list[Request]] = {}
        self._pool_borrowers: weakref.WeakSet[Generator] = weakref.WeakSet()

    @property
    def schedulers(self) -> list[Scheduler]:
        return [replica.scheduler for replica in self.replicas]

    @property
    def num_steps(self) -> int:
        return self.ledger.num_steps

    @property
    def resume(self) -> Resume:
        return Resume(self._seed, self.ledger.num_arrivals + self._stream_offset, self.ledger.weight_version)

    def resume_stream(self, resume: Resume) -> None:
        """Seed unseeded requests as the engine that saved `resume` would have. Their ids still count on."""
        self._seed, self._stream_offset = resume.seed, resume.num_arrivals - self.ledger.num_arrivals

    # Applying a change

    def apply(self, change: changes.Change, replicas: Sequence[Replica]) -> None:
        """Apply a change, and leave `replicas` in mid-change until the caller has done its own part."""
        if self.pending_change or any(replica.is_mid_change for replica in replicas):
            raise TpullmError("a call to the engine was cut short in mid-step, so the step will be run again")
        for replica in replicas:
            replica.is_mid_change = True
        self.apply_to_ledger(change)
        for replica in replicas:
            replica.apply(change)

    def apply_to_ledger(self, change: changes.Change) -> None:
        """Give a change to the ledger and the observers. After an interrupt, it is safe to do so again."""
        self.pending_change = change
        if isinstance(change, changes.WeightsUpdated):  # weights cannot be rebuilt from the ledger either
            for store, weights in zip(self.model.weight_stores, change.weights, strict=True):
                store.install(weights)
        self.ledger.apply(change)
        self.notify(change)
        self.pending_change = None

    def notify(self, change: changes.Change) -> None:
        for observer in self.observers:
            observer.apply(change)

    def notify_settled(self) -> None:
        for observer in self.observers:
            observer.settled()

    def _apply_and_settle(self, change: changes.Change, replicas: Sequence[Replica]) -> None:
        self.apply(change, replicas)
        for replica in replicas:
            replica.is_mid_change = False
        self.notify_settled()

    # Recovery. Any line of it may be interrupted too.

    def catch_up(self) -> None:
        """Put right what earlier calls left: a failure, abandoned requests and deferred changes."""
        if self.is_closed or self.guard.outer_calls():
            return
        self._recover()
        for reference in list(self._requests_by_owner):
            if _has_ended(reference()):
                self.discard(self._requests_by_owner[reference])
                del self._requests_by_owner[reference]
        while self.deferred:
            self.deferred[0]()
            del self.deferred[:1]

    def _recover(self) -> None:
        for replica in self.replicas:
            for executor in replica.model.executors:
                if executor.pool_lost() and all(map(_has_ended, self._pool_borrowers)):
                    replica.is_mid_change = True
                    executor.reset_pool()
        broken = [replica for replica in self.replicas if replica.is_mid_change]
        for replica in broken:
            for sample in replica.samples():
                sample.repair()
        if self.pending_change:
            self.apply_to_ledger(self.pending_change)
        for replica in broken:
            replica.scheduler.restart(replica.samples())
            self.notify(changes.Rebuilt(replica.index))
            replica.is_mid_change = False

    # What a call requires. A callback, a signal handler or a finalizer may make one inside another.

    def require_not_closed(self) -> None:
        self.catch_up()
        if self.is_closed:
            raise TpullmError("this engine has been closed; build a new one")

    def require_consistent(self) -> None:
        """Refuse while a change is half made. By the time that a drafter runs, its step looks complete."""
        outer_calls = self.guard.outer_calls()
        if outer_calls and self._is_mid_change() and DRAFTING not in outer_calls:
            raise self.guard.refusal()
        self.require_not_closed()

    def require_can_add(self) -> None:
        if not self._can_change_queues():
            raise self.guard.refusal()
        self.require_not_closed()

    def require_idle(self) -> None:
        if self.guard.outer_calls():
            raise self.guard.refusal()
        self.require_not_closed()

    def require_pool(self) -> None:
        if self._pool_borrowers and self.model.executor.pool_lost():
            raise TpullmError("nothing can run inside released_pool(); leave that block first")

    def _can_change_queues(self) -> bool:
        """Adding and aborting are safe between calls, and in the executor, which never sees a request."""
        outer_calls = self.guard.outer_calls()
        return not outer_calls or (outer_calls[-1] == EXECUTING and not self._is_mid_change())

    def _is_mid_change(self) -> bool:
        return any(replica.is_mid_change for replica in self.replicas)

    # Requests

    def new_request(
        self,
        spec: RequestSpec,
        request_id: str | None = None,
        priority: int = 0,
        arrival_time: float | None = None,
        metadata: object = None,
    ) -> Request:
        """Build the request that would be the next to arrive."""
        arrival, live = self.ledger.num_arrivals, self.ledger.live
        if request_id is None:
            request_id = str(arrival)
            while request_id in live:  # a user chose this name
                request_id += "'"
        elif request_id in live:
            raise RequestError(f"request_id {request_id!r} is in use; abort that request or wait for its end")
        seed = (self._seed, arrival + self._stream_offset) if spec.params.seed is None else spec.params.seed
        time = self.clock() if arrival_time is None else arrival_time
        return Request(request_id, spec, arrival, time, seed, priority, metadata, self.ledger.weight_version)

    def add(self, request: Request, parent: Sample | None = None) -> None:
        request.replica = parent.request.replica if parent else self._route(request)
        self._apply_and_settle(changes.Added(request, parent), [self.replicas[request.replica]])

    def add_all(self, specs: Sequence[RequestSpec], owned: list[Request]) -> None:
        """Each request joins `owned` before it is queued, so that an interrupt leaves none without owner."""
        for spec in specs:
            owned.append(self.new_request(spec))
            self.add(owned[-1])

    def _route(self, request: Request) -> int:
        with self.guard.stage(PLANNING):  # so that a user's policy can look at the engine, and not change it
            return self.choose_replica(request)

    def abort(self, requests: Sequence[Request]) -> None:
        if not self._can_change_queues():
            self.deferred.append(partial(self.abort, requests))
        elif live := [request for request in requests if self.ledger.live.get(request.id) is request]:
            indices = {request.replica for request in live}
            self._apply_and_settle(changes.Aborted(live), [self.replicas[index] for index in indices])

    def discard(self, requests: Sequence[Request]) -> None:
        """Abort requests, and report nothing more of them."""
        self.abort(requests)
        self.ledger.discard(requests)

    def owned_by(self, owner: Generator[T, None, None], requests: list[Request]) -> Generator[T, None, None]:
        """Return `owner`. Once it has ended, however that was, whatever is in `requests` is discarded."""
        self._requests_by_owner[weakref.ref(owner)] = requests
        return owner

    # The whole engine

    def plan(self) -> StepPlan:
        if PLANNING in self.guard.outer_calls():  # the policy would be asked without end
            raise self.guard.refusal()
        with self.guard.stage(PLANNING):
            return StepPlan.joined([scheduler.plan(self.num_steps).plan for scheduler in self.schedulers])

    def state(self) -> EngineState:
        return EngineState.joined([scheduler.state(self.num_steps) for scheduler in self.schedulers])

    def reset_prefix_cache(self) -> None:
        if self._can_change_queues():
            self._apply_and_settle(changes.CacheReset(), self.replicas)
        else:
            self.deferred.append(self.reset_prefix_cache)

    def update_weights(self, params: object, keep_kv: bool) -> None:
        weights = [store.conform(params) for store in self.model.weight_stores]
        version = self.ledger.weight_version + 1
        self._apply_and_settle(changes.WeightsUpdated(weights, version, keep_kv), self.replicas)

    def release_pool(self, borrower: Generator) -> None:
        """Free the pools until `borrower` ends, however that is. Recovery then finds them lost."""
        self._pool_borrowers.add(borrower)
        for replica in self.replicas:
            replica.is_mid_change = True
            for executor in replica.model.executors:
                executor.release_pool()
        self._recover()
        self.notify_settled()

    def warmup(self) -> None:
        self.require_pool()
        for observer in self.observers:
            observer.before_warmup()
        with self.model.instruments.warmup():
            for executor in self.model.all_executors:
                executor.warmup()
            if self.model.limits.offload_bytes:
                warmup_transfers(self.model.limits, self.model.all_executors)

    def close(self) -> None:
        if self.guard.outer_calls():
            self.deferred.append(self.close)
        elif not self.is_closed:
            self.is_closed = True
            for executor in self.model.all_executors:
                executor.close()
            self.ledger.clear()
            for scheduler in self.schedulers:
                scheduler.restart([])
            self.deferred, self._requests_by_owner = [], {}
            self.notify(changes.Closed())
            if self.model.device_memory:
                trim_heap()


def _has_ended(generator: Generator | None) -> bool:
    return generator is None or inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED
