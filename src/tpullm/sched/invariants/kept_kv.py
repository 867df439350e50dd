"""The rule about KV that outlived its weights."""

from collections.abc import Iterator

from tpullm.sched.invariants.breach import Breach
from tpullm.sched.planner import Decision


class BlockHistory:
    """Which weights each block was begun with, followed through the plans alone."""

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
