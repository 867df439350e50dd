"""The rules that the scheduler's state and plans obey. docs/invariants.md explains each.

Everything is worked out again here from the samples' tokens, the slow and obvious way, with none of the
code that keeps the rules.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpullm.executor import NO_TOKEN, Batch, Selection
from tpullm.plan import NO_BLOCK, Row
from tpullm.ragged import Ragged
from tpullm.request import Request, Sample
from tpullm.sched.blocks import block_hash, root_hash
from tpullm.sched.planner import Decision
from tpullm.sched.scheduler import Scheduler


class Breach(NamedTuple):
    rule: str
    detail: str
    request_ids: Iterable[str] = ()
    block_ids: Iterable[int] = ()


def state_breaches(scheduler: Scheduler, live: Collection[Request], vocab_size: int) -> Iterator[Breach]:
    samples = [sample for request in live for sample in request.samples]
    yield from _queues(scheduler, live, samples)
    yield from _blocks(scheduler, samples)
    yield from _index(scheduler)
    for sample in samples:
        if not all(type(id_) is int and 0 <= id_ < vocab_size for id_ in sample.output_ids):
            yield Breach(
                "ids_in_range", f"its output is not all ints below {vocab_size}", [sample.request.id]
            )
        yield from _chain(scheduler, sample)
        yield from _windows(scheduler, sample)


def plan_breaches(
    scheduler: Scheduler, decision: Decision, batch: Batch, selection: Selection, vocab_size: int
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
        yield from _batch(rows, batch, ragged, group, limits.block_size)
    yield from _selection(rows, decision.samples, selection)


def _queues(scheduler: Scheduler, live: Collection[Request], samples: Sequence[Sample]) -> Iterator[Breach]:
    if ended := [request.id for request in live if all(sample.finish for sample in request.samples)]:
        yield Breach("ends_once", "still live after its last sample ended", ended)
    queued = Counter([*scheduler.running, *scheduler.waiting])
    expected = Counter(sample for sample in samples if not sample.finish)
    if wrong := (queued - expected) + (expected - queued):
        yield Breach(
            "queues",
            "a sample must be in one queue until it ends, then in none",
            [s.request.id for s in wrong],
        )
    if len(scheduler.running) > scheduler.limits.max_num_seqs:
        ids = [sample.request.id for sample in scheduler.running]
        yield Breach(
            "row_budget", f"{len(ids)} samples run, over max_num_seqs={scheduler.limits.max_num_seqs}", ids
        )
    running = set(scheduler.running)
    for sample in samples:
        if sample in running:
            slots = [len(table) * scheduler.limits.block_size for table in sample.tables]
            sound = len(set(slots)) == 1 and 0 <= sample.num_computed <= min(slots[0], sample.num_tokens - 1)
        else:
            sound = not sample.tables and not sample.num_computed
        if not sound:
            state = "running" if sample in running else "not running"
            detail = f"{state} with {sample.num_computed} of {sample.num_tokens} tokens computed"
            yield Breach("queues", detail, [sample.request.id], _held(sample))


def _blocks(scheduler: Scheduler, samples: Sequence[Sample]) -> Iterator[Breach]:
    def holders(blocks: Collection[int]) -> list[str]:
        return [sample.request.id for sample in samples if not set(_held(sample)).isdisjoint(blocks)]

    pool, every = scheduler.pool, set(range(scheduler.limits.num_blocks))
    held = Counter(block for sample in samples for block in _held(sample))
    if strays := sorted((held.keys() | pool.free.keys()) - every):
        yield Breach("ids_in_range", f"the pool has {len(every)} blocks", holders(strays), strays)
    if wrong := [block for block, count in enumerate(pool.ref_counts) if count != held.get(block, 0)]:
        detail = f"block {wrong[0]} has {held[wrong[0]]} holders and a count of {pool.ref_counts[wrong[0]]}"
        yield Breach("reference_counts", detail, holders(wrong), wrong)
    if both := sorted(held.keys() & pool.free.keys()):
        yield Breach("block_conservation", "both held and free", holders(both), both)
    if neither := sorted(every - held.keys() - pool.free.keys()):
        yield Breach("block_conservation", "neither held nor free", (), neither)


def _index(scheduler: Scheduler) -> Iterator[Breach]:
    pool = scheduler.pool
    if odd := set(pool.key_of.items()) ^ {(block, key) for key, block in pool.block_of.items()}:
        yield Breach(
            "prefix_index", "the index and the blocks disagree", (), sorted({block for block, _ in odd})
        )
    if pool.key_of and not scheduler.caching:
        yield Breach("prefix_index", "blocks are cached although caching is off", (), sorted(pool.key_of))


def _chain(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    size, tokens, ids = (
        scheduler.limits.block_size,
        [*sample.prompt_ids, *sample.output_ids],
        [sample.request.id],
    )
    chain = [root_hash(sample.request.order.cache_salt)]
    for start in range(0, len(tokens) - size + 1, size):
        chain.append(block_hash(chain[-1], tokens[start : start + size]))
    if sample.block_hashes != chain[1 : 1 + len(sample.block_hashes)]:
        yield Breach("hash_chain", "its hashes are not those of its tokens", ids, _held(sample))
    for group, table in enumerate(sample.tables):
        for index, block in enumerate(table):
            if block not in scheduler.pool.key_of:
                continue
            if (index + 1) * size > sample.num_computed:
                yield Breach("prefix_index", "a block can be found before its KV is written", ids, [block])
            elif scheduler.pool.key_of[block] != (group, chain[index + 1]):
                yield Breach("hash_chain", "a block is cached under the hash of other tokens", ids, [block])


def _windows(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    size, next_position = scheduler.limits.block_size, sample.num_computed
    for group, table in zip(scheduler.limits.groups, sample.tables, strict=False):
        for index, block in enumerate(table):
            last = (index + 1) * size - 1
            behind = (group.window and next_position - last >= group.window) or (
                group.chunk and last // group.chunk < next_position // group.chunk
            )
            if bool(behind) != (block == NO_BLOCK):
                detail = f"it {'holds' if behind else 'lacks'} block {index} of {group} at {next_position}"
                yield Breach("windows", detail, [sample.request.id], [block] if behind else [])


def _held(sample: Sample) -> list[int]:
    return [block for table in sample.tables for block in table if block != NO_BLOCK]


def _row(scheduler: Scheduler, row: Row, sample: Sample, vocab_size: int) -> Iterator[Breach]:
    size, ids, end = scheduler.limits.block_size, [row.request_id], row.start + len(row.token_ids)
    if not row.token_ids:
        yield Breach("progress", "a row has no tokens", ids)
    if not all(0 <= id_ < vocab_size for id_ in row.token_ids) or end >= scheduler.limits.max_model_len:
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


def _batch(rows: Sequence[Row], batch: Batch, ragged: Ragged, group: int, size: int) -> Iterator[Breach]:
    at, draw = 0, 0
    arrays = (
        batch.token_ids,
        batch.draw_indices,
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
        stop, own = at + len(row.token_ids), range(row.start, row.start + len(row.token_ids))
        blocks = [max(block, 0) for block in row.tables[group]]
        for name, got, expected in (
            ("token_ids", tokens[at:stop], list(row.token_ids)),
            ("draw_indices", draws[draw : draw + row.num_logits], list(range(stop - row.num_logits, stop))),
            ("query_starts", starts[r : r + 2], [at, stop]),
            ("seq_lens", lengths[r : r + 1], [own.stop]),
            (
                "block_tables",
                [table[: len(blocks)] for table in tables[r : r + 1]],
                [blocks],
            ),
            ("positions", positions[at:stop], list(own)),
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


def _selection(rows: Sequence[Row], samples: Sequence[Sample], selection: Selection) -> Iterator[Breach]:
    draws = [
        (sample, p)
        for row, sample in zip(rows, samples, strict=True)
        for p in range(row.end - row.num_logits + 1, row.end + 1)
    ]
    s = selection
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters, s.given)
    edited: list[list[int]] = [part.draws.tolist() if part else [] for part in (s.masks, s.bias, s.penalties)]
    masked, biased, penalized, processed = map(set, (*edited, [job.draw for job in s.processing]))
    if {len(c) for c in columns} != {len(draws)} or not masked | biased | penalized | processed <= set(
        range(len(draws))
    ):
        yield Breach("arrays_match_rows", f"the selection is not for the plan's {len(draws)} draws")
    for draw, (sample, position) in enumerate(draws):
        tokens, params = [*sample.prompt_ids, *sample.output_ids], sample.request.order.params
        chosen = position >= len(tokens)
        constrained = bool(params.structured_outputs or params.allowed_token_ids)
        key = (*s.seeds[draw].tolist(), s.counters[draw])
        for name, sound in (
            ("given token", s.given[draw] == (NO_TOKEN if chosen else tokens[position])),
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
