"""Ways to make a step go wrong on purpose."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from jaxtyping import Bool

from tpullm.base.arguments import config_check
from tpullm.batch.executor import Executor
from tpullm.batch.inputs import Batch
from tpullm.batch.results import origins
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata
from tpullm.config import EngineConfig
from tpullm.engine.assembly import open_model
from tpullm.engine.model import LoadedModel, ModelSource
from tpullm.errors import ExecutorError

T = TypeVar("T")
Raising = Literal["raise_in_forward", "raise_in_select", "lose_pool"]
Malformed = Literal["too_few", "too_many", "reordered", "lists"]
Poison = Literal["nan", "negative_id", "huge_id"]
Fault = Raising | Malformed | Poison
FAULTS = get_args(Raising) + get_args(Malformed) + get_args(Poison)


class InjectedFault(Exception):
    """What a FaultyExecutor raises."""


ERRORS = dict.fromkeys(get_args(Raising), InjectedFault) | dict.fromkeys(get_args(Malformed), ExecutorError)
"""What a step must raise at each fault. A poison fails only its row."""


class FaultyExecutor:
    """Wraps an executor. A step that fails leaves rubbish in the slots it was given, as a real one might."""

    def __init__(self, inner: Executor, vocab_size: int) -> None:
        self._inner, self._vocab_size = inner, vocab_size
        self._armed: tuple[Fault, int] | None = None
        self._lost = False
        self.meanwhile: Callable[[], None] = lambda: None
        """Called between the forward pass and sampling, as a logits processor is."""

    def inject(self, fault: Fault | None, row: int = 0) -> None:
        """Spoil the next step that runs anything. A poison hits one row, counted modulo their number."""
        config_check.choice("fault", fault, [*FAULTS, None])
        self._armed = None if fault is None else (fault, row)

    def __getattr__(self, name: str) -> Any:
        """The executor's other methods never fail."""
        return getattr(self._inner, name)

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> Callable[[], SamplerOutput]:
        (fault, row), self._armed = self._armed or (None, 0), None
        if fault == "raise_in_forward":
            raise InjectedFault(fault)
        layout = batch.groups[0]
        rows = np.repeat(np.arange(layout.num_rows), np.diff(layout.query_starts))
        chosen = rows == row % layout.num_rows
        if fault and fault not in ("negative_id", "huge_id"):
            rubbish = (batch.token_ids + (chosen | (fault != "nan"))) % self._vocab_size
            batch = replace(batch, token_ids=rubbish.astype(np.int32))
        pending = self._inner.launch(batch, sampling)
        if fault == "lose_pool":
            self._lost = True
            self._inner.reset_pool()
            raise InjectedFault(fault)
        hit = chosen[batch.logits_indices][origins(batch)]
        return lambda: self._spoilt(self._inner.collect(pending), fault, hit)

    def collect(self, launched: Callable[[], SamplerOutput]) -> SamplerOutput:
        self.meanwhile()
        return launched()

    def _spoilt(self, good: SamplerOutput, fault: Fault | None, hit: Bool[np.ndarray, "n"]) -> SamplerOutput:
        """A poison spoils only the results that are `hit`."""
        match fault:
            case "raise_in_select":
                raise InjectedFault(fault)
            case "too_few" | "too_many":
                count = len(hit) + (1 if fault == "too_many" else -1)
                return replace(good, token_ids=np.resize(good.token_ids, count))
            case "reordered":  # a lone result is sent for the wrong token instead
                indices = good.logits_indices
                return replace(good, logits_indices=indices[::-1] + (len(indices) == 1))
            case "lists":
                return replace(good, token_ids=good.token_ids.tolist())
            case "nan":
                return replace(good, finite=good.finite & ~hit)
            case "negative_id" | "huge_id":
                bad = np.int32(-1 if fault == "negative_id" else self._vocab_size)
                return replace(good, token_ids=np.where(hit, bad, good.token_ids))
        return good

    def pool_lost(self) -> bool:
        return self._lost or self._inner.pool_lost()

    def reset_pool(self) -> None:
        self._inner.reset_pool()
        self._lost = False


@dataclass
class FaultyModel:
    """`Engine(FaultyModel(model))` runs `model` behind a FaultyExecutor, which is then `executor`."""

    model: str | os.PathLike[str] | ModelSource
    executor: FaultyExecutor = field(init=False)
    executors: list[FaultyExecutor] = field(init=False)
    """Each replica's. The first is `executor`."""

    def load(self, config: EngineConfig) -> LoadedModel:
        loaded = open_model(self.model, config)
        self.executors = [FaultyExecutor(model.executor, model.vocabulary.size) for model in loaded.replicas]
        self.executor = self.executors[0]
        pairs = zip(loaded.replicas, self.executors, strict=True)
        first, *others = (replace(model, executor=executor) for model, executor in pairs)
        return replace(first, others=tuple(others))


class Interrupt(KeyboardInterrupt):
    """A Ctrl-C that is known to be ours."""


def interrupted(call: Callable[[], T], line: int, skip: Sequence[str] = ()) -> T:
    was_raised = False

    def interrupt() -> None:
        nonlocal was_raised
        was_raised = True
        raise Interrupt

    try:
        return at_line(call, line, interrupt, skip)
    except KeyboardInterrupt:
        if not was_raised:
            raise
        raise Interrupt from None  # one that passes through compiled code comes out as a new one


def at_line(call: Callable[[], T], line: int, handler: Callable[[], object], skip: Sequence[str] = ()) -> T:
    """Make `call`, and run `handler` before the `line`-th line of tpullm that it runs, as a signal would.

    Lines count from 0. Those in files whose path in the package starts with one of `skip` do not count.
    """
    package = os.path.dirname(os.path.dirname(__file__))
    skipped = tuple(os.path.join(package, *start.split("/")) for start in ("testing", *skip))

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal line
        if not frame.f_code.co_filename.startswith(package) or frame.f_code.co_filename.startswith(skipped):
            return None
        if event == "line" and (line := line - 1) == -1:
            handler()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(previous)
