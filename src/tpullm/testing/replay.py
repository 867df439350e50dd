"""Rebuilds an engine from a trace. The scheduler runs for real; the executor's answers come from the file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest

import numpy as np

from tpullm.adapters import Adapter
from tpullm.arguments import Checks, request_check
from tpullm.config import CacheGroup, EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.engine import Engine
from tpullm.errors import PolicyError, TraceError
from tpullm.executor import Batch, Scores, Selected, Selection
from tpullm.inputs.prompts import Reading
from tpullm.media import EncoderInput, Features, Layout, Pixels, Span
from tpullm.model_source import LoadedModel
from tpullm.observer import Observer
from tpullm.params import SamplingParams
from tpullm.sampling.drafters import DraftContext
from tpullm.sched.planner import Decision
from tpullm.sched.scheduler import Scheduler
from tpullm.sched.state import EngineState, RequestView
from tpullm.testing.toy import spelling_tokenizer
from tpullm.tracing.trace import Record, Trace, load_trace, row_entry

Source = Trace | Engine | str | os.PathLike[str]

_check = Checks(TraceError)
_COMMANDS = ("add", "abort", "reset_prefix_cache", "update_weights")


def replay(trace: Source, until: int | None = None, *, check_invariants: bool = False) -> Engine:
    """The engine as it was after step `until`, or at the end. It can step on as far as the trace goes.

    Raises TraceError at the first step that is planned or committed differently from the record.
    """
    trace = _opened(trace)
    if until is not None:
        _check.integer("until", until, 0, trace.num_steps)
    with _interpreting():
        player = _Player(trace, check_invariants)
        player.play(until)
    return player.engine


class Watcher(Observer):
    """Follows the replay of a whole trace."""

    scheduler: Scheduler

    def watch(self, source: Source) -> None:
        trace = _opened(source)
        with _interpreting():
            player = _Player(trace, check_invariants=False)
            self.scheduler = player.engine._core.scheduler
            player.engine._core.observers.append(self)
            player.play(None)


def _opened(source: object) -> Trace:
    if isinstance(source, (str, os.PathLike)):
        return load_trace(source)
    if not isinstance(source, (Trace, Engine)):
        raise _check.refuse("the trace", source, "a Trace, its file, or an engine built with record=True")
    return source.trace if isinstance(source, Engine) else source


@contextmanager
def _interpreting() -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TraceError(f"the trace holds a record that cannot be replayed: {error!r}") from error


class RecordedFailure(Exception):
    """The step failed when it was recorded, and so it does again."""


class _Player(Observer):
    """Plays every part that a trace stands in for: model, executor, clock, policy and drafter."""

    def __init__(self, trace: Trace, check_invariants: bool) -> None:
        self._header, self._records = trace.header, trace.records
        self._at, self._step, self._lost = 0, 0, False
        self._ended: float | None = None
        self._fault: str | None = None
        self._victims: list[list[list[int]]] = []
        options = dict(trace.header["options"])
        drafts = options.pop("num_speculative_tokens")
        self.engine = Engine(
            self,
            **{**options, "scheduling_policy": options["scheduling_policy"] or self},
            speculative_config={"method": self, "num_speculative_tokens": drafts} if drafts else None,
            check_invariants=check_invariants,
            clock=self._clock,
        )

    def play(self, until: int | None) -> None:
        while op := self._next_op():
            if op == "plan" and self._step == until:
                break
            if op == "plan":
                self._play_step()
            elif op == "rebuild":
                self._at, self._lost = self._at + 1, True
                self.engine.state()
            elif self._step == until and until:
                break
            else:
                self._play_command()

    def _play_step(self) -> None:
        try:
            with suppress(RecordedFailure):
                self.engine.step()
        except PolicyError as error:
            raise TraceError(f"the replay diverged at step {self._step + 1}: {error}") from error

    def _play_command(self) -> None:
        record = self._take()
        if record["op"] == "add":
            if record["adapter"]:
                self.engine.add_lora(record["adapter"], record["adapter"])
            self.engine.add_request(
                self._reading(record),
                _params(record["params"]),
                request_id=record["id"],
                priority=record["priority"],
                lora=record["adapter"],
                arrival_time=record["time"],
                metadata=record["metadata"],
            )
        elif record["op"] == "abort":
            self.engine.abort_request(record["ids"])
        elif record["op"] == "update_weights":
            self.engine.update_weights(None)
        elif record["op"] == "reset_prefix_cache":
            self.engine.reset_prefix_cache()
        else:
            raise TraceError(
                f"the replay diverged after step {self._step}: the trace has a {record['op']!r} next"
            )

    def _reading(self, record: Record) -> Reading:
        """Pictures are not recorded. A blank strip, a pixel for each token, stands for each."""
        spans = tuple(
            Span(start, EncoderInput(bytes.fromhex(key), count, np.broadcast_to(np.uint8(0), (1, count, 3))))
            for start, count, key in record["spans"]
        )
        ids = request_check.token_ids(
            "prompt_token_ids", record["prompt_token_ids"], self._header["vocabulary"]["size"]
        )
        return Reading(Layout(ids, spans), record["prompt"], record["cache_salt"], record["scored_from"])

    def _next_op(self) -> str | None:
        return self._records[self._at]["op"] if self._at < len(self._records) else None

    def _take(self) -> Record:
        self._at += 1
        return self._records[self._at - 1]

    def _clock(self) -> float:
        """The engine reads it once before it reserves and once after it executes."""
        ended, self._ended = self._ended, None
        return (
            ended
            if ended is not None
            else self._records[self._at]["time"]
            if self._next_op() == "plan"
            else 0.0
        )

    def load(self, config: EngineConfig) -> LoadedModel:
        limits, ids, special = (self._header[key] for key in ("limits", "vocabulary", "special_token_ids"))
        spellings = {
            int(i): bytes.fromhex(text) for r in self._records for i, text in r.get("bytes", {}).items()
        }
        groups = tuple(CacheGroup(**group) for group in limits["groups"])
        return LoadedModel(
            self,
            Limits(**{**limits, "groups": groups, "token_sizes": tuple(limits["token_sizes"])}),
            ModelVocabulary(ids["size"], ids["num_tokens"], tuple(ids["eos_token_ids"])),
            None if special is None else spelling_tokenizer(spellings, special),
            observers=(self,),
            shape=ModelShape(**self._header["shape"]),
            weights=_NoWeights(),
            resume=Resume(**self._header["resume"]),
        )

    # As an observer. These hooks must not raise, so a divergence waits for the next one that may.

    def planned(self, step: int, decision: Decision, now: float) -> None:
        self._step, rows = step, list(map(row_entry, decision.plan.rows))
        if self._next_op() == "plan":
            pairs = enumerate(zip_longest(rows, self._take()["rows"]))
            self._fault = next(
                (f"row {i} is {new}, and was {old}" for i, (new, old) in pairs if new != old), None
            )
        elif rows:
            self._fault = f"the trace has {self._next_op() or 'nothing'} next; replay it to a later step"

    def committed(self, decision: Decision) -> None:
        ended = {str(i): sample.finish.reason for i, sample in enumerate(decision.samples) if sample.finish}
        if self._next_op() == "commit" and ended != (recorded := self._take()["finished"]):
            self._fault = f"the rows that finish are {ended}, and were {recorded}"

    def settled(self) -> None:
        fault, self._fault = self._fault, None
        if fault:
            raise TraceError(f"the replay diverged at step {self._step}: {fault}")

    # As an executor

    def encode(self, pixels: Pixels) -> Features:
        return self._unknown(1, pixels.shape[1])

    def _unknown(self, *shape: int) -> np.ndarray:
        return np.broadcast_to(np.float32("nan"), (*shape, self._header["shape"]["hidden_size"]))

    def forward(self, batch: Batch) -> Batch:
        self.settled()
        ahead = (r["op"] for r in map(self._records.__getitem__, range(self._at, len(self._records))))
        if next((op for op in ahead if op not in _COMMANDS), None) != "result":
            raise RecordedFailure(f"step {self._step} failed when it was recorded")
        while self._next_op() != "result":  # a logits processor gave these in mid-step
            self._play_command()
        return batch

    def select(self, batch: Batch, selection: Selection) -> Selected:
        record = self._take()
        self._ended, finite = record["time"], np.ones(len(record["token_ids"]), bool)
        finite[record["corrupt"]] = False
        scores = None
        if record["ranks"]:
            logprobs = np.array([list(map(float, row)) for row in record["logprobs"]], np.float32)
            scores = Scores(
                np.array(record["scored_ids"], np.int32), logprobs, np.array(record["ranks"], np.int32)
            )
        errors = {int(draw): text for draw, text in record["errors"].items()}
        tokens, states = (
            np.array(record["token_ids"], np.int32),
            self._unknown(len(batch.taps), len(batch.token_ids)),
        )
        return Selected(batch.draw_indices, tokens, finite, scores, errors, states)

    def pool_lost(self) -> bool:
        return self._lost

    def reset_pool(self) -> None:
        self._lost = False

    def warmup(self) -> None:
        """There is nothing to compile."""

    def close(self) -> None:
        """There is nothing to free."""

    # As a drafter and a policy

    def propose(self, contexts: Sequence[DraftContext]) -> list[list[int]]:
        drafts = self._records[self._at]["drafts"] if self._next_op() == "commit" else {}
        return [drafts.get(str(i), []) for i in range(len(contexts))]

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Iterable[RequestView]:
        if self._next_op() != "plan":
            raise TraceError("the trace does not say what the user's policy would choose here")
        order, *self._victims = self._records[self._at]["choices"]
        return [_named(key, requests) for key in order]

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        return _named(self._victims.pop(0)[0], running)


class _NoWeights:
    params = module = model = None

    def conform(self, params: object) -> None:
        """A trace holds none."""

    def install(self, params: object) -> None:
        """Their effects are in the recorded results."""

    def read_adapter(self, source: str) -> Adapter:
        return Adapter(bytes.fromhex(source))


def _named(key: list[int], views: Sequence[RequestView]) -> RequestView:
    return next(view for view in views if [view.arrival, view.sample_index] == key)


def _params(fields: Record) -> SamplingParams:
    """Without processors and grammars, whose effects are in the recorded results."""
    kept = {
        name: value
        for name, value in fields.items()
        if name not in ("logits_processors", "structured_outputs")
    }
    if "logit_bias" in kept:
        kept["logit_bias"] = {int(token): float(bias) for token, bias in kept["logit_bias"].items()}
    if "steering" in kept:
        kept["steering"] = {int(layer): vector for layer, vector in kept["steering"].items()}
    return SamplingParams(**kept)
