"""The rules that take a memory of earlier steps: what each block and each state was computed from."""

from collections.abc import Collection, Iterator

from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Row
from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision
from tpullm.sched.request import KVIdentity, Sample


class BlockHistory:
    """Knows which weights each block was begun with, followed through the plans alone."""

    def __init__(self) -> None:
        self.version: int | None = None
        self._begun_with: dict[int, int | None] = {}

    def breaches(self, decision: Decision, block_size: int) -> Iterator[Breach]:
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            num_hits = row.start // block_size if sample in decision.admitted else 0
            hits = [block for table in row.tables for block in table[:num_hits] if block >= 0]
            old = [block for block in hits if self._begun_with.get(block) != self.version]
            if old and not sample.request.forked_from:
                yield Breach("kept_kv", "it is given blocks of older weights", [row.request_id], old)
            for table in row.tables:
                self._begun_with.update(dict.fromkeys(table[-(-row.start // block_size) :], self.version))


class StateHistory:
    """Knows what each slot was computed from, followed through the batches alone."""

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
