"""The slots that hold recurrent states, and the snapshots of them that the prefix cache keeps.

A row reads its state from one slot and writes another, so a step that fails leaves the old state whole.
A snapshot is a slot that was written at a block's edge, and so needs no copy. The pool has two slots for
each sample that may run, so no sample ever waits for one.

A snapshot is large, and losing it loses the whole hit. So two rules choose which are evicted. A waiting
sample reserves the one that it will start from. The rest go oldest first, and a first hit does not renew
one, because a conversation moves on from it to a later snapshot.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, takewhile

from tpullm.batch.plan import NO_BLOCK, Row, StateSlots
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, TentativePlan
from tpullm.sched.request import Sample


class RankedSlots(BlockPool):
    def reuse_orders(self, ranks: Mapping[int, float]) -> Sequence[Iterable[int]]:
        """Offer the empty slots, then the snapshots in the order of eviction, then any that a fork claims."""
        (free,) = self.free_in
        return [chain(takewhile(lambda slot: slot not in self.key_of, free), self.key_of, free)]


class RecurrentCache(CacheKind):
    follows_every_token = True

    def __init__(self, limits: Limits, caching: bool) -> None:
        self._block_size, self._caching, self._ranks = limits.block_size, caching, limits.ranks_snapshots
        self.slots = (RankedSlots if self._ranks else BlockPool)(limits.num_states)
        self._latest: dict[Sample, bytes] = {}
        """The name of each running sample's latest snapshot, unless that is one to keep."""
        self.reserved: dict[Sample, int] = {}
        """The slot that each waiting sample holds, if it does."""
        self._num_reservations: Counter[int] = Counter()
        self._num_spare = limits.num_states - 2 * limits.max_num_seqs
        self._hit_before: set[int] = set()

    def make_way(self, tentative: TentativePlan, sample: Sample) -> None:
        tentative.over(self.slots).release([slot for slot in sample.state or () if slot != NO_BLOCK])

    def lookup(self, tentative: TentativePlan, hashes: Sequence[bytes]) -> int:
        """End a hit at its last snapshot."""
        slots = tentative.over(self.slots)
        return next((n for n in range(len(hashes), 0, -1) if slots.cached_run(0, hashes[n - 1 : n])), 0)

    def attach(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        if not row.start:
            return row._replace(state=StateSlots())
        digest = sample.block_hashes[row.start // self._block_size - 1]
        (slot,) = tentative.over(self.slots).cached_run(0, [digest])
        return row._replace(state=StateSlots(slot))

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        """End a row where a snapshot is wanted, since a state is written only where its row ends."""
        if not (self._caching and row.is_shareable):
            return end
        hit = tentative.hits.get(sample)
        branch_point = hit.branch_point if hit else sample.prefix_branch_point
        return min([end, *(stop for stop in self._stops(sample, branch_point) if stop > row.start)])

    def allocate(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        assert row.state
        slots, (source, target) = tentative.over(self.slots), row.state
        if row.start and sample.state is None:
            slots.hold([source])
        if target == NO_BLOCK:  # or else a step that failed left it one
            (target,) = slots.allocate(0, 1)
        return row._replace(state=StateSlots(source, target))

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        """Keep a waiting sample's last snapshot from eviction, unless running samples may need the slot."""
        if parent:  # its latest snapshot is one to keep, since the fork will start from it
            self._latest.pop(parent, None)
        if not (self._ranks and self.slots.block_of):
            return
        hashes = sample.hash_chain(self._block_size)[: sample.first_logits_position // self._block_size]
        snapshots = (self.slots.block_of.get((0, digest)) for digest in reversed(hashes))
        slot = next((slot for slot in snapshots if slot is not None), None)
        has_room = slot in self._num_reservations or len(self._num_reservations) < self._num_spare
        if slot is not None and has_room:
            self.slots.hold([slot])
            self.reserved[sample] = slot
            self._num_reservations[slot] += 1

    def reserve(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        for sample, row in zip(samples, rows, strict=True):
            assert row.state
            (source, target), old_slots = row.state, sample.state or ()
            self.slots.forget([target])
            self._hit_before.discard(target)
            self.slots.hold([slot for slot in row.state if slot != NO_BLOCK and slot not in old_slots])
            self._end_reservation(sample)
            if source not in old_slots and source in self.slots.key_of:
                self._note_hit(sample, source)
            sample.state = row.state

    def advance(self, sample: Sample, row: Row) -> None:
        assert row.state
        self._release([row.state.source])
        sample.state = StateSlots(row.state.target)
        # A sample that stopped early in a row of several steps has a state that ran on without it.
        at_edge = sample.num_computed == row.kept_end and not row.kept_end % self._block_size
        if at_edge and self._caching and row.is_shareable:
            self._snapshot(sample, row.state.target)

    def release(self, sample: Sample) -> None:
        self._release(sample.state or ())
        self._end_reservation(sample)
        self._latest.pop(sample, None)

    def _stops(self, sample: Sample, branch_point: int) -> tuple[int, int]:
        """Return the positions whose snapshots are kept however far the sample goes."""
        return branch_point, self._last_prompt_edge(sample)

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

    def _snapshot(self, sample: Sample, slot: int) -> None:
        """Keep the state. Besides those at its stops a sample keeps one, for a next turn or a preemption."""
        digest = sample.hash_chain(self._block_size)[sample.num_computed // self._block_size - 1]
        if (0, digest) in self.slots.block_of:
            return
        self.slots.publish(slot, (0, digest))
        if (older := self.slots.block_of.get((0, self._latest.pop(sample, b"")))) is not None:
            self.slots.hold([older])  # so that its release puts it first in line to be reused
            self.slots.forget([older])
            self.slots.release([older])
        if sample.num_computed not in self._stops(sample, sample.prefix_branch_point):
            self._latest[sample] = digest

    def _release(self, slots: Sequence[int]) -> None:
        self.slots.release([slot for slot in slots if slot != NO_BLOCK])
