"""Requests and their samples: the state that the engine owns."""

import hashlib
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float32, Int, Int32

from tpullm.adapters import Adapter
from tpullm.media import Span
from tpullm.outputs import (
    CompletionOutput,
    Finish,
    HiddenRows,
    Logprobs,
    RequestMetrics,
    RequestOutput,
    Versions,
)
from tpullm.params import SamplingParams
from tpullm.plan import Tables
from tpullm.sampling.rules import Progress, Rules


@dataclass(frozen=True)
class Order:
    """What a user asked for, checked against the engine and ready to run."""

    prompt: str | None
    prompt_token_ids: tuple[int, ...]
    cache_salt: str | None
    params: SamplingParams
    rules: Rules
    spans: tuple[Span, ...] = ()
    positions: Int32[np.ndarray, "3 prompt"] | None = field(default=None, compare=False)
    adapter: Adapter | None = None
    scored_from: int = 1

    @cached_property
    def tokens_only(self) -> bool:
        return not (self.spans or self.adapter or self.params.steering or self.params.hidden_states)

    @cached_property
    def steering(self) -> dict[int, Float32[np.ndarray, "hidden"]]:
        return {layer: np.array(vector, np.float32) for layer, vector in (self.params.steering or {}).items()}

    @cached_property
    def distinct_prompt_ids(self) -> Int[np.ndarray, "ids"]:
        """Given embeddings have no ids."""
        embedded = self.spans and not self.spans[0].input.is_picture
        return np.unique(np.array(() if embedded else self.prompt_token_ids, int))

    def spans_in(self, start: int, end: int) -> Sequence[Span]:
        """Those that have a position from `start` up to `end`."""
        if not self.spans or start >= end:
            return ()
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, key=lambda span: span.start)]

    def rope_positions(self, start: int, end: int) -> Int32[np.ndarray, "3 tokens"]:
        known = np.zeros((3, 0), np.int32) if self.positions is None else self.positions
        after = np.arange(max(start, known.shape[1]), end, dtype=np.int32) + self._rope_offset
        return np.concatenate([known[:, start:end], np.tile(after, (3, 1))], axis=1)

    @cached_property
    def _rope_offset(self) -> int:
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.positions.shape[1]


@dataclass(eq=False)
class Request:
    id: str
    order: Order
    arrival: int
    """How many requests the engine took before this one."""
    arrival_time: float
    seed: Hashable
    priority: int = 0
    metadata: object = None
    weight_version: int = 0
    """At its arrival."""

    samples: list["Sample"] = field(init=False)
    prompt_logprobs: list[Logprobs | None] | None = field(init=False)
    hidden_rows: list[HiddenRows] = field(default_factory=list)
    """Of its first sample, in order and without gaps."""
    num_cached_tokens: int = 0
    scheduled_ts: float | None = None
    first_token_ts: float | None = None
    last_token_ts: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    def __post_init__(self) -> None:
        params = self.order.params
        self.samples = [Sample(self, index) for index in range(params.n)]
        self.prompt_logprobs = None if params.prompt_logprobs is None else [None] * self.order.scored_from

    @property
    def finished(self) -> bool:
        # Asked every step, when the last sample usually settles it.
        return self.samples[-1].finish is not None and all(sample.finish for sample in self.samples)

    @property
    def finish_reason(self) -> str | None:
        """The gravest reason for which one of its samples ended."""
        reasons = {sample.finish.reason for sample in self.samples if sample.finish}
        return next((reason for reason in ("error", "abort", "length", "stop") if reason in reasons), None)

    def output(self) -> RequestOutput:
        scores = self.prompt_logprobs
        return RequestOutput(
            self.id,
            self.order.prompt,
            self.order.prompt_token_ids,
            None if scores is None else (scores, len(scores)),
            [sample.output() for sample in self.samples],
            self.finished,
            self.num_cached_tokens,
            RequestMetrics(
                self.arrival_time,
                self.scheduled_ts,
                self.first_token_ts,
                self.last_token_ts,
                self.num_preemptions,
                self.num_draft_tokens,
                self.num_accepted_tokens,
            ),
            (self.hidden_rows, len(self.hidden_rows)) if self.order.params.hidden_states else None,
        )


class Sample:
    """One of a request's `n` sequences.

    Its truth is `output_ids`, `logprobs` and `finish`, which only ever grow. The rest can be rebuilt
    from them, and is after an interrupt.
    """

    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.prompt_ids, self.rules = request.order.prompt_token_ids, request.order.rules
        digest = hashlib.sha256(repr((request.seed, index)).encode()).digest()
        self.seed = tuple(int.from_bytes(digest[i : i + 4], "little", signed=True) for i in (0, 4))

        self.output_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if request.order.params.logprobs is None else []
        self.finish: Finish | None = None
        self.versions: Versions = ((0, request.weight_version),)

        self.progress = Progress(self.rules)
        self.num_computed = 0
        """How many tokens have their KV in `tables`."""
        self.tables: Tables = ()
        """Empty unless it is running."""
        self.block_hashes: list[bytes] = []
        self.drafts: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"Sample({self.request.id!r}, {self.index})"

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def first_owed(self) -> int:
        """The first position whose logits are still needed. A request's first sample scores its prompt."""
        scores = self.request.prompt_logprobs
        if scores is not None and self.index == 0 and len(scores) < len(self.prompt_ids):
            return len(scores) - 1
        return len(self.prompt_ids) + len(self.output_ids) - 1

    @property
    def first_untapped(self) -> int:
        """The first position whose hidden states are still needed."""
        if self.index or not self.rules.params.hidden_states:
            return sys.maxsize
        return self.request.hidden_rows[-1].end if self.request.hidden_rows else 0

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        split = len(self.prompt_ids)
        if start >= split:
            return tuple(self.output_ids[start - split : end - split])
        return self.prompt_ids[start:end] + tuple(self.output_ids[: max(0, end - split)])

    def append(self, token_id: int, logprobs: Logprobs | None) -> None:
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(logprobs)
        self.output_ids.append(token_id)
        self.finish = self.progress.follow(token_id)

    def end(self, finish: Finish) -> None:
        """End for a reason that is not in the tokens: an abort or an error."""
        if self.finish is None:
            self.progress.flush()
            self.finish = finish

    def repair(self) -> None:
        """Make the rest agree with the truth, wherever `append` or `end` was interrupted."""
        if self.finish is not None:
            return
        if self.logprobs is not None:
            del self.logprobs[len(self.output_ids) :]
        self.progress = Progress(self.rules)
        for token_id in self.output_ids:
            self.finish = self.progress.follow(token_id)

    def output(self) -> CompletionOutput:
        pieces, ids = self.progress.pieces, self.output_ids
        return CompletionOutput(
            self.index, (pieces, len(pieces)), (ids, len(ids)), self.logprobs, self.finish, self.versions
        )
