"""The boundary between the engine and whatever runs the model. Provisional.

An executor knows no requests. It is given arrays of integers that the scheduler chose, and keeps
nothing between steps but the KV pool and copies of the adapters that it was last given.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features, Pixels
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata

Hidden = TypeVar("Hidden")


class PoolOwner(Protocol):
    def pool_lost(self) -> bool:
        """Whether a failure took the KV pool with it. Asked before every operation, so it must be cheap."""

    def reset_pool(self) -> None: ...

    def release_pool(self) -> None:
        """Give back the pool's memory. It then counts as lost."""

    def warmup(self) -> None: ...

    def close(self) -> None: ...


class Executor(PoolOwner, Protocol[Hidden]):
    def encode(self, pixels: Pixels) -> Features:
        """Only a model that reads images is asked."""

    def forward(self, batch: Batch) -> Hidden:
        """Write the batch's KV, and return a handle on the model's state at the draws."""

    def start_sampling(self, hidden: Hidden, sampling: SamplingMetadata) -> Hidden:
        """Queue what can be queued of `sample` without waiting for the device."""
        return hidden

    def sample(self, hidden: Hidden, sampling: SamplingMetadata) -> SamplerOutput: ...


class Instruments:
    """How the device's side of a step is watched. A simulated model has nothing to watch."""

    num_compilations = 0

    def step(self, number: int) -> AbstractContextManager[object]:
        return nullcontext()

    def warmup(self) -> AbstractContextManager[object]:
        return nullcontext()
