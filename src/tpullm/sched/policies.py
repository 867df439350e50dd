"""Who is served first, and who is preempted."""

import reprlib
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import Protocol, runtime_checkable

from sortedcontainers import SortedKeyList

from tpullm.base.arguments import config_check, refuse_misspelt
from tpullm.batch.plan import NO_BLOCK, Row, blocks_in
from tpullm.config import Limits
from tpullm.errors import ConfigError
from tpullm.sched.blocks import ON_HOST
from tpullm.sched.request import Sample
from tpullm.sched.state import EngineState, PlanningState, RequestView
from tpullm.sched.user_calls import calling, is_index_below, policy_error

view_key: Callable[[RequestView], tuple[int, int]] = attrgetter("arrival", "sample_index")


@runtime_checkable
class Policy(Protocol):
    """A user's scheduling policy. It must be pure: `engine.plan()` calls it too.

    It may also have any of three more methods. `grant(request, state, wanted)` returns how many of `wanted`
    tokens a request runs in this step, and 0 holds it back. `drop_blocks(request, state)` names the full
    blocks that a request stops attending to and frees, counted from the start of its text. There
    `request.block_ids` is counted in the same way, with -1 for each block that is already gone.
    `preempt(waiting, running, state)` returns those of `running` that make way for a waiting request.

    If it has a `max_waiting`, `order` is given only so many waiting requests: those that arrived first.
    """

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Iterable[RequestView]:
        """Return all of `requests`, the first to be served first. Running ones go before waiting ones."""

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        """Choose which of `running` gives up its blocks. They come in the order that `order` chose."""


def check_policy(policy: object) -> None:
    """Raise ConfigError unless it names a built-in policy, or is a user's with every method spelt right."""
    if not isinstance(policy, Policy) or isinstance(policy, type):
        name = "scheduling_policy, unless it is an object with order() and victim(),"
        config_check.choice(name, policy, ["fcfs", "priority"])
    else:
        refuse_misspelt(policy, methods=["grant", "drop_blocks", "preempt"])
        if max_waiting(policy) is not None:
            config_check.integer(f"{type(policy).__name__}.max_waiting", max_waiting(policy), 1)


def max_waiting(policy: object) -> int | None:
    return getattr(policy, "max_waiting", None)


def preempts(policy: object) -> bool:
    return getattr(policy, "preempt", None) is not None


def drops_blocks(policy: object) -> bool:
    """Check for the method. Unlike `isinstance`, this sees one that a wrapper's `__getattr__` passes on."""
    return getattr(policy, "drop_blocks", None) is not None


def limits_under(policy: object, limits: Limits, deterministic: bool) -> Limits:
    """Note in the limits whether the policy drops blocks, and refuse it where it cannot."""
    if not drops_blocks(policy):
        return limits
    refusal = f"{type(policy).__name__}.drop_blocks cannot be used with"
    if deterministic:
        raise ConfigError(f"{refusal} deterministic=True")
    if not limits.windows_span_gaps:
        raise ConfigError(f"{refusal} sliding windows or chunks on an attention back end that lacks 'gaps'")
    return replace(limits, drops_blocks=True)


def queue_key(policy: object) -> Callable[[Sample], tuple[int, ...]]:
    """Return the order of the queues. The built-in policies need nothing more, so they never sort."""
    if policy == "priority":
        return attrgetter("request.priority", "request.arrival", "index")
    return attrgetter("request.arrival", "index")


class Ranking:
    """One step's order of service: that of the queues, with the last to be preempted first."""

    def __init__(self, running: Sequence[Sample], waiting: Iterable[Sample]) -> None:
        self.running, self.waiting = running, waiting
        self.grants_all = True
        self.choices: list[Sequence[Sample]] = []
        """What a user's policy answered, call by call, so that a trace can do without it."""
        self.grants: list[int] = []
        self.drops: list[Sequence[int]] = []
        self.block_ranks: Mapping[int, float] = {}
        """The eviction policy's ranks for the blocks that have been freed since the last step."""

    def next_in_line(self) -> Sample | None:
        """Return the waiting sample that running ones may be asked to make way for."""
        return None

    def make_way(self, waiting: Sample, candidates: Sequence[Sample]) -> Sequence[Sample]:
        """Choose the samples that are preempted for a waiting one, and take them out of `running`."""
        return ()

    def victim(self, candidates: Sequence[Sample]) -> Sample:
        return candidates[-1]

    def grant(self, sample: Sample, row: Row, end: int) -> int:
        """Return how far towards `end` an empty row may go in this step."""
        return end

    def dropped(self, sample: Sample, row: Row) -> Sequence[int]:
        """Return the indices of the blocks to drop, among those that an empty row still has."""
        return ()

    def close(self) -> None:
        """Note that the plan is made."""


class UserRanking(Ranking):
    """Asks a user's policy, and checks its answers before anything is changed.

    It is asked every step, so no line here runs once for each sample of a long queue.
    """

    def __init__(
        self,
        policy: Policy,
        running: Sequence[Sample],
        waiting: SortedKeyList,
        waiting_views: Iterable[RequestView],
        state: PlanningState,
    ) -> None:
        """`waiting` is the queue, and `waiting_views` is empty if none of it can be admitted."""
        self._policy, self._state = policy, state
        self._grant = getattr(policy, "grant", None)
        self._views = dict(zip(running, state.running, strict=True))
        offered = list(islice(waiting_views, max_waiting(policy)))
        for view in state.running:
            insort(offered, view, key=view_key)
        with calling(policy, "order"):
            ordered = list(policy.order(offered.copy(), state))
        if len(ordered) != len(offered) or set(map(id, ordered)) != set(map(id, offered)):
            ordered = self._originals("order", ordered, offered)
            self._check_each_once(ordered, offered)
        samples = {id(view): sample for sample, view in self._views.items()}
        served = [samples[key] for key in filter(samples.__contains__, map(id, ordered))]
        in_line = _InLine(ordered, waiting, considered=served.copy())
        super().__init__(served, in_line)
        self.choices.append(in_line.considered)
        self.grants_all = False

    def next_in_line(self) -> Sample | None:
        return next(iter(self.waiting), None) if preempts(self._policy) else None

    def make_way(self, waiting: Sample, candidates: Sequence[Sample]) -> Sequence[Sample]:
        if not (preempts(self._policy) and candidates):
            return ()
        offered = [self._views[sample] for sample in candidates]
        ask, view = self._policy.preempt, self._state.view_of(waiting)  # type: ignore[attr-defined]
        with calling(self._policy, "preempt"):  # an endless answer must not be read to its end
            answer = list(islice(ask(view, offered.copy(), self._state), len(offered) + 1))
        chosen = set(map(view_key, self._originals("preempt", answer, offered)))
        if len(chosen) < len(answer):
            raise policy_error(self._policy, "preempt", "must name a request only once")
        victims = [sample for sample in candidates if view_key(self._views[sample]) in chosen]
        self.choices.append(victims)
        self.running = [sample for sample in self.running if view_key(self._views[sample]) not in chosen]
        return victims

    def victim(self, candidates: Sequence[Sample]) -> Sample:
        offered = [self._views[sample] for sample in candidates]
        with calling(self._policy, "victim"):
            answer = self._policy.victim(offered.copy(), self._state)
        (view,) = self._originals("victim", [answer], offered)
        self.choices.append([candidates[offered.index(view)]])
        return self.choices[-1][0]

    def grant(self, sample: Sample, row: Row, end: int) -> int:
        if (ask := self._grant) is None:
            return end
        blocks = blocks_in(row.tables)
        if not sample.tables:
            blocks = tuple(filter(ON_HOST.__ne__, blocks))
        view, wanted = self._view(sample, row.start, blocks), end - row.start
        with calling(self._policy, "grant"):
            answer = ask(view, self._state, wanted)
        if not is_index_below(answer, wanted + 1):
            fault = f"must return an integer from 0 to {wanted}, got {reprlib.repr(answer)}"
            raise policy_error(self._policy, "grant", fault)
        self.grants.append(int(answer))
        granted = row.start + int(answer)
        if row.start < granted < end:  # an image whose tokens see each other cannot be cut
            spans = sample.request.spec.spans_in(granted - 1, granted)
            return max([granted, *(span.end for span in spans if span.bidirectional)])
        return granted

    def dropped(self, sample: Sample, row: Row) -> Sequence[int]:
        # A block is gone only when no group has it.
        table = row.block_ids[:] if len(row.tables) == 1 else tuple(map(max, *row.tables))
        view, num_full = self._view(sample, row.start, table), row.start // self._state.block_size
        ask = self._policy.drop_blocks  # type: ignore[attr-defined]
        # A long answer has repeats or a wrong index, and an endless one must not be read to its end.
        with calling(self._policy, "drop_blocks"):
            answer = list(islice(ask(view, self._state), 2 * num_full + 1))
        if len(answer) > 2 * num_full or not all(is_index_below(index, num_full) for index in answer):
            wanted = f"indices below {num_full}, which is how many blocks request {view.id!r} has filled"
            raise policy_error(
                self._policy, "drop_blocks", f"must return {wanted}, got {reprlib.repr(answer)}"
            )
        self.drops.append(sorted({int(index) for index in answer if table[index] != NO_BLOCK}))
        return self.drops[-1]

    def close(self) -> None:
        self._state.expire()

    def _view(self, sample: Sample, start: int, block_ids: tuple[int, ...]) -> RequestView:
        """Show a sample as it would start this step, which for a waiting one is with its hit."""
        view = self._views.get(sample) or self._state.view_of(sample)
        return replace(view, num_computed_tokens=start, block_ids=block_ids)

    def _originals(
        self, method: str, answer: Sequence[object], offered: list[RequestView]
    ) -> list[RequestView]:
        """Find the views that an answer names, since a policy may answer with copies."""
        by_key, views = {view_key(view): view for view in offered}, []
        for view in answer:
            if not isinstance(view, RequestView) or view_key(view) not in by_key:
                fault = f"returned {reprlib.repr(view)}, which is not one of the requests that it was given"
                raise policy_error(self._policy, method, fault)
            views.append(by_key[view_key(view)])
        return views

    def _check_each_once(self, ordered: list[RequestView], offered: list[RequestView]) -> None:
        returned = set(map(id, ordered))
        missing = [view.id for view in offered if id(view) not in returned]
        if missing or len(ordered) != len(offered):
            fault = f"left out {reprlib.repr(missing)}" if missing else "repeated some"
            raise policy_error(self._policy, "order", f"must return each request once, but it {fault}")


@dataclass
class _InLine:
    """The waiting samples in the order of `views`. It notes those that a planner takes."""

    views: list[RequestView]
    queue: SortedKeyList
    considered: list[Sample]

    def __post_init__(self) -> None:
        self._seen = set[Sample]()

    def __iter__(self) -> Iterator[Sample]:
        for key in map(view_key, self.views):
            for sample in self.queue.irange_key(key, key):
                if sample not in self._seen:
                    self._seen.add(sample)
                    self.considered.append(sample)
                yield sample
