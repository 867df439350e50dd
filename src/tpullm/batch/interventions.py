"""What a step reads from a model's activations, and what it does to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpullm.batch.sites import TracedFunction


class ActivationEdit(NamedTuple):
    """At these tokens of a batch, a site's value becomes what `function` makes of it."""

    tokens: range
    site: str
    function: TracedFunction


@dataclass(frozen=True, slots=True)
class Interventions:
    """The captures and edits of one batch. It is false if there are none."""

    captures: tuple[str, ...] = ()
    """The sites whose values are wanted, at every token."""
    edits: tuple[ActivationEdit, ...] = ()
    depths: tuple[int, ...] = ()
    """If any row wants no logits: how many layers each such row needs, and 0 for the others."""

    def __bool__(self) -> bool:
        return bool(self.captures or self.edits or self.depths)

    def with_captures(self, sites: Iterable[str]) -> "Interventions":
        return replace(self, captures=tuple(sorted({*self.captures, *sites})))


NO_INTERVENTIONS = Interventions()
