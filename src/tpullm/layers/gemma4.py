"""The parts of a Gemma 4 layer that no other family has."""

from functools import partial

import jax.numpy as jnp
from flax import nnx

from tpullm.kernels.contract import AttentionParams
from tpullm.layers.attention import Attend, Attention, Projected
from tpullm.layers.context import Cache, Context, SharedKV
from tpullm.layers.decoder import FeedForward, Layer, Mixer, Residual, Tokenwise
from tpullm.layers.loader import Loader
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.norms import Norm
from tpullm.layers.per_layer import OwnEmbeddingGate
from tpullm.layers.rope import Heads, Rotation


class NormedValues(Attention):
    """Without a v_proj, the values are the keys as they were projected."""

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        assert self.q_norm is not None
        values = self.qkv.kernels.norm(projected[:, :, -1:], self.q_norm.normalization._replace(gain=None))
        qkv = jnp.concatenate([projected[:, :, : self.spec.group + 1], values], axis=2)
        return super().mixed(qkv, rotation, attend, params)


class QueriesOnly(Attention):
    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        """The kernel that prepares queries wants a key and a value too, so it is given zeros."""
        return super().mixed(jnp.pad(projected, ((0, 0), (0, 0), (0, 2), (0, 0))), rotation, attend, params)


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
        chosen, weights = self.mixture.router(self.before_mlp.kernels.norm(x, norm) * x.shape[1] ** -0.5)
        routed = self.mixture.combined(
            self.before_experts(x), chosen, weights * self.expert_gains[...][chosen]
        )
        return self.after_mlp(self.mlp(self.before_mlp(x))) + self.after_experts(routed)


class Gemma4Layer(Layer):
    def __init__(
        self, at: Loader, mixer: Mixer, feed_forward: FeedForward, gate: OwnEmbeddingGate | None
    ) -> None:
        super().__init__(mixer, feed_forward)
        self.embedding_gate, self.gain = gate, at.param("layer_scalar", 1)

    @property
    def cache(self) -> Cache:
        attention = self.mixer.attention
        return SharedKV(attention.spec) if isinstance(attention, QueriesOnly) else attention.spec

    def mix(self, x: Residual, ctx: Context) -> Residual:
        """Only this half is given the layer's embedding, so a layer that has one is run here whole."""
        if isinstance(self.cache, SharedKV):
            assert self.mixer.rope
            attend = partial(ctx.attend_shared, self.cache)
            x = self.mixer(x, ctx.rotation(self.mixer.rope), lambda q, k, v, params: attend(q, params))
        else:
            x = super().mix(x, ctx)
        if self.embedding_gate is None:
            return x
        assert ctx.own_embedding is not None
        return self.embedding_gate(self.feed_forward(x), ctx.own_embedding)

    def feed(self, x: Residual, ctx: Context) -> Residual:
        if self.embedding_gate is None:
            x = self.feed_forward(x)
        # The bound keeps the product from being fused into the next layer's sum. That would round it
        # otherwise than a step in which some request reads or steers the stream.
        x = jnp.maximum(x * self.gain[...], jnp.finfo(jnp.float32).min)
        return ctx.hook("resid_post", x)
