"""The slots that hold recurrent states, and the few snapshots of them that the prefix cache keeps.

A row reads its state from one slot and writes another, so a step that fails leaves the old state whole.
A snapshot is a slot that was written at a block's edge, and so needs no copy. The pool has two slots for
each sample that may run, so no sample ever waits for one.
"""

from collections.abc import Sequence

from tpullm.boundary.plan import NO_BLOCK, Row, StateSlots
from tpullm.config import Limits
from tpullm.samples.request import Sample
from tpullm.sched.blocks import BlockPool, PoolSketch, hash_chain


class StatePool:
    def __init__(self, limits: Limits, caching: bool) -> None:
        self.slots = BlockPool(limits.num_states)
        self._block_size, self._caching = limits.block_size, caching
        self._latest: dict[Sample, bytes] = {}
        """The name of each running sample's latest snapshot, unless that is one to keep."""

    def stops(self, sample: Sample, parting: int) -> tuple[int, ...]:
        """Where a snapshot is kept: where the prompt parted from a cached one, and at its own last edge."""
        last = len(sample.prompt_ids) - 1
        return (parting, last - last % self._block_size) if self._caching else ()

    def take(self, sample: Sample, slots: StateSlots) -> None:
        new = [slot for slot in slots if slot not in sample.state]
        self.slots.forget([slots.target])
        self.slots.hold(slot for slot in new if slot != NO_BLOCK)
        sample.state = slots

    def advance(self, sample: Sample, row: Row) -> None:
        source, written = sample.state
        self._release([source])
        sample.state = StateSlots(written)
        if self._caching and sample.num_computed == row.kept_end and not row.kept_end % self._block_size:
            self._snapshot(sample)

    def keep_latest(self, sample: Sample) -> None:
        """A fork will start from it."""
        self._latest.pop(sample, None)

    def release(self, sample: Sample) -> None:
        self._release(sample.state)
        self._latest.pop(sample, None)

    def _snapshot(self, sample: Sample) -> None:
        """Besides those at its stops a sample leaves one, for a next turn or a return from preemption."""
        digest = hash_chain(sample, self._block_size)[sample.num_computed // self._block_size - 1]
        if (0, digest) in self.slots.block_of:
            return
        self.slots.publish(sample.state.source, (0, digest))
        if (older := self.slots.block_of.get((0, self._latest.pop(sample, b"")))) is not None:
            self.slots.hold([older])  # so that its release puts it first in line to be reused
            self.slots.forget([older])
            self.slots.release([older])
        if sample.num_computed not in self.stops(sample, sample.parting):
            self._latest[sample] = digest

    def _release(self, slots: Sequence[int]) -> None:
        self.slots.release([slot for slot in slots if slot != NO_BLOCK])


class StateSketch:
    """What one plan would do with the slots."""

    def __init__(self, pool: StatePool) -> None:
        self._pool, self._slots = pool, PoolSketch(pool.slots)

    def last_snapshot(self, hashes: Sequence[bytes]) -> int:
        """After how many of these blocks it was taken, or 0."""
        return next((n for n in range(len(hashes), 0, -1) if self._slots.cached_run(0, hashes[n - 1 : n])), 0)

    def reach(self, sample: Sample, start: int, end: int, parting: int) -> int:
        """A state is written where its row ends, so a row ends where a snapshot is wanted."""
        return min([end, *(stop for stop in self._pool.stops(sample, parting) if stop > start)])

    def slots(self, sample: Sample, hits: Sequence[bytes]) -> StateSlots:
        """`hits` name the blocks that a sample is being admitted with."""
        source, target = sample.state
        if hits:
            (source,) = self._slots.cached_run(0, hits[-1:])
            self._slots.hold([source])
        if target == NO_BLOCK:  # or else a step that failed left it one
            (target,) = self._slots.allocate(0, 1)
        return StateSlots(source, target)
