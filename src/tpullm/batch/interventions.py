"""The sites of a model, whose values can be captured or edited, and what a batch does at them."""

import difflib
import fnmatch
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from tpullm.errors import RequestError
from tpullm.params import Edit

EMBED, FINAL_NORM = "embed", "final_norm"
RESID_PRE, RESID_POST = "resid_pre", "resid_post"
SCORES, PATTERN = PAIRWISE = "scores", "pattern"
"""These sites have a value for each pair of tokens, so only a pass with no cache has them."""
EXPERTS = "experts"
"""The experts that a token was routed to. It is recorded for a trainer, and is not offered as a site."""
QUERIES = "queries"
"""A layer's queries after RoPE, times attention's scale. They are captured for KV compression alone."""


@dataclass(frozen=True)
class TracedFunction:
    """A user's JAX function, traced. Those that compute the same from the same values have equal keys."""

    key: bytes
    error: str | None = None
    """Why it could not be traced. Its request then ends with this."""
    traced: object = field(default=None, repr=False, compare=False)
    """The trace, in whatever form its executor wants."""
    shift: Float32[np.ndarray, "hidden"] | None = field(default=None, repr=False, compare=False)
    """The built-in edit adds this vector. Every executor knows it, so it is not traced."""
    reads: tuple[str, ...] = ()
    """An edit is also given the values of these earlier sites."""

    @classmethod
    def steering(cls, vector: Iterable[float]) -> "TracedFunction":
        shift = np.fromiter(vector, np.float32)
        return cls(hashlib.sha256(b"steering" + shift.tobytes()).digest(), shift=shift)

    def reading(self, sites: tuple[str, ...]) -> "TracedFunction":
        """The same arithmetic on other sites' values is another edit, so it gets another key."""
        key = hashlib.sha256(self.key + " ".join(sites).encode()).digest()
        return replace(self, key=key, reads=sites) if sites else self


def site_name(layer: int, kind: str) -> str:
    return f"layers.{layer}.{kind}"


def query_site(layer: int) -> str:
    """Name the capture of a layer's `QUERIES`, which are float32 [tokens, heads, head_dim]."""
    return site_name(layer, QUERIES)


def layer_and_kind(site: str) -> tuple[int, str]:
    """Split a site's name. `embed` and `final_norm` count as layer 0."""
    *before, kind = site.split(".")
    return int(before[1]) if before else 0, kind


def depth_of(sites: Iterable[str], num_layers: int) -> int:
    """Count the layers that must run to reach all of these sites."""
    return max(num_layers if site == FINAL_NORM else layer_and_kind(site)[0] + 1 for site in sites)


def matching(option: str, patterns: Iterable[str], sites: Collection[str]) -> list[str]:
    """Return the sites that match any pattern, in the model's order. A `*` stands for anything."""
    matched: set[str] = set()
    for pattern in patterns:
        if not (matches := [pattern] if pattern in sites else fnmatch.filter(sites, pattern)):
            nearest = difflib.get_close_matches(pattern.replace("*", "0")[:100], sites, 3, 0)
            raise RequestError(
                f"{option} names {pattern!r}, which this model does not have; the nearest are "
                f"{', '.join(map(repr, nearest))}, and engine.model.sites has them all"
            )
        matched.update(matches)
    return [site for site in sites if site in matched]


def edits_by_site(edits: Mapping[str, Callable], sites: Collection[str]) -> dict[str, Callable]:
    """Give each site that `edit` names its one function."""
    functions, patterns = dict[str, Callable](), dict[str, str]()
    for pattern, function in edits.items():
        edited = matching("edit", [pattern], sites)
        resolved = (
            _with_reads_resolved(function, edited[0], sites) if isinstance(function, Edit) else function
        )
        for site in edited:
            if patterns.setdefault(site, pattern) != pattern:
                raise RequestError(f"edit names {site} twice, as {patterns[site]!r} and as {pattern!r}")
            functions[site] = resolved
    return functions


def _with_reads_resolved(edit: Edit, edited: str, sites: Collection[str]) -> Edit:
    """Name each site that an edit reads. All must come before the one that it writes."""
    reads, before = matching("reads", edit.reads, sites), set(takewhile(lambda site: site != edited, sites))
    if late := [site for site in reads if site not in before]:
        raise RequestError(
            f"the edit of {edited} reads {late[0]}, which is not computed before it; "
            "engine.model.sites has the order"
        )
    return Edit(edit.function, reads)


def reads_of(function: Callable) -> tuple[str, ...]:
    return tuple(function.reads) if isinstance(function, Edit) else ()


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
