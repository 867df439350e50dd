"""What a layer is given besides its input. A family is written once, against this."""

from dataclasses import dataclass

from jaxtyping import Array, Float

from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.recurrent import DeltaParams, DeltaSpec, Outputs, Projected, Rates
from tpullm.layers.rope import Heads, Positional, Rotation

Values = Float[Array, "tokens _ value_dim"]
"""Under latent attention they are shorter than the keys."""
KeysValues = tuple[Heads, Values]
OwnEmbedding = Float[Array, "tokens size"]


@dataclass(frozen=True)
class SharedKV:
    """A layer that declares this keeps nothing, and reads the KV of the last that declared `spec`."""

    spec: AttentionSpec


Cache = AttentionSpec | SharedKV | DeltaSpec


class Context:
    """Inference has a paged one, and training a dense one. This one serves code that sees no other token."""

    own_embedding: OwnEmbedding | None = None
    """This layer's, in a model that has one for each."""
    keys_values: KeysValues | None = None
    """This pass's: those that the layer attended with, or those of the layer whose KV it shares."""

    def rotation(self, rope: Positional) -> Rotation:
        """For the positions of this pass's tokens."""
        raise NotImplementedError

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams) -> Values:
        """Adds `k` and `v` to the cache that the layer declared, and attends over it."""
        raise NotImplementedError

    def attend_shared(self, cache: SharedKV, q: Heads, params: AttentionParams) -> Heads:
        """Writing the same KV again costs little, and asks nothing more of a back end."""
        assert self.keys_values is not None
        return self.attend(cache.spec, q, *self.keys_values, params)

    def recur(self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams) -> Outputs:
        """Takes the state that the layer declared through this pass's tokens."""
        raise NotImplementedError

    def hook(self, site: str, x: Float[Array, "tokens *rest"]) -> Float[Array, "tokens *rest"]:
        """The layer goes on with the result in place of `x`."""
        return x
