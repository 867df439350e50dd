"""The slots that hold recurrent states, and the snapshots of them that the prefix cache keeps.

A row reads its state from one slot and writes another, so a step that fails leaves the old state whole.
A snapshot is a slot that was written at a block's edge, and so needs no copy. The pool has two slots for
each sample that may run, so no sample ever waits for one.

A snapshot is large, and losing it loses the whole hit. So two rules choose which are evicted. A waiting
sample reserves the one that it will start from. The rest go oldest first, and a first hit does not renew
one, because a conversation moves on from it to a later snapshot.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

from tpullm.batch.plan import NO_BLOCK, Row, StateSlots
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool, PoolSketch, hash_chain
from tpullm.sched.request import Sample


class StatePool:
    def __init__(self, limits: Limits, caching: bool) -> None:
        self.slots = BlockPool(limits.num_states)
        self._block_size, self._caching = limits.block_size, caching
        self._latest: dict[Sample, bytes] = {}
        """The name of each running sample's latest snapshot, unless that is one to keep."""
        self.reserved: dict[Sample, int] = {}
        """The slot that each waiting sample holds, if it does."""
        self._num_reservations: Counter[int] = Counter()
        self._num_spare = limits.num_states - 2 * limits.max_num_seqs
        self._ranks = limits.ranks_snapshots
        self._hit_before: set[int] = set()

    def stops(self, sample: Sample, prefix_branch_point: int) -> tuple[int, ...]:
        """Where a snapshot is kept: where the prompt parted from a cached one, and at its own last edge."""
        return (prefix_branch_point, self._last_prompt_edge(sample)) if self._caching else ()

    def reuse_order(self) -> Iterable[int]:
        """List the empty slots, and then the snapshots in the order of eviction. Some may be held."""
        free, snapshots = self.slots.free, self.slots.key_of
        return chain(takewhile(lambda slot: slot not in snapshots, free), snapshots) if self._ranks else free

    def reserve(self, sample: Sample) -> None:
        """Keep a waiting sample's last snapshot from eviction, unless running samples may need the slot."""
        if not (self._ranks and self.slots.block_of):
            return
        hashes = hash_chain(sample, self._block_size)[: sample.first_logits_position // self._block_size]
        found = (self.slots.block_of.get((0, digest)) for digest in reversed(hashes))
        slot = next((slot for slot in found if slot is not None), None)
        has_room = slot in self._num_reservations or len(self._num_reservations) < self._num_spare
        if slot is not None and has_room:
            self.slots.hold([slot])
            self.reserved[sample] = slot
            self._num_reservations[slot] += 1

    def take(self, sample: Sample, slots: StateSlots) -> None:
        new = [slot for slot in slots if slot not in sample.state]
        self.slots.forget([slots.target])
        self._hit_before.discard(slots.target)
        self.slots.hold(slot for slot in new if slot != NO_BLOCK)
        self._end_reservation(sample)
        if slots.source in new and slots.source in self.slots.key_of:
            self._note_hit(sample, slots.source)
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
        self._end_reservation(sample)
        self._latest.pop(sample, None)

    def _last_prompt_edge(self, sample: Sample) -> int:
        last = len(sample.prompt_ids) - 1
        return last - last % self._block_size

    def _note_hit(self, sample: Sample, slot: int) -> None:
        """Renew a snapshot that several samples have started from, or that this one will not replace."""
        if slot in self._hit_before or sample.num_computed >= self._last_prompt_edge(sample):
            self.slots.key_of[slot] = self.slots.key_of.pop(slot)
        self._hit_before.add(slot)

    def _end_reservation(self, sample: Sample) -> None:
        if (slot := self.reserved.pop(sample, None)) is not None:
            self.slots.release([slot])
            self._num_reservations[slot] -= 1
            if not self._num_reservations[slot]:
                del self._num_reservations[slot]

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
        if sample.num_computed not in self.stops(sample, sample.prefix_branch_point):
            self._latest[sample] = digest

    def _release(self, slots: Sequence[int]) -> None:
        self.slots.release([slot for slot in slots if slot != NO_BLOCK])


class StateSketch:
    """What one plan would do with the slots."""

    def __init__(self, pool: StatePool) -> None:
        self._pool, self._slots = pool, PoolSketch(pool.slots, [pool.reuse_order()])

    def last_snapshot(self, hashes: Sequence[bytes]) -> int:
        """After how many of these blocks it was taken, or 0."""
        return next((n for n in range(len(hashes), 0, -1) if self._slots.cached_run(0, hashes[n - 1 : n])), 0)

    def reach(self, sample: Sample, start: int, end: int, prefix_branch_point: int) -> int:
        """A state is written where its row ends, so a row ends where a snapshot is wanted."""
        return min([end, *(stop for stop in self._pool.stops(sample, prefix_branch_point) if stop > start)])

    def slots(self, sample: Sample, hits: Sequence[bytes]) -> StateSlots:
        """`hits` name the blocks that a sample is being admitted with."""
        source, target = sample.state
        if hits:
            (source,) = self._slots.cached_run(0, hits[-1:])
            self._slots.hold([source])
        if target == NO_BLOCK:  # or else a step that failed left it one
            (target,) = self._slots.allocate(0, 1)
        return StateSlots(source, target)
