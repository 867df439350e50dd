"""What a layer of indexed attention declares, and what its indexer hands to the backend.

An indexer scores each token that a query can see, and the query attends to the best `top_k` alone.
Of equal scores the earlier token wins, so the choice does not depend on how a text is cut into steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from tpullm.kernels.contract import AttentionSpec

Selection = Int[Array, "tokens top_k"]
"""The entries that each token attends to, and then `NO_ENTRY`. They are slots, or tokens of a dense pass."""
NO_ENTRY = -1


@dataclass(frozen=True, kw_only=True)
class IndexedSpec(AttentionSpec):
    """Latent attention over the entries that an indexer selects. It has no window and no sinks."""

    top_k: int
    index_heads: int = 0
    """It is 0 in a layer that has no indexer, and takes the selection of the last layer that has one."""
    index_dim: int = 0


class Index(NamedTuple):
    """A query's score for a key is `sum(weights * relu(queries @ key))`."""

    queries: Float[Array, "tokens index_heads index_dim"]
    weights: Float[Array, "tokens index_heads"]
    keys: Float[Array, "tokens index_dim"]


def reads_selection(cache_spec: object) -> bool:
    """Tell whether a layer attends to what an earlier layer selected."""
    return isinstance(cache_spec, IndexedSpec) and not cache_spec.index_heads
