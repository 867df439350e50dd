"""The toy's sampler and decode loop, in plain NumPy. Tests also judge the device's sampler by it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Integer, UInt64

from tpullm.batch.inputs import Batch
from tpullm.batch.loop import later_pass, selection_at, with_loop
from tpullm.batch.sampling import NO_TOKEN, LogitAdjustments, Loop, SamplerOutput, SamplingMetadata, Scores
from tpullm.config import ModelVocabulary

Digests = UInt64[np.ndarray, "logits_rows"]


class ToySampler:
    def __init__(self, vocabulary: ModelVocabulary, processed_logprobs: bool) -> None:
        self._vocabulary, self._processed_logprobs = vocabulary, processed_logprobs
        self._token_keys = scramble(np.arange(vocabulary.size) + 2**40)

    def sample(
        self, forward: Callable[[Batch], Digests], batch: Batch, sampling: SamplingMetadata, digests: Digests
    ) -> SamplerOutput:
        first = self._select_draws(batch, digests, sampling)
        return self._go_on(forward, batch, batch.loop, first) if batch.loop else first

    def _go_on(self, forward: Callable, batch: Batch, loop: Loop, first: SamplerOutput) -> SamplerOutput:
        """A single step after another. A row that meets a stop id repeats it, so a wrong one shows."""
        shape = (len(loop.rows), loop.num_steps[0])
        spread = np.broadcast_to(loop.draws[:, None], shape)
        tokens, scores = first.token_ids[spread], first.scores
        columns = [scores.token_ids[spread], scores.logprobs[spread], scores.ranks[spread]] if scores else []
        counts = np.zeros((shape[0], self._vocabulary.size), np.float32)
        if loop.seen:
            counts[loop.seen.draws, loop.seen.token_ids] = loop.seen.shift
        for step in range(1, shape[1]):
            later = later_pass(batch, loop, step)
            rows = np.arange(len(later.token_ids))
            latest = tokens[rows, step - 1]
            counts[rows, latest] += 1
            sampling = selection_at(loop.sampling, rows)
            sampling = replace(
                sampling,
                counters=sampling.counters + step,
                penalties=_penalties(counts[rows], loop.penalties),
            )
            new = self._select_draws(
                later, forward(replace(later, token_ids=np.maximum(latest, 0))), sampling
            )
            going = (latest[:, None] != loop.stop_ids[rows]).all(axis=1)
            news = [new.scores.token_ids, new.scores.logprobs, new.scores.ranks] if new.scores else []
            for column, values in zip([tokens, *columns], [new.token_ids, *news], strict=True):
                column[rows, step] = column[rows, step - 1]
                column[rows[going], step] = values[going]
        return with_loop(batch, first, tokens, np.ones(shape, bool), Scores(*columns) if scores else None)

    def _select_draws(self, batch: Batch, digests: Digests, sampling: SamplingMetadata) -> SamplerOutput:
        raw = (6 * uniform(digests[:, None] ^ self._token_keys)).astype(np.float32)
        logits, errors = adjusted_logits(raw, sampling)
        logits[:, self._vocabulary.num_tokens :] = -np.inf
        possible = (logits > -np.inf).any(axis=1)
        logits[~possible] = 0
        adjusted = logits
        keys = sampling.seeds.astype(np.uint64)
        keys = scramble(scramble(scramble(keys[:, 0]) + keys[:, 1]) + sampling.counters.astype(np.uint64))
        if self._processed_logprobs:
            with np.errstate(divide="ignore"):
                sampled = np.log(token_probabilities(logits, sampling)).astype(np.float32)
            raw = np.where(sampling.given[:, None] == NO_TOKEN, sampled, raw)
        if sampling.temperature.any():
            races = -np.log(uniform(keys[:, None] ^ self._token_keys))
            logits = np.where(
                sampling.temperature[:, None] > 0, token_probabilities(logits, sampling) / races, logits
            )
        tokens = np.where(possible, logits.argmax(axis=1), NO_TOKEN).astype(np.int32)
        scored = np.where(sampling.given == NO_TOKEN, tokens, sampling.given)
        scores = None if sampling.num_logprobs is None else _scores(raw, scored, sampling.num_logprobs)
        sampler_output = SamplerOutput(
            batch.logits_indices, tokens, np.ones(len(tokens), bool), scores, errors
        )
        if not (sampling.wants_entropies or sampling.wants_permitted):
            return sampler_output
        odds = np.exp(raw - raw.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        entropies = -(odds * np.log(np.where(odds > 0, odds, 1))).sum(axis=1, dtype=np.float32)
        flags = np.pad(token_probabilities(adjusted, sampling) > 0, ((0, 0), (0, -raw.shape[1] % 32)))
        return replace(
            sampler_output, entropies=entropies, permitted=np.packbits(flags, 1, "little").view("<u4")
        )


def adjusted_logits(
    raw: Float32[np.ndarray, "draws vocab"], sampling: SamplingMetadata
) -> tuple[Float32[np.ndarray, "draws vocab"], dict[int, str]]:
    """After masks, bias, processors and penalties; and the draws whose processors failed."""
    logits, errors = raw.copy(), {}
    if masks := sampling.masks:
        allowed = np.unpackbits(masks.bits.view(np.uint8), axis=1, count=raw.shape[1], bitorder="little")
        logits[masks.draws] = np.where(allowed, logits[masks.draws], -np.inf)
    _edit(logits, sampling.bias)
    for job in sampling.processing:
        result = job.run(logits[job.draw])
        if isinstance(result, str):
            errors[job.draw] = result
        else:
            logits[job.draw] = result
    _edit(logits, sampling.penalties)
    return logits, errors


def token_probabilities(
    logits: Float[np.ndarray, "draws vocab"], sampling: SamplingMetadata
) -> Float[np.ndarray, "draws vocab"]:
    """What a draw above temperature 0 samples from, worked out the plain way, by sorting."""
    temperature = np.where(sampling.temperature > 0, sampling.temperature, 1).astype(float)[:, None]
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1).astype(float)
    mass = np.exp((ranked - ranked[:, :1]) / temperature)
    mass *= mass >= sampling.min_p[:, None]
    mass *= _down_to(
        ranked, (np.arange(logits.shape[1]) < sampling.top_k[:, None]) | (sampling.top_k == 0)[:, None]
    )
    before = np.cumsum(mass, axis=1) - mass
    mass *= _down_to(
        ranked, (before <= 0) | (before < sampling.top_p[:, None] * mass.sum(axis=1, keepdims=True))
    )
    return np.take_along_axis(mass / mass.sum(axis=1, keepdims=True), np.argsort(order, axis=1), axis=1)


def _down_to(
    ranked: Float[np.ndarray, "draws vocab"], kept: Bool[np.ndarray, "draws vocab"]
) -> Bool[np.ndarray, "draws vocab"]:
    """`kept`, and whatever ties with the last of them."""
    return ranked >= np.where(kept, ranked, np.inf).min(axis=1, keepdims=True)


def _edit(logits: Float32[np.ndarray, "draws vocab"], edits: LogitAdjustments | None) -> None:
    if edits:
        old = logits[edits.draws, edits.token_ids]
        logits[edits.draws, edits.token_ids] = (
            np.where(old > 0, old / edits.penalty, old * edits.penalty) + edits.shift
        )


def _penalties(
    seen: Float32[np.ndarray, "draws vocab"], penalties: Float32[np.ndarray, "looped 3"]
) -> LogitAdjustments:
    draws, token_ids = np.array(np.nonzero(seen), np.int32)
    (repetition, frequency, presence), counts = penalties[draws].T, np.floor(seen[draws, token_ids])
    return LogitAdjustments(
        draws, token_ids, repetition, np.where(counts > 0, -frequency * counts - presence, 0)
    )


def _scores(
    raw: Float32[np.ndarray, "draws vocab"], token_ids: Int[np.ndarray, "draws"], count: int
) -> Scores:
    ids = np.column_stack([token_ids, np.argsort(-raw, axis=1, kind="stable")[:, :count]]).astype(np.int32)
    logits = np.take_along_axis(raw, ids, axis=1)
    ranks = 1 + (raw > logits[:, :1]).sum(axis=1, dtype=np.int32)
    return Scores(ids, logits - np.log(np.exp(raw).sum(axis=1, keepdims=True)), ranks)


def scramble(x: Integer[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """SplitMix64's output function."""
    x = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def uniform(keys: UInt64[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return ((scramble(keys) >> np.uint64(12)) + 0.5) / 2**52
