"""What a drafter is given, and what its work costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float32

from tpullm.batch.executor import PoolOwner
from tpullm.batch.plan import Row
from tpullm.batch.sampling import RowSettings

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
