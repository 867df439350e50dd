"""The KV pool's blocks: who holds them, which are free, and which can be found by their contents."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import le

from tpullm.sched.request import KVIdentity, Sample

Key = tuple[int, bytes]
"""A block's key is its cache group, and the hash of all the tokens up to its end."""
ON_HOST = 2**31 - 1
"""While a row is planned, this stands for a block or a slot that has yet to come from the host's memory."""


class BlockPool:
    """The blocks of all the pools, numbered through. By default there is one."""

    eviction_reason = "least_recently_used"

    def __init__(self, num_blocks: int, pools: Sequence[range] = ()) -> None:
        pools = pools or [range(num_blocks)]
        self.ref_counts = [0] * num_blocks
        self.pool_of = [pool for pool, blocks in enumerate(pools) for _ in blocks]
        self.free_in: list[OrderedDict[int, None]] = [OrderedDict.fromkeys(blocks) for blocks in pools]
        """Each pool's free blocks, in order of reuse: those with nothing cached, then the least recent."""
        self.key_of: dict[int, Key] = {}
        self.block_of: dict[Key, int] = {}
        self.contents: dict[int, KVIdentity] = {}
        """What each cached block was computed from. The invariants and a ranked pool's views read it."""
        self.claims: dict[int, set[Sample]] = {}
        """The forks that hope to start from each block. Like a cached one, it is reused last."""
        self.is_on_host: Callable[[Key], bool] | None = None
        """It is set if what this pool evicts goes to the host's memory."""

    @property
    def num_free(self) -> int:
        return sum(map(len, self.free_in))

    def reuse_orders(self, ranks: Mapping[int, float]) -> Sequence[Iterable[int]]:
        """List each pool's free blocks in the order of allocation. Held ones among them are passed over."""
        return self.free_in

    # The least recently used block needs no rank. eviction.py has the pool that does.

    def rank_freed(self) -> Mapping[int, float]:
        """Rank the cached blocks that have been freed since the last step, and change nothing."""
        return {}

    def keep_ranks(self, ranks: Mapping[int, float]) -> None: ...

    def note_use(self, sample: Sample, indices: range, is_hit: bool) -> None:
        """Note that these blocks of a sample's tables have been computed, or hit."""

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
                if block not in self.key_of and block not in self.claims:
                    free.move_to_end(block, last=False)

    def publish(self, block: int, key: Key, contents: KVIdentity | None = None) -> None:
        """Make a block findable. Its KV must be written. Of two equal blocks, the first stays."""
        if key not in self.block_of:
            self.block_of[key] = block
            self.key_of[block] = key
            if contents:
                self.contents[block] = contents

    def forget(self, blocks: Sequence[int]) -> tuple[int, ...]:
        """Stop offering these blocks to anybody, and return those that were in the prefix cache."""
        for block in blocks:
            self.claims.pop(block, None)
        cached = tuple(block for block in blocks if block in self.key_of)
        for block in cached:
            del self.block_of[self.key_of.pop(block)]
            self.contents.pop(block, None)
        return cached

    def claim(self, blocks: Iterable[int], fork: Sample) -> None:
        for block in blocks:
            self.claims.setdefault(block, set()).add(fork)

    def unclaim(self, blocks: Iterable[int], fork: Sample) -> None:
        for block in self.claims.keys() & blocks:
            self.claims[block].discard(fork)
            if not self.claims[block]:
                del self.claims[block]

    def keeps(self, blocks: Iterable[int], fork: Sample) -> bool:
        """Check that these blocks still hold what they did when the fork claimed them."""
        return all(fork in self.claims.get(block, ()) for block in blocks)


class TentativePool:
    """The pool as it would be after some changes, at a cost that follows the changes and not the pool."""

    def __init__(self, pool: BlockPool, ranks: Mapping[int, float]) -> None:
        self.num_free = [len(free) for free in pool.free_in]
        self._pool = pool
        self._ref_changes: Counter[int] = Counter()
        self._overwritten: set[int] = set()
        self._never_held = [iter(order) for order in pool.reuse_orders(ranks)]
        self._released: list[deque[int]] = [deque() for _ in pool.free_in]
        self.evicted: list[int] = []
        """The cached blocks that are overwritten, in the order of eviction."""
        self.loads: dict[Key, int] = {}
        """The block that each page from the host goes to."""

    def keeps(self, blocks: Sequence[int], fork: Sample) -> bool:
        return self._pool.keeps(blocks, fork) and self._overwritten.isdisjoint(blocks)

    def cached_run(self, group: int, hashes: Iterable[bytes]) -> list[int]:
        """Find the blocks of these hashes, up to the first that is neither cached nor on the host."""
        blocks, is_on_host = [], self._pool.is_on_host
        for digest in hashes:
            block = self._pool.block_of.get((group, digest))
            if block is None or block in self._overwritten:
                # One that this step overwrites is on the host by the time that pages are loaded.
                if not is_on_host or (block is None and not is_on_host((group, digest))):
                    break
                block = self.loads.get((group, digest), ON_HOST)
            blocks.append(block)
        return blocks

    def has_room(self, needed: Sequence[int], hits: Iterable[int]) -> bool:
        """Check that there are `needed` blocks in each pool for a sample, counting its `hits`."""
        room = list(self.num_free)
        for block in hits:
            if block != ON_HOST and not self.is_free(block):  # a free one is counted already
                room[self._pool.pool_of[block]] += 1
        return all(map(le, needed, room))

    def is_free(self, block: int) -> bool:
        return self._pool.ref_counts[block] + self._ref_changes[block] == 0

    def hold(self, blocks: Iterable[int]) -> None:
        for block in filter(ON_HOST.__ne__, blocks):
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
        self.evicted += filter(self._pool.key_of.__contains__, blocks)
        return sorted(blocks)  # neighbours in memory are read twice as fast on a CPU

    def load(self, pool: int, keys: Sequence[Key]) -> list[int]:
        """Allocate a block for each of these pages from the host."""
        blocks = self.allocate(pool, len(keys))
        self.loads.update(zip(keys, blocks, strict=True))
        return blocks
