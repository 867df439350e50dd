"""The boundary between the engine and whatever runs the model. Provisional.

An executor knows no requests. It is given arrays of integers that the scheduler chose, and keeps
nothing between steps but the KV pool and copies of the adapters that it was last given.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features, Pixels
from tpullm.batch.plan import BlockCopy
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata

Pending = TypeVar("Pending")


class PoolOwner(Protocol):
    """Whatever holds a KV pool. The defaults suit a simulation, which has none."""

    def pool_lost(self) -> bool:
        """Say whether a failure took the KV pool with it. It is asked often, so it must be cheap."""
        return False

    def reset_pool(self) -> None:
        """Make a new pool, with nothing in it."""
        return None

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        """Copy the KV of each source block to its target."""
        return None

    def release_pool(self) -> None:
        """Give back the pool's memory. It then counts as lost."""
        return None

    def warmup(self) -> None:
        """Compile every program that a step may need."""
        return None

    def close(self) -> None:
        """Let go of the pool and the weights."""
        return None


class Executor(PoolOwner, Protocol[Pending]):
    def encode(self, pixels: Pixels) -> Features:
        """Run the vision tower. Only a model that reads images is asked."""

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> Pending:
        """Queue the batch's work on the device without waiting for it. No user's processor runs yet."""

    def collect(self, pending: Pending) -> SamplerOutput:
        """Wait for what `launch` queued, and finish sampling."""


class Instruments:
    """Profiles the device's side of a step and counts compilations. A simulated model has neither."""

    num_compilations = 0

    def step(self, number: int) -> AbstractContextManager[object]:
        return nullcontext()

    def warmup(self) -> AbstractContextManager[object]:
        return nullcontext()
