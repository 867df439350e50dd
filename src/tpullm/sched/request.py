"""Requests and their samples: the state that the engine owns."""

import hashlib
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from tpullm import outputs
from tpullm.batch.inputs import Adapter
from tpullm.batch.interventions import TracedFunction
from tpullm.batch.media import Layout, Span
from tpullm.batch.plan import Row, StateSlots, Tables
from tpullm.params import SamplingParams
from tpullm.sched.points import CompressionPoints
from tpullm.sched.rules import Progress, Rules


class SiteEdit(NamedTuple):
    site: str
    function: TracedFunction


@dataclass(frozen=True)
class RequestInterventions:
    """A request's interventions, checked against the model."""

    captured: tuple[str, ...] = ()
    hidden_state_sites: tuple[str, ...] = ()
    """Only the first sample captures these."""
    routed: tuple[str, ...] = ()
    """The sites of the experts that tokens were routed to, for `record_choices`."""
    first: int = 0
    """The first position that is captured."""
    edits: tuple[SiteEdit, ...] = ()
    """Steering, and then the user's own."""
    transform: TracedFunction | None = None
    depth: int = 0
    """How many layers it needs, if it needs no logits."""

    @property
    def changes_kv(self) -> tuple[object, ...]:
        """Return what makes its KV unlike that of a plain request."""
        keys = [(site, function.key) for site, function in self.edits]
        return (*keys, self.depth) if keys or self.depth else ()


NO_REQUEST_INTERVENTIONS = RequestInterventions()


class Captures:
    """What one sample has captured. The first reads the prompt for all, so that they can share its KV."""

    def __init__(self, interventions: RequestInterventions, index: int, num_prompt_tokens: int) -> None:
        hidden_state_sites = () if index else interventions.hidden_state_sites
        sites = (*interventions.captured, *interventions.routed, *hidden_state_sites)
        self.sites = tuple(dict.fromkeys(sites))
        self.rows: list[outputs.CapturedRows] = []
        self.end = (num_prompt_tokens - 1 if index else interventions.first) if sites else sys.maxsize
        """The first position that is still to be captured."""

    def keep(self, values: Mapping[str, np.ndarray], start: int, end: int, offset: int) -> None:
        """Keep the values of a row that begins at `offset` in its batch. Repeating the call does no harm."""
        first = self.rows[-1].end if self.rows else self.end
        if first < end:
            tokens = slice(offset + first - start, offset + end - start)
            kept = {site: values[site][tokens].copy() for site in self.sites}
            self.rows.append(outputs.CapturedRows(first, end, kept))
        self.end = max(first, end)


class KVIdentity(NamedTuple):
    """All that decides the KV of a stretch of a sample's tokens. KV is shared only where this is equal.

    It holds no request, so a cached block keeps no picture or adapter alive.
    """

    salt: str | None
    adapter: bytes | None
    edit: tuple[object, ...]
    weights: list[tuple[int, int]]
    """From which position on the KV is of which version of the weights."""
    picture: list[tuple[int, bytes]]
    text: tuple[int, ...]
    prefix: bytes
    """The digest of the identity of the tokens before."""

    def digest(self) -> bytes:
        *settings, text, prefix = self
        return hashlib.sha256(ascii(settings).encode() + array("i", text).tobytes() + prefix).digest()


@dataclass(frozen=True)
class RequestSpec:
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
    interventions: RequestInterventions = NO_REQUEST_INTERVENTIONS
    first_token_text: str | None = None
    """The text of the prompt's first token, for displays. No prompt logprob spells it."""

    @cached_property
    def pictures(self) -> Layout | None:
        return Layout(self.prompt_token_ids, self.spans, self.positions) if self.spans else None

    @cached_property
    def compression_points(self) -> CompressionPoints | None:
        method = self.params.kv_compression
        return CompressionPoints.of(method, len(self.prompt_token_ids)) if method else None

    @cached_property
    def tokens_only(self) -> bool:
        return not (self.spans or self.adapter or self.interventions is not NO_REQUEST_INTERVENTIONS)

    @cached_property
    def needs_host(self) -> bool:
        """Whether the host has work to do between any two of its tokens."""
        params, rules = self.params, self.rules
        is_masked = rules.grammar or params.bad_words
        intervenes = self.interventions is not NO_REQUEST_INTERVENTIONS
        calls_user = params.logits_processors or params.kv_compression
        return bool(is_masked or calls_user or rules.wants_notes or intervenes)

    @property
    def adapter_version(self) -> int:
        return self.adapter.version if self.adapter else 0

    @cached_property
    def distinct_prompt_ids(self) -> Int[np.ndarray, "ids"]:
        """The ids in its prompt. Embeddings that were passed in have none."""
        embedded = self.spans[-1].end if self.spans and not self.spans[0].input.is_picture else 0
        return np.unique(np.array(self.prompt_token_ids[embedded:], int))

    def spans_in(self, start: int, end: int) -> Sequence[Span]:
        """Return the spans that have a position from `start` up to `end`."""
        if not self.spans or start >= end:
            return ()
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, key=lambda span: span.start)]

    def rope_positions(self, start: int, end: int) -> Int32[np.ndarray, "3 tokens"]:
        known = np.zeros((3, 0), np.int32) if self.positions is None else self.positions
        after = np.arange(max(start, known.shape[1]), end, dtype=np.int32) + self.rope_offset
        return np.concatenate([known[:, start:end], np.tile(after, (3, 1))], axis=1)

    @cached_property
    def rope_offset(self) -> int:
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.positions.shape[1]


@dataclass(eq=False)
class Request:
    id: str
    spec: RequestSpec
    arrival: int
    """How many requests the engine took before this one."""
    arrival_time: float
    seed: Hashable
    priority: int = 0
    metadata: object = None
    weight_version: int = 0
    """The version of the weights when it arrived."""
    forked_from: tuple[str, int] | None = None
    """A request's id and a sample's index."""
    replica: int = 0

    samples: list["Sample"] = field(init=False)
    prompt_logprobs: list[outputs.Logprobs | None] | None = field(init=False)
    num_cached_tokens: int = 0
    scheduled_ts: float | None = None
    first_token_ts: float | None = None
    last_token_ts: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    def __post_init__(self) -> None:
        params = self.spec.params
        self.samples = [Sample(self, index) for index in range(params.n)]
        self.prompt_logprobs = None if params.prompt_logprobs is None else [None] * self.spec.scored_from
        # A step touches few of many samples, so it must not pay for the rest.
        self.changed: set[int] = set()
        self._completions = [sample.output() for sample in self.samples]
        self._first_unfinished = 0
        self._num_shared_captures = 0

    @property
    def finished(self) -> bool:
        first = self._first_unfinished
        if self.samples and not self.samples[-1].finish:
            return False
        while first < len(self.samples) and self.samples[first].finish:
            first += 1
        self._first_unfinished = first
        return first == self.spec.params.n

    @property
    def finish_reason(self) -> str | None:
        """The gravest reason for which one of its samples ended."""
        reasons = {completion.finish_reason for completion in self._current()}
        return next((reason for reason in ("error", "abort", "length", "stop") if reason in reasons), None)

    def release(self) -> None:
        """Let go of the samples. They point back to it, which would keep its pictures until a collection."""
        if self.finished:
            self._current()
        self.changed, self.samples = set(), []

    def _current(self) -> list[outputs.CompletionOutput]:
        if 0 in self.changed and self.samples[0].captures.rows:
            self._share_captures()
        for index in self.changed:
            self._completions[index] = self.samples[index].output()
        self.changed.clear()
        return self._completions

    def _share_captures(self) -> None:
        """What the first sample captures of the prompt is news for the others, even if they have ended."""
        count = min(self.samples[0].captures.end, len(self.spec.prompt_token_ids))
        if count > self._num_shared_captures:
            self.changed.update(range(len(self.samples)))
            self._num_shared_captures = count

    def output(self) -> outputs.RequestOutput:
        scores = self.prompt_logprobs
        return outputs.RequestOutput(
            self.id,
            self.spec.prompt,
            self.spec.prompt_token_ids,
            None if scores is None else (scores, len(scores)),
            self._current().copy(),
            self.finished,
            self.num_cached_tokens,
            (
                self.arrival_time,
                self.scheduled_ts,
                self.first_token_ts,
                self.last_token_ts,
                self.num_preemptions,
                self.num_draft_tokens,
                self.num_accepted_tokens,
            ),
            self.spec.first_token_text,
            self.spec.pictures,
        )


class Sample:
    """One of a request's `n` sequences.

    Its truth is `output_ids`, `logprobs`, `notes`, `captures` and `finish`, which only ever grow. The rest
    can be rebuilt from them, and is after an interrupt.
    """

    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.prompt_ids, self.rules = request.spec.prompt_token_ids, request.spec.rules
        digest = hashlib.sha256(repr((request.seed, index)).encode()).digest()
        self.seed = tuple(int.from_bytes(digest[i : i + 4], "little", signed=True) for i in (0, 4))

        self.output_ids: list[int] = []
        self.logprobs: list[outputs.Logprobs] | None = None if request.spec.params.logprobs is None else []
        self.notes: list[outputs.TokenNote] = []
        self.captures = Captures(request.spec.interventions, index, len(self.prompt_ids))
        self.finish: outputs.Finish | None = None
        self.versions: outputs.Versions = ((0, request.weight_version + request.spec.adapter_version),)

        self.progress = Progress(self.rules)
        self.num_computed = 0
        """How many tokens have their KV in `tables`."""
        self.tables: Tables = ()
        """It has none unless it is running."""
        self.dropped: tuple[int, ...] = ()
        """The indices of the blocks that a policy or a compression has dropped from `tables`."""
        self.shares_kv = request.spec.params.kv_compression is None
        self.kept_from = None if self.shares_kv else 0
        """If its KV may be compressed, the first position whose slot holds an entry."""
        self.state: StateSlots | None = None
        self.num_hit_tokens = 0
        """Where it started, when it was last admitted."""
        self.prefix_branch_point = 0
        """Where its tokens parted from all that was cached, when it was last admitted."""
        self.block_hashes: list[bytes] = []
        self.kv_versions: outputs.Versions = ((0, request.weight_version),)
        """From which position on its KV is, or will be, of which version of the weights."""
        self.num_inherited = 0
        """How many of its tokens its parent had computed, if it is a fork that has yet to run."""
        self.drafts: tuple[int, ...] = ()
        self.preempted_others_at = 0
        """How many tokens it had when running samples last made way for it."""

    def __repr__(self) -> str:
        return f"Sample({self.request.id!r}, {self.index})"

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed. A request's first sample scores its prompt."""
        scores = self.request.prompt_logprobs
        if scores is not None and self.index == 0 and len(scores) < len(self.prompt_ids):
            return len(scores) - 1
        return len(self.prompt_ids) + len(self.output_ids) - 1

    def steps_alone(self, most: int) -> int:
        """Count the tokens that it can gain without the host, which changes its mask at min_tokens."""
        if self.request.spec.needs_host:
            return 1
        length, least = len(self.output_ids), self.rules.params.min_tokens
        return min(most, self.rules.max_tokens - length, least - length if length < least else most)

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        split = len(self.prompt_ids)
        if start >= split:
            return tuple(self.output_ids[start - split : end - split])
        return self.prompt_ids[start:end] + tuple(self.output_ids[: max(0, end - split)])

    def row(self, start: int, token_ids: tuple[int, ...] = ()) -> Row:
        """Make a row with what the sample holds in the caches."""
        return Row(
            self.request.id,
            self.index,
            start,
            token_ids,
            len(self.prompt_ids),
            self.tables,
            self.state,
            self.dropped,
            self.request.replica,
            self.kept_from,
        )

    def lose_kv(self) -> None:
        self.tables, self.dropped, self.state, self.drafts = (), (), None, ()
        self.num_computed = self.num_inherited = 0
        self.kept_from = None if self.shares_kv else 0

    def kv_identity(self, start: int, end: int, prefix: bytes = b"") -> KVIdentity:
        spec = self.request.spec
        return KVIdentity(
            spec.cache_salt,
            spec.adapter.key if spec.adapter else None,
            spec.interventions.changes_kv,
            [(first, version) for first, version in self.kv_versions if first < end],
            [(span.start, span.input.key) for span in spec.spans_in(start, end)],
            self.tokens(start, end),
            prefix,
        )

    def block_identity(self, index: int, block_size: int) -> KVIdentity:
        """Return the identity of a full block, and add its hash to the chain if it is the next."""
        prefix = self.block_hashes[index - 1] if index else b""
        identity = self.kv_identity(index * block_size, (index + 1) * block_size, prefix)
        if index == len(self.block_hashes):
            self.block_hashes.append(identity.digest())
        return identity

    def hash_chain(self, block_size: int) -> list[bytes]:
        """Return the hashes of its full blocks. They are the sample's, so no eviction breaks the chain."""
        for index in range(len(self.block_hashes), self.num_tokens // block_size):
            self.block_identity(index, block_size)
        return self.block_hashes

    def use_newest_weights(self, position: int, block_size: int) -> None:
        """Note that its KV from `position` on will be of the engine's weights, which renames those blocks."""
        newest = self.versions[-1][1] - self.request.spec.adapter_version
        versions = tuple(earlier for earlier in self.kv_versions if earlier[0] < position)
        if not versions or versions[-1][1] != newest:
            versions += ((position, newest),)
        if versions != self.kv_versions:
            del self.block_hashes[position // block_size :]
            self.kv_versions = versions

    def append(
        self, token_id: int, logprobs: outputs.Logprobs | None, note: outputs.TokenNote | None = None
    ) -> None:
        self.request.changed.add(self.index)
        if note:
            self.notes.append(note)
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(logprobs)
        self.output_ids.append(token_id)
        self.finish = self.progress.follow(token_id)

    def extend(self, token_ids: Sequence[int]) -> bool:
        """Append them all at once, if none of them can end it. Most decode steps are no more than this."""
        rules = self.rules
        has_room = len(self.output_ids) + len(token_ids) < rules.max_tokens
        if not (has_room and rules.stop_tokens.keys().isdisjoint(token_ids)):
            return False
        self.request.changed.add(self.index)
        self.output_ids += token_ids
        self.progress.pass_over(token_ids)
        return True

    def end(self, finish: outputs.Finish) -> None:
        """End for a reason that is not in the tokens: an abort or an error."""
        if self.finish is None:
            self.request.changed.add(self.index)
            self.progress.flush()
            self.finish = finish

    def repair(self) -> None:
        """Make the rest agree with the truth, wherever `append` or `end` was interrupted."""
        if self.finish is not None:
            return
        self.request.changed.add(self.index)
        del self.notes[len(self.output_ids) :]
        if self.logprobs is not None:
            del self.logprobs[len(self.output_ids) :]
        self.progress = Progress(self.rules)
        for token_id in self.output_ids:
            self.finish = self.progress.follow(token_id)

    def output(self) -> outputs.CompletionOutput:
        pieces, ids = self.progress.pieces, self.output_ids
        return outputs.CompletionOutput(
            self.index,
            (pieces, len(pieces)),
            (ids, len(ids)),
            self.logprobs,
            self.finish,
            self.versions,
            self.rules.reply,
            None if self.request.spec.interventions is NO_REQUEST_INTERVENTIONS else self._recorded(),
        )

    def _recorded(self) -> outputs.Recorded:
        interventions, rows = self.request.spec.interventions, self.captures.rows
        first_rows = self.request.samples[0].captures.rows if self.index else None
        hidden_state_sites = () if self.index else interventions.hidden_state_sites
        sites = interventions.captured, hidden_state_sites, interventions.routed
        return outputs.Recorded(*sites, len(self.prompt_ids), first_rows, (rows, len(rows)), self.notes)
