"""The rules about a plan and the arrays made from it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import SamplingMetadata
from tpullm.config import Limits
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.invariants.extras import encoder_work, token_extras
from tpullm.sched.invariants.loops import loop_breaches, sampling_breaches
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample
from tpullm.sched.scheduler import Scheduler


def plan_breaches(
    scheduler: Scheduler, decision: Decision, batch: Batch, sampling: SamplingMetadata, vocab_size: int
) -> Iterator[Breach]:
    """For a plan that has been reserved and not yet executed."""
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
            sharing = [owner for owner, own in zip(owners, slots, strict=False) if own == slot]
            yield Breach(
                "unique_slots", f"{count} tokens share slot {slot}", sharing, [slot // limits.block_size]
            )
    for group, ragged in zip(range(len(limits.groups)), batch.groups, strict=True):
        yield from _batch(rows, batch, ragged, group, limits)
    yield from sampling_breaches(rows, decision.samples, sampling)
    yield from loop_breaches(scheduler, decision, batch, sampling)
    yield from encoder_work(scheduler, decision)
    yield from token_extras(decision, batch)


def _row(scheduler: Scheduler, row: Row, sample: Sample, vocab_size: int) -> Iterator[Breach]:
    size, ids, end = scheduler.limits.block_size, [row.request_id], row.start + len(row.token_ids)
    if not row.token_ids:
        yield Breach("progress", "a row has no tokens", ids)
    if (
        not all(0 <= id_ < vocab_size for id_ in row.token_ids)
        or end + bool(sample.rules.max_tokens) > scheduler.limits.max_model_len
    ):
        yield Breach("ids_in_range", f"a row has tokens {row.token_ids} from position {row.start}", ids)
    own = (*sample.prompt_ids, *sample.output_ids, *sample.drafts)[row.start : end]
    if (row.request_id, row.start, row.token_ids, row.tables) != (
        sample.request.id,
        sample.num_computed,
        own,
        sample.tables,
    ):
        yield Breach(
            "arrays_match_rows", "a row's start, tokens or blocks are not its sample's", ids, row.block_ids
        )
    if end > len(row.block_ids) * size:
        yield Breach("arrays_match_rows", f"a row's blocks do not reach position {end}", ids, row.block_ids)
    pool = scheduler.pool
    written = [block for table in row.tables for block in table[row.start // size :]]
    if shared := [block for block in written if pool.ref_counts[block] != 1 or block in pool.key_of]:
        yield Breach("exclusive_writes", "a row writes to a block that is shared or cached", ids, shared)


def _batch(rows: Sequence[Row], batch: Batch, ragged: Ragged, group: int, limits: Limits) -> Iterator[Breach]:
    at, draw, size = 0, 0, limits.block_size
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
    tokens, draws, starts, lengths, tables, positions, slots = (array.tolist() for array in arrays)
    for r, row in enumerate(rows):
        blocks = [max(block, 0) for block in row.tables[group] if block >= 0 or not limits.drops_blocks]
        first = row.start - (len(row.tables[group]) - len(blocks)) * size
        stop, own = at + len(row.token_ids), range(first, first + len(row.token_ids))
        for name, got, expected in (
            ("token_ids", tokens[at:stop], list(row.token_ids)),
            ("logits_indices", draws[draw : draw + row.num_logits], list(range(stop - row.num_logits, stop))),
            ("query_starts", starts[r : r + 2], [at, stop]),
            ("seq_lens", lengths[r : r + 1], [own.stop]),
            (
                "block_tables",
                [table[: len(blocks)] for table in tables[r : r + 1]],
                [blocks],
            ),
            ("positions", positions[at:stop], list(own)),
            ("places in the text", batch.positions[at:stop].tolist(), list(range(row.start, row.end))),
            ("slots", slots[at:stop], [blocks[p // size] * size + p % size for p in own]),
        ):
            if got != expected:
                yield Breach(
                    "arrays_match_rows",
                    f"row {r} has {name} {got}, not {expected}",
                    [row.request_id],
                    row.block_ids,
                )
        at, draw = stop, draw + row.num_logits
    if list(map(len, arrays)) != [at, draw, len(rows) + 1, len(rows), len(rows), at, at]:
        yield Breach("arrays_match_rows", "a batch has more entries than its rows call for")
