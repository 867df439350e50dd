"""A table with a row for each token, split between devices by token."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.layers.linear import place_matrices, project
from tpullm.layers.loader import Loader
from tpullm.layers.sharding import TENSOR, summed


class TokenTable(nnx.Module):
    """The input embedding, the LM head, or both."""

    def __init__(self, loader: Loader, table: Float[np.ndarray, "vocab hidden"]) -> None:
        def place(
            parts: Mapping[str, np.ndarray], *more_axes: str, dtype: np.dtype | None = None
        ) -> nnx.Param:
            (rows,) = parts.values()
            padding = np.zeros((-len(rows) % loader.num_shards, *rows.shape[1:]), rows.dtype)
            return loader.place([rows, padding], ("vocab", *more_axes), dtype=dtype)

        self.weight, self.scale = place_matrices({"": table}, place, "hidden", loader)
        self.vocab_size, self.num_shards = len(table), loader.num_shards

    def embed(self, token_ids: Int[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        held = self.weight.shape[0]
        local = token_ids if self.num_shards == 1 else token_ids - jax.lax.axis_index(TENSOR) * held
        rows = self.weight[...].at[local].get(mode="clip").astype(jnp.float32)
        if self.scale is not None:
            rows *= self.scale[...][local, None]
        return summed(jnp.where(((local >= 0) & (local < held))[:, None], rows, 0), self.num_shards)

    def logits(self, x: Float[Array, "draws hidden"]) -> Float[Array, "draws vocab"]:
        logits = project(x, self.weight, self.scale)
        if self.num_shards > 1:
            logits = jax.lax.all_gather(logits, TENSOR, axis=1, tiled=True)
        return logits[:, : self.vocab_size]


def load_tables(
    embedding: Loader, head: Loader, vocab_size: int, hidden_size: int, *, tied: bool
) -> tuple[TokenTable, TokenTable | None]:
    """The embedding and, unless it serves as both, the head.

    As in transformers, a checkpoint that says they are tied but holds two different tables keeps both.
    """
    if tied and head.has("weight") and not embedding.has("weight"):
        embedding = head
    first = embedding.read("weight", vocab_size, hidden_size)
    second = head.read("weight", vocab_size, hidden_size) if not tied or head.has("weight") else None
    if second is None or (
        tied and all(map(np.array_equal, np.array_split(first, 64), np.array_split(second, 64)))
    ):
        return TokenTable(embedding, first), None
    return TokenTable(embedding, first), TokenTable(head, second)
