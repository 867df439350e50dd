"""Each change to an engine is one of these records.

`Core.apply` gives a record to the ledger, the observers and the schedulers, in that order. If Ctrl-C cuts
that short, the ledger and the observers get the same record again, and the schedulers are rebuilt.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features
from tpullm.batch.results import CheckedOutput
from tpullm.batch.sampling import SamplingMetadata
from tpullm.sched.planner import Decision
from tpullm.sched.request import Request, Sample


class Added(NamedTuple):
    request: Request
    parent: Sample | None
    """The sample that a fork goes on from."""


class Aborted(NamedTuple):
    requests: Sequence[Request]


class Planned(NamedTuple):
    replica: int
    decision: Decision
    step: int
    time: float


class Executed(NamedTuple):
    replica: int
    decision: Decision
    results: CheckedOutput
    features: Mapping[bytes, Features]
    time: float


class WeightsUpdated(NamedTuple):
    weights: Sequence[object]
    """Each replica's, as its `WeightStore.conform` returned them."""
    version: int
    keep_kv: bool


class CacheReset:
    pass


# Only observers get the last three, after the fact.


class Committed(NamedTuple):
    """An executed step is complete, and its samples have their drafts for the next."""

    decision: Decision


class Rebuilt(NamedTuple):
    """A replica's scheduler has started again from an empty pool."""

    replica: int


class Closed:
    pass


Change = Added | Aborted | Planned | Executed | WeightsUpdated | CacheReset | Committed | Rebuilt | Closed


class StepInputs(NamedTuple):
    """What one replica is about to execute."""

    replica: int
    decision: Decision
    batch: Batch
    sampling: SamplingMetadata


class Observer:
    """An optional part that follows an engine, such as the trace recorder or the auditor."""

    def apply(self, change: Change) -> None:
        """After an interrupt, the last record may come a second time."""

    def before_plan(self, replica: int) -> None: ...

    def before_execute(self, inputs: StepInputs) -> None: ...

    def before_warmup(self) -> None: ...

    def settled(self) -> None:
        """A step or another change is complete on every replica."""
