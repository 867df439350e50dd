"""What an engine hands back. Nothing here changes once it has been returned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float32, Shaped

from tpullm.base import display
from tpullm.base.display import Cells, Displayed, Owner, Panel, Token
from tpullm.batch.interventions import layer_and_kind
from tpullm.batch.media import Layout
from tpullm.batch.plan import Event, StepPlan
from tpullm.batch.sampling import Choices
from tpullm.errors import RequestError

_SAMPLES_SHOWN = 4

T = TypeVar("T")
FinishReason = Literal["stop", "length", "abort", "error"]
Snapshot = tuple[Sequence[T], int]
"""An append-only buffer and its length at one moment. It makes a cumulative output cost O(1) a step."""
Versions = tuple[tuple[int, int], ...]
"""Each version of the weights that a sample met, after the number of tokens that it had by then."""


class CapturedRows(NamedTuple):
    """Each site's values at the positions from `start` up to `end`."""

    start: int
    end: int
    values: dict[str, Shaped[np.ndarray, "tokens ..."]]


class TokenNote(NamedTuple):
    """What a request records about a sampled token, besides its logprobs."""

    entropy: float | None
    permitted: bytes | None


class Recorded(NamedTuple):
    """The activations and notes that a sample has recorded so far."""

    captured_sites: tuple[str, ...]
    hidden_state_sites: tuple[str, ...]
    router_sites: tuple[str, ...]
    num_prompt_tokens: int
    first_sample_rows: Sequence[CapturedRows] | None
    """A request's first sample captures the prompt for all the others. In the first, this is None."""
    rows: Snapshot[CapturedRows]
    notes: Sequence[TokenNote]

    def values(self, sites: Sequence[str]) -> dict[str, Shaped[np.ndarray, "tokens ..."]]:
        """Join each site's rows into one array, which begins with the prompt's."""
        if not (sample_rows := _contents(self.rows)):
            return {}
        start, values = sample_rows[0].start, {}
        prompt_rows = [rows for rows in self.first_sample_rows or () if rows.start < start]
        # The first sample may have failed in the prompt, or may not have come so far yet.
        prompt_end = prompt_rows[-1].end if prompt_rows else 0
        num_missing = 0 if self.first_sample_rows is None else max(0, start - prompt_end)
        for site in sites:
            like = sample_rows[0].values[site]
            parts = [rows.values[site][: start - rows.start] for rows in prompt_rows]
            if num_missing and like.dtype.kind == "f":
                parts.append(np.full((num_missing, *like.shape[1:]), np.nan, like.dtype))
            elif num_missing:  # Experts are counted back from the end.
                parts = []
            values[site] = np.concatenate(parts + [rows.values[site] for rows in sample_rows])
        return values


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
    """A request's times, on the engine's clock, and its counts."""

    arrival_time: float
    scheduled_ts: float | None = None
    first_token_ts: float | None = None
    last_token_ts: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class MessageReader(Protocol):
    """Parses the samples of one prompt as an assistant's messages."""

    @property
    def prompt_ids(self) -> tuple[int, ...]: ...
    @property
    def message_start(self) -> int | None: ...
    def message(self, token_ids: Sequence[int], finish: Finish | None) -> dict[str, Any]: ...


class _Output(Displayed):
    """A view of buffers that go on growing. It is compared and printed by the attributes in `_shown`."""

    _shown: ClassVar[tuple[str, ...]]
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._attributes(*self._shown) == other._attributes(*self._shown)

    def __repr__(self) -> str:
        values = self._attributes(*self._shown)
        shown = (f"{name}={value!r}" for name, value in values.items() if value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _attributes(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


# A step builds these two for every request, so they are not frozen, which would be slower.
@dataclass(eq=False, repr=False)
class CompletionOutput(_Output):
    """One sample of a request, from its first token to now."""

    _shown = ("index", "text", "token_ids", "logprobs", "finish_reason", "stop_reason", "error")
    index: int
    _pieces: Snapshot[str]
    _token_ids: Snapshot[int]
    _logprobs: Sequence[Logprobs] | None
    finish: Finish | None
    _versions: Versions = ()
    _reader: MessageReader | None = None
    _recorded: Recorded | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the output in a form that `json.dumps` takes."""
        names = [*self._shown, "cumulative_logprob", "weight_versions", "entropies", "captured"]
        if self.sampled_after:
            names.append("message")
        return _jsonable(self._attributes(*names))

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
        """The assistant's message for `chat`, with any `reasoning_content` and `tool_calls` set apart."""
        if self._reader is not None:
            return self._reader.message(self.token_ids, self.finish)
        if self.token_ids:
            raise RequestError("a message is read from text, and this engine has no tokenizer")
        return {"role": "assistant", "content": ""}

    def __getstate__(self) -> dict[str, object]:
        """Read the message before pickling, since the reader's tokenizer cannot be pickled."""
        answers = self._attributes("message", "sampled_after", "message_start") if self._reader else {}
        return vars(self) | answers | {"_reader": None}

    @cached_property
    def sampled_after(self) -> tuple[int, ...] | None:
        """The prompt's token ids, if the engine has a tokenizer."""
        return self._reader.prompt_ids if self._reader else None

    @cached_property
    def message_start(self) -> int | None:
        """The position in the prompt at which `message` begins, if a chat opened the turn."""
        return self._reader.message_start if self._reader else None

    @cached_property
    def weight_versions(self) -> list[int]:
        """For each token, how many times the weights had been updated, or its adapter replaced, before it."""
        versions = [0] * self._token_ids[1]
        for first, version in self._versions:
            versions[first:] = [version] * len(versions[first:])
        return versions

    @cached_property
    def captured(self) -> dict[str, Float32[np.ndarray, "tokens ..."]] | None:
        """Each site's values at the prompt's tokens, and at all sampled ones but the last."""
        recorded = self._recorded
        return recorded.values(recorded.captured_sites) if recorded and recorded.captured_sites else None

    @cached_property
    def entropies(self) -> list[float] | None:
        """For each token, the entropy in nats of the distribution that its logprobs come from."""
        return [note.entropy for note in self._notes if note.entropy is not None] or None

    @cached_property
    def choices(self) -> Choices | None:
        """The tokens that were permitted and the experts that were chosen, for `engine.model.choices`."""
        permitted = [note.permitted for note in self._notes if note.permitted is not None]
        if not self._recorded or not permitted:
            return None
        start, routed = self._recorded.num_prompt_tokens, self._recorded.values(self._recorded.router_sites)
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
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum((entry[token].logprob for token, entry in pairs), 0.0)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.finish.reason if self.finish else None

    @property
    def stop_reason(self) -> int | str | None:
        """The stop id or string, "kv_capacity" if the pool set the length, or None for the main EOS."""
        return self.finish.stop_reason if self.finish else None

    @property
    def error(self) -> str | None:
        return self.finish.error if self.finish else None

    def _panel(self) -> Panel:
        parts = display.passages("", self.text, self.token_ids, _scored(self.token_ids, self.logprobs))
        return Panel(f"Output {self.index}", _sample_facts(self), parts)


@dataclass(eq=False, repr=False)
class RequestOutput(_Output):
    """A request's prompt, and its samples as they stood at one step."""

    _shown = ("request_id", "prompt", "prompt_token_ids", "prompt_logprobs", "outputs", "finished")
    request_id: str
    prompt: str | None
    _prompt_token_ids: tuple[int, ...]
    _prompt_logprobs: Snapshot[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    _metrics: tuple
    """The fields of RequestMetrics, which is built only if it is read."""
    first_token_text: str | None = None
    """The text of the prompt's first token, which has no logprob to spell it in a display."""
    _pictures: Layout | None = None

    @property
    def prompt_layout(self) -> Layout:
        """The prompt as the model read it, with its pictures, for a trainer."""
        return self._pictures or Layout(self._prompt_token_ids)

    def to_dict(self) -> dict[str, Any]:
        """Return the output in a form that `json.dumps` takes."""
        values = self._attributes(*self._shown, "num_cached_tokens", "hidden_states")
        return _jsonable(values | {"metrics": self.metrics._asdict()})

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
        """Each layer's output at every token of the first sample but its last."""
        recorded = self.outputs[0]._recorded
        if not recorded or not recorded.hidden_state_sites:
            return None
        by_site = recorded.values(recorded.hidden_state_sites)
        return {layer_and_kind(site)[0]: rows for site, rows in by_site.items()}

    @property
    def captured(self) -> dict[str, Float32[np.ndarray, "tokens ..."]] | None:
        """The values that the first sample captured."""
        return self.outputs[0].captured

    def _panel(self) -> Panel:
        ids = self.prompt_token_ids
        facts = ["finished" if self.finished else "unfinished", display.counted(len(ids), "prompt token")]
        if self.num_cached_tokens:
            facts.append(f"{self.num_cached_tokens:,} from the cache")
        if self.metrics.num_preemptions:
            facts.append(display.counted(self.metrics.num_preemptions, "preemption"))
        if len(self.outputs) > _SAMPLES_SHOWN:
            facts.append(f"the first {_SAMPLES_SHOWN} of {len(self.outputs):,} samples")
        scored = _scored(ids, self.prompt_logprobs, self.first_token_text)
        parts = display.passages("Prompt", self.prompt, ids, scored)
        for sample in self.outputs[:_SAMPLES_SHOWN]:
            caption = f"Output {sample.index} ({', '.join(_sample_facts(sample))})"
            scored = _scored(sample.token_ids, sample.logprobs)
            parts += display.passages(caption, sample.text, sample.token_ids, scored)
        return Panel(f"Request {Owner(self.request_id)}", facts, parts)


@dataclass(frozen=True, slots=True)
class StepResult(Displayed):
    """What one step planned and produced. Iterating over it gives `outputs`."""

    number: int
    """Steps count from 1, failed ones included."""
    plan: StepPlan
    outputs: list[RequestOutput]
    events: list[Event]

    def __iter__(self) -> Iterator[RequestOutput]:
        return iter(self.outputs)

    def _panel(self) -> Panel:
        def event_cells(event: Event) -> Cells:
            owner = Owner(event.request_id, event.sample_index or 0)
            evicted = f"evicted {display.counted(len(event.block_ids), 'cached block')}"
            what = evicted if event.kind == "evicted" else event.kind
            return owner, what, event.reason or "", display.block_runs(event.block_ids)

        def sample_cells(pair: tuple[str, CompletionOutput]) -> Cells:
            request_id, sample = pair
            text = display.clipped(sample.text, 60)
            so_far = repr(text) if text else display.spelt_ids(sample.token_ids, 8)
            return Owner(request_id, sample.index), f"{len(sample.token_ids):,}", so_far, _ending(sample)

        plan = self.plan._panel()
        samples = [(output.request_id, sample) for output in self.outputs for sample in output.outputs]
        events = display.table("Events", ("request", "event", "reason", "blocks"), self.events, event_cells)
        outputs = display.table("Outputs", ("request", "tokens", "so far", "finish"), samples, sample_cells)
        return Panel(f"Step {self.number:,}", plan.facts, [*plan.parts, *events, *outputs])


def _scored(
    token_ids: Sequence[int], logprobs: Sequence[Logprobs | None] | None, first_token_text: str | None = None
) -> list[Token]:
    """Pair each token with its logprob for a display. Return no tokens if none has one."""
    if not logprobs or not any(logprobs):
        return []
    tokens = [Token(f"[{token_id}]") for token_id in token_ids]
    if first_token_text:
        tokens[0] = Token(first_token_text)
    for position, (token_id, entry) in enumerate(zip(token_ids, logprobs, strict=False)):
        if entry:
            score = entry[token_id]
            text = display.clipped(score.decoded_token or f"[{token_id}]", 40)
            tokens[position] = Token(text, score.logprob, score.rank)
    return tokens


def _sample_facts(sample: CompletionOutput) -> list[str]:
    facts = [display.counted(len(sample.token_ids), "token"), _ending(sample) or "unfinished"]
    if sample.cumulative_logprob is not None:
        facts.append(f"logprob {sample.cumulative_logprob:.2f}")
    return facts


def _ending(sample: CompletionOutput) -> str:
    cause = sample.error or (None if sample.stop_reason is None else repr(sample.stop_reason))
    return (sample.finish_reason or "") + (f": {display.clipped(cause, 160)}" if cause else "")


def _jsonable(value: object) -> Any:
    """Convert a value to JSON's types, which have only strings for keys, and no infinity."""
    if isinstance(value, CompletionOutput):
        return value.to_dict()
    if isinstance(value, Logprob):
        value = asdict(value)
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, np.ndarray)):
        return list(map(_jsonable, value.tolist() if isinstance(value, np.ndarray) else value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _contents(snapshot: Snapshot[T]) -> list[T]:
    buffer, length = snapshot
    return list(buffer[:length])
