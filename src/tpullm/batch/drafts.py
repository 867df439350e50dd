"""What a drafter is given, and what its work costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float32

from tpullm.batch.executor import PoolOwner
from tpullm.batch.plan import Row
from tpullm.batch.sampling import Settings

TOKEN_COST_ON_CPU = 1 / 12


@dataclass(frozen=True, slots=True)
class DraftContext:
    """A sample that has just run. Most drafters need only its first two fields."""

    token_ids: tuple[int, ...]
    """Its prompt and output so far."""
    max_drafts: int
    """0 in mid-prompt, at its end, when it has no room, or when drafts would not pay."""
    row: Row = field(repr=False)
    """What it has just computed. Its blocks have room for the drafts."""
    settings: Sequence[Settings] = field(repr=False)
    """How the model will sample each drafted position, random key included."""
    hidden_states: Mapping[int, Float32[np.ndarray, "tokens hidden"]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """For each of the drafter's `hidden_layers`, its output from `row.start` on, less rejected drafts."""


@runtime_checkable
class Drafter(Protocol):
    """One that has `hidden_layers`, a list of the model's layers, is given their outputs too."""

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        """For each context, the tokens that may follow it. Those past `max_drafts` are dropped."""


class HeadDrafter(Drafter, PoolOwner, Protocol):
    """One that runs on the device, and keeps its KV under the block ids of the model's first cache group."""

    @property
    def hidden_layers(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class DraftCosts:
    """In units of the time that it takes to read the model's weights once. They follow from shapes alone."""

    token: float = TOKEN_COST_ON_CPU
    """What each token adds to a step."""
    drafter: float = 0.0
    """The drafter's weights as a share of the model's. It reads them once for each depth of drafts."""
    in_one_pass: bool = False
    """It reads them only once."""
    reads_prompt: bool = False
    """Before its first draft for a sample, it must compute all that sample's tokens."""
