"""The KV pool's blocks: who holds them, which are free, and which can be found by their contents."""

import hashlib
from array import array
from collections import ChainMap, Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from operator import le

from tpullm.batch.media import Span
from tpullm.batch.plan import NO_BLOCK, BlockTable, Tables
from tpullm.config import Limits
from tpullm.sched.contents import Contents
from tpullm.sched.request import Epochs, RequestSpec, Sample

Key = tuple[int, bytes]
"""A cache group, and the hash of all the tokens up to a block's end."""


def root_hash(spec: RequestSpec) -> bytes:
    """The start of a hash chain: all that decides a request's KV besides its tokens and the weights.

    New weights empty the pool or begin an epoch, so they need no place here.
    """
    steering = [(layer, vector.tobytes()) for layer, vector in spec.steering.items()]
    return hashlib.sha256(
        ascii((spec.cache_salt, spec.adapter and spec.adapter.key, steering, spec.hooks.changes_kv)).encode()
    ).digest()


def block_hash(parent: bytes, token_ids: Sequence[int], spans: Iterable[Span], epochs: Epochs = ()) -> bytes:
    """`epochs` are those that begin in the block."""
    if epochs:
        parent = hashlib.sha256(b"epochs" + parent + repr(epochs).encode()).digest()
    contents = b"".join(span.start.to_bytes(8) + span.input.key for span in spans)
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + contents).digest()


def hash_chain(sample: Sample, block_size: int) -> list[bytes]:
    """The hashes of a sample's full blocks.

    The chain belongs to the sample, not to its blocks, so no eviction can break it.
    """
    chain, spec = sample.block_hashes, sample.request.spec
    for index in range(len(chain), sample.num_tokens // block_size):
        parent, start, end = (
            chain[-1] if chain else root_hash(spec),
            index * block_size,
            (index + 1) * block_size,
        )
        epochs = sample.epochs and tuple(epoch for epoch in sample.epochs if start <= epoch[0] < end)
        chain.append(block_hash(parent, sample.tokens(start, end), spec.spans_in(start, end), epochs))
    return chain


def enter_epoch(sample: Sample, epoch: int, position: int, block_size: int) -> None:
    """The sample's KV from `position` on will be of this epoch, and so its blocks there get other names."""
    epochs = tuple(earlier for earlier in sample.epochs if earlier[0] < position)
    if epoch != (epochs[-1][1] if epochs else 0):
        epochs += ((position, epoch),)
    if epochs != sample.epochs:
        del sample.block_hashes[position // block_size :]
        sample.epochs = epochs


class BlockPool:
    """The blocks of all the pools, numbered through. By default there is one."""

    def __init__(self, num_blocks: int, pools: Sequence[range] = ()) -> None:
        pools = pools or [range(num_blocks)]
        self.ref_counts = [0] * num_blocks
        self.pool_of = [pool for pool, blocks in enumerate(pools) for _ in blocks]
        self.free_in: list[OrderedDict[int, None]] = [OrderedDict.fromkeys(blocks) for blocks in pools]
        """In the order they will be reused: blocks with nothing cached, then the least recently used."""
        self.key_of: dict[int, Key] = {}
        self.block_of: dict[Key, int] = {}
        self.contents: dict[int, Contents] = {}
        """What each cached block was computed from. Only the invariants read it."""

    @property
    def free(self) -> Mapping[int, None]:
        return ChainMap(*self.free_in) if self.free_in[1:] else self.free_in[0]

    @property
    def num_free(self) -> int:
        return sum(map(len, self.free_in))

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.free_in[self.pool_of[block]].pop(block, None)
            self.ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # A sequence's tail is freed first, because it is useless once its head has been evicted.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                free = self.free_in[self.pool_of[block]]
                free[block] = None
                if block not in self.key_of:
                    free.move_to_end(block, last=False)

    def publish(self, block: int, key: Key) -> None:
        """Make a block findable. Its KV must be written. Of two equal blocks, the first stays."""
        if key not in self.block_of:
            self.block_of[key] = block
            self.key_of[block] = key

    def describe(self, block: int, contents: Contents) -> None:
        """Note what a block holds, if it has just been published."""
        if block in self.key_of:
            self.contents.setdefault(block, contents)

    def forget(self, blocks: Iterable[int]) -> tuple[int, ...]:
        """Drop these blocks from the prefix cache, and return those that were in it."""
        cached = tuple(block for block in blocks if block in self.key_of)
        for block in cached:
            del self.block_of[self.key_of.pop(block)]
            self.contents.pop(block, None)
        return cached


class PoolSketch:
    """The pool as it would be after some changes, at a cost that follows the changes and not the pool."""

    def __init__(self, pool: BlockPool, reuse_orders: Sequence[Iterable[int]] = ()) -> None:
        """`reuse_orders` replace the order in which each pool's free blocks are allocated."""
        self.num_free = [len(free) for free in pool.free_in]
        """In each pool."""
        self._pool = pool
        self._ref_changes: Counter[int] = Counter()
        self._overwritten: set[int] = set()
        self._never_held = [iter(order) for order in reuse_orders or pool.free_in]
        self._released: list[deque[int]] = [deque() for _ in pool.free_in]

    def lookup(self, hashes: Sequence[bytes], limits: Limits) -> Tables:
        """The longest prefix after which every group has all the blocks that its next token would see."""
        length, size = len(hashes), limits.block_size
        while True:
            firsts = [group.first_block(length * size, size) for group in limits.groups]
            runs = [self.cached_run(group, hashes[first:length]) for group, first in enumerate(firsts)]
            reached = min(first + len(run) for first, run in zip(firsts, runs, strict=True))
            if reached == length:
                return tuple(
                    BlockTable([NO_BLOCK] * first + run) for first, run in zip(firsts, runs, strict=True)
                )
            length = reached

    def cached_run(self, group: int, hashes: Iterable[bytes]) -> list[int]:
        found = []
        for digest in hashes:
            block = self._pool.block_of.get((group, digest))
            if block is None or block in self._overwritten:
                break
            found.append(block)
        return found

    def has_room(self, needed: Sequence[int], hits: Iterable[int]) -> bool:
        """For a sample that needs so many blocks of each pool, `hits` among them."""
        room = list(self.num_free)
        for block in hits:
            room[self._pool.pool_of[block]] += not self.is_free(block)
        return all(map(le, needed, room))

    def is_free(self, block: int) -> bool:
        return self._pool.ref_counts[block] + self._ref_changes[block] == 0

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.num_free[self._pool.pool_of[block]] -= self.is_free(block)
            self._ref_changes[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._ref_changes[block] -= 1
            if self.is_free(block):
                self.num_free[self._pool.pool_of[block]] += 1
                self._released[self._pool.pool_of[block]].append(block)

    def allocate(self, pool: int, count: int) -> list[int]:
        blocks: list[int] = []
        while len(blocks) < count:
            block = next(self._never_held[pool], None)
            if block is None:
                block = self._released[pool].popleft()
            if self.is_free(block):
                self.hold([block])
                blocks.append(block)
        self._overwritten.update(blocks)
        return sorted(blocks)  # neighbours in memory are read twice as fast on a CPU
