"""Turns a plan's rows into what the executor is given: a `Batch` and its `SamplingMetadata`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from tpullm.batch.executor import Executor
from tpullm.batch.inputs import NO_ADAPTER, Batch, Insert
from tpullm.batch.interventions import ActivationEdit, Interventions
from tpullm.batch.media import Features, Span
from tpullm.batch.plan import Row
from tpullm.batch.results import check_features
from tpullm.batch.sampling import (
    GREEDY,
    NUM_STOP_IDS,
    LogitAdjustments,
    Loop,
    Penalties,
    ProcessorCall,
    RowSettings,
    SamplingMetadata,
    TokenMask,
)
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec, Sample
from tpullm.sched.rules import Rules


class _PlacedRow(NamedTuple):
    row: Row
    spec: RequestSpec
    offset: int
    """The index of its first token in the batch."""

    @property
    def spans(self) -> Sequence[Span]:
        return self.spec.spans_in(self.row.start, self.row.end)

    def tokens(self, start: int, end: int) -> range:
        """Return the indices in the batch of its tokens between these positions."""
        shift = self.offset - self.row.start
        return range(max(start, self.row.start) + shift, min(end, self.row.end) + shift)


def batch_for(decision: Decision, block_size: int) -> Batch:
    rows, samples = decision.plan.rows, decision.samples
    batch = Batch.of(rows, block_size)
    if any(row.num_steps > 1 for row in rows):
        batch = replace(batch, loop=loop_for(rows, samples))
    if all(sample.request.spec.tokens_only for sample in samples):
        return batch
    specs = [sample.request.spec for sample in samples]
    placed = list(map(_PlacedRow, rows, specs, batch.groups[0].query_starts.tolist()))
    if (ahead := _ahead(placed, len(batch.token_ids))).any():
        batch = replace(batch, groups=tuple(replace(ragged, ahead=ahead) for ragged in batch.groups))
    if any(spec.positions is not None for spec in specs):
        positions = [spec.rope_positions(row.start, row.end) for row, spec, _ in placed]
        batch = replace(batch, rope_positions=np.concatenate(positions, axis=1))
    adapters = list(dict.fromkeys(spec.adapter for spec in specs if spec.adapter))
    indices = [adapters.index(spec.adapter) if spec.adapter else NO_ADAPTER for spec in specs]
    return replace(
        batch,
        inserts=tuple(
            Insert(row.tokens(span.start, span.end), span.input.key, max(0, row.row.start - span.start))
            for row in placed
            for span in row.spans
        ),
        adapters=tuple(adapters),
        adapter_indices=np.array(indices, np.int32).repeat([row.num_tokens for row in rows]),
        interventions=_interventions(placed, samples),
    )


def _interventions(placed: Sequence[_PlacedRow], samples: Sequence[Sample]) -> Interventions:
    captures, edits = set[str](), []
    for (row, spec, offset), sample in zip(placed, samples, strict=True):
        if sample.captures.end < row.end:
            captures.update(sample.captures.sites)
        tokens = range(offset, offset + row.num_tokens)
        edits += [ActivationEdit(tokens, site, function) for site, function in spec.interventions.edits]
    depths = tuple(row.spec.interventions.depth for row in placed)
    return Interventions(tuple(sorted(captures)), tuple(edits), depths if any(depths) else ())


def _ahead(placed: Sequence[_PlacedRow], num_tokens: int) -> Int32[np.ndarray, "tokens"]:
    """Count the later tokens that each token sees, which are those of its bidirectional span."""
    ahead = np.zeros(num_tokens, np.int32)
    for row in placed:
        for span in row.spans:
            if span.bidirectional:
                tokens = row.tokens(span.start, span.end)
                ahead[tokens] = np.arange(len(tokens))[::-1]
    return ahead


def with_features(
    batch: Batch, decision: Decision, cached: Mapping[bytes, Features], executor: Executor, hidden_size: int
) -> Batch:
    """Run the plan's encoder work, and give the batch the features that it inserts."""
    if not batch.inserts:
        return batch
    encoded = {}
    for job in decision.plan.encodes:
        features = executor.encode(job.data) if job.is_picture else job.data[None]
        encoded[job.key] = check_features(features, job, hidden_size)
    keys = [insert.key for insert in batch.inserts]
    return replace(batch, features={key: encoded[key] if key in encoded else cached[key] for key in keys})


_COLDEST = 1e-20  # any colder is greedy, and would not survive float32


def sampling_metadata(rows: Sequence[Row], samples: Sequence[Sample], vocab_size: int) -> SamplingMetadata:
    """Describe a step's logits rows. Each scores a prompt token, samples a token or checks a draft."""
    settings: list[RowSettings] = []
    logprob_counts: list[int | None] = []
    adjustments, wants_entropies, wants_permitted = LogitAdjustments(), False, False
    for row, sample in zip(rows, samples, strict=True):
        rules, params, end = sample.rules, sample.rules.params, row.end
        is_decode = row.num_logits == 1 and end == sample.num_tokens
        if is_decode and rules.logits_unadjusted and rules.needs_only_ids:  # most rows need nothing more
            settings.append(row_settings(sample, len(sample.output_ids), vocab_size))
            continue
        num_chosen = 1 + row.num_drafts if end >= sample.num_tokens else 0
        if known_tokens := sample.tokens(end - row.num_logits + 1, end - num_chosen + 1):
            settings += [RowSettings(known_token=token_id) for token_id in known_tokens]
            logprob_counts.append(params.prompt_logprobs)
        if num_chosen and not rules.max_tokens:
            settings.append(RowSettings(known_token=0))  # nothing is sampled, so any token will do
        elif num_chosen:
            if not rules.logits_unadjusted:
                drafts = row.token_ids[row.num_tokens - row.num_drafts :]
                _add_adjustments(adjustments, len(settings), sample, drafts, vocab_size)
            for ahead in range(num_chosen):
                settings.append(row_settings(sample, len(sample.output_ids) + ahead, vocab_size))
            logprob_counts.append(params.logprobs)
            wants_entropies |= params.entropy
            wants_permitted |= params.record_choices
    return SamplingMetadata.of(
        settings,
        adjustments=adjustments,
        num_logprobs=max((count for count in logprob_counts if count is not None), default=None),
        wants_entropies=wants_entropies,
        wants_permitted=wants_permitted,
    )


def row_settings(sample: Sample, output_position: int, vocab_size: int) -> RowSettings:
    params = sample.rules.params
    if params.temperature < _COLDEST:
        return RowSettings(counter=output_position) if params.logits_transform else GREEDY
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    first, second = sample.seed
    return RowSettings(params.temperature, params.top_p, params.min_p, top_k, first, second, output_position)


def loop_for(rows: Sequence[Row], samples: Sequence[Sample]) -> Loop:
    """Describe the rows that take several tokens in this step, so that they can go on without the host."""
    steps = np.array([row.num_steps for row in rows], np.int32)
    order = np.argsort(-steps, kind="stable")[: (steps > 1).sum()]
    last_logits_rows = np.cumsum([row.num_logits for row in rows], dtype=np.int32) - 1
    stop_ids = np.frombuffer(b"".join([samples[i].rules.packed_stop_ids for i in order.tolist()]), np.int32)
    return Loop(last_logits_rows[order], steps[order], stop_ids.reshape(-1, NUM_STOP_IDS))


def _add_adjustments(
    adjustments: LogitAdjustments, first_row: int, sample: Sample, drafts: tuple[int, ...], vocab_size: int
) -> None:
    """Set up each of a sample's logits rows as if the drafts before it had been committed."""
    rules, params = sample.rules, sample.rules.params
    for ahead, grammar_mask in enumerate(_grammar_masks(sample, drafts)):
        logits_row = first_row + ahead
        output = sample.output_ids + list(drafts[:ahead]) if ahead else sample.output_ids
        if (mask := _mask(rules, output, grammar_mask, vocab_size)) is not None:
            adjustments.masks[logits_row] = mask
        if params.logit_bias:
            adjustments.biases[logits_row] = params.logit_bias
        if params.logits_processors:
            adjustments.processors[logits_row] = ProcessorCall(tuple(output), params.logits_processors)
        if rules.penalized:
            adjustments.penalties[logits_row] = _penalties(sample, output)
        if transform := sample.request.spec.interventions.transform:
            adjustments.transforms[logits_row] = transform


def _grammar_masks(sample: Sample, drafts: tuple[int, ...]) -> Sequence[TokenMask | None]:
    """Return a mask for the next token and for the one after each draft. The drafts are all legal."""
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


def _mask(rules: Rules, output: list[int], mask: TokenMask | None, vocab_size: int) -> TokenMask | None:
    """Narrow a grammar's mask by `allowed_token_ids`, `bad_words` and `min_tokens`. None permits all."""
    if rules.params.allowed_token_ids:
        mask = _intersection(mask, _mask_of(rules.params.allowed_token_ids, vocab_size))
    banned = [last for *start, last in rules.bad_sequences if not start or output[-len(start) :] == start]
    if banned:
        mask = _intersection(mask, ~_mask_of(banned, vocab_size))
    if len(output) < rules.params.min_tokens:
        unending = _intersection(mask, ~_mask_of(rules.ending_ids, vocab_size))
        if unending.any():  # min_tokens gives way rather than leave nothing to choose
            mask = unending
    return mask


def _intersection(mask: TokenMask | None, other: TokenMask) -> TokenMask:
    return other if mask is None else mask & other


def _mask_of(token_ids: Sequence[int], vocab_size: int) -> TokenMask:
    flags = np.zeros(-(-vocab_size // 32) * 32, bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view("<u4")


def _penalties(sample: Sample, output: list[int]) -> Penalties:
    seen, output_counts = np.unique(np.array(output, np.int32), return_counts=True)
    if sample.rules.params.repetition_penalty != 1:
        only_in_prompt = np.setdiff1d(sample.request.spec.distinct_prompt_ids, seen, assume_unique=True)
        seen = np.append(seen, only_in_prompt)
        output_counts = np.append(output_counts, np.zeros(len(only_in_prompt), int))
    return Penalties(*sample.rules.penalties, seen, output_counts)
