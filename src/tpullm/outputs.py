"""What an engine hands back. Nothing here changes once it has been returned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float32, Shaped

from tpullm.base.display import Displayed
from tpullm.base.display.blocks import block_runs
from tpullm.base.display.parts import Cells, Owner, Panel, clipped, counted, table
from tpullm.base.display.passages import passages, spelt_ids
from tpullm.batch.choices import Choices
from tpullm.batch.plan import Event, StepPlan
from tpullm.batch.sites import layer_and_kind
from tpullm.errors import RequestError

if TYPE_CHECKING:
    from tpullm.text.replies import Reply

_SAMPLES_SHOWN = 4

T = TypeVar("T")
FinishReason = Literal["stop", "length", "abort", "error"]
Snapshot = tuple[Sequence[T], int]
"""An append-only buffer and its length at one moment. It makes a cumulative output cost O(1) a step."""
Versions = tuple[tuple[int, int], ...]
"""Each version of the weights that a sample met, after the number of tokens that it had by then."""


class CapturedRows(NamedTuple):
    """By site, the values at the positions from `start` up to `end`."""

    start: int
    end: int
    values: dict[str, Shaped[np.ndarray, "tokens ..."]]


class TokenNote(NamedTuple):
    """What was asked for of a sampled token, besides its logprobs."""

    entropy: float | None
    permitted: bytes | None


class Recorded(NamedTuple):
    """All that a sample keeps of the model's insides, and what it takes to read that."""

    captured: tuple[str, ...]
    tapped: tuple[str, ...]
    routed: tuple[str, ...]
    num_prompt_tokens: int
    first_rows: Sequence[CapturedRows]
    """Those of the request's first sample, if this is another. They have the prompt."""
    rows: Snapshot[CapturedRows]
    notes: Sequence[TokenNote]
    is_later: bool = False
    """It is not its request's first sample."""

    def values(self, sites: Sequence[str]) -> dict[str, Shaped[np.ndarray, "tokens ..."]]:
        if not (own := _contents(self.rows)):
            return {}
        start, found = own[0].start, {}
        before = [rows for rows in self.first_rows if rows.start < start]
        # The first sample may have failed in the prompt, or may not have come so far yet.
        missing = start - min(start, before[-1].end if before else 0) if self.is_later else 0
        for site in sites:
            like = own[0].values[site]
            parts = [rows.values[site][: start - rows.start] for rows in before]
            if missing and like.dtype.kind == "f":
                parts.append(np.full((missing, *like.shape[1:]), np.nan, like.dtype))
            elif missing:  # experts are counted back from the end
                parts = []
            found[site] = np.concatenate(parts + [rows.values[site] for rows in own])
        return found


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


# What `dataclasses` sees. The buffers are InitVars, which `replace` passes on and `asdict` leaves out.


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _CompletionFields(_ByValue):
    index: int
    text: str = field(init=False)
    token_ids: list[int] = field(init=False)
    logprobs: list[Logprobs] | None = field(init=False)
    cumulative_logprob: float | None = field(init=False)
    finish_reason: FinishReason | None = field(init=False)
    stop_reason: int | str | None = field(init=False)
    error: str | None = field(init=False)
    _pieces: InitVar[Any] = None
    _token_ids: InitVar[Any] = None
    _logprobs: InitVar[Any] = None
    _finish: InitVar[Any] = None
    _versions: InitVar[Any] = None
    _reply: InitVar[Any] = None
    _recorded: InitVar[Any] = None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _RequestFields(_ByValue):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] = field(init=False)
    prompt_logprobs: list[Logprobs | None] | None = field(init=False)
    outputs: list["CompletionOutput"]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    _prompt_token_ids: InitVar[Any] = None
    _prompt_logprobs: InitVar[Any] = None
    _hidden_rows: InitVar[Any] = None
    _first_token: InitVar[Any] = None


class CompletionOutput(_CompletionFields):
    """One sample of a request, from its first token to now."""

    _shown = ("index", "text", "token_ids", "logprobs", "finish_reason", "stop_reason", "error")
    _pieces: Snapshot[str]
    _token_ids: Snapshot[int]
    _logprobs: Sequence[Logprobs] | None
    _finish: Finish | None
    _versions: Versions
    _reply: "Reply | None"
    _recorded: Recorded | None

    def __init__(
        self,
        index: int,
        _pieces: Snapshot[str],
        _token_ids: Snapshot[int],
        _logprobs: Sequence[Logprobs] | None,
        _finish: Finish | None,
        _versions: Versions = (),
        _reply: "Reply | None" = None,
        _recorded: Recorded | None = None,
    ) -> None:
        own = vars(self)  # it is frozen
        own["index"] = index
        own["_pieces"] = _pieces
        own["_token_ids"] = _token_ids
        own["_logprobs"] = _logprobs
        own["_finish"] = _finish
        own["_versions"] = _versions
        own["_reply"] = _reply
        own["_recorded"] = _recorded

    def to_dict(self) -> dict[str, Any]:
        """For `json.dumps`."""
        own = {name: getattr(self, name) for name in ("weight_versions", "entropies", "captured")}
        return _plain(asdict(self) | own | ({"message": self.message} if self._prompt_ids else {}))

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
    def message(self) -> dict[str, Any]:
        """As an assistant's message for `chat`, with any `reasoning_content` and `tool_calls` apart."""
        if self._reply is not None:
            return self._reply.message(self.token_ids, self._finish)
        if self.token_ids:
            raise RequestError("a message is read from text, and this engine has no tokenizer")
        return {"role": "assistant", "content": ""}

    def __getstate__(self) -> dict[str, object]:
        """A tokenizer cannot be pickled, so the message is read first."""
        names = ("message", "_prompt_ids", "_turn_start") if self._reply else ()
        return vars(self) | {name: getattr(self, name) for name in names} | {"_reply": None}

    @cached_property
    def _prompt_ids(self) -> tuple[int, ...] | None:
        """What it was sampled after, if its engine has a tokenizer."""
        return self._reply.prompt_ids if self._reply else None

    @cached_property
    def _turn_start(self) -> int | None:
        """Where its message begins in the tokens, if a chat opened its turn."""
        reply = self._reply
        return len(reply.prompt_ids) - len(reply.sampled_ids) if reply and reply.turn.is_new else None

    @cached_property
    def weight_versions(self) -> list[int]:
        """For each token, how many times the weights had been updated, or its adapter replaced, before it."""
        versions = [0] * self._token_ids[1]
        for first, version in self._versions:
            versions[first:] = [version] * len(versions[first:])
        return versions

    @cached_property
    def captured(self) -> dict[str, Float32[np.ndarray, "tokens ..."]] | None:
        """By site, a row for each computed token: the prompt's, and all but the last that was sampled."""
        recorded = self._recorded
        return recorded.values(recorded.captured) if recorded and recorded.captured else None

    @cached_property
    def entropies(self) -> list[float] | None:
        """For each token, of the distribution that its logprobs are from, in nats."""
        return [note.entropy for note in self._notes if note.entropy is not None] or None

    @cached_property
    def choices(self) -> Choices | None:
        """For `engine.model.choices`."""
        permitted = [note.permitted for note in self._notes if note.permitted is not None]
        if not self._recorded or not permitted:
            return None
        start, routed = self._recorded.num_prompt_tokens, self._recorded.values(self._recorded.routed)
        choices = Choices(start + len(permitted), dict(enumerate(permitted, start)))
        if not routed:
            return choices
        experts = np.stack(list(routed.values()), axis=1)
        return replace(choices, experts=experts, first_routed=choices.num_tokens - 1 - len(experts))

    @property
    def _notes(self) -> Sequence[TokenNote]:
        return self._recorded.notes[: self._token_ids[1]] if self._recorded else ()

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

    def _panel(self) -> Panel:
        parts = passages("", self.text, self.token_ids, self.logprobs)
        return Panel(f"Output {self.index}", _sample_facts(self), parts)


class RequestOutput(_RequestFields):
    _shown = ("request_id", "prompt", "prompt_token_ids", "prompt_logprobs", "outputs", "finished")
    _prompt_token_ids: tuple[int, ...]
    _prompt_logprobs: Snapshot[Logprobs | None] | None
    _hidden_rows: Recorded | None
    _first_token: str | None
    _metrics: tuple

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        _prompt_token_ids: tuple[int, ...],
        _prompt_logprobs: Snapshot[Logprobs | None] | None,
        outputs: list[CompletionOutput],
        finished: bool,
        num_cached_tokens: int,
        metrics: tuple,
        _hidden_rows: Recorded | None = None,
        _first_token: str | None = None,
    ) -> None:
        own = vars(self)  # it is frozen
        own["request_id"] = request_id
        own["prompt"] = prompt
        own["_prompt_token_ids"] = _prompt_token_ids
        own["_prompt_logprobs"] = _prompt_logprobs
        own["outputs"] = outputs
        own["finished"] = finished
        own["num_cached_tokens"] = num_cached_tokens
        own["_metrics"] = metrics
        own["_hidden_rows"] = _hidden_rows
        own["_first_token"] = _first_token

    def to_dict(self) -> dict[str, Any]:
        """For `json.dumps`."""
        own = {own.name: getattr(self, own.name) for own in fields(self)}
        own |= {"outputs": [], "metrics": self.metrics._asdict(), "hidden_states": self.hidden_states}
        return _plain(own) | {"outputs": [sample.to_dict() for sample in self.outputs]}

    @cached_property
    def metrics(self) -> RequestMetrics:
        return RequestMetrics(*self._metrics)

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return list(self._prompt_token_ids)

    @cached_property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        return None if self._prompt_logprobs is None else _contents(self._prompt_logprobs)

    @cached_property
    def hidden_states(self) -> dict[int, Float32[np.ndarray, "tokens hidden"]] | None:
        """By layer, a row for each token of the first sample that has been computed: all but its last."""
        recorded = self._hidden_rows
        if not recorded or not recorded.tapped:
            return None
        return {layer_and_kind(site)[0]: rows for site, rows in recorded.values(recorded.tapped).items()}

    @property
    def captured(self) -> dict[str, Float32[np.ndarray, "tokens ..."]] | None:
        """The first sample's."""
        return self.outputs[0].captured

    def _panel(self) -> Panel:
        ids = self.prompt_token_ids
        facts = ["finished" if self.finished else "unfinished", counted(len(ids), "prompt token")]
        if self.num_cached_tokens:
            facts.append(f"{self.num_cached_tokens:,} from the cache")
        if self.metrics.num_preemptions:
            facts.append(counted(self.metrics.num_preemptions, "preemption"))
        if len(self.outputs) > _SAMPLES_SHOWN:
            facts.append(f"the first {_SAMPLES_SHOWN} of {len(self.outputs):,} samples")
        parts = passages("Prompt", self.prompt, ids, self.prompt_logprobs, self._first_token)
        for sample in self.outputs[:_SAMPLES_SHOWN]:
            caption = f"Output {sample.index} ({', '.join(_sample_facts(sample))})"
            parts += passages(caption, sample.text, sample.token_ids, sample.logprobs)
        return Panel(f"Request {Owner(self.request_id)}", facts, parts)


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

    def _panel(self) -> Panel:
        def happening(event: Event) -> Cells:
            owner = Owner(event.request_id, event.sample_index or 0)
            what = (
                f"evicted {counted(len(event.block_ids), 'cached block')}"
                if event.kind == "evicted"
                else event.kind
            )
            return owner, what, event.reason or "", block_runs(event.block_ids)

        def news(pair: tuple[str, CompletionOutput]) -> Cells:
            request_id, sample = pair
            so_far = repr(clipped(sample.text, 60)) if sample.text else spelt_ids(sample.token_ids, 8)
            return Owner(request_id, sample.index), f"{len(sample.token_ids):,}", so_far, _ending(sample)

        plan = self.plan._panel()
        samples = [(output.request_id, sample) for output in self.outputs for sample in output.outputs]
        return Panel(
            f"Step {self.number:,}",
            plan.facts,
            [
                *plan.parts,
                *table("Events", ("request", "event", "reason", "blocks"), self.events, happening),
                *table("Outputs", ("request", "tokens", "so far", "finish"), samples, news),
            ],
        )


def _sample_facts(sample: CompletionOutput) -> list[str]:
    facts = [counted(len(sample.token_ids), "token"), _ending(sample) or "unfinished"]
    return (
        facts if sample.cumulative_logprob is None else [*facts, f"logprob {sample.cumulative_logprob:.2f}"]
    )


def _ending(sample: CompletionOutput) -> str:
    cause = sample.error or (None if sample.stop_reason is None else repr(sample.stop_reason))
    return (sample.finish_reason or "") + (f": {clipped(cause, 160)}" if cause else "")


def _plain(value: object) -> Any:
    """JSON has only strings for keys, and no infinity."""
    if isinstance(value, Logprob):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, np.ndarray)):
        return list(map(_plain, value.tolist() if isinstance(value, np.ndarray) else value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _contents(snapshot: Snapshot[T]) -> list[T]:
    buffer, length = snapshot
    return list(buffer[:length])
