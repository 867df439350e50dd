"""The rules about a step's sampling metadata, and about rows that take several tokens in one step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.batch.sampling import NO_TOKEN, SamplingMetadata
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample
from tpullm.sched.scheduler import Scheduler


def sampling_breaches(
    rows: Sequence[Row], samples: Sequence[Sample], sampling: SamplingMetadata
) -> Iterator[Breach]:
    expected = [
        (row, sample, position)
        for row, sample in zip(rows, samples, strict=True)
        for position in range(row.end - row.num_logits + 1, row.end + 1)
    ]
    adjustments, count = sampling.adjustments, len(expected)
    adjusted = {*adjustments.masks, *adjustments.biases, *adjustments.processors, *adjustments.penalties}
    if {len(sampling), *map(len, sampling.settings)} != {count} or not adjusted <= set(range(count)):
        yield Breach("arrays_match_rows", f"the sampling metadata is not for the plan's {count} logits rows")
    for index, (row, sample, position) in enumerate(expected):
        for name, is_right in _sampling_checks(sampling, index, row, sample, position).items():
            if not is_right:
                yield Breach(
                    "arrays_match_rows", f"logits row {index} has the wrong {name}", [row.request_id]
                )


def _sampling_checks(
    sampling: SamplingMetadata, index: int, row: Row, sample: Sample, position: int
) -> dict[str, bool]:
    """Check the logits row that predicts the token at `position` of its sample."""
    settings, adjustments, params = sampling.settings, sampling.adjustments, sample.request.spec.params
    tokens = [*sample.prompt_ids, *sample.output_ids]
    chosen = position >= len(tokens) and params.max_tokens != 0
    must_mask = chosen and bool(sample.rules.grammar or params.allowed_token_ids)
    may_mask = must_mask or (chosen and bool(params.bad_words or params.min_tokens))
    temperature, key = (
        settings.temperature[index],
        (*settings.seeds[index].tolist(), settings.counters[index]),
    )
    penalties, counts = adjustments.penalties.get(index), None
    if penalties:
        counts = Counter(penalties.seen.repeat(penalties.output_counts).tolist())
    drafts = row.token_ids[len(tokens) - row.start : position - row.start]
    return {
        "known token": sampling.known_tokens[index] == (NO_TOKEN if chosen else [*tokens, 0][position]),
        "temperature": abs(temperature - chosen * params.temperature) <= 1e-6 * (1 + params.temperature),
        "random key": not temperature or key == (*sample.seed, position - len(sample.prompt_ids)),
        "mask": may_mask if index in adjustments.masks else not must_mask,
        "bias": (index in adjustments.biases) == bool(chosen and params.logit_bias),
        "processors": (index in adjustments.processors) == bool(chosen and params.logits_processors),
        "penalties": counts
        == (Counter([*sample.output_ids, *drafts]) if chosen and sample.rules.penalized else None),
        "transform": (index in adjustments.transforms) == bool(chosen and params.logits_transform),
    }


def loop_breaches(scheduler: Scheduler, decision: Decision, batch: Batch) -> Iterator[Breach]:
    rows, loop = decision.plan.rows, batch.loop
    looped = sorted((i for i, row in enumerate(rows) if row.num_steps != 1), key=lambda i: -rows[i].num_steps)
    ends = list(accumulate(row.num_logits for row in rows))
    listed = list(zip(loop.logits_rows.tolist(), loop.num_steps.tolist(), strict=True)) if loop else []
    if listed != [(ends[index] - 1, rows[index].num_steps) for index in looped]:
        yield Breach("arrays_match_rows", f"the batch's loop is not of rows {looped} and their steps")
    if loop is None:
        return
    later = batch.continued(batch.logits_indices[loop.logits_rows], 1)
    rope_positions = later.positions if later.rope_positions is None else later.rope_positions[0]
    for index, stop_ids, rope_position in zip(looped, loop.stop_ids.tolist(), rope_positions, strict=False):
        row, sample = rows[index], decision.samples[index]
        if fault := _overreach(scheduler, row, sample):
            yield Breach("steps", f"a row has {row.num_steps} steps, {fault}", [row.request_id])
        if not set(stop_ids) <= {*sample.rules.stop_tokens, NO_TOKEN}:
            yield Breach("arrays_match_rows", "the loop has the wrong stop ids", [row.request_id])
        if rope_position != sample.request.spec.rope_positions(row.end, row.end + 1)[0, 0]:
            yield Breach("arrays_match_rows", "the loop has the wrong RoPE position", [row.request_id])


def _overreach(scheduler: Scheduler, row: Row, sample: Sample) -> str | None:
    spec, num_output = sample.request.spec, len(sample.output_ids)
    params, slots = spec.params, len(row.block_ids) * scheduler.limits.block_size
    on_host = (sample.rules.grammar, params.logits_processors, params.bad_words, params.logits_transform)
    inside = (params.steering, spec.hooks.edits, sample.captures.sites, params.entropy, params.record_choices)
    faults = {
        "outside num_scheduler_steps": not 1 <= row.num_steps <= scheduler.max_steps,
        "and has not caught up": row.end != sample.num_tokens,
        "and needs the host": any((*on_host, *inside)),
        "past max_tokens": num_output + row.num_steps > sample.rules.max_tokens,
        "across min_tokens": num_output < params.min_tokens < num_output + row.num_steps,
        "past its blocks": row.end + row.num_steps - 1 > slots,
    }
    return next(filter(faults.get, faults), None)
