"""Per-layer embeddings: each layer is given a small embedding of its own for every token."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from tpullm.layers.context import OwnEmbedding
from tpullm.layers.decoder import Ends, Residual, Tokens
from tpullm.layers.embedding import EmbeddingTable
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.matrices import Matrix
from tpullm.layers.norms import Norm


class PerLayerEnds(Ends):
    def __init__(self, ends: Ends, at: Loader, norm: Norm, num_layers: int, size: int) -> None:
        super().__init__((ends.embedding, ends.head), ends.norm, gain=ends.gain, soft_cap=ends.soft_cap)
        vocab_size, hidden, width = (
            self.embedding.vocab_size,
            self.embedding.rows.form.in_size,
            num_layers * size,
        )
        self.table = EmbeddingTable(at, Matrix(at.read("embed_tokens_per_layer.weight", vocab_size, width)))
        self.projection = Linear.load(at, Outputs({"per_layer_model_projection": width}), hidden)
        self.projection_norm, self.size = norm, size
        self.table_gain = float(at.dtype.type(size**0.5))  # rounded, as it was in training

    def layer_inputs(self, x: Residual, tokens: Tokens) -> tuple[Residual, Sequence[OwnEmbedding]]:
        projected = (self.projection(x) * x.shape[1] ** -0.5).reshape(len(x), -1, self.size)
        looked_up = self.table.embed(tokens.token_ids).reshape(projected.shape) * self.table_gain
        embeddings = (self.projection_norm(projected) + looked_up) * 0.5**0.5
        x, _ = super().layer_inputs(x, tokens)
        return x, jnp.unstack(embeddings, axis=1)


class OwnEmbeddingGate(nnx.Module):
    """The residual stream chooses what it takes of the layer's embedding."""

    def __init__(self, at: Loader, norm: Norm, hidden_size: int, size: int, activation: str) -> None:
        self.gate = Linear.load(at, Outputs({"per_layer_input_gate": size}), hidden_size)
        self.out = Linear.load(at, Outputs({"per_layer_projection": hidden_size}), size)
        self.norm, self.activation = norm, activation

    def __call__(self, x: Residual, embedding: OwnEmbedding) -> Residual:
        return x + self.norm(self.out(self.gate(x, activation=self.activation) * embedding))
