"""What a request reads from a model's activations and does to them, and the rows that it has read."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpullm.batch.sites import TracedFunction
from tpullm.outputs import CapturedRows


class SiteEdit(NamedTuple):
    site: str
    function: TracedFunction


@dataclass(frozen=True)
class RequestInterventions:
    """A request's interventions, checked against the model."""

    captured: tuple[str, ...] = ()
    hidden_state_sites: tuple[str, ...] = ()
    """Only the first sample captures these."""
    routed: tuple[str, ...] = ()
    """The sites of the experts that tokens were routed to, for `record_choices`."""
    first: int = 0
    """The first position that is captured."""
    edits: tuple[SiteEdit, ...] = ()
    """Steering, and then the user's own."""
    transform: TracedFunction | None = None
    depth: int = 0
    """How many layers it needs, if it needs no logits."""

    @property
    def changes_kv(self) -> tuple[object, ...]:
        """Return what makes its KV unlike that of a plain request."""
        keys = [(site, function.key) for site, function in self.edits]
        return (*keys, self.depth) if keys or self.depth else ()


NO_HOOKS = RequestInterventions()


class Captures:
    """What one sample has captured. The first reads the prompt for all, so that they can share its KV."""

    def __init__(self, hooks: RequestInterventions, index: int, num_prompt_tokens: int) -> None:
        sites = (*hooks.captured, *hooks.routed, *(() if index else hooks.hidden_state_sites))
        self.sites = tuple(dict.fromkeys(sites))
        self.rows: list[CapturedRows] = []
        self.end = (num_prompt_tokens - 1 if index else hooks.first) if sites else sys.maxsize
        """The first position that is still to be captured."""

    def keep(self, values: Mapping[str, np.ndarray], start: int, end: int, offset: int) -> None:
        """Keep the values of a row that begins at `offset` in its batch. Repeating the call does no harm."""
        first = self.rows[-1].end if self.rows else self.end
        if first < end:
            tokens = slice(offset + first - start, offset + end - start)
            self.rows.append(
                CapturedRows(first, end, {site: values[site][tokens].copy() for site in self.sites})
            )
        self.end = max(first, end)
