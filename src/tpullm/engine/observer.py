"""Hooks through which optional parts, such as the recorder and the auditor, watch the engine."""

from collections.abc import Sequence

from tpullm.batch.inputs import Batch
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import SamplingMetadata
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request


class Observer:
    """After an interrupt, the last of the first six calls may come again with the same objects."""

    def added(self, request: Request) -> None: ...

    def aborted(self, requests: Sequence[Request]) -> None: ...

    def cache_reset(self) -> None: ...

    def weights_updated(self, version: int, keep_kv: bool) -> None: ...

    def planned(self, step: int, decision: Decision, now: float) -> None: ...

    def executed(self, decision: Decision, results: CheckedOutput, now: float) -> None: ...

    def planning(self, replica: int) -> None:
        """A step is about to ask this replica for its plan."""

    def reserved(self, decision: Decision, batch: Batch, sampling: SamplingMetadata) -> None:
        """The step is about to be executed."""

    def committed(self, decision: Decision) -> None: ...

    def rebuilt(self, replica: int) -> None: ...

    def settled(self) -> None:
        """An operation is over."""

    def warming_up(self) -> None: ...

    def closed(self) -> None: ...
