"""Checks the invariants: on request, or after everything an engine does."""

from collections.abc import Iterable, Iterator, Sequence

from tpullm.core import Core
from tpullm.errors import InvariantViolation
from tpullm.executor import Batch, Selection
from tpullm.observer import Observer
from tpullm.request import Request
from tpullm.results import Results
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.invariants.plans import plan_breaches
from tpullm.sched.invariants.state import state_breaches
from tpullm.sched.planner import Decision


def audit(core: Core) -> None:
    _raise_first(core, state_breaches(core.scheduler, core.ledger.live.values(), core.model.vocabulary.size))


class Auditor(Observer):
    """Adds the rules about plans, and those that take a memory of what went before."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: set[Request] = set()
        self._ended: set[Request] = set()
        """Ended, and last seen in the outbox."""

    def added(self, request: Request) -> None:
        self._open.add(request)

    def aborted(self, requests: Sequence[Request]) -> None:
        self._note_endings(requests)

    def executed(self, decision: Decision, results: Results, now: float) -> None:
        self._note_endings({sample.request for sample in decision.samples})

    def reserved(self, decision: Decision, batch: Batch, selection: Selection) -> None:
        core = self._core
        audit(core)
        _raise_first(
            core, plan_breaches(core.scheduler, decision, batch, selection, core.model.vocabulary.size)
        )

    def settled(self) -> None:
        audit(self._core)
        _raise_first(self._core, self._history_breaches())
        self._ended &= self._core.ledger.outbox.keys()

    def _note_endings(self, requests: Iterable[Request]) -> None:
        ended = {request for request in requests if request.finished and request in self._core.ledger.outbox}
        self._ended |= ended & self._open
        self._open -= ended

    def _history_breaches(self) -> Iterator[Breach]:
        ledger = self._core.ledger
        if lost := self._open ^ set(ledger.live.values()):
            yield Breach(
                "ends_once", "left the engine without a last output", [request.id for request in lost]
            )
        if again := [
            request.id for request in ledger.outbox if request.finished and request not in self._ended
        ]:
            yield Breach("ends_once", "is reported again after its last output", again)


def _raise_first(core: Core, breaches: Iterator[Breach]) -> None:
    for rule, detail, request_ids, block_ids in breaches:
        raise InvariantViolation(rule, detail, core.num_steps, dict.fromkeys(request_ids), block_ids)
