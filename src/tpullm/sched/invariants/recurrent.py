"""The rules about recurrent states."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import NO_BLOCK, Row, StateSlots
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import KVIdentity, Sample
from tpullm.sched.scheduler import Scheduler


def slot_breaches(scheduler: Scheduler, samples: Sequence[Sample]) -> Iterator[Breach]:
    if (states := scheduler.caches.states) is None:
        return
    pool, slots_of = states.slots, {sample: sample.state or StateSlots() for sample in samples}
    held = Counter(slot for slots in slots_of.values() for slot in slots if slot != NO_BLOCK)
    held.update(states.reserved.values())
    for sample in states.reserved.keys() - set(scheduler.waiting):
        yield Breach("state_slots", "it reserves a snapshot, and is not waiting", [sample.request.id])
    for slot, count in enumerate(pool.ref_counts):
        if count != held[slot] or (slot in pool.free) == bool(count):
            detail = f"slot {slot} has {held[slot]} holders and a count of {count}"
            yield Breach("state_slots", detail, [s.request.id for s in samples if slot in slots_of[s]])
    for sample, (source, target) in slots_of.items():
        if (source == NO_BLOCK) != (sample.num_computed == 0):
            detail = f"it has {'no' if source == NO_BLOCK else 'a'} state at position {sample.num_computed}"
            yield Breach("state_slots", detail, [sample.request.id])
        if held[target] > 1 or target in pool.key_of:
            yield Breach("exclusive_writes", f"slot {target} is shared or cached", [sample.request.id])


class StateHistory:
    """What each slot was computed from, followed through the batches alone."""

    def __init__(self) -> None:
        self._sound: dict[int, tuple[KVIdentity, set[int]]] = {}
        """For each slot, the tokens that it has taken in, and the blocks that they did not see."""
        self._underway: list[tuple[Sample, Row, int]] = []

    def forget(self) -> None:
        self._sound = {}

    def breaches(self, decision: Decision, batch: Batch) -> Iterator[Breach]:
        self._underway = []
        if batch.states is None:
            return
        rows = zip(decision.plan.rows, decision.samples, batch.states.tolist(), strict=True)
        for row, sample, (num_kept, source, target) in rows:
            identity, unseen = self._sound.get(source, (sample.kv_identity(0, 0), set()))
            if identity != sample.kv_identity(0, row.start) or not unseen.issubset(row.dropped):
                detail = f"slot {source} does not hold the state of its first {row.start} tokens"
                yield Breach("recurrent_state", detail, [row.request_id])
            if row.start + num_kept > sample.num_tokens:
                yield Breach("recurrent_state", "a draft would enter its state", [row.request_id])
            self._sound.pop(target, None)
            self._underway.append((sample, row._replace(token_ids=row.token_ids[:num_kept]), target))

    def executed(self, corrupt: Collection[Sample]) -> None:
        """Note the states that were written. A row that stopped before its last step leaves none."""
        for sample, row, target in self._underway:
            end = row.end + row.num_steps - 1
            if sample not in corrupt and end <= sample.num_tokens:
                self._sound[target] = sample.kv_identity(0, end), set(row.dropped)
