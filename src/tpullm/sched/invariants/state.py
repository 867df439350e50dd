"""The rules about queues, blocks and hashes, which hold between operations."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tpullm.batch.plan import NO_BLOCK
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.invariants.extras import idle_features, running_adapters
from tpullm.sched.invariants.recurrent import slot_breaches
from tpullm.sched.request import KVIdentity, Request, Sample
from tpullm.sched.scheduler import Scheduler


def state_breaches(scheduler: Scheduler, live: Collection[Request], vocab_size: int) -> Iterator[Breach]:
    samples = [sample for request in live for sample in request.samples]
    yield from _queues(scheduler, live, samples)
    yield from _blocks(scheduler, samples)
    yield from _index(scheduler)
    yield from slot_breaches(scheduler, samples)
    yield from idle_features(scheduler)
    yield from running_adapters(scheduler)
    for sample in samples:
        if not all(type(id_) is int and 0 <= id_ < vocab_size for id_ in sample.output_ids):
            yield Breach(
                "ids_in_range", f"its output is not all ints below {vocab_size}", [sample.request.id]
            )
        yield from _chain(scheduler, sample)
        yield from _windows(scheduler, sample)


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
    held.update(block for sources in scheduler.caches.inherited.sources.values() for block in sources)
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
    size, pool, ids = scheduler.limits.block_size, scheduler.pool, [sample.request.id]
    identities, hashes = list[KVIdentity](), list[bytes]()
    for start in range(0, sample.num_tokens - size + 1, size):
        identities.append(sample.kv_identity(start, start + size, hashes[-1] if hashes else b""))
        hashes.append(identities[-1].digest())
    if sample.block_hashes != hashes[: len(sample.block_hashes)]:
        yield Breach("hash_chain", "its hashes are not those of its tokens", ids, _held(sample))
    for group, table in enumerate(sample.tables):
        for index, block in enumerate(table):
            if block not in pool.key_of:
                continue
            if (index + 1) * size > sample.num_computed:
                yield Breach("prefix_index", "a block can be found before its KV is written", ids, [block])
            elif pool.key_of[block] != (group, hashes[index]):
                yield Breach("hash_chain", "a block is cached under the hash of other tokens", ids, [block])
            else:  # compared field by field, so that a hash which leaves something out is caught
                fields = zip(KVIdentity._fields, pool.contents[block], identities[index], strict=True)
                for name in [name for name, cached, wanted in fields if cached != wanted]:
                    yield Breach(
                        "hash_chain", f"a cached block was computed with another {name}", ids, [block]
                    )


def _windows(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    size, next_position = scheduler.limits.block_size, sample.num_computed
    dropped = set(sample.dropped if scheduler.limits.drops_blocks else ())
    for group, table in zip(scheduler.limits.groups, sample.tables, strict=False):
        if foreign := [block for block in table.held if block not in scheduler.limits.pools[group.pool]]:
            yield Breach(
                "ids_in_range", f"{group} holds blocks of another pool", [sample.request.id], foreign
            )
        for index, block in enumerate(table):
            last = (index + 1) * size - 1
            behind = (group.window and next_position - last >= group.window) or (
                group.chunk and last // group.chunk < next_position // group.chunk
            )
            is_gone = bool(behind) or (index in dropped and last < next_position)
            if is_gone != (block == NO_BLOCK):
                detail = f"it {'holds' if is_gone else 'lacks'} block {index} of {group} at {next_position}"
                yield Breach("windows", detail, [sample.request.id], [block] if is_gone else [])


def _held(sample: Sample) -> list[int]:
    return [block for table in sample.tables for block in table if block != NO_BLOCK]
