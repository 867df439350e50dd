"""Which cached block is evicted, where that is not simply the least recently used."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import merge
from itertools import chain, takewhile
from typing import Protocol, runtime_checkable

from sortedcontainers import SortedList

from tpullm.base.arguments import config_check
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.request import Sample
from tpullm.sched.user_calls import calling, policy_error


@dataclass(frozen=True, slots=True)
class BlockView:
    """A cached block that no sample holds any longer."""

    id: int
    index: int
    """Its place in its text. The first block is 0."""
    token_ids: tuple[int, ...] = field(repr=False)
    metadata: object = field(repr=False, compare=False)
    """That of the latest request to compute or to hit it."""
    replica: int = field(repr=False)
    num_hits: int = 0
    """How many samples have started from it since it entered the pool."""
    last_used: int = 0
    """How many cached blocks were freed before it."""


@runtime_checkable
class EvictionPolicy(Protocol):
    """A user's order of eviction. It must be pure: `engine.plan()` calls it too."""

    def rank(self, block: BlockView) -> float:
        """The lowest rank is evicted first, and of equals the least recently used."""


class LeastFrequentlyUsed:
    def rank(self, block: BlockView) -> float:
        return block.num_hits


def check_eviction(policy: object) -> None:
    if not isinstance(policy, EvictionPolicy) or isinstance(policy, type):
        config_check.choice("prefix_eviction, unless it is an object with rank(),", policy, ["lru", "lfu"])


def new_pool(limits: Limits, policy: str | EvictionPolicy) -> BlockPool:
    if not isinstance(policy, str):
        return RankedPool(limits, policy, "lowest_rank")
    if policy == "lfu":
        return RankedPool(limits, LeastFrequentlyUsed(), "least_frequently_used")
    return BlockPool(limits.num_blocks, limits.pools)


Entry = tuple[float, int, int]
"""A block's rank, its `last_used` and its id."""


class RankedPool(BlockPool):
    """A block is ranked once each time that it is freed, so a step never looks through the pool.

    The next plan asks for the rank, because only there can a policy fail without harm.
    """

    def __init__(self, limits: Limits, policy: EvictionPolicy, reason: str) -> None:
        super().__init__(limits.num_blocks, limits.pools)
        self._policy, self.eviction_reason = policy, reason
        self._views: dict[int, BlockView] = {}
        self._num_freed = 0
        self._unranked: dict[int, None] = {}
        self._entries: dict[int, Entry] = {}
        self._ranked: list[SortedList] = [SortedList() for _ in limits.pools]

    def rank_freed(self) -> Mapping[int, float]:
        return {block: self._rank(self._views[block]) for block in self._unranked}

    def keep_ranks(self, ranks: Mapping[int, float]) -> None:
        for block, rank in ranks.items():
            del self._unranked[block]
            self._entries[block] = self._entry(block, rank)
            self._ranked[self.pool_of[block]].add(self._entries[block])

    def reuse_orders(self, ranks: Mapping[int, float]) -> Sequence[Iterable[int]]:
        """Offer the empty blocks, then the cached ones by rank, then any that a fork claims."""
        newest = sorted(self._entry(block, rank) for block, rank in ranks.items())
        orders: list[Iterable[int]] = []
        for pool, free in enumerate(self.free_in):
            empty = takewhile(lambda block: block not in self.key_of, free)
            entries = merge(self._ranked[pool], [e for e in newest if self.pool_of[e[-1]] == pool])
            orders.append(chain(empty, (block for _, _, block in entries), free))
        return orders

    def note_use(self, sample: Sample, indices: range, is_hit: bool) -> None:
        request = sample.request
        for table in sample.tables:
            for index in indices:
                if (block := table[index]) in self.key_of:
                    num_hits = is_hit + (self._views[block].num_hits if block in self._views else 0)
                    text = self.contents[block].text
                    view = BlockView(block, index, text, request.metadata, request.replica, num_hits)
                    self._views[block] = view

    def hold(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        super().hold(blocks)
        self._unrank(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        for block in reversed(blocks):
            if not self.ref_counts[block] and block in self.key_of:
                self._views[block] = replace(self._views[block], last_used=self._num_freed)
                self._num_freed += 1
                self._unranked[block] = None

    def forget(self, blocks: Sequence[int]) -> tuple[int, ...]:
        cached = super().forget(blocks)
        self._unrank(cached)
        for block in cached:
            del self._views[block]
        return cached

    def _unrank(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._unranked.pop(block, None)
            if entry := self._entries.pop(block, None):
                self._ranked[self.pool_of[block]].remove(entry)

    def _entry(self, block: int, rank: float) -> Entry:
        return rank, self._views[block].last_used, block

    def _rank(self, view: BlockView) -> float:
        with calling(self._policy, "rank"):
            rank = self._policy.rank(view)
            if isinstance(rank, numbers.Real) and math.isfinite(rank):
                return float(rank)
        raise policy_error(self._policy, "rank", f"must return a finite number, got {reprlib.repr(rank)}")
