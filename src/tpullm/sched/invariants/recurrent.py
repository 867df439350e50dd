"""The rules about recurrent states."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import NO_BLOCK
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import Sample
from tpullm.sched.scheduler import Scheduler


def slot_breaches(scheduler: Scheduler, samples: Sequence[Sample]) -> Iterator[Breach]:
    if scheduler.states is None:
        return
    pool = scheduler.states.slots
    held = Counter(slot for sample in samples for slot in sample.state if slot != NO_BLOCK)
    held.update(scheduler.states.reserved.values())
    for sample in scheduler.states.reserved.keys() - set(scheduler.waiting):
        yield Breach("state_slots", "it reserves a snapshot, and is not waiting", [sample.request.id])
    for slot, count in enumerate(pool.ref_counts):
        if count != held[slot] or (slot in pool.free) == bool(count):
            detail = f"slot {slot} has {held[slot]} holders and a count of {count}"
            yield Breach("state_slots", detail, [s.request.id for s in samples if slot in s.state])
    for sample in samples:
        source, target = sample.state
        if (source == NO_BLOCK) != (sample.num_computed == 0):
            detail = f"it has {'no' if source == NO_BLOCK else 'a'} state at position {sample.num_computed}"
            yield Breach("state_slots", detail, [sample.request.id])
        if held[target] > 1 or target in pool.key_of:
            yield Breach("exclusive_writes", f"slot {target} is shared or cached", [sample.request.id])


class StateHistory:
    """What each slot was computed from, followed through the batches alone."""

    def __init__(self) -> None:
        self._sound: dict[int, object] = {}
        self._underway: dict[Sample, tuple[int, object]] = {}

    def forget(self) -> None:
        self._sound = {}

    def breaches(self, decision: Decision, batch: Batch) -> Iterator[Breach]:
        self._underway = {}
        if batch.states is None:
            return
        rows = zip(decision.plan.rows, decision.samples, batch.states.tolist(), strict=True)
        for row, sample, (num_kept, source, target) in rows:
            found = _inputs(sample, 0) if source == NO_BLOCK else self._sound.get(source)
            if found != _inputs(sample, row.start):
                detail = f"slot {source} does not hold the state of its first {row.start} tokens"
                yield Breach("recurrent_state", detail, [row.request_id])
            if row.start + num_kept > sample.num_tokens:
                yield Breach("recurrent_state", "a draft would enter its state", [row.request_id])
            self._sound.pop(target, None)
            self._underway[sample] = target, _inputs(sample, row.start + num_kept)

    def executed(self, corrupt: Collection[Sample]) -> None:
        self._sound.update(written for sample, written in self._underway.items() if sample not in corrupt)


def _inputs(sample: Sample, length: int) -> object:
    spec = sample.request.spec
    pictures = [(span.start, span.input.key) for span in spec.spans if span.start < length]
    adapter = spec.adapter and spec.adapter.key
    return (
        spec.cache_salt,
        adapter,
        spec.steering_bytes,
        spec.hooks.changes_kv,
        sample.tokens(0, length),
        pictures,
    )
