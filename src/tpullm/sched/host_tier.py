"""The tier in the host's memory, to which the pools move what they evict, and from which a hit takes it back.

A page is filed under its key in the prefix cache, so it can only serve the same tokens, adapter and weights.
It is in one place at a time: a load takes it off the host. The oldest pages go when the tier is full.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tpullm.batch.plan import BlockTable, Row, Transfer
from tpullm.config import Limits
from tpullm.sched.blocks import ON_HOST, BlockPool, Key
from tpullm.sched.cache_kind import CacheKind, TentativePlan
from tpullm.sched.request import KVIdentity, Sample


@dataclass(slots=True)
class HostPage:
    num_bytes: int
    contents: KVIdentity | None
    data: list[object] = field(default_factory=list)
    """What each owner of a pool gave for it. The step fills this in, and only they can read it."""


class HostTier(CacheKind):
    """The other kinds put ON_HOST in a row where a hit is here, and this gives those places blocks."""

    def __init__(self, limits: Limits, pool: BlockPool, slots: BlockPool) -> None:
        self._limits, self._pool, self._slots = limits, pool, slots
        self.pages: OrderedDict[tuple[bool, Key], HostPage] = OrderedDict()
        """By whether it is a state and by its key, oldest first."""
        self.num_bytes = 0
        self.underway: list[HostPage] = []
        """The page of each transfer of the plan that was last reserved, until the step has moved them."""
        if limits.offload_bytes:
            pages = self.pages  # the pools must not hold the tier, which holds them
            pool.is_on_host = lambda key: (False, key) in pages
            slots.is_on_host = lambda key: (True, key) in pages

    def allocate(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        if sample.tables:
            return row
        tables = []
        for group, table in enumerate(row.tables):
            blocks, pool = list(table), self._limits.groups[group].pool
            indices = [index for index, block in enumerate(table) if block == ON_HOST]
            loaded = tentative.blocks.load(pool, [(group, sample.block_hashes[index]) for index in indices])
            for index, block in zip(indices, loaded, strict=True):
                blocks[index] = block
            tables.append(BlockTable(blocks))
        if row.state and row.state.source == ON_HOST:
            digest = sample.block_hashes[row.start // self._limits.block_size - 1]
            (slot,) = tentative.over(self._slots).load(0, [(0, digest)])
            row = row._replace(state=row.state._replace(source=slot))
        return row._replace(tables=tuple(tables))

    def transfers(self, tentative: TentativePlan) -> Iterable[Transfer]:
        offloads, loads = [], []
        for is_state, pool in ((False, self._pool), (True, self._slots)):
            planned = tentative.over(pool)
            offloads += [self._transfer("offload", b, is_state, pool.key_of[b]) for b in planned.evicted]
            loads += [self._transfer("load", block, is_state, key) for key, block in planned.loads.items()]
        return offloads + loads

    def move(self, transfers: Sequence[Transfer]) -> None:
        """File a plan's pages where they are going. A page may leave one block and come back to another."""
        self.underway = []
        for transfer in transfers:
            pool, place = self._slots if transfer.is_state else self._pool, (transfer.is_state, transfer.key)
            if transfer.kind == "offload":
                page = HostPage(transfer.num_bytes, pool.contents.get(transfer.block))
                self._discard(place)
                self.pages[place] = page
                self.num_bytes += page.num_bytes
                pool.forget([transfer.block])
            else:
                page = self.pages[place]
                self._discard(place)
                pool.forget([transfer.block])
                pool.publish(transfer.block, transfer.key, page.contents)
            self.underway.append(page)
        while self.num_bytes > self._limits.offload_bytes:
            self._discard(next(iter(self.pages)))

    def forget(self, hashes: Iterable[bytes]) -> None:
        for digest in hashes:
            self._discard((True, (0, digest)))
            for group in range(len(self._limits.groups)):
                self._discard((False, (group, digest)))

    def clear(self) -> None:
        self.pages.clear()
        self.num_bytes = 0

    def _discard(self, place: tuple[bool, Key]) -> None:
        if page := self.pages.pop(place, None):
            self.num_bytes -= page.num_bytes

    def _transfer(self, kind: Literal["offload", "load"], block: int, is_state: bool, key: Key) -> Transfer:
        limits = self._limits
        num_bytes = limits.state_bytes if is_state else limits.page_bytes[self._pool.pool_of[block]]
        return Transfer(kind, block, is_state, num_bytes, key)
