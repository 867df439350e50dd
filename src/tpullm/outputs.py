"""What an engine hands back. Nothing here changes once it has been returned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float32

from tpullm.displayed import Displayed
from tpullm.plan import Event, StepPlan

T = TypeVar("T")
FinishReason = Literal["stop", "length", "abort", "error"]
Snapshot = tuple[Sequence[T], int]
"""An append-only buffer and its length at one moment. It makes a cumulative output cost O(1) a step."""
Versions = tuple[tuple[int, int], ...]
"""Each version of the weights that a sample met, after the number of tokens that it had by then."""


class HiddenRows(NamedTuple):
    """Hidden states by layer, for some positions that run up to `end`."""

    end: int
    states: dict[int, Float32[np.ndarray, "tokens hidden"]]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_reason: int | str | None = None
    error: str | None = None


class RequestMetrics(NamedTuple):
    """Times are on the engine's clock."""

    arrival_time: float
    scheduled_ts: float | None = None
    first_token_ts: float | None = None
    last_token_ts: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class _ByValue(Displayed):
    """Compares and prints the attributes that users see, not the buffers behind them."""

    _shown: ClassVar[tuple[str, ...]]
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(getattr(self, n) == getattr(other, n) for n in self._shown)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name in self._shown if (value := getattr(self, name)) is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class CompletionOutput(_ByValue):
    """One sample of a request, from its first token to now."""

    index: int
    _pieces: Snapshot[str]
    _token_ids: Snapshot[int]
    _logprobs: Sequence[Logprobs] | None
    _finish: Finish | None
    _versions: Versions = ()

    _shown = ("index", "text", "token_ids", "logprobs", "finish_reason", "stop_reason", "error")

    @cached_property
    def text(self) -> str:
        return "".join(_contents(self._pieces))

    @cached_property
    def token_ids(self) -> list[int]:
        return _contents(self._token_ids)

    @cached_property
    def logprobs(self) -> list[Logprobs] | None:
        return None if self._logprobs is None else _contents((self._logprobs, self._token_ids[1]))

    @cached_property
    def weight_versions(self) -> list[int]:
        """For each token, how many times the weights had been updated when it was sampled."""
        versions = [0] * self._token_ids[1]
        for first, version in self._versions:
            versions[first:] = [version] * len(versions[first:])
        return versions

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(
            (entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True)), 0.0
        )

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._finish.reason if self._finish else None

    @property
    def stop_reason(self) -> int | str | None:
        """The stop id or string, "kv_capacity" if the pool set the length, or None for the main EOS."""
        return self._finish.stop_reason if self._finish else None

    @property
    def error(self) -> str | None:
        return self._finish.error if self._finish else None


@dataclass(frozen=True, eq=False, repr=False)
class RequestOutput(_ByValue):
    request_id: str
    prompt: str | None
    _prompt_token_ids: tuple[int, ...]
    _prompt_logprobs: Snapshot[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    _hidden_rows: Snapshot[HiddenRows] | None = None

    _shown = ("request_id", "prompt", "prompt_token_ids", "prompt_logprobs", "outputs", "finished")

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return list(self._prompt_token_ids)

    @cached_property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        return None if self._prompt_logprobs is None else _contents(self._prompt_logprobs)

    @cached_property
    def hidden_states(self) -> dict[int, Float32[np.ndarray, "tokens hidden"]] | None:
        """By layer, a row for each token of the first sample that has been computed: all but its last."""
        if self._hidden_rows is None:
            return None
        parts = [rows.states for rows in _contents(self._hidden_rows)]
        return {layer: np.concatenate([part[layer] for part in parts]) for layer in (parts or [{}])[0]}


@dataclass(frozen=True, slots=True)
class StepResult(Displayed):
    """Iterating over it gives `outputs`."""

    number: int
    """Steps count from 1, failed ones included."""
    plan: StepPlan
    outputs: list[RequestOutput]
    events: list[Event]

    def __iter__(self) -> Iterator[RequestOutput]:
        return iter(self.outputs)


def _contents(snapshot: Snapshot[T]) -> list[T]:
    buffer, length = snapshot
    return list(buffer[:length])
