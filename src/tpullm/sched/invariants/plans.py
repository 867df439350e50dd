"""The rules about a plan and the arrays made from it. The last two need a memory of earlier plans."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.batch.plan import Row, Transfer
from tpullm.batch.sampling import NO_TOKEN, SamplingMetadata
from tpullm.config import Limits
from tpullm.sched.blocks import Key
from tpullm.sched.invariants.state import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import KVIdentity, RequestSpec, Sample
from tpullm.sched.scheduler import Scheduler

T = TypeVar("T")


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
            detail = f"{count} tokens share slot {slot}"
            yield Breach("unique_slots", detail, sharing, [slot // limits.block_size])
    for group in range(len(limits.groups)):
        yield from _batch(rows, batch, group, limits)
    yield from _copies(decision, limits.block_size)
    yield from _sampling(decision, sampling)
    yield from _loop(scheduler, decision, batch)
    yield from _encoder_work(scheduler, decision)
    yield from _token_inputs(decision, batch)


def _row(scheduler: Scheduler, row: Row, sample: Sample, vocab_size: int) -> Iterator[Breach]:
    size, ids, end = scheduler.limits.block_size, [row.request_id], row.start + len(row.token_ids)
    if not row.token_ids:
        yield Breach("progress", "a row has no tokens", ids)
    is_too_long = end + bool(sample.rules.max_tokens) > scheduler.limits.max_model_len
    if is_too_long or not all(0 <= id_ < vocab_size for id_ in row.token_ids):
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
    by_row = ragged.query_starts, ragged.seq_lens, ragged.block_tables
    arrays = batch.token_ids, batch.logits_indices, *by_row, ragged.positions, ragged.slots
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
        edges = [_closed_up(max(mask.first_visible(p), row.kept_from or 0), row.dropped, size) for p in text]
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
        owed_from = sample.captures.end
        is_captured = set(sample.captures.sites) <= set(batch.interventions.captures)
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
    stretch_ends = [s.end - 1 for s in spec.spans if s.bidirectional and s.start <= position]
    return {
        "features": [(s.input.key, position - s.start) for s in spec.spans if s.start <= position < s.end],
        "last visible position": {max([position, *stretch_ends])},
        "edits": spec.interventions.edits,
        "adapter": spec.adapter,
        "RoPE positions": axes,
    }


def _sampling(decision: Decision, sampling: SamplingMetadata) -> Iterator[Breach]:
    expected = []
    for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
        expected += [(row, sample, position) for position in range(row.end - row.num_logits + 1, row.end + 1)]
    adjustments, count = sampling.adjustments, len(expected)
    adjusted = {*adjustments.masks, *adjustments.biases, *adjustments.processors, *adjustments.penalties}
    if {len(sampling), *map(len, sampling.settings)} != {count} or not adjusted <= set(range(count)):
        yield Breach("arrays_match_rows", f"the sampling metadata is not for the plan's {count} logits rows")
    for index, (row, sample, position) in enumerate(expected):
        for name, is_right in _sampling_checks(sampling, index, row, sample, position).items():
            if not is_right:
                detail = f"logits row {index} has the wrong {name}"
                yield Breach("arrays_match_rows", detail, [row.request_id])


def _sampling_checks(
    sampling: SamplingMetadata, index: int, row: Row, sample: Sample, position: int
) -> dict[str, bool]:
    """Check the logits row that predicts the token at `position` of its sample."""
    settings, adjustments, params = sampling.settings, sampling.adjustments, sample.request.spec.params
    tokens = [*sample.prompt_ids, *sample.output_ids]
    chosen = position >= len(tokens) and params.max_tokens != 0
    must_mask = chosen and bool(sample.rules.grammar or params.allowed_token_ids)
    may_mask = must_mask or (chosen and bool(params.bad_words or params.min_tokens))
    temperature = settings.temperature[index]
    key = *settings.seeds[index].tolist(), settings.counters[index]
    penalties = adjustments.penalties.get(index)
    counts = Counter(penalties.seen.repeat(penalties.output_counts).tolist()) if penalties else None
    drafts = row.token_ids[len(tokens) - row.start : position - row.start]
    due_counts = Counter([*sample.output_ids, *drafts]) if chosen and sample.rules.penalized else None
    return {
        "known token": sampling.known_tokens[index] == (NO_TOKEN if chosen else [*tokens, 0][position]),
        "temperature": abs(temperature - chosen * params.temperature) <= 1e-6 * (1 + params.temperature),
        "random key": not temperature or key == (*sample.seed, position - len(sample.prompt_ids)),
        "mask": may_mask if index in adjustments.masks else not must_mask,
        "bias": (index in adjustments.biases) == bool(chosen and params.logit_bias),
        "processors": (index in adjustments.processors) == bool(chosen and params.logits_processors),
        "penalties": counts == due_counts,
        "transform": (index in adjustments.transforms) == bool(chosen and params.logits_transform),
    }


def _loop(scheduler: Scheduler, decision: Decision, batch: Batch) -> Iterator[Breach]:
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
    inside = (params.steering, spec.interventions.edits, sample.captures.sites, sample.rules.wants_notes)
    faults = {
        "outside num_scheduler_steps": not 1 <= row.num_steps <= scheduler.max_steps,
        "and has not caught up": row.end != sample.num_tokens,
        "and needs the host": any((*on_host, *inside)),
        "past max_tokens": num_output + row.num_steps > sample.rules.max_tokens,
        "across min_tokens": num_output < params.min_tokens < num_output + row.num_steps,
        "past its blocks": row.end + row.num_steps - 1 > slots,
    }
    return next(filter(faults.get, faults), None)


def _follow(
    transfers: Sequence[Transfer], kept: Collection[Key], on_device: dict[int, T], on_host: dict[Key, T]
) -> None:
    """Forget the pages that the host has not `kept` so far, and move what is known of the rest with them."""
    for key in on_host.keys() - set(kept):
        del on_host[key]
    for transfer in transfers:
        if transfer.kind == "offload" and transfer.block in on_device:
            on_host[transfer.key] = on_device[transfer.block]
        on_device.pop(transfer.block, None)
        if transfer.kind == "load" and transfer.key in on_host:
            on_device[transfer.block] = on_host.pop(transfer.key)


class BlockHistory:
    """Knows which weights each block was begun with, followed through the plans alone."""

    def __init__(self) -> None:
        self.version: int | None = None
        self._begun_with: dict[int, int | None] = {}
        self._on_host: dict[Key, int | None] = {}

    def follow(self, transfers: Sequence[Transfer], kept: Collection[Key]) -> None:
        _follow([t for t in transfers if not t.is_state], kept, self._begun_with, self._on_host)

    def breaches(self, decision: Decision, block_size: int) -> Iterator[Breach]:
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            num_hit_blocks = row.start // block_size if sample in decision.admitted else 0
            hits = [block for table in row.tables for block in table[:num_hit_blocks] if block >= 0]
            old = [block for block in hits if self._begun_with.get(block) != self.version]
            if old and not sample.request.forked_from:
                yield Breach("kept_kv", "it is given blocks of older weights", [row.request_id], old)
            for table in row.tables:
                self._begun_with.update(dict.fromkeys(table[-(-row.start // block_size) :], self.version))


class StateHistory:
    """Knows what each slot was computed from, followed through the batches alone."""

    def __init__(self) -> None:
        self._sound: dict[int, tuple[KVIdentity, set[int]]] = {}
        """For each slot, the tokens that it has taken in, and the blocks that they did not see."""
        self._on_host: dict[Key, tuple[KVIdentity, set[int]]] = {}
        self._underway: list[tuple[Sample, Row, int]] = []

    def follow(self, transfers: Sequence[Transfer], kept: Collection[Key]) -> None:
        _follow([t for t in transfers if t.is_state], kept, self._sound, self._on_host)

    def forget(self) -> None:
        self._sound = {}

    def breaches(self, decision: Decision, batch: Batch) -> Iterator[Breach]:
        self._underway = []
        if batch.states is None:
            return
        rows = zip(decision.plan.rows, decision.samples, batch.states.tolist(), strict=True)
        for row, sample, (num_kept, source, target) in rows:
            identity, unseen = self._sound.get(source, (sample.kv_identity(0, 0), set()))
            if identity != sample.kv_identity(0, row.start) or not unseen.issubset(row.dropped):
                detail = f"slot {source} does not hold the state of its first {row.start} tokens"
                yield Breach("recurrent_state", detail, [row.request_id])
            if row.start + num_kept > sample.num_tokens:
                yield Breach("recurrent_state", "a draft would enter its state", [row.request_id])
            self._sound.pop(target, None)
            self._underway.append((sample, row._replace(token_ids=row.token_ids[:num_kept]), target))

    def executed(self, corrupt: Collection[Sample]) -> None:
        """Note the states that were written. A row that stopped before its last step leaves none."""
        for sample, row, target in self._underway:
            end = row.end + row.num_steps - 1
            if sample not in corrupt and end <= sample.num_tokens:
                self._sound[target] = sample.kv_identity(0, end), set(row.dropped)
