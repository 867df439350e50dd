"""Who is served first, and who is preempted."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from tpullm.arguments import config_check
from tpullm.errors import PolicyError
from tpullm.request import Sample
from tpullm.sched.state import EngineState, RequestView

T = TypeVar("T")
SampleKey = tuple[int, ...]


@runtime_checkable
class Policy(Protocol):
    """A user's scheduling policy. It must be pure: `engine.plan()` calls it too."""

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Iterable[RequestView]:
        """All of `requests`, the first to be served first. Those running go before those waiting."""

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        """Which of `running` gives up its blocks. They come in the order that `order` chose."""


def by_arrival(sample: Sample) -> SampleKey:
    return sample.request.arrival, sample.index


def by_priority(sample: Sample) -> SampleKey:
    return sample.request.priority, sample.request.arrival, sample.index


def queue_key(policy: object) -> Callable[[Sample], SampleKey]:
    """The order in which queues are kept. The built-in policies need nothing more, so they never sort."""
    if isinstance(policy, Policy) and not isinstance(policy, type):
        return by_arrival
    name = "scheduling_policy, unless it is an object with order() and victim(),"
    config_check.choice(name, policy, ["fcfs", "priority"])
    return by_priority if policy == "priority" else by_arrival


class Ranking:
    """One step's order of service: that of the queues, with the last to be preempted first."""

    def __init__(self, running: Sequence[Sample], waiting: Sequence[Sample]) -> None:
        self.running, self.waiting = running, waiting
        self.choices: list[Sequence[Sample]] = []
        """What a user's policy answered, call by call, so that a trace can do without it."""

    def victim(self, candidates: Sequence[Sample]) -> Sample:
        return candidates[-1]


class UserRanking(Ranking):
    """Asks a user's policy, and checks its answers before anything is changed."""

    def __init__(
        self, policy: Policy, running: Sequence[Sample], waiting: Sequence[Sample], state: EngineState
    ) -> None:
        self._policy, self._state = policy, state
        self._views = dict(zip([*running, *waiting], state.running + state.waiting, strict=True))
        offered = sorted(self._views, key=by_arrival)
        answer = self._ask("order", lambda: list(policy.order([self._views[s] for s in offered], state)))
        ordered = self._samples("order", answer, offered)
        if len(set(ordered)) != len(ordered) or len(ordered) != len(offered):
            missing = [sample.request.id for sample in sorted(set(offered) - set(ordered), key=by_arrival)]
            fault = f"left out {reprlib.repr(missing)}" if missing else "repeated some"
            raise PolicyError(f"{self._name('order')} must return each request once, but it {fault}")
        is_running = set(running)
        super().__init__([s for s in ordered if s in is_running], [s for s in ordered if s not in is_running])
        self.choices.append(ordered)

    def victim(self, candidates: Sequence[Sample]) -> Sample:
        answer = self._ask(
            "victim", lambda: self._policy.victim([self._views[s] for s in candidates], self._state)
        )
        self.choices.append(self._samples("victim", [answer], candidates))
        return self.choices[-1][0]

    def _ask(self, method: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            raise PolicyError(f"{self._name(method)} failed with {error!r}") from error

    def _samples(self, method: str, answer: Sequence[object], offered: Sequence[Sample]) -> list[Sample]:
        by_key = {by_arrival(sample): sample for sample in offered}
        samples = []
        for view in answer:
            if not isinstance(view, RequestView) or (view.arrival, view.sample_index) not in by_key:
                raise PolicyError(
                    f"{self._name(method)} returned {reprlib.repr(view)}, "
                    "which is not one of the requests that it was given"
                )
            samples.append(by_key[view.arrival, view.sample_index])
        return samples

    def _name(self, method: str) -> str:
        return f"{type(self._policy).__name__}.{method}"
