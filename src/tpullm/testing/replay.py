"""Rebuilds an engine from a trace. The scheduler runs for real; the executor's answers come from the file."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile, zip_longest

import numpy as np

from tpullm.base.arguments import Checks, request_check
from tpullm.batch.compression import NoEntries
from tpullm.batch.executor import DraftContext, Executor
from tpullm.batch.inputs import Adapter, Batch
from tpullm.batch.interventions import TracedFunction
from tpullm.batch.media import EncoderInput, Features, Layout, Pixels, Span
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata, Scores
from tpullm.compression import KeyNorm
from tpullm.config import CacheGroup, EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.engine.changes import Change, Committed, Observer, Planned
from tpullm.engine.engine import Engine
from tpullm.engine.model import LoadedModel
from tpullm.engine.routing import ReplicaView
from tpullm.engine.trace import Record, Trace, load_trace, row_entry
from tpullm.errors import PolicyError, TraceError
from tpullm.params import SamplingParams
from tpullm.sched.eviction import BlockView
from tpullm.sched.planner import Decision
from tpullm.sched.policies import view_key
from tpullm.sched.scheduler import Scheduler
from tpullm.sched.state import EngineState, RequestView
from tpullm.testing.toy import spelling_tokenizer
from tpullm.testing.toy_model import ToyWeights
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.replies import recorded_turn

Source = Trace | Engine | str | os.PathLike[str]

_check = Checks(TraceError)
_ONLY_IN_RESULTS = ("logits_processors", "structured_outputs", "logits_transform")


class Watcher(Observer):
    """Follows a replay, which gives it the engine's schedulers first."""

    schedulers: list[Scheduler]


def replay(
    trace: Source, until: int | None = None, *, check_invariants: bool = False, watcher: Watcher | None = None
) -> Engine:
    """Return the engine as it was after step `until`, or at the end. It can step on as far as the trace goes.

    Raises TraceError at the first step that is planned or committed differently from the record.
    """
    if isinstance(trace, (str, os.PathLike)):
        trace = load_trace(trace)
    elif isinstance(trace, Engine):
        trace = trace.trace
    elif not isinstance(trace, Trace):
        raise _check.refuse("the trace", trace, "a Trace, its file, or an engine built with record=True")
    if until is not None:
        _check.integer("until", until, 0, trace.num_steps)
    try:
        player_class = _DroppingPlayer if trace.header["limits"].get("drops_blocks") else _Player
        player = player_class(trace, check_invariants)
        if watcher:
            watcher.schedulers = player.engine.core.schedulers
            player.engine.core.observers.append(watcher)
        player.play(until)
    except TraceError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TraceError(f"the trace holds a record that cannot be replayed: {error!r}") from error
    return player.engine


class RecordedFailure(Exception):
    """The step failed when it was recorded, and so it does again."""


class _Player(Observer):
    """Plays every part that a trace stands in for: model, executor, clock, policy and drafter."""

    def __init__(self, trace: Trace, check_invariants: bool) -> None:
        self._header, self._records = trace.header, trace.records
        self._cursor, self._step = 0, 0
        self._executors: list[_RecordedExecutor] = []
        self._next_time: float | None = None
        self._divergence: str | None = None
        self._victims: list[list[list[int]]] = []
        self._grants: Iterator[int] = iter(())
        self._drops: Iterator[list[int]] = iter(())
        options = dict(trace.header["options"])
        for name in options.keys() & {"scheduling_policy", "prefix_eviction", "routing_policy"}:
            options[name] = options[name] or self
        self.preempt = self._preempt if options.pop("policy_preempts", False) else None
        self.max_waiting = options.pop("max_waiting", None)
        self._ranks: tuple[Record | None, dict[int, float]] = None, {}
        if count := options.pop("num_speculative_tokens"):
            speculation = {"method": self, "num_speculative_tokens": count, "adaptive": False}
            options["speculative_config"] = speculation
        self.engine = Engine(self, **options, check_invariants=check_invariants, clock=self._clock)

    def play(self, until: int | None) -> None:
        while op := self._next_op():
            if op == "rebuild":
                self._executors[self._take().get("replica", 0)].release_pool()
                self.engine.state()
            elif self._step == until and (until or op == "plan"):  # step 0 ends where the first plan begins
                break
            elif op == "plan":
                self._play_step()
            else:
                self._play_command()

    def _play_step(self) -> None:
        try:
            self.engine.step()
        except RecordedFailure:
            pass
        except PolicyError as error:
            raise TraceError(f"the replay diverged at step {self._step + 1}: {error}") from error

    def _play_command(self) -> None:
        record = self._take()
        if record["op"] == "add" and "forked_from" in record:
            (parent, index), self._next_time = record["forked_from"], record["time"]
            self.engine.fork(parent, sample_index=index, sampling_params=_params(record))
        elif record["op"] == "add":
            if name := record["adapter"]:
                adapter = Adapter(bytes.fromhex(name), version=record.get("adapter_version", 0))
                self.engine.validator.adapters[name] = adapter
            self.engine.add_request(
                self._prompt(record),
                _params(record),
                request_id=record["id"],
                priority=record["priority"],
                lora=record["adapter"],
                arrival_time=record["time"],
                metadata=record["metadata"],
            )
        elif record["op"] == "abort":
            self.engine.abort_request(record["ids"])
        elif record["op"] == "update_weights":
            self.engine.update_weights(0, keep_kv=record.get("keep_kv", False))
        elif record["op"] == "reset_prefix_cache":
            self.engine.reset_prefix_cache()
        else:
            raise TraceError(f"the replay diverged after step {self._step}: a {record['op']!r} comes next")

    def _prompt(self, record: Record) -> ParsedPrompt:
        """Pictures are not recorded. A blank strip, a pixel for each token, stands for each."""
        spans = []
        for start, length, key, *flags in record["spans"]:
            pixels = np.broadcast_to(np.uint8(0), (1, length, 3))
            spans.append(Span(start, EncoderInput(bytes.fromhex(key), length, pixels), any(flags)))
        ids = request_check.token_ids("prompt_token_ids", record["prompt_token_ids"], self.engine.vocab_size)
        tokenizer, first = self.engine.tokenizer, record.get("hooks", {}).get("first", 0)
        turn = recorded_turn(tokenizer, record.get("reply")) if tokenizer else None
        return ParsedPrompt(
            Layout(ids, tuple(spans)),
            record["prompt"],
            record["cache_salt"],
            record["scored_from"],
            num_routed=first,
            captured_from=first,
            turn=turn,
        )

    def _next_op(self) -> str | None:
        return self._records[self._cursor]["op"] if self._cursor < len(self._records) else None

    def _take(self) -> Record:
        self._cursor += 1
        return self._records[self._cursor - 1]

    def _clock(self) -> float:
        """The engine reads the clock before it reserves, after it executes, and when a fork arrives."""
        time, self._next_time = self._next_time, None
        if time is not None:
            return time
        return self._records[self._cursor]["time"] if self._next_op() == "plan" else 0.0

    def load(self, config: EngineConfig) -> LoadedModel:
        limits, ids, special = (self._header[key] for key in ("limits", "vocabulary", "special_token_ids"))
        spelt = (pair for record in self._records for pair in record.get("bytes", {}).items())
        spellings = {int(token_id): bytes.fromhex(text) for token_id, text in spelt}
        groups = tuple(CacheGroup(**group) for group in limits["groups"])
        sizes = {
            name: tuple(limits[name])
            for name in ("token_sizes", "pool_shares", "page_bytes")
            if name in limits
        }
        self._executors = [_RecordedExecutor(self, i, self._header) for i in range(config.data_parallel_size)]
        model = LoadedModel(
            self._executors[0],
            Limits(**{**limits, **sizes, "groups": groups}),
            ModelVocabulary(ids["size"], ids["num_tokens"], tuple(ids["eos_token_ids"])),
            None if special is None else spelling_tokenizer(spellings, special),
            observers=(self,),
            shape=ModelShape(**self._header["shape"]),
            weights=ToyWeights(0),
            site_tracer=_RecordedSiteTracer(self._records),
            resume=Resume(**self._header["resume"]),
        )
        return replace(model, others=tuple(replace(model, executor=other) for other in self._executors[1:]))

    # As an observer. `apply` must not raise, so a divergence waits for `settled` or the executor.

    def before_plan(self, replica: int) -> None:
        if self._next_op() == "plan" and self._plan_of(replica) is None:
            raise RecordedFailure(f"replica {replica} made no plan for step {self._step + 1}")

    def _plan_of(self, replica: int) -> Record | None:
        plans = takewhile(lambda r: r["op"] == "plan" and r["step"] == self._step + 1, self._ahead())
        return next((plan for plan in plans if plan.get("replica", 0) == replica), None)

    def _ahead(self) -> Iterator[Record]:
        return map(self._records.__getitem__, range(self._cursor, len(self._records)))

    def apply(self, change: Change) -> None:
        if isinstance(change, Planned):
            self._compare_plan(change.step, change.decision)
        elif isinstance(change, Committed):
            self._compare_commit(change.decision)

    def _compare_plan(self, step: int, decision: Decision) -> None:
        self._step, rows = step, list(map(row_entry, decision.plan.rows))
        if self._next_op() == "plan":
            pairs = enumerate(zip_longest(rows, self._take()["rows"]))
            differences = (f"row {i} is {new}, and was {old}" for i, (new, old) in pairs if new != old)
            self._divergence = self._divergence or next(differences, None)
        elif rows:
            self._divergence = f"the trace has {self._next_op() or 'nothing'} next; replay it to a later step"

    def _compare_commit(self, decision: Decision) -> None:
        ended = {str(i): sample.finish.reason for i, sample in enumerate(decision.samples) if sample.finish}
        if self._next_op() == "commit" and ended != (recorded := self._take()["finished"]):
            self._divergence = f"the rows that finish are {ended}, and were {recorded}"

    def settled(self) -> None:
        divergence, self._divergence = self._divergence, None
        if divergence:
            raise TraceError(f"the replay diverged at step {self._step}: {divergence}")

    # For the executors

    def require_result(self, replica: int) -> None:
        self.settled()
        rest = takewhile(lambda record: record["op"] not in ("plan", "rebuild"), self._ahead())
        if not any(record["op"] == "result" and record.get("replica", 0) == replica for record in rest):
            raise RecordedFailure(f"step {self._step} failed when it was recorded")

    def next_result(self) -> Record:
        while self._next_op() != "result":  # a logits processor gave these in mid-step
            self._play_command()
        record = self._take()
        self._next_time = record["time"]
        return record

    # As a drafter and each policy

    def propose(self, contexts: Sequence[DraftContext]) -> list[list[int]]:
        drafts = self._records[self._cursor]["drafts"] if self._next_op() == "commit" else {}
        return [drafts.get(str(i), []) for i in range(len(contexts))]

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Iterable[RequestView]:
        record = self._answers(requests[0].replica)
        order, *self._victims = record["choices"]
        self._grants, self._drops = iter(record.get("grants", ())), iter(record.get("drops", ()))
        # A trace names those that the planner looked at, and an older one names them all.
        rest = dict(zip(map(view_key, requests), requests, strict=True))
        first = [rest.pop(key) for key in map(tuple, order) if key in rest]
        return [*first, *rest.values()]

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        (key,) = self._victims.pop(0)
        return next(view for view in running if list(view_key(view)) == key)

    def grant(self, request: RequestView, state: EngineState, wanted: int) -> int:
        return next(self._grants, wanted)

    def _preempt(
        self, waiting: RequestView, running: Sequence[RequestView], state: EngineState
    ) -> list[RequestView]:
        keys = self._victims.pop(0)
        return [view for view in running if list(view_key(view)) in keys]

    def rank(self, block: BlockView) -> float:
        record = self._answers(block.replica)
        if record is not self._ranks[0]:
            self._ranks = record, dict(record["block_ranks"])
        return self._ranks[1][block.id]

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        return self._records[self._cursor - 1].get("replica", 0)

    def _answers(self, replica: int) -> Record:
        if (record := self._plan_of(replica)) is None:
            raise TraceError("the trace does not say what the user's policy would choose here")
        return record


class _DroppingPlayer(_Player):
    """This is a class apart, because an engine works differently if its policy has `drop_blocks`."""

    def drop_blocks(self, request: RequestView, state: EngineState) -> list[int]:
        return next(self._drops)


class _RecordedExecutor(NoEntries, Executor[Batch]):
    def __init__(self, player: _Player, replica: int, header: Record) -> None:
        self._player, self._replica, self._header = player, replica, header
        self._lost = False

    def encode(self, pixels: Pixels) -> Features:
        return self._unknown(1, pixels.shape[1])

    def _unknown(self, *shape: int) -> np.ndarray:
        return np.broadcast_to(np.float32("nan"), (*shape, self._header["shape"]["hidden_size"]))

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> Batch:
        self._player.require_result(self._replica)
        return batch

    def collect(self, batch: Batch) -> SamplerOutput:
        record = self._player.next_result()
        finite = np.ones(len(record["token_ids"]), bool)
        finite[record["corrupt"]] = False
        scores = None
        if record["ranks"]:
            logprobs = np.array([list(map(float, row)) for row in record["logprobs"]], np.float32)
            scored_ids = np.array(record["scored_ids"], np.int32)
            scores = Scores(scored_ids, logprobs, np.array(record["ranks"], np.int32))
        errors = {int(logits_row): text for logits_row, text in record["errors"].items()}
        tokens = np.array(record["token_ids"], np.int32)
        captured = dict.fromkeys(batch.interventions.captures, self._unknown(len(batch.token_ids)))
        words = -(-self._header["vocabulary"]["size"] // 32)
        notes = np.full(len(tokens), np.nan, np.float32), np.broadcast_to(np.uint32(0), (len(tokens), words))
        return SamplerOutput(batch.logits_indices, tokens, finite, scores, errors, captured, *notes)

    def pool_lost(self) -> bool:
        return self._lost

    def reset_pool(self) -> None:
        self._lost = False

    def release_pool(self) -> None:
        self._lost = True


class _RecordedSiteTracer:
    """The sites that the trace names. An edit is a function that gives its recorded key."""

    def __init__(self, records: Sequence[Record]) -> None:
        named = [record["hooks"] for record in records if "hooks" in record]
        sites = [site for hooks in named for key in ("captured", "routed", "edits") for site in hooks[key]]
        self.sites: dict[str, tuple[int, ...]] = dict.fromkeys(sites, ())

    def edit(self, site: str, function: Callable) -> TracedFunction:
        return TracedFunction(function())

    def transform(self, function: Callable) -> TracedFunction:
        return TracedFunction(function())


def _params(record: Record) -> SamplingParams:
    """Rebuild parameters without processors and grammars, whose effects are in the recorded results."""
    fields = {name: value for name, value in record["params"].items() if name not in _ONLY_IN_RESULTS}
    if record.get("needs_host") and "record_choices" not in fields:  # which needs the host by itself
        # It is never called, and holds the request to a token a step.
        fields["logits_processors"] = [lambda token_ids, logits: logits]
    if hooks := record.get("hooks"):
        fields["capture"] = hooks["captured"]
        fields["edit"] = {site: partial(bytes.fromhex, key) for site, key in hooks["edits"].items()} or None
    if "logit_bias" in fields:
        fields["logit_bias"] = {int(token): float(bias) for token, bias in fields["logit_bias"].items()}
    if method := fields.get("kv_compression"):  # it is never asked, so any method will do
        fields["kv_compression"] = KeyNorm(**{name: method[name] for name in ("budget", "start", "every")})
    if "steering" in fields:
        fields["steering"] = {int(layer): vector for layer, vector in fields["steering"].items()}
    return SamplingParams(**fields)
