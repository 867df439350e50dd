"""What a request reads from a model's activations and does to them, and the rows that it has read."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tpullm.batch.sites import TracedFunction
from tpullm.outputs import CapturedRows


@dataclass(frozen=True)
class RequestHooks:
    captured: tuple[str, ...] = ()
    tapped: tuple[str, ...] = ()
    """The sites of `hidden_states`, which only the first sample reads."""
    routed: tuple[str, ...] = ()
    first: int = 0
    """The first position that is read."""
    edits: Mapping[str, TracedFunction] = field(default_factory=dict)
    transform: TracedFunction | None = None
    depth: int = 0
    """How many layers it needs, if it needs no logits."""

    @property
    def changes_kv(self) -> tuple[object, ...]:
        """What makes its KV unlike that of a plain request."""
        keys = [(site, function.key) for site, function in self.edits.items()]
        return (*keys, self.depth) if keys or self.depth else ()


NO_HOOKS = RequestHooks()


class Captures:
    """One sample's. The first sample reads the prompt for all of them, so that they can share its KV."""

    def __init__(self, hooks: RequestHooks, index: int, num_prompt_tokens: int) -> None:
        own = (*hooks.captured, *hooks.routed, *(() if index else hooks.tapped))
        self.sites = tuple(dict.fromkeys(own))
        self.rows: list[CapturedRows] = []
        self.end = (num_prompt_tokens - 1 if index else hooks.first) if own else sys.maxsize
        """The first position that is still owed."""

    def keep(self, values: Mapping[str, np.ndarray], start: int, end: int, at: int) -> None:
        """From a row that is at `at` in its step. It can be repeated, wherever the first attempt stopped."""
        first = self.rows[-1].end if self.rows else self.end
        if first < end:
            own = slice(at + first - start, at + end - start)
            self.rows.append(
                CapturedRows(first, end, {site: values[site][own].copy() for site in self.sites})
            )
        self.end = max(first, end)
