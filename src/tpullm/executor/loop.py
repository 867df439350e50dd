"""The one loop that decodes several tokens on the device, with no visit to the host between them.

It serves `num_scheduler_steps`, a draft model's drafts and a draft head's. Where a token goes does not depend
on what it is, so the host lays out every pass beforehand. What a step's requests ask for is data, so there is
one program for each padded number of rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Bool, Float, Int, Int32

from tpullm.batch.inputs import Batch, later_pass, padded
from tpullm.batch.results import with_loop
from tpullm.batch.sampling import NO_TOKEN, Loop, SamplerOutput, SamplingMetadata, SamplingSettings, Scores
from tpullm.executor.device_inputs import DeviceInputs, InputPacker, Piece
from tpullm.executor.forward import FlatWeights, Forward, HiddenChunk
from tpullm.executor.paged import DeviceCaches
from tpullm.executor.programs import Packed, on_host
from tpullm.executor.sampler import (
    NOT_FINITE,
    Chunks,
    PendingTokens,
    Sampler,
    concatenated,
    output_counts,
    padded_settings,
    penalty_strengths,
    wanted_scores,
)
from tpullm.kernels.xla.sampling_ops import Logits, PenaltyStrengths, TokenIds, biased, penalized


class RowRules(NamedTuple):
    """How each row of a loop samples and when it ends, and whether any row needs each part of the sampler."""

    settings: SamplingSettings
    """Those of the row's first token."""
    strengths: PenaltyStrengths
    num_steps: Int32[Array | np.ndarray, "rows"]
    stop_ids: Int32[Array | np.ndarray, "rows stops"]
    any_biased: Int32[Array | np.ndarray, ""]
    any_penalized: Int32[Array | np.ndarray, ""]
    any_scored: Int32[Array | np.ndarray, ""]

    @classmethod
    def of(cls, loop: Loop, sampling: SamplingMetadata, width: int) -> "RowRules":
        adjustments = sampling.adjustments
        return cls(
            padded_settings(sampling, width),
            penalty_strengths(adjustments.penalties, width),
            padded(loop.num_steps, width),
            padded(loop.stop_ids, width),
            any_biased=np.array(bool(adjustments.masks or adjustments.biases), np.int32),
            any_penalized=np.array(bool(adjustments.penalties), np.int32),
            any_scored=np.array(sampling.num_logprobs is not None, np.int32),
        )


class RowState(NamedTuple):
    """What the loop carries from one step to the next."""

    token_ids: Int[Array, "steps rows"]
    """The tokens so far, and zeros from `step` on."""
    step: Int[Array, ""]
    caches: DeviceCaches
    """The KV pages and the recurrent states."""
    scores: Scores[Array] | None = None
    """A model's, for each step after the first."""
    features: Float[Array, "rows hidden"] | None = None
    """A draft head's guess of the hidden states that its next pass reads."""

    @classmethod
    def after(cls, first: TokenIds, max_steps: int, caches: DeviceCaches) -> "RowState":
        return cls(jnp.zeros((max_steps, len(first)), jnp.int32).at[0].set(first), jnp.int32(1), caches)

    @property
    def is_decoded(self) -> Bool[Array, "steps 1"]:
        return (jnp.arange(len(self.token_ids)) < self.step)[:, None]


NextTokens = Callable[[RowState, TokenIds, RowRules], tuple[TokenIds, RowState]]
"""Runs one pass on each row's latest token, and chooses the tokens that follow."""


def decode_loop(next_tokens: NextTokens, rules: RowRules, first: RowState) -> RowState:
    """Decode until every row has ended.

    A row that has met a stop id runs on in its own blocks and state, and the host cuts it. One that has had
    all its steps is in no later pass.
    """

    def is_unfinished(state: RowState) -> Bool[Array, ""]:
        token_ids = state.token_ids
        stops = (token_ids < 0) | (token_ids[..., None] == rules.stop_ids).any(axis=2)
        stopped = (stops & state.is_decoded).any(axis=0)
        return (~stopped & (state.step < rules.num_steps)).any()

    def one_step(state: RowState) -> RowState:
        latest = jnp.maximum(state.token_ids[state.step - 1], 0)
        settings = rules.settings._replace(counters=rules.settings.counters + state.step)
        token_ids, state = next_tokens(state, latest, rules._replace(settings=settings))
        return state._replace(token_ids=state.token_ids.at[state.step].set(token_ids), step=state.step + 1)

    return jax.lax.while_loop(is_unfinished, one_step, first)


def later_passes(
    packer: InputPacker, batch: Batch, loop: Loop, size: int, max_steps: int, adapter_slots: Sequence[int]
) -> Packed[DeviceInputs]:
    """Pack a pass of `size` tokens for each step after the first, with a row of words for each.

    A later pass has the first rows of the one before, with the same blocks, so one's `tables` serve all.
    """
    batches = [later_pass(batch, loop, step) for step in range(1, loop.num_steps.max(initial=2))]
    passes = [Packed.of(packer.inputs(Piece.whole(later, size), adapter_slots)) for later in batches]
    return replace(passes[0], words=padded(np.stack([one.words for one in passes]), max(1, max_steps - 1)))


# A model in the loop


class DenseAdjustments(NamedTuple):
    """A loop's adjustments, as they stand before its first token. One that no row asks for is never read."""

    bias: Logits
    """-inf where a mask rules a token out."""
    seen: Logits
    """Above 0 for the tokens that are penalized."""
    output_counts: Logits


class _LaunchedLoop(NamedTuple):
    num_rows: int
    state: RowState
    first_scores: Scores[Array] | None

    @property
    def results(self) -> tuple[Int[Array, "steps rows"], Scores[Array] | None, Scores[Array] | None]:
        return self.state.token_ids, self.first_scores, self.state.scores if self.first_scores else None

    def fetch(self) -> tuple[Int32[np.ndarray, "rows steps"], Scores[np.ndarray] | None]:
        token_ids, first, later = on_host(self.results)
        scores = jax.tree.map(lambda one, rest: np.concatenate([one[None], rest]), first, later)
        return jax.tree.map(lambda array: array[:, : self.num_rows].swapaxes(0, 1), (token_ids, scores))


class DecodeLoop:
    """Runs a model and its sampler in the loop, for `num_scheduler_steps` and for a draft model's drafts."""

    def __init__(
        self, forward: Forward, sampler: Sampler, token_sizes: Sequence[int], max_steps: int
    ) -> None:
        self._forward, self._sampler = forward, sampler
        self._token_sizes, self._max_steps = token_sizes, max_steps
        self._max_rows = min(sampler.sizes[-1], token_sizes[-1])
        """More are run as several loops, which bounds the memory of their logits."""
        self._gather = forward.compiler.jit(_gather)
        self.program = forward.compiler.jit(self._decode, donate=(1,))

    def launch(
        self, weights: FlatWeights, caches: DeviceCaches, pending: PendingTokens, adapter_slots: Sequence[int]
    ) -> tuple["PendingLoop", DeviceCaches]:
        """Queue the loop of a batch whose own pass has been queued."""
        batch, launched = pending.batch, []
        assert batch.loop
        for start in range(0, len(batch.loop.num_steps), self._max_rows):
            loop = batch.loop[start : start + self._max_rows]
            sampling = pending.sampling.take(loop.logits_rows.tolist())
            _, width = self.sizes(len(sampling))
            raw, greedy = self._sampler.lm_head[width](weights.ends, self._hidden_at(pending.chunks, loop))
            first = self._sampler.choose(raw, greedy, sampling, {})
            passes, rules = self.inputs(batch, loop, sampling, adapter_slots)
            passes, dense = self._forward.compiler.with_tables(passes), self._dense(raw, sampling)
            state = self.program(weights, caches, first.token_ids, dense, passes, rules)
            caches = state.caches
            launched.append(_LaunchedLoop(len(sampling), state._replace(caches=[]), first.scores))
        return PendingLoop(pending, launched), caches

    def inputs(
        self, batch: Batch, loop: Loop, sampling: SamplingMetadata, adapter_slots: Sequence[int]
    ) -> tuple[Packed, Packed]:
        """Return the last two arguments of `program`: the later passes, and what holds for all of them."""
        size, width = self.sizes(len(sampling))
        passes = later_passes(self._forward.packer, batch, loop, size, self._max_steps, adapter_slots)
        return passes, Packed.of(RowRules.of(loop, sampling, width))

    def sizes(self, num_rows: int) -> tuple[int, int]:
        """Return the padded numbers of tokens and of logits rows. The first decides the second."""
        size = next(size for size in self._token_sizes if size >= num_rows)
        return size, next(width for width in self._sampler.sizes if width >= min(size, self._max_rows))

    def warmup(
        self, weights: FlatWeights, caches: DeviceCaches, idle: Batch, chunk: HiddenChunk, num_rows: int
    ) -> DeviceCaches:
        """Compile what a loop of `num_rows` rows can need. `idle` has no rows, so no pass is run."""
        sampling = self._sampler.with_every_adjustment(num_rows)
        batch = replace(idle, loop=Loop.without_stops([1] * num_rows))
        pending = PendingTokens(self._sampler, weights.ends, [(chunk, num_rows)], batch, sampling)
        _, caches = self.launch(weights, caches, pending, ())
        return jax.block_until_ready(caches)

    def row_counts(self, most: int) -> list[int]:
        """List a number of rows for each program that up to `most` rows can need."""
        most = min(most, self._max_rows)
        return [*(size for size in self._token_sizes if size < most), most]

    def _hidden_at(self, chunks: Chunks, loop: Loop) -> HiddenChunk:
        """Gather the hidden states of the loop's rows into one chunk."""
        gathered, start, num_rows = chunks[0][0], 0, np.array(len(loop.logits_rows), np.int32)
        for chunk, count in chunks:
            rows = loop.logits_rows - start
            if (is_here := (rows >= 0) & (rows < count)).any():
                sources = padded(np.where(is_here, rows, -1), len(chunk.hidden), fill=-1)
                gathered = self._gather(gathered, chunk, Packed.of((sources, num_rows)))
            start += count
        return gathered

    def _dense(self, raw: Logits, sampling: SamplingMetadata) -> DenseAdjustments:
        # `raw` stands in for what is not asked for, since it has the shape and costs no memory.
        dense, adjustments = DenseAdjustments(raw, raw, raw), sampling.adjustments
        if adjustments.masks or adjustments.biases:
            dense = dense._replace(bias=self._sampler.masked_and_biased(jnp.zeros_like(raw), adjustments))
        if adjustments.penalties:
            zeros, counts = jnp.zeros_like(raw), output_counts(adjustments.penalties)
            seen = self._sampler.added(zeros, counts._replace(values=np.ones_like(counts.values)))
            dense = dense._replace(seen=seen, output_counts=self._sampler.added(zeros, counts))
        return dense

    # In the program

    def _decode(
        self,
        weights: FlatWeights,
        caches: DeviceCaches,
        first: TokenIds,
        dense: DenseAdjustments,
        passes: Packed,
        packed_rules: Packed,
    ) -> RowState:
        def next_tokens(state: RowState, latest: TokenIds, rules: RowRules) -> tuple[TokenIds, RowState]:
            inputs = passes.at(state.step - 1).unpack()
            token_ids = inputs.token_ids.at[: len(latest)].set(latest[: len(inputs.token_ids)])
            output = self._forward.traced(weights, state.caches, inputs._replace(token_ids=token_ids))
            raw, greedy = _inlined(self._sampler.lm_head[len(first)])(weights.ends, output.chunks[0])
            # Two whole branches, since a `cond` around the adjustments alone would copy untouched logits.
            chosen, scores = jax.lax.cond(
                rules.any_biased | rules.any_penalized,
                lambda: self._choose(raw, _adjusted(raw, dense, state, rules), greedy, rules),
                lambda: self._choose(raw, raw, greedy, rules),
            )
            scores = jax.tree.map(lambda old, new: old.at[state.step - 1].set(new), state.scores, scores)
            return chosen, state._replace(caches=output.caches, scores=scores)

        state = RowState.after(first, self._max_steps, caches)
        scores = self._blank_scores(self._max_steps - 1, len(first))
        return decode_loop(next_tokens, packed_rules.unpack(), state._replace(scores=scores))

    def _choose(
        self, raw: Logits, logits: Logits, greedy: TokenIds, rules: RowRules
    ) -> tuple[TokenIds, Scores]:
        """Do what `Sampler.choose` does after the adjustments, with its branches taken on the device."""
        sampler, none_known = self._sampler, jnp.full(len(greedy), NO_TOKEN, jnp.int32)
        token_ids = jax.lax.cond(
            rules.settings.temperature.any(),
            lambda: _inlined(sampler.sample)(logits, greedy, rules.settings),
            lambda: greedy if logits is raw else _inlined(sampler.best)(logits, greedy),
        )

        def score() -> Scores[Array]:
            scored = raw
            if sampler.scores_as_sampled:
                scored = _inlined(sampler.truncated)(raw, logits, token_ids, none_known, rules.settings)
            return _inlined(sampler.score)(scored, token_ids, none_known)

        return token_ids, jax.lax.cond(rules.any_scored, score, lambda: self._blank_scores(len(greedy)))

    def _blank_scores(self, *shape: int) -> Scores[Array]:
        ids = jnp.zeros((*shape, 1 + self._sampler.num_top), jnp.int32)
        return Scores(ids, ids.astype(jnp.float32), jnp.zeros(shape, jnp.int32))


@dataclass
class PendingLoop:
    """The sampling of a step whose loop is underway on the device."""

    pending: PendingTokens
    launched: Sequence[_LaunchedLoop]

    def collect(self, corrupt: Mapping[int, str]) -> SamplerOutput:
        jax.copy_to_host_async([part.results for part in self.launched])
        token_ids, scores = concatenated([part.fetch() for part in self.launched])
        all_looped = len(token_ids) == len(self.pending.batch.logits_indices)
        others = None if all_looped else self.pending.collect(corrupt)
        finite, scores = token_ids != NOT_FINITE, wanted_scores(scores, self.pending.sampling)
        return with_loop(self.pending.batch, others, np.maximum(token_ids, NO_TOKEN), finite, scores)


def _inlined(program: Wrapped) -> Callable:
    """Return a program's function, to be traced as part of another."""
    return program.__wrapped__  # type: ignore[attr-defined]


def _gather(into: HiddenChunk, chunk: HiddenChunk, places: Packed) -> HiddenChunk:
    sources, num_rows = places.unpack()
    hidden = jnp.where(sources[:, None] >= 0, chunk.hidden[sources], into.hidden)
    slots = into.adapter_slots
    if slots is not None and chunk.adapter_slots is not None:
        slots = jnp.where(sources >= 0, chunk.adapter_slots[sources], slots)
    return HiddenChunk(hidden, slots, num_rows)


def _adjusted(raw: Logits, dense: DenseAdjustments, state: RowState, rules: RowRules) -> Logits:
    logits = jax.lax.cond(rules.any_biased, lambda: biased(raw, dense.bias), lambda: raw)

    def with_penalties() -> Logits:
        decoded, weight = (jnp.arange(len(raw)), jnp.maximum(state.token_ids, 0)), state.is_decoded
        seen, counts = (before.at[decoded].add(weight) for before in (dense.seen, dense.output_counts))
        strengths = jax.tree.map(lambda by_row: by_row[:, None], rules.strengths)
        return jnp.where(seen > 0, penalized(logits, counts, strengths), logits)

    return jax.lax.cond(rules.any_penalized, with_penalties, lambda: logits)
