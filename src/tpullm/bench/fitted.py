"""A step-time model fitted to the steps of a real engine's trace."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tpullm.batch.plan import Row, StepPlan
from tpullm.bench.simulator import StepTime
from tpullm.config import CacheGroup, Limits
from tpullm.engine.changes import Change, Executed, Planned
from tpullm.errors import TraceError
from tpullm.testing.replay import Source, Watcher, replay

_MIN_STEPS = 8
_OUTLIER = 2.5
"""A step this many times slower than the trend compiled something, or was disturbed."""
_PRIOR_STEPS = 0.5
"""The prior that a padded size costs what the trend says weighs as much as this many steps."""

RowSpan = tuple[int, int]
"""A row's first position, and its number of tokens."""


def attention_work(rows: Sequence[RowSpan], group: CacheGroup) -> tuple[int, int]:
    """Return the number of keys that the rows read in a layer of this group, and of query-key pairs."""
    if group.lookback:
        rows = [(start - group.first_visible(start), length) for start, length in rows]
    num_pairs = sum([length * past + length * (length + 1) // 2 for past, length in rows])
    return sum(map(sum, rows)), num_pairs


class StepWork(NamedTuple):
    """The quantities in which a step's time is linear."""

    forward_pass: float
    """A step with `num_scheduler_steps` has several."""
    padded_token: float
    logits_row: float
    kv_token: float
    """A prefix that rows share is read once, and counts once."""
    query_key_pair: float
    token: float
    """Padding is left out, since some kernels skip it."""

    @classmethod
    def of(cls, plan: StepPlan, limits: Limits) -> "StepWork":
        passes = [cls._of_pass(one_pass, limits) for one_pass in plan.passes()]
        return cls(*map(sum, zip(*passes, strict=True)))

    @classmethod
    def _of_pass(cls, plan: StepPlan, limits: Limits) -> "StepWork":
        spans = [(row.start, len(row.token_ids)) for row in plan.rows]
        total_keys = total_pairs = 0
        for group in limits.groups:
            num_keys, num_pairs = attention_work(spans, group)
            num_shared = 0 if group.lookback else limits.block_size * _repeated_blocks(plan.rows)
            total_keys += num_keys - num_shared
            total_pairs += num_pairs
        num_tokens, num_logits = plan.num_tokens, sum([row.num_logits for row in plan.rows])
        return cls(1, limits.padded(num_tokens), num_logits, total_keys, total_pairs, num_tokens)


@dataclass(frozen=True, repr=False)
class FittedStepTime(StepTime):
    seconds: StepWork
    """The cost of one unit of each quantity."""
    offsets: Mapping[int, float]
    """The seconds by which each padded size departs from the linear trend."""
    num_steps: int
    error: float
    """The median relative error over the steps that it was fitted to."""

    def __call__(self, plan: StepPlan) -> float:
        work = StepWork.of(plan, self.limits)
        trend = sum(map(mul, self.seconds, work))
        return max(trend + self.offsets.get(int(work.padded_token), 0.0), trend / 4)

    def __repr__(self) -> str:
        terms = (f"{1000 * cost:.3g} ms a {name}" for name, cost in self.seconds._asdict().items() if cost)
        quality = f"median error {self.error:.1%} on {self.num_steps:,} steps"
        return f"FittedStepTime({', '.join(terms)}; {quality})"


def fit_step_time(source: Source) -> FittedStepTime:
    """Fit the trace of a real engine, so that a `Simulator` can stand in for it.

    Steps that compiled are left out. Record a varied load: the model cannot tell apart costs that always
    came together, such as those of rows and of their contexts.
    """
    steps = _StepTimes()
    replay(source, watcher=steps)
    if steps.schedulers[1:]:
        raise TraceError("a step time is fitted to one replica; record a run without data_parallel_size")
    limits = steps.schedulers[0].limits
    sizes, width = limits.token_sizes, len(StepWork._fields)
    work = np.array([StepWork.of(plan, limits) for plan in steps.plans], float).reshape(-1, width)
    seconds = steps.durations()
    kept = (seconds > 0) & ~_may_have_compiled(work, sizes)
    if kept.sum() < _MIN_STEPS:
        raise TraceError(
            f"a step time needs at least {_MIN_STEPS} steps that took time and did not compile, "
            f"and this trace has {kept.sum()}; record a longer run"
        )
    kept = (seconds > 0) & (seconds < np.where(kept, _OUTLIER, 1.25) * _trend(work, seconds, kept))
    work, seconds = work[kept], seconds[kept]

    seen = np.unique(work[:, 1]) if sizes else np.zeros(0)
    terms = np.hstack([work, work[:, 1:2] == seen])
    typical = _trend(work, seconds, np.ones(len(work), bool))
    prior_weights = [_PRIOR_STEPS**0.5 / np.median(typical[work[:, 1] == size]) for size in seen]
    prior = np.hstack([np.zeros((len(seen), width)), np.diag(prior_weights)])
    # Weighed by the trend and not by the observed times, which would make every total come out short.
    targets = np.append(seconds / typical, np.zeros(len(seen)))
    costs = _least_squares(np.vstack([terms / typical[:, None], prior]), targets)
    offsets = dict(zip(map(int, seen), costs[width:].tolist(), strict=True))
    error = float(np.median(abs(terms @ costs / seconds - 1)))
    basis = f"Simulated with a step time fitted to {len(work):,} recorded steps"
    return FittedStepTime(limits, basis, StepWork(*costs[:width].tolist()), offsets, len(work), error)


class _StepTimes(Watcher):
    def __init__(self) -> None:
        self.plans: list[StepPlan] = []
        self._times: list[tuple[float, float]] = []
        self._began = 0.0

    def apply(self, change: Change) -> None:
        if isinstance(change, Planned):
            self._began = change.time
        elif isinstance(change, Executed):
            self.plans.append(change.decision.plan)
            self._times.append((self._began, change.time))

    def durations(self) -> Float[np.ndarray, "steps"]:
        """Return each step's time with the host's work after it. A gap longer than the step was a pause."""
        began, ended = np.array(self._times).reshape(-1, 2).T
        durations, gaps = ended - began, np.append(began[1:], np.inf)[: len(began)] - ended
        busy = (gaps >= 0) & (gaps < durations)
        return durations + np.where(busy, gaps, np.median(gaps[busy]) if busy.any() else 0)


def _may_have_compiled(
    work: Float[np.ndarray, "steps terms"], sizes: Sequence[int]
) -> Bool[np.ndarray, "steps"]:
    """Flag the first step of each padded size, and of each power of two of logits rows."""
    first = np.zeros(len(work), bool)
    if sizes:
        for shapes in (work[:, 1], np.ceil(np.log2(work[:, 2]))):
            first[np.unique(shapes, return_index=True)[1]] = True
    return first


def _trend(
    work: Float[np.ndarray, "steps terms"],
    seconds: Float[np.ndarray, "steps"],
    use: Bool[np.ndarray, "steps"],
) -> Float[np.ndarray, "steps"]:
    """Predict each step's time by a fit of relative errors, on which a far too slow step has little pull."""
    return work @ _least_squares(work[use] / seconds[use, None], np.ones(use.sum()))


def _least_squares(terms: Float[np.ndarray, "steps terms"], target: Float[np.ndarray, "steps"]) -> np.ndarray:
    """No kind of `StepWork` may come out as saving time, which would go badly wrong on a larger load."""
    scale = np.linalg.norm(terms, axis=0)
    free = np.ones(terms.shape[1], bool)
    while True:
        costs = np.zeros(len(free))
        costs[free] = np.linalg.lstsq(terms[:, free] / scale[free], target, rcond=1e-9)[0]
        worst = costs[: len(StepWork._fields)].argmin()
        if costs[worst] >= 0:
            return np.where(abs(costs) > 1e-9, costs / scale, 0)
        free[worst] = False


def _repeated_blocks(rows: Sequence[Row]) -> int:
    """Count the blocks that the rows list more than once. Only prefixes are ever shared."""
    tables = [row.tables[0] for row in rows]
    if len({table[0] for table in tables}) == len(tables):
        return 0
    tables.sort()
    return sum(map(_common_length, tables, tables[1:]))


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Tables that have parted never meet again, so the place can be found by bisection."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda i: first[i] != second[i])
