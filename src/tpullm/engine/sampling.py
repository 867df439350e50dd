"""Turns a plan's rows into the arrays that choose their tokens."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt32

from tpullm.batch.plan import Row
from tpullm.batch.sampling import (
    GREEDY,
    NO_TOKEN,
    LogitAdjustments,
    Masks,
    Processing,
    SamplingMetadata,
    Settings,
)
from tpullm.batch.sites import TracedFunction
from tpullm.sched.request import Sample
from tpullm.sched.rules import Rules

Bits = UInt32[np.ndarray, "words"]
_COLDEST = 1e-20  # any colder is greedy, and would not survive float32


class SamplingMetadataBuilder:
    """Holds no state: everything it builds comes from the rows that it is given."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def sampling(self, rows: Sequence[Row], samples: Sequence[Sample]) -> SamplingMetadata:
        settings: list[Settings] = []
        wanted: list[int] = []
        changes = _Changes(self._vocab_size)
        for row, sample in zip(rows, samples, strict=True):
            params, end = sample.rules.params, row.end
            is_decode = row.num_logits == 1 and end == sample.num_tokens
            if is_decode and sample.rules.plain and sample.rules.ids_suffice:
                settings.append(self.settings(sample, len(sample.output_ids)))
                continue
            samples_here = end >= sample.num_tokens
            num_chosen = 1 + row.num_drafts if samples_here else 0
            if row.num_logits > num_chosen:
                known = sample.tokens(end - row.num_logits + 1, end - num_chosen + 1)
                settings += [(*GREEDY[:-1], token_id) for token_id in known]
                if params.prompt_logprobs is not None:
                    wanted.append(params.prompt_logprobs)
            if samples_here and not sample.rules.max_tokens:
                settings.append((*GREEDY[:-1], 0))  # nothing is sampled, so any token will do
            elif samples_here:
                if not sample.rules.plain:
                    changes.add_row(len(settings), sample, row.token_ids[row.num_tokens - row.num_drafts :])
                for ahead in range(num_chosen):
                    settings.append(self.settings(sample, len(sample.output_ids) + ahead))
                if params.logprobs is not None:
                    wanted.append(params.logprobs)
        return changes.sampling(settings, max(wanted, default=None))

    def settings(self, sample: Sample, output_position: int) -> Settings:
        params = sample.rules.params
        if params.temperature < _COLDEST:
            return (*GREEDY[:-2], output_position, NO_TOKEN) if params.logits_transform else GREEDY
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        return (
            params.temperature,
            params.top_p,
            params.min_p,
            top_k,
            *sample.seed,
            output_position,
            NO_TOKEN,
        )


class _Changes:
    """Collects what the draws of one step do to their logits before the temperature."""

    def __init__(self, vocab_size: int) -> None:
        self._num_words = -(-vocab_size // 32)
        self._masks: dict[int, Bits] = {}
        self._bias: list[tuple[np.ndarray, ...]] = []
        self._processing: list[Processing] = []
        self._penalties: list[tuple[np.ndarray, ...]] = []
        self._transforms: dict[int, TracedFunction] = {}
        self._entropies = self._permitted = False

    def add_row(self, first_draw: int, sample: Sample, drafts: tuple[int, ...]) -> None:
        """Each draw is set up as if the drafts before it had been committed."""
        rules, params = sample.rules, sample.rules.params
        self._entropies |= params.entropy
        self._permitted |= params.record_choices
        for ahead, grammar_mask in enumerate(_grammar_masks(sample, drafts)):
            draw = first_draw + ahead
            output = sample.output_ids + list(drafts[:ahead]) if ahead else sample.output_ids
            if (mask := self._mask(rules, output, grammar_mask)) is not None:
                self._masks[draw] = mask
            if params.logit_bias:
                self._bias.append(
                    np.broadcast_arrays(draw, list(params.logit_bias), 1, list(params.logit_bias.values()))
                )
            if params.logits_processors:
                self._processing.append(Processing(draw, tuple(output), params.logits_processors))
            if rules.penalized:
                self._penalties.append(_penalties(draw, sample, output))
            if transform := sample.request.spec.hooks.transform:
                self._transforms[draw] = transform

    def sampling(self, settings: Sequence[Settings], num_logprobs: int | None) -> SamplingMetadata:
        masks = self._masks
        return SamplingMetadata.of(
            settings,
            num_logprobs=num_logprobs,
            masks=Masks(np.array(list(masks), np.int32), np.stack(list(masks.values()))) if masks else None,
            bias=joined_edits(self._bias),
            processing=tuple(self._processing),
            penalties=joined_edits(self._penalties),
            transforms=self._transforms,
            wants_entropies=self._entropies,
            wants_permitted=self._permitted,
        )

    def _mask(self, rules: Rules, output: list[int], mask: Bits | None) -> Bits | None:
        if rules.params.allowed_token_ids:
            allowed = self._bits(rules.params.allowed_token_ids)
            mask = allowed if mask is None else mask & allowed
        banned = [
            sequence[-1]
            for sequence in rules.bad_sequences
            if len(sequence) == 1 or tuple(output[1 - len(sequence) :]) == sequence[:-1]
        ]
        if banned:
            mask = self._without(mask, banned)
        if len(output) < rules.params.min_tokens:
            unending = self._without(mask, rules.ending_ids)
            if unending.any():  # min_tokens gives way rather than leave nothing to choose
                mask = unending
        return mask

    def _without(self, mask: Bits | None, token_ids: Sequence[int]) -> Bits:
        return ~self._bits(token_ids) if mask is None else mask & ~self._bits(token_ids)

    def _bits(self, token_ids: Sequence[int]) -> Bits:
        flags = np.zeros(self._num_words * 32, bool)
        flags[list(token_ids)] = True
        return np.packbits(flags, bitorder="little").view("<u4")


def _grammar_masks(sample: Sample, drafts: tuple[int, ...]) -> Sequence[Bits | None]:
    """A mask for each draw of a row. The matcher walks the drafts, which are all legal, and returns."""
    matcher = sample.progress.matcher
    if matcher is None:
        return [None] * (1 + len(drafts))
    masks = []
    for ahead in range(1 + len(drafts)):
        if ahead:
            matcher.advance(drafts[ahead - 1])
        mask = matcher.mask()
        for token_id in sample.rules.params.stop_token_ids or ():
            bit = np.uint32(1 << token_id % 32)
            mask[token_id // 32] = mask[token_id // 32] & ~bit | (bit if matcher.is_complete() else 0)
        masks.append(mask)
    if drafts:
        matcher.rollback(len(drafts))
    return masks


def token_counts(sample: Sample, output: list[int]) -> tuple[Int[np.ndarray, "ids"], Int[np.ndarray, "ids"]]:
    """The tokens to penalize, and how often each is in `output`. Repetition counts the prompt's too."""
    token_ids, counts = np.unique(np.array(output, np.int32), return_counts=True)
    if sample.rules.params.repetition_penalty == 1:
        return token_ids, counts
    others = np.setdiff1d(sample.request.spec.distinct_prompt_ids, token_ids, assume_unique=True)
    return np.append(token_ids, others), np.append(counts, np.zeros(len(others), int))


def _penalties(draw: int, sample: Sample, output: list[int]) -> tuple[np.ndarray, ...]:
    """In float32, as an executor's loop works them out."""
    repetition, frequency, presence = np.array(sample.rules.penalties, np.float32)
    token_ids, counts = token_counts(sample, output)
    shift = np.where(counts > 0, -frequency * counts.astype(np.float32) - presence, 0)
    return np.broadcast_arrays(draw, token_ids, repetition, shift)


def joined_edits(parts: list[tuple[np.ndarray, ...]]) -> LogitAdjustments | None:
    if not parts:
        return None
    kinds = (np.int32, np.int32, np.float32, np.float32)
    return LogitAdjustments(
        *(
            np.concatenate(column).astype(kind)
            for column, kind in zip(zip(*parts, strict=True), kinds, strict=True)
        )
    )
