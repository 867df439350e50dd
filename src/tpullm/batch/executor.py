"""The boundary between the engine and whatever runs the model or drafts for it. Provisional.

An executor knows no requests. It is given arrays of integers that the scheduler chose, and keeps
nothing between steps but the KV pool and copies of the adapters that it was last given.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from jaxtyping import Float32

from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features, Pixels
from tpullm.batch.plan import BlockCopy, Row, Transfer
from tpullm.batch.sampling import RowSettings, SamplerOutput, SamplingMetadata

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

    def page_bytes(self, pool: int | None) -> int:
        """Return the size of one block of this pool or, for None, of one recurrent state."""
        return 0

    def read_pages(self, transfers: Sequence[Transfer]) -> Sequence[Any]:
        """Return a copy in the host's memory of each transfer's block."""
        return [None] * len(transfers)

    def write_pages(self, transfers: Sequence[Transfer], pages: Sequence[Any]) -> None:
        """Write what `read_pages` returned to these transfers' blocks."""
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


TOKEN_COST_ON_CPU = 1 / 12


@dataclass(frozen=True, slots=True)
class DraftContext:
    """A sample that has just run. Most drafters need only its first two fields."""

    token_ids: tuple[int, ...]
    """The sample's prompt and output so far."""
    max_drafts: int
    """It is 0 in mid-prompt, at the sample's end, when there is no room, or when drafts would not pay."""
    row: Row = field(repr=False)
    """What it has just computed. Its blocks have room for the drafts."""
    settings: RowSettings = field(repr=False)
    """How the model will sample the next token, random key included. Each later one has the next counter."""
    hidden_states: Mapping[int, Float32[np.ndarray, "tokens hidden"]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """For each of the drafter's `hidden_layers`, its output from `row.start` on, less rejected drafts."""


@runtime_checkable
class Drafter(Protocol):
    """Guesses tokens. If it has `hidden_layers`, a list of the model's layers, it gets their outputs too."""

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        """Return the tokens that may follow each context. Those past `max_drafts` are dropped."""


class HeadDrafter(Drafter, PoolOwner, Protocol):
    """A drafter that reads the model's hidden states on the device, and keeps KV of its own there."""


@dataclass(frozen=True)
class DraftCosts:
    """What drafting costs, in units of one reading of the model's weights. It follows from shapes alone."""

    token: float = TOKEN_COST_ON_CPU
    """What each token adds to a step."""
    drafter: float = 0.0
    """The drafter's weights as a share of the model's. It reads them once for each depth of drafts."""
    in_one_pass: bool = False
    """Whether it reads them only once, for all depths."""
    reads_prompt: bool = False
    """Whether it must compute all a sample's tokens before its first draft for that sample."""
