"""The KV pool's blocks: who holds them, which are free, and which can be found by their contents."""

import hashlib
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence

from tpullm.config import Limits
from tpullm.media import Span
from tpullm.plan import NO_BLOCK, BlockTable, Tables
from tpullm.request import Order, Sample

Key = tuple[int, bytes]
"""A cache group, and the hash of all the tokens up to a block's end."""


def root_hash(order: Order) -> bytes:
    """The start of a hash chain: all that decides a request's KV besides its tokens and the weights.

    New weights empty the pool, so they need no place here.
    """
    steering = [(layer, vector.tobytes()) for layer, vector in order.steering.items()]
    return hashlib.sha256(
        ascii((order.cache_salt, order.adapter and order.adapter.key, steering)).encode()
    ).digest()


def block_hash(parent: bytes, token_ids: Sequence[int], spans: Iterable[Span]) -> bytes:
    contents = b"".join(span.start.to_bytes(8) + span.input.key for span in spans)
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + contents).digest()


def hash_chain(sample: Sample, block_size: int) -> list[bytes]:
    """The hashes of a sample's full blocks.

    The chain belongs to the sample, not to its blocks, so no eviction can break it.
    """
    chain, order = sample.block_hashes, sample.request.order
    for index in range(len(chain), sample.num_tokens // block_size):
        parent, start, end = (
            chain[-1] if chain else root_hash(order),
            index * block_size,
            (index + 1) * block_size,
        )
        chain.append(block_hash(parent, sample.tokens(start, end), order.spans_in(start, end)))
    return chain


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        """In the order they will be reused: blocks with nothing cached, then the least recently used."""
        self.key_of: dict[int, Key] = {}
        self.block_of: dict[Key, int] = {}

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.free.pop(block, None)
            self.ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # A sequence's tail is freed first, because it is useless once its head has been evicted.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free[block] = None
                if block not in self.key_of:
                    self.free.move_to_end(block, last=False)

    def publish(self, block: int, key: Key) -> None:
        """Make a block findable. Its KV must be written. Of two equal blocks, the first stays."""
        if key not in self.block_of:
            self.block_of[key] = block
            self.key_of[block] = key

    def forget(self, blocks: Iterable[int]) -> tuple[int, ...]:
        """Drop these blocks from the prefix cache, and return those that were in it."""
        cached = tuple(block for block in blocks if block in self.key_of)
        for block in cached:
            del self.block_of[self.key_of.pop(block)]
        return cached


class PoolSketch:
    """The pool as it would be after some changes, at a cost that follows the changes and not the pool."""

    def __init__(self, pool: BlockPool) -> None:
        self.num_free = len(pool.free)
        self._pool = pool
        self._ref_changes: Counter[int] = Counter()
        self._overwritten: set[int] = set()
        self._never_held = iter(pool.free)
        self._released: deque[int] = deque()

    def lookup(self, hashes: Sequence[bytes], limits: Limits) -> Tables:
        """The longest prefix after which every group has all the blocks that its next token would see."""
        length, size = len(hashes), limits.block_size
        while True:
            firsts = [group.first_visible(length * size) // size for group in limits.groups]
            runs = [self._cached_run(group, hashes[first:length]) for group, first in enumerate(firsts)]
            reached = min(first + len(run) for first, run in zip(firsts, runs, strict=True))
            if reached == length:
                return tuple(
                    BlockTable([NO_BLOCK] * first + run) for first, run in zip(firsts, runs, strict=True)
                )
            length = reached

    def _cached_run(self, group: int, hashes: Iterable[bytes]) -> list[int]:
        found = []
        for digest in hashes:
            block = self._pool.block_of.get((group, digest))
            if block is None or block in self._overwritten:
                break
            found.append(block)
        return found

    def is_free(self, block: int) -> bool:
        return self._pool.ref_counts[block] + self._ref_changes[block] == 0

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.num_free -= self.is_free(block)
            self._ref_changes[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._ref_changes[block] -= 1
            if self.is_free(block):
                self.num_free += 1
                self._released.append(block)

    def allocate(self, count: int) -> list[int]:
        blocks: list[int] = []
        while len(blocks) < count:
            block = next(self._never_held, None)
            if block is None:
                block = self._released.popleft()
            if self.is_free(block):
                self.hold([block])
                blocks.append(block)
        self._overwritten.update(blocks)
        return sorted(blocks)  # neighbours in memory are read twice as fast on a CPU
