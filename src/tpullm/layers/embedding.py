"""A table with a row for each token, split between devices by token."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.errors import CheckpointError
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.sharding import TENSOR, summed
from tpullm.weights.matrices import Matrix, read_matrix

_FOR_TABLES: dict[str | None, str | None] = {"fp8": None, "int4": "int8"}
"""A table is quantized more finely, since its rounding would cost more than that of all the layers."""


class EmbeddingTable(nnx.Module):
    def __init__(self, loader: Loader, table: Matrix) -> None:
        loader = replace(loader, quantization=_FOR_TABLES.get(loader.quantization, loader.quantization))
        self.vocab_size, self.num_shards = len(table.weight), loader.num_shards
        missing = -self.vocab_size % self.num_shards
        padding = table.map(lambda array: np.zeros((missing, *array.shape[1:]), array.dtype))
        self.rows = Linear(loader, [table, padding], ("vocab",))

    def embed(self, token_ids: Int[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        num_local = self.rows.form.out_shape[0]
        local = token_ids if self.num_shards == 1 else token_ids - jax.lax.axis_index(TENSOR) * num_local
        rows = self.rows.backend.lookup(self.rows.matrix, local)
        return summed(jnp.where(((local >= 0) & (local < num_local))[:, None], rows, 0), self.num_shards)


class TokenTable(EmbeddingTable):
    """The input embedding, the LM head, or both."""

    correction: Callable[[Int[Array, "tokens"]], Float[Array, "tokens hidden"]] | None = None
    """What adapters add to the embeddings."""
    gathers: bool = True

    def embed(self, token_ids: Int[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        rows = super().embed(token_ids)
        return rows if self.correction is None else rows + self.correction(token_ids)

    def logits(self, x: Float[Array, "logits_rows hidden"]) -> Float[Array, "logits_rows vocab"]:
        logits = self.rows(x)
        if not self.gathers:
            return logits
        if self.num_shards > 1:
            logits = jax.lax.all_gather(logits, TENSOR, axis=1, tiled=True)
        return logits[:, : self.vocab_size]

    def left_in_shards(self) -> "TokenTable":
        """Return a copy whose logits stay split between devices. The last device's include the padding."""
        other = copy(self)
        other.gathers = False
        return other


Tables = tuple[TokenTable, TokenTable | None]
"""The embedding and, unless it serves as both, the head."""


def load_tables(
    embedding: Loader, head: Loader, vocab_size: int, hidden_size: int, *, tied: bool, bias: bool = False
) -> Tables:
    """Load the tables. As in transformers, tied ones that are stored with different values stay apart."""
    if tied and bias:
        raise CheckpointError("tie_word_embeddings cannot be true for a model whose head has a bias")
    if tied and head.has("weight") and not embedding.has("weight"):
        embedding = head

    # Each use maps its table anew, so that the file's pages are let go in between.
    def first() -> Matrix:
        return Matrix(embedding.read("weight", vocab_size, hidden_size))

    def second() -> Matrix:
        return read_matrix(head, vocab_size, hidden_size, bias=bias, seldom_quantized=True)

    if tied and (not head.has("weight") or _equal(first(), second())):
        return TokenTable(embedding, first()), None
    return TokenTable(embedding, first()), TokenTable(head, second())


def _equal(first: Matrix, second: Matrix) -> bool:
    pieces = (np.array_split(table.weight, 64) for table in (first, second))
    return second.scale is None and all(map(np.array_equal, *pieces))
