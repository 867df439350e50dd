"""Checks the invariants: on request, or after everything an engine does."""

from collections.abc import Iterable, Iterator, Sequence

from tpullm.batch.plan import Transfer
from tpullm.engine import changes
from tpullm.engine.core import Core, Replica
from tpullm.errors import InvariantViolation
from tpullm.sched.invariants.plans import BlockHistory, StateHistory, plan_breaches
from tpullm.sched.invariants.state import Breach, state_breaches
from tpullm.sched.request import Request


def audit(core: Core, replicas: Iterable[Replica]) -> None:
    """Check the rules about state."""
    for replica in replicas:
        _raise_first(core, state_breaches(replica.scheduler, replica.requests(), core.model.vocabulary.size))


class Auditor(changes.Observer):
    """Also checks the rules about plans, and those that take a memory of what went before."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: set[Request] = set()
        self._ended: set[Request] = set()
        """The requests that have ended, and were last seen in the outbox."""
        self._states = [StateHistory() for _ in core.replicas]
        self._blocks = [BlockHistory() for _ in core.replicas]

    def apply(self, change: changes.Change) -> None:
        match change:
            case changes.Added(request):
                self._open.add(request)
            case changes.Aborted(requests):
                self._note_endings(requests)
            case changes.Planned(replica, decision):
                self._note_endings(sample.request for sample in decision.out_of_kv)
                self._follow(replica, decision.plan.transfers)
            case changes.Executed(replica, decision, results):
                self._note_endings(sample.request for sample in decision.samples)
                self._states[replica].executed(set(map(decision.sample_of, results.corrupt)))
            case changes.Rebuilt(replica):
                self._states[replica].forget()
            case changes.WeightsUpdated():
                for blocks, states in zip(self._blocks, self._states, strict=True):
                    blocks.version = change.version
                    if not change.keep_kv:
                        states.forget()

    def before_execute(self, inputs: changes.StepInputs) -> None:
        core, decision, batch = self._core, inputs.decision, inputs.batch
        replica, vocab_size = core.replicas[inputs.replica], core.model.vocabulary.size
        audit(core, [replica])
        _raise_first(core, plan_breaches(replica.scheduler, decision, batch, inputs.sampling, vocab_size))
        _raise_first(core, self._states[replica.index].breaches(decision, batch))
        _raise_first(core, self._blocks[replica.index].breaches(decision, core.model.limits.block_size))

    def settled(self) -> None:
        audit(self._core, self._core.replicas)
        _raise_first(self._core, self._history_breaches())
        self._ended &= self._core.ledger.outbox.requests.keys()

    def _follow(self, replica: int, transfers: Sequence[Transfer]) -> None:
        """Note transfers as they are planned, since they stand even if the step is then interrupted."""
        if transfers:
            on_host = [key for _, key in self._core.replicas[replica].scheduler.caches.tier.pages]
            self._states[replica].follow(transfers, on_host)
            self._blocks[replica].follow(transfers, on_host)

    def _note_endings(self, requests: Iterable[Request]) -> None:
        outbox = self._core.ledger.outbox.requests
        ended = {request for request in requests if request.finished and request in outbox}
        self._ended |= ended & self._open
        self._open -= ended

    def _history_breaches(self) -> Iterator[Breach]:
        ledger = self._core.ledger
        if lost := [request.id for request in self._open ^ set(ledger.live.values())]:
            yield Breach("ends_once", "left the engine without a last output", lost)
        reported = ledger.outbox.requests.keys() - self._ended
        if again := [request.id for request in reported if request.finished]:
            yield Breach("ends_once", "is reported again after its last output", again)


def _raise_first(core: Core, breaches: Iterator[Breach]) -> None:
    for rule, detail, request_ids, block_ids in breaches:
        raise InvariantViolation(rule, detail, core.num_steps, dict.fromkeys(request_ids), block_ids)
