"""The rules about rows that take several tokens in one step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.batch.sampling import NO_TOKEN, LogitAdjustments, Loop, Masks, SamplingMetadata
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample
from tpullm.sched.scheduler import Scheduler


def loop_breaches(
    scheduler: Scheduler, decision: Decision, batch: Batch, sampling: SamplingMetadata
) -> Iterator[Breach]:
    rows, loop = decision.plan.rows, batch.loop
    looped = sorted((i for i, row in enumerate(rows) if row.num_steps != 1), key=lambda i: -rows[i].num_steps)
    if looped != (loop.rows.tolist() if loop else []):
        yield Breach("arrays_match_rows", f"the batch's loop is not of rows {looped}")
    ends = list(accumulate(row.num_logits for row in rows))
    for place, index in enumerate(looped):
        row, sample = rows[index], decision.samples[index]
        if fault := _overreach(scheduler, row, sample):
            yield Breach("steps", f"a row has {row.num_steps} steps, {fault}", [row.request_id])
        if loop and (name := _mismatch(loop, place, row, sample, sampling, ends[index] - 1)):
            yield Breach("arrays_match_rows", f"the loop has the wrong {name}", [row.request_id])


def _overreach(scheduler: Scheduler, row: Row, sample: Sample) -> str | None:
    spec, made = sample.request.spec, len(sample.output_ids)
    params, slots = spec.params, len(row.block_ids) * scheduler.limits.block_size
    on_host = (sample.rules.grammar, params.logits_processors, params.bad_words, params.logits_transform)
    inside = (params.steering, spec.hooks.edits, sample.captures.sites, params.entropy, params.record_choices)
    faults = {
        "outside num_scheduler_steps": not 1 <= row.num_steps <= scheduler.max_steps,
        "and has not caught up": row.end != sample.num_tokens,
        "and needs the host": any((*on_host, *inside)),
        "past max_tokens": made + row.num_steps > sample.rules.max_tokens,
        "across min_tokens": made < params.min_tokens < made + row.num_steps,
        "past its blocks": row.end + row.num_steps - 1 > slots,
    }
    return next(filter(faults.get, faults), None)


def _mismatch(
    loop: Loop, place: int, row: Row, sample: Sample, sampling: SamplingMetadata, draw: int
) -> str | None:
    spec, rules = sample.request.spec, sample.rules
    _, seen_ids, _, counts = _entries(loop.seen, place) or [[]] * 4
    seen = {token: int(count) for token, count in zip(seen_ids, counts, strict=True) if count > 1}
    offset = 0 if loop.rope_offsets is None else loop.rope_offsets[place]
    sound = {
        "draw or steps": (loop.draws[place], loop.num_steps[place]) == (draw, row.num_steps),
        "settings": _settings(loop.sampling, place) == _settings(sampling, draw),
        "stop ids": set(loop.stop_ids[place].tolist()) <= {*rules.stop_tokens, NO_TOKEN},
        "counts": seen == (Counter(sample.output_ids) if rules.penalized else {}),
        "RoPE offset": row.end + offset == spec.rope_positions(row.end, row.end + 1)[0, 0],
    }
    return next((name for name in sound if not sound[name]), None)


def _settings(s: SamplingMetadata, draw: int) -> list[object]:
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters)
    changes = [_entries(part, draw)[1:] for part in (s.masks, s.bias, s.penalties)]
    return [*(column[draw].tolist() for column in columns), *changes]


def _entries(part: Masks | LogitAdjustments | None, draw: int) -> list[list]:
    if part is None or draw not in part.draws:
        return []
    return [getattr(part, name)[part.draws == draw].tolist() for name in part.__slots__]


def sampling_breaches(
    rows: Sequence[Row], samples: Sequence[Sample], sampling: SamplingMetadata
) -> Iterator[Breach]:
    draws = [
        (sample, p)
        for row, sample in zip(rows, samples, strict=True)
        for p in range(row.end - row.num_logits + 1, row.end + 1)
    ]
    s = sampling
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters, s.given)
    edited: list[list[int]] = [part.draws.tolist() if part else [] for part in (s.masks, s.bias, s.penalties)]
    masked, biased, penalized, processed = map(set, (*edited, [job.draw for job in s.processing]))
    if {len(c) for c in columns} != {len(draws)} or not masked | biased | penalized | processed <= set(
        range(len(draws))
    ):
        yield Breach("arrays_match_rows", f"the selection is not for the plan's {len(draws)} draws")
    for draw, (sample, position) in enumerate(draws):
        tokens, params = [*sample.prompt_ids, *sample.output_ids], sample.request.spec.params
        chosen = position >= len(tokens) and params.max_tokens != 0
        constrained = bool(sample.rules.grammar or params.allowed_token_ids)
        key = (*s.seeds[draw].tolist(), s.counters[draw])
        for name, sound in (
            ("given token", s.given[draw] == (NO_TOKEN if chosen else [*tokens, 0][position])),
            ("transform", (draw in s.transforms) == bool(chosen and params.logits_transform)),
            (
                "temperature",
                abs(s.temperature[draw] - chosen * params.temperature) <= 1e-6 * (1 + params.temperature),
            ),
            (
                "random key",
                not s.temperature[draw] or key == (*sample.seed, position - len(sample.prompt_ids)),
            ),
            (
                "mask",
                chosen and (constrained or params.bad_words or params.min_tokens)
                if draw in masked
                else not (chosen and constrained),
            ),
            ("bias", (draw in biased) == bool(chosen and params.logit_bias)),
            ("processors", (draw in processed) == bool(chosen and params.logits_processors)),
            ("penalties", draw not in penalized or (chosen and sample.rules.penalized)),
        ):
            if not sound:
                yield Breach("arrays_match_rows", f"draw {draw} has the wrong {name}", [sample.request.id])
