"""The sites of a model, whose values can be captured or edited, and what a batch does at them."""

import difflib
import fnmatch
import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from tpullm.errors import RequestError

EMBED, FINAL_NORM = "embed", "final_norm"
RESID_PRE, RESID_POST, PATTERN = "resid_pre", "resid_post", "pattern"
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

    @classmethod
    def steering(cls, vector: Iterable[float]) -> "TracedFunction":
        shift = np.fromiter(vector, np.float32)
        return cls(hashlib.sha256(b"steering" + shift.tobytes()).digest(), shift=shift)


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


def one_each(edits: Iterable[str], sites: Collection[str]) -> dict[str, str]:
    """Map each site that `edit` names to the pattern that names it, of which there must be only one."""
    keys: dict[str, str] = {}
    for pattern in edits:
        for site in matching("edit", [pattern], sites):
            if keys.setdefault(site, pattern) != pattern:
                raise RequestError(f"edit names {site} twice, as {keys[site]!r} and as {pattern!r}")
    return keys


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
