"""The parts of Gemma 4 that no other family has."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from tpullm.kernels.contract import AttentionParams
from tpullm.layers.attention import Attend, Attention, Projected
from tpullm.layers.context import Cache, Context, LayerEmbedding, SharedKV
from tpullm.layers.decoder import Ends, FeedForward, Layer, Mixer, Residual, Tokens, Tokenwise
from tpullm.layers.embedding import EmbeddingTable
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.norms import Norm
from tpullm.layers.rope import Heads, Rotation
from tpullm.weights.matrices import Matrix


class NormedValues(Attention):
    """Without a v_proj, the values are the keys as they were projected."""

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        assert self.q_norm is not None
        values = self.qkv.backend.norm(projected[:, :, -1:], self.q_norm.normalization._replace(gain=None))
        qkv = jnp.concatenate([projected[:, :, : self.spec.group + 1], values], axis=2)
        return super().mixed(qkv, rotation, attend, params)


class QueriesOnly(Attention):
    """Projects no keys or values, since its layer shares those of another."""

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        """The kernel that prepares queries wants a key and a value too, so it is given zeros."""
        return super().mixed(jnp.pad(projected, ((0, 0), (0, 0), (0, 2), (0, 0))), rotation, attend, params)


class SharedKVMixer(Mixer):
    """Attends with the keys and values of an earlier layer."""

    @property
    def cache(self) -> Cache:
        return SharedKV(self.attention.spec)

    def attend_in(self, ctx: Context) -> Attend:
        """Writing the same KV again costs little, and asks nothing more of a back end."""
        assert ctx.shared_kv is not None
        keys, values = ctx.shared_kv
        return lambda q, k, v, params: ctx.attend(self.attention.spec, q, keys, values, params)


class ExpertsBeside(nnx.Module):
    """An MLP and a mixture of experts, each between norms of its own."""

    def __init__(
        self, at: Loader, mlp: Tokenwise, mixture: MixtureOfExperts, norms: list[Norm], width: int
    ) -> None:
        self.mlp, self.mixture = mlp, mixture
        self.before_mlp, self.after_mlp, self.before_experts, self.after_experts = norms
        self.router_gain = at.param("router.scale", width)
        self.expert_gains = at.param("router.per_expert_scale", mixture.router.count)

    def __call__(self, x: Residual) -> Residual:
        norm = self.before_mlp.normalization._replace(gain=self.router_gain[...])
        chosen, weights = self.mixture.router(self.before_mlp.backend.norm(x, norm) * x.shape[1] ** -0.5)
        routed = self.mixture.combined(
            self.before_experts(x), chosen, weights * self.expert_gains[...][chosen]
        )
        return self.after_mlp(self.mlp(self.before_mlp(x))) + self.after_experts(routed)


class PerLayerEnds(Ends):
    """Gives each layer a small embedding of its own for every token."""

    def __init__(self, ends: Ends, at: Loader, norm: Norm, num_layers: int, size: int) -> None:
        super().__init__((ends.embedding, ends.head), ends.norm, gain=ends.gain, soft_cap=ends.soft_cap)
        vocab_size, hidden = self.embedding.vocab_size, self.embedding.rows.form.in_size
        width = num_layers * size
        self.table = EmbeddingTable(at, Matrix(at.read("embed_tokens_per_layer.weight", vocab_size, width)))
        self.projection = Linear.load(at, Outputs({"per_layer_model_projection": width}), hidden)
        self.projection_norm, self.size = norm, size
        self.table_gain = float(at.dtype.type(size**0.5))  # rounded, as it was in training

    def layer_inputs(self, x: Residual, tokens: Tokens) -> tuple[Residual, Sequence[LayerEmbedding]]:
        projected = (self.projection(x) * x.shape[1] ** -0.5).reshape(len(x), -1, self.size)
        looked_up = self.table.embed(tokens.token_ids).reshape(projected.shape) * self.table_gain
        embeddings = (self.projection_norm(projected) + looked_up) * 0.5**0.5
        x, _ = super().layer_inputs(x, tokens)
        return x, jnp.unstack(embeddings, axis=1)


class PerLayerGate(nnx.Module):
    """The residual stream chooses what it takes of the layer's embedding."""

    def __init__(self, at: Loader, norm: Norm, hidden_size: int, size: int, activation: str) -> None:
        self.gate = Linear.load(at, Outputs({"per_layer_input_gate": size}), hidden_size)
        self.out = Linear.load(at, Outputs({"per_layer_projection": hidden_size}), size)
        self.norm, self.activation = norm, activation

    def __call__(self, x: Residual, embedding: LayerEmbedding) -> Residual:
        return x + self.norm(self.out(self.gate(x, activation=self.activation) * embedding))


class Gemma4Layer(Layer):
    def __init__(
        self, at: Loader, mixer: Mixer, feed_forward: FeedForward, gate: PerLayerGate | None
    ) -> None:
        super().__init__(mixer, feed_forward)
        self.embedding_gate, self.gain = gate, at.param("layer_scalar", 1)

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        x = super().__call__(x, ctx)
        if self.embedding_gate is not None:
            assert ctx.per_layer_embedding is not None
            x = self.embedding_gate(x, ctx.per_layer_embedding)
        # The bound keeps the product from being fused into the next layer's sum. That would round it
        # otherwise than a step in which some request reads or steers the stream.
        return jnp.maximum(x * self.gain[...], jnp.finfo(jnp.float32).min)
