"""What a layer is given besides its input. A family is written once, for inference and for training."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from jaxtyping import Array, Float

from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.indexing import Index, IndexedSpec, Selection
from tpullm.kernels.states import Mixed, Projected, Rates, RecurrentParams, RecurrentSpec
from tpullm.layers.rope import Heads, Positional, Rotation

Values = Float[Array, "tokens _ value_dim"]
"""Under latent attention they are shorter than the keys."""
KeysValues = tuple[Heads, Values]
LayerEmbedding = Float[Array, "tokens size"]


@dataclass(frozen=True)
class SharedKV:
    """A layer that declares this keeps nothing, and reads the KV of the last that declared `spec`."""

    spec: AttentionSpec


CacheSpec = AttentionSpec | SharedKV | RecurrentSpec | None
"""A layer with no mixer has None."""


class Context:
    """One layer's way to other tokens. Inference has a paged context, and training a dense one."""

    per_layer_embedding: LayerEmbedding | None = None
    shared_kv: KeysValues | None = None
    """This pass's keys and values: those that the layer is to read, and afterwards those that it used."""
    selection: Selection | None = None
    """What the last indexer selected for this pass's tokens."""

    def rotation(self, rope: Positional) -> Rotation:
        """Return the rotation for the positions of this pass's tokens."""
        raise NotImplementedError

    def attend(
        self, cache_spec: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams
    ) -> Values:
        """Add `k` and `v` to the cache that the layer declared, and attend over it."""
        raise NotImplementedError

    def attend_indexed(
        self,
        cache_spec: IndexedSpec,
        q: Heads,
        k: Heads,
        v: Values,
        params: AttentionParams,
        index: Index | None = None,
    ) -> Values:
        """Attend over the entries that `index` selects, or without one over those of `selection`."""
        raise NotImplementedError

    def recur(
        self, cache_spec: RecurrentSpec, projected: Projected, rates: Rates | None, params: RecurrentParams
    ) -> Mixed:
        """Take the state that the layer declared through this pass's tokens."""
        raise NotImplementedError


SiteFunction = Callable[[Array, Mapping[str, Array]], Array]
"""It is given a site's value and all that has been captured so far, and returns the new value."""


@dataclass(frozen=True)
class SiteHooks:
    """Edits the value of a site, and then captures it. Every intervention goes through one of these."""

    edits: Mapping[str, SiteFunction] = field(default_factory=dict)
    captures: Collection[str] = ()
    depth: int | None = None
    """How many layers must run, if not all."""
    captured: dict[str, Array] = field(default_factory=dict)

    def __contains__(self, site: str) -> bool:
        return site in self.edits or site in self.captures

    def __call__(self, site: str, value: Array) -> Array:
        if site in self.edits:
            value = self.edits[site](value, self.captured)
        self.capture(site, value)
        return value

    def capture(self, site: str, value: Array) -> None:
        if site in self.captures:
            self.captured[site] = value
