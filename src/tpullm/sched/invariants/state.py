"""The rules about the queues and the caches, which hold between operations."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tpullm.batch.plan import NO_BLOCK, StateSlots
from tpullm.sched.request import KVIdentity, Request, Sample
from tpullm.sched.scheduler import Scheduler


class Breach(NamedTuple):
    """A broken rule, before it is raised."""

    rule: str
    detail: str
    request_ids: Iterable[str] = ()
    block_ids: Iterable[int] = ()


def state_breaches(scheduler: Scheduler, live: Collection[Request], vocab_size: int) -> Iterator[Breach]:
    samples = [sample for request in live for sample in request.samples]
    yield from _queues(scheduler, live, samples)
    yield from _blocks(scheduler, samples)
    yield from _index(scheduler)
    yield from _state_slots(scheduler, samples)
    yield from _host_tier(scheduler)
    yield from _idle_features(scheduler)
    yield from _running_adapters(scheduler)
    for sample in samples:
        if not all(type(id_) is int and 0 <= id_ < vocab_size for id_ in sample.output_ids):
            detail = f"its output is not all ints below {vocab_size}"
            yield Breach("ids_in_range", detail, [sample.request.id])
        yield from _chain(scheduler, sample)
        yield from _windows(scheduler, sample)
        yield from _compression(scheduler, sample)


def _queues(scheduler: Scheduler, live: Collection[Request], samples: Sequence[Sample]) -> Iterator[Breach]:
    if ended := [request.id for request in live if all(sample.finish for sample in request.samples)]:
        yield Breach("ends_once", "still live after its last sample ended", ended)
    queued = Counter([*scheduler.running, *scheduler.waiting])
    expected = Counter(sample for sample in samples if not sample.finish)
    if wrong := (queued - expected) + (expected - queued):
        detail = "a sample must be in one queue until it ends, then in none"
        yield Breach("queues", detail, [sample.request.id for sample in wrong])
    if len(scheduler.running) > scheduler.limits.max_num_seqs:
        ids = [sample.request.id for sample in scheduler.running]
        detail = f"{len(ids)} samples run, over max_num_seqs={scheduler.limits.max_num_seqs}"
        yield Breach("row_budget", detail, ids)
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
            yield Breach("queues", detail, [sample.request.id], _blocks_of(sample))


def _blocks(scheduler: Scheduler, samples: Sequence[Sample]) -> Iterator[Breach]:
    def owners(blocks: Collection[int]) -> list[str]:
        return [sample.request.id for sample in samples if not set(_blocks_of(sample)).isdisjoint(blocks)]

    pool, every = scheduler.pool, set(range(scheduler.limits.num_blocks))
    free = set().union(*pool.free_in)
    holders = Counter(block for sample in samples for block in _blocks_of(sample))
    holders.update(block for sources in scheduler.caches.inherited.sources.values() for block in sources)
    if strays := sorted((holders.keys() | free) - every):
        yield Breach("ids_in_range", f"the pool has {len(every)} blocks", owners(strays), strays)
    if wrong := [block for block, count in enumerate(pool.ref_counts) if count != holders.get(block, 0)]:
        block = wrong[0]
        detail = f"block {block} has {holders[block]} holders and a count of {pool.ref_counts[block]}"
        yield Breach("reference_counts", detail, owners(wrong), wrong)
    if both := sorted(holders.keys() & free):
        yield Breach("block_conservation", "both held and free", owners(both), both)
    if neither := sorted(every - holders.keys() - free):
        yield Breach("block_conservation", "neither held nor free", (), neither)


def _index(scheduler: Scheduler) -> Iterator[Breach]:
    pool = scheduler.pool
    if odd := set(pool.key_of.items()) ^ {(block, key) for key, block in pool.block_of.items()}:
        blocks = sorted({block for block, _ in odd})
        yield Breach("prefix_index", "the index and the blocks disagree", (), blocks)
    if pool.key_of and not scheduler.caching:
        yield Breach("prefix_index", "blocks are cached although caching is off", (), sorted(pool.key_of))


def _chain(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    size, pool, ids = scheduler.limits.block_size, scheduler.pool, [sample.request.id]
    identities, hashes = list[KVIdentity](), list[bytes]()
    for start in range(0, sample.num_tokens - size + 1, size):
        identities.append(sample.kv_identity(start, start + size, hashes[-1] if hashes else b""))
        hashes.append(identities[-1].digest())
    if sample.block_hashes != hashes[: len(sample.block_hashes)]:
        yield Breach("hash_chain", "its hashes are not those of its tokens", ids, _blocks_of(sample))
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
                if names := [name for name, cached, wanted in fields if cached != wanted]:
                    detail = f"a cached block was computed with another {names[0]}"
                    yield Breach("hash_chain", detail, ids, [block])


def _windows(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    size, next_position = scheduler.limits.block_size, sample.num_computed
    dropped = set(sample.dropped if scheduler.limits.drops_blocks or sample.kept_from else ())
    for group, table in zip(scheduler.limits.groups, sample.tables, strict=False):
        if foreign := [block for block in table.held if block not in scheduler.limits.pools[group.pool]]:
            detail = f"{group} holds blocks of another pool"
            yield Breach("ids_in_range", detail, [sample.request.id], foreign)
        for index, block in enumerate(table):
            last = (index + 1) * size - 1
            behind = (group.window and next_position - last >= group.window) or (
                group.chunk and last // group.chunk < next_position // group.chunk
            )
            is_gone = bool(behind) or (index in dropped and last < next_position)
            if is_gone != (block == NO_BLOCK):
                detail = f"it {'holds' if is_gone else 'lacks'} block {index} of {group} at {next_position}"
                yield Breach("windows", detail, [sample.request.id], [block] if is_gone else [])


def _compression(scheduler: Scheduler, sample: Sample) -> Iterator[Breach]:
    if (method := sample.rules.params.kv_compression) is None:
        return
    pool, ids, first = scheduler.pool, [sample.request.id], method.start or len(sample.prompt_ids)
    if shared := [
        block for block in _blocks_of(sample) if pool.ref_counts[block] > 1 or block in pool.key_of
    ]:
        yield Breach("compression", "blocks that may be rewritten are shared or cached", ids, shared)
    passed = range(first, sample.num_computed + 1, method.every or sample.num_tokens)
    due = max([0, *(point - method.budget for point in passed[-1:])])
    if (sample.kept_from, sample.dropped) != (due, tuple(range(due // scheduler.limits.block_size))):
        detail = f"at {sample.num_computed} it holds KV from {sample.kept_from}, and should from {due}"
        yield Breach("compression", detail, ids)


def _blocks_of(sample: Sample) -> list[int]:
    return [block for table in sample.tables for block in table if block != NO_BLOCK]


def _state_slots(scheduler: Scheduler, samples: Sequence[Sample]) -> Iterator[Breach]:
    if not scheduler.limits.num_states:
        return
    states = scheduler.caches.states
    pool, slots_of = states.slots, {sample: sample.state or StateSlots() for sample in samples}
    holders = Counter(slot for slots in slots_of.values() for slot in slots if slot != NO_BLOCK)
    holders.update(states.reserved.values())
    for sample in states.reserved.keys() - set(scheduler.waiting):
        yield Breach("state_slots", "it reserves a snapshot, and is not waiting", [sample.request.id])
    for slot, count in enumerate(pool.ref_counts):
        if count != holders[slot] or (slot in pool.free_in[0]) == bool(count):
            detail = f"slot {slot} has {holders[slot]} holders and a count of {count}"
            yield Breach("state_slots", detail, [s.request.id for s in samples if slot in slots_of[s]])
    for sample, (source, target) in slots_of.items():
        if (source == NO_BLOCK) != (sample.num_computed == 0):
            detail = f"it has {'no' if source == NO_BLOCK else 'a'} state at position {sample.num_computed}"
            yield Breach("state_slots", detail, [sample.request.id])
        if holders[target] > 1 or target in pool.key_of:
            yield Breach("exclusive_writes", f"slot {target} is shared or cached", [sample.request.id])


def _host_tier(scheduler: Scheduler) -> Iterator[Breach]:
    tier, most = scheduler.caches.tier, scheduler.limits.offload_bytes
    if not (total := sum(page.num_bytes for page in tier.pages.values())) == tier.num_bytes <= most:
        yield Breach("host_tier", f"it holds {total} bytes, counts {tier.num_bytes} and has room for {most}")
    for (_, (_, digest)), page in tier.pages.items():
        if not page.data or (page.contents and page.contents.digest() != digest):
            yield Breach("host_tier", "a page is empty, or is filed under the hash of other tokens")


def _idle_features(scheduler: Scheduler) -> Iterator[Breach]:
    needed = set[bytes]()
    for sample in scheduler.running:
        needed.update(span.input.key for span in sample.request.spec.spans if span.end > sample.num_computed)
    idle = sum(features.shape[1] for key, features in scheduler.encoded.features.items() if key not in needed)
    if idle > (most := scheduler.limits.encoder_cache):
        detail = f"features of {idle} tokens are kept that nobody needs, over {most}"
        yield Breach("encoder_cache", detail)


def _running_adapters(scheduler: Scheduler) -> Iterator[Breach]:
    users = [sample.request for sample in scheduler.running if sample.request.spec.adapter]
    if (count := len({request.spec.adapter for request in users})) > scheduler.limits.max_loras:
        detail = f"{count} adapters run, over max_loras={scheduler.limits.max_loras}"
        yield Breach("adapter_budget", detail, [request.id for request in users])
