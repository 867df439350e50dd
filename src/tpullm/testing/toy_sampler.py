"""The toy's sampler and decode loop, in plain NumPy. Tests also judge the device's sampler by it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Integer, UInt32, UInt64

from tpullm.batch.inputs import Batch
from tpullm.batch.loop import later_pass, with_loop
from tpullm.batch.sampling import (
    NO_TOKEN,
    LogitAdjustments,
    Loop,
    SamplerOutput,
    SamplingMetadata,
    SamplingSettings,
    Scores,
)
from tpullm.config import ModelVocabulary

Digests = UInt64[np.ndarray, "logits_rows"]
"""The toy's final hidden states."""
Logits = Float32[np.ndarray, "logits_rows vocab"]


class ToySampler:
    def __init__(self, vocabulary: ModelVocabulary, processed_logprobs: bool) -> None:
        self._vocabulary, self._processed_logprobs = vocabulary, processed_logprobs
        self._token_keys = scramble(np.arange(vocabulary.size) + 2**40)

    def sample(
        self, forward: Callable[[Batch], Digests], batch: Batch, sampling: SamplingMetadata, digests: Digests
    ) -> SamplerOutput:
        """Choose the tokens of a batch that has been run. `forward` runs the later passes of its loop."""
        first = self._choose(batch, digests, sampling)
        if batch.loop is None:
            return first
        loop = batch.loop
        results = [first.token_ids, *(first.scores or ())]
        by_step = [result[loop.logits_rows, None].repeat(loop.num_steps[0], axis=1) for result in results]
        token_ids, *scores = by_step
        for step in range(1, loop.num_steps[0]):
            later = later_pass(batch, loop, step)
            count = len(later.token_ids)
            latest = token_ids[:count, step - 1]
            digests = forward(replace(later, token_ids=np.maximum(latest, 0)))
            new = self._choose(later, digests, _after(sampling, loop, token_ids[:count, :step]))
            # A row that meets a stop id repeats it, so that a wrong stop id shows.
            going = np.flatnonzero((latest[:, None] != loop.stop_ids[:count]).all(axis=1))
            for steps, values in zip(by_step, [new.token_ids, *(new.scores or ())], strict=True):
                steps[:count, step] = steps[:count, step - 1]
                steps[going, step] = values[going]
        finite = np.ones(token_ids.shape, bool)
        return with_loop(batch, first, token_ids, finite, Scores(*scores) if scores else None)

    def _choose(self, batch: Batch, digests: Digests, sampling: SamplingMetadata) -> SamplerOutput:
        raw = (6 * uniform(digests[:, None] ^ self._token_keys)).astype(np.float32)
        logits, errors = _adjusted(raw, sampling.adjustments)
        logits[:, self._vocabulary.num_tokens :] = -np.inf
        possible = (logits > -np.inf).any(axis=1)
        logits[~possible] = 0
        settings, is_chosen = sampling.settings, sampling.known_tokens == NO_TOKEN
        token_ids = np.where(possible, self._drawn(logits, settings), NO_TOKEN).astype(np.int32)
        if self._processed_logprobs:
            with np.errstate(divide="ignore"):
                as_sampled = np.log(token_probabilities(logits, settings)).astype(np.float32)
            raw = np.where(is_chosen[:, None], as_sampled, raw)
        scored, num_top = np.where(is_chosen, token_ids, sampling.known_tokens), sampling.num_logprobs
        return SamplerOutput(
            batch.logits_indices,
            token_ids,
            finite=np.ones(len(token_ids), bool),
            scores=None if num_top is None else _scores(raw, scored, num_top),
            errors=errors,
            entropies=_entropies(raw) if sampling.wants_entropies else None,
            permitted=_permitted(logits, settings) if sampling.wants_permitted else None,
        )

    def _drawn(self, logits: Logits, settings: SamplingSettings) -> Int[np.ndarray, "logits_rows"]:
        if settings.temperature.any():
            seeds = settings.seeds.astype(np.uint64)
            keys = scramble(
                scramble(scramble(seeds[:, 0]) + seeds[:, 1]) + settings.counters.astype(np.uint64)
            )
            races = token_probabilities(logits, settings) / -np.log(uniform(keys[:, None] ^ self._token_keys))
            logits = np.where(settings.temperature[:, None] > 0, races, logits)
        return logits.argmax(axis=1)


def _after(
    sampling: SamplingMetadata, loop: Loop, decoded: Int[np.ndarray, "rows steps"]
) -> SamplingMetadata:
    """Return the metadata of the loop's first rows, once they have gained these tokens."""
    sampling = sampling.take(loop.logits_rows[: len(decoded)].tolist())
    penalties = sampling.adjustments.penalties
    for row, before in penalties.items():
        output = np.append(before.seen.repeat(before.output_counts), np.maximum(decoded[row], 0))
        seen = np.union1d(before.seen, output)
        penalties[row] = replace(before, seen=seen, output_counts=(seen[:, None] == output).sum(axis=1))
    counters = sampling.settings.counters + np.int32(decoded.shape[1])
    return replace(sampling, settings=sampling.settings._replace(counters=counters))


def _adjusted(raw: Logits, adjustments: LogitAdjustments) -> tuple[Logits, dict[int, str]]:
    """Apply masks, biases, processors and penalties. Also return the rows whose processors failed."""
    logits, errors = raw.copy(), {}
    for row, mask in adjustments.masks.items():
        logits[row, np.unpackbits(mask.view(np.uint8), count=raw.shape[1], bitorder="little") == 0] = -np.inf
    for row, bias in adjustments.biases.items():
        logits[row, list(bias)] += np.array(list(bias.values()), np.float32)
    for row, call in adjustments.processors.items():
        result = call.run(logits[row])
        if isinstance(result, str):
            errors[row] = result
        else:
            logits[row] = result
    for row, penalties in adjustments.penalties.items():
        old, counts = logits[row, penalties.seen], penalties.output_counts.astype(np.float32)
        shift = np.where(counts > 0, -penalties.frequency * counts - penalties.presence, 0)
        repetition = penalties.repetition
        logits[row, penalties.seen] = np.where(old > 0, old / repetition, old * repetition) + shift
    return logits, errors


def token_probabilities(
    logits: Float[np.ndarray, "logits_rows vocab"], settings: SamplingSettings
) -> Float[np.ndarray, "logits_rows vocab"]:
    """Work out what each row samples from above temperature 0, the plain way, by sorting."""
    temperature = np.where(settings.temperature > 0, settings.temperature, 1).astype(float)[:, None]
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1).astype(float)

    def with_ties(kept: Bool[np.ndarray, "logits_rows vocab"]) -> Bool[np.ndarray, "logits_rows vocab"]:
        return ranked >= np.where(kept, ranked, np.inf).min(axis=1, keepdims=True)

    mass, top_k = np.exp((ranked - ranked[:, :1]) / temperature), settings.top_k[:, None]
    mass *= mass >= settings.min_p[:, None]
    mass *= with_ties((np.arange(logits.shape[1]) < top_k) | (top_k == 0))
    before = np.cumsum(mass, axis=1) - mass
    mass *= with_ties((before <= 0) | (before < settings.top_p[:, None] * mass.sum(axis=1, keepdims=True)))
    return np.take_along_axis(mass / mass.sum(axis=1, keepdims=True), np.argsort(order, axis=1), axis=1)


def _entropies(logits: Logits) -> Float32[np.ndarray, "logits_rows"]:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return -(odds * np.log(np.where(odds > 0, odds, 1))).sum(axis=1, dtype=np.float32)


def _permitted(logits: Logits, settings: SamplingSettings) -> UInt32[np.ndarray, "logits_rows words"]:
    flags = np.pad(token_probabilities(logits, settings) > 0, ((0, 0), (0, -logits.shape[1] % 32)))
    return np.packbits(flags, 1, "little").view("<u4")


def _scores(raw: Logits, token_ids: Int[np.ndarray, "logits_rows"], count: int) -> Scores[np.ndarray]:
    ids = np.column_stack([token_ids, np.argsort(-raw, axis=1, kind="stable")[:, :count]]).astype(np.int32)
    logits = np.take_along_axis(raw, ids, axis=1)
    ranks = 1 + (raw > logits[:, :1]).sum(axis=1, dtype=np.int32)
    return Scores(ids, logits - np.log(np.exp(raw).sum(axis=1, keepdims=True)), ranks)


def scramble(x: Integer[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """Apply SplitMix64's output function."""
    x = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def uniform(keys: UInt64[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return ((scramble(keys) >> np.uint64(12)) + 0.5) / 2**52
