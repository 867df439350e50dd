"""The rules about a plan and the arrays made from it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.batch.plan import Row
from tpullm.batch.sampling import SamplingMetadata
from tpullm.config import Limits
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.invariants.sampling import loop_breaches, sampling_breaches
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec, Sample
from tpullm.sched.scheduler import Scheduler


def plan_breaches(
    scheduler: Scheduler, decision: Decision, batch: Batch, sampling: SamplingMetadata, vocab_size: int
) -> Iterator[Breach]:
    """Check a plan that has been reserved and not yet executed."""
    limits, rows = scheduler.limits, decision.plan.rows
    ids = [row.request_id for row in rows]
    if (total := sum(row.num_tokens for row in rows)) > limits.max_num_batched_tokens:
        yield Breach("token_budget", f"{total} tokens in a budget of {limits.max_num_batched_tokens}", ids)
    if both := [sample.request.id for sample in decision.samples if sample in decision.preempted]:
        yield Breach("progress", "scheduled and preempted in one step", both)
    for row, sample in zip(rows, decision.samples, strict=True):
        yield from _row(scheduler, row, sample, vocab_size)
    owners = [row.request_id for row in rows for _ in row.token_ids] * len(batch.groups)
    slots = [slot for ragged in batch.groups for slot in ragged.slots.tolist()]
    for slot, count in Counter(slots).items():
        if count > 1:
            sharing = [owner for owner, other in zip(owners, slots, strict=False) if other == slot]
            yield Breach(
                "unique_slots", f"{count} tokens share slot {slot}", sharing, [slot // limits.block_size]
            )
    for group in range(len(limits.groups)):
        yield from _batch(rows, batch, group, limits)
    yield from _copies(decision, limits.block_size)
    yield from sampling_breaches(rows, decision.samples, sampling)
    yield from loop_breaches(scheduler, decision, batch)
    yield from _encoder_work(scheduler, decision)
    yield from _token_inputs(decision, batch)


def _row(scheduler: Scheduler, row: Row, sample: Sample, vocab_size: int) -> Iterator[Breach]:
    size, ids, end = scheduler.limits.block_size, [row.request_id], row.start + len(row.token_ids)
    if not row.token_ids:
        yield Breach("progress", "a row has no tokens", ids)
    if (
        not all(0 <= id_ < vocab_size for id_ in row.token_ids)
        or end + bool(sample.rules.max_tokens) > scheduler.limits.max_model_len
    ):
        yield Breach("ids_in_range", f"a row has tokens {row.token_ids} from position {row.start}", ids)
    token_ids = (*sample.prompt_ids, *sample.output_ids, *sample.drafts)[row.start : end]
    expected = (sample.request.id, sample.num_computed, token_ids, sample.tables, sample.dropped)
    if (row.request_id, row.start, row.token_ids, row.tables, row.dropped) != expected:
        detail = "a row's start, tokens or blocks are not its sample's"
        yield Breach("arrays_match_rows", detail, ids, row.block_ids)
    if end > len(row.block_ids) * size:
        yield Breach("arrays_match_rows", f"a row's blocks do not reach position {end}", ids, row.block_ids)
    pool, to_copy = scheduler.pool, Counter(chain(*scheduler.caches.inherited.sources.values()))
    written = [block for table in row.tables for block in table[row.start // size :]]
    if shared := [b for b in written if pool.ref_counts[b] - to_copy[b] != 1 or b in pool.key_of]:
        yield Breach("exclusive_writes", "a row writes to a block that is shared or cached", ids, shared)


def _copies(decision: Decision, block_size: int) -> Iterator[Breach]:
    targets = {copy.target for copy in decision.plan.copies}
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        blocks = {table[row.start // block_size] for table in row.tables}
        if sample in decision.admitted and row.start % block_size and not blocks <= targets:
            yield Breach("arrays_match_rows", "it starts inside a block that is not copied", [row.request_id])
        targets -= blocks
    if targets:
        yield Breach("exclusive_writes", "a copy goes to a block that no row starts in", (), sorted(targets))


def _batch(rows: Sequence[Row], batch: Batch, group: int, limits: Limits) -> Iterator[Breach]:
    ragged, mask, size = batch.groups[group], limits.groups[group], limits.block_size
    arrays = (
        batch.token_ids,
        batch.logits_indices,
        ragged.query_starts,
        ragged.seq_lens,
        ragged.block_tables,
        ragged.positions,
        ragged.slots,
    )
    if not all(isinstance(array, np.ndarray) and array.dtype == np.int32 for array in arrays):
        yield Breach("arrays_match_rows", "a batch must be int32 NumPy arrays")
    tokens, logits_indices, starts, lengths, tables, positions, slots = (array.tolist() for array in arrays)
    text_positions, first_visible = batch.positions.tolist(), ragged.first_visible(mask).tolist()
    stop = logits_stop = 0
    for r, row in enumerate(rows):
        start, stop = stop, stop + len(row.token_ids)
        logits_start, logits_stop = logits_stop, logits_stop + row.num_logits
        blocks = [max(block, 0) for index, block in enumerate(row.tables[group]) if index not in row.dropped]
        text = range(row.start, row.end)
        sequence = [_closed_up(p, row.dropped, size) for p in text]
        edges = [_closed_up(mask.first_visible(p), row.dropped, size) for p in text]
        for name, actual, expected in (
            ("token_ids", tokens[start:stop], row.token_ids),
            ("logits_indices", logits_indices[logits_start:logits_stop], range(stop - row.num_logits, stop)),
            ("query_starts", starts[r : r + 2], [start, stop]),
            ("seq_lens", lengths[r : r + 1], [sequence[-1] + 1]),
            ("block_tables", [table[: len(blocks)] for table in tables[r : r + 1]], [blocks]),
            ("positions", positions[start:stop], sequence),
            ("places in the text", text_positions[start:stop], text),
            ("first visible positions", first_visible[start:stop], edges),
            ("slots", slots[start:stop], [blocks[p // size] * size + p % size for p in sequence]),
        ):
            if actual != list(expected):
                detail = f"row {r} has {name} {actual}, not {list(expected)}"
                yield Breach("arrays_match_rows", detail, [row.request_id], row.block_ids)
    if list(map(len, arrays)) != [stop, logits_stop, len(rows) + 1, len(rows), len(rows), stop, stop]:
        yield Breach("arrays_match_rows", "a batch has more entries than its rows call for")


def _closed_up(position: int, dropped: Sequence[int], block_size: int) -> int:
    """Count the tokens before a position of the text that were not dropped."""
    return position - sum(min(max(position - index * block_size, 0), block_size) for index in dropped)


def _encoder_work(scheduler: Scheduler, decision: Decision) -> Iterator[Breach]:
    plan, budget = decision.plan, scheduler.limits.encoder_budget
    missing = {
        span.input.key: row.request_id
        for row, sample in zip(plan.rows, decision.samples, strict=True)
        for span in sample.request.spec.spans
        if span.start < row.end and row.start < span.end and span.input.key not in scheduler.encoded.features
    }
    if sorted(job.key for job in plan.encodes) != sorted(missing):
        yield Breach("encoder_cache", "a step must encode what its rows lack, once each", missing.values())
    if (total := sum(job.num_tokens for job in plan.encodes)) > budget:
        yield Breach("encoder_budget", f"{total} tokens to encode in a budget of {budget}", missing.values())


def _token_inputs(decision: Decision, batch: Batch) -> Iterator[Breach]:
    """Check what each token carries besides its id: features, edits, an adapter and positions."""
    offset = 0
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        spec = sample.request.spec
        for token, position in enumerate(range(row.start, row.end), offset):
            carried = _carried(batch, token)
            for name, value in _wanted(spec, position).items():
                if value != carried[name]:
                    yield Breach("arrays_match_rows", f"token {token} has the wrong {name}", [row.request_id])
        offset += row.num_tokens
        owed_from, is_captured = (
            sample.captures.end,
            {*sample.captures.sites} <= {*batch.interventions.captures},
        )
        if owed_from < row.start or (owed_from < row.end and not is_captured):
            yield Breach("arrays_match_rows", "a row skips activations that are owed", [row.request_id])


def _carried(batch: Batch, token: int) -> dict[str, object]:
    index = NO_ADAPTER if batch.adapter_indices is None else batch.adapter_indices[token]
    plain, axes = batch.positions, batch.rope_positions
    return {
        "features": [(i.key, i.first + token - i.tokens.start) for i in batch.inserts if token in i.tokens],
        "last visible position": {(g.last_visible - g.positions + plain)[token] for g in batch.groups},
        "edits": tuple((e.site, e.function) for e in batch.interventions.edits if token in e.tokens),
        "adapter": None if index == NO_ADAPTER else batch.adapters[index],
        "RoPE positions": [plain[token]] * 3 if axes is None else axes[:, token].tolist(),
    }


def _wanted(spec: RequestSpec, position: int) -> dict[str, object]:
    axes = [position] * 3
    if spec.positions is not None:
        beyond = position + 1 - spec.positions.shape[1]
        axes = [spec.positions.max() + beyond] * 3 if beyond > 0 else spec.positions[:, position].tolist()
    return {
        "features": [(s.input.key, position - s.start) for s in spec.spans if s.start <= position < s.end],
        "last visible position": {
            max([position, *(s.end - 1 for s in spec.spans if s.bidirectional and s.start <= position)])
        },
        "edits": spec.hooks.edits,
        "adapter": spec.adapter,
        "RoPE positions": axes,
    }
