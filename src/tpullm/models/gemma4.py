"""Gemma 4's text model: wider heads for full attention, shared KV, per-layer embeddings and experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx

from tpullm.errors import CheckpointError, ConfigError
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.layers.attention import Attend, Attention, Projected, by_kv_head
from tpullm.layers.context import CacheSpec, Context, LayerEmbedding, SharedKV
from tpullm.layers.decoder import After, Ends, FeedForward, Layer, Mixer, Residual, Tokens, Tokenwise
from tpullm.layers.embedding import EmbeddingTable, Tables
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import Experts, ExpertsBeside, MixtureOfExperts, Router
from tpullm.layers.norms import NoNorm, Norm, WeightlessRMSNorm
from tpullm.layers.rope import Heads, Rope, Rotation, for_full_attention, for_sliding_attention
from tpullm.models.gemma2 import Gemma2
from tpullm.models.gemma3 import Gemma3
from tpullm.models.llama import Defaults
from tpullm.weights.config import ModelConfig, is_by_layer_type
from tpullm.weights.matrices import Matrix

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000}


class Gemma4(Gemma3):
    defaults: ClassVar[Defaults] = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {"full_attention": _FULL_ROPE},
    }
    unused: ClassVar[tuple[str, ...]] = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.")
    norms_from_one = False
    idle_keys = f"""
        {Gemma2.idle_keys} layer_types global_head_dim num_global_key_value_heads attention_k_eq_v
        top_k_experts vocab_size_per_layer_input vision_soft_tokens_per_image
    """

    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        ends, size = super().load_ends(config, at, tables), _per_layer_size(config)
        if not size:
            return ends
        config.require("vocab_size_per_layer_input", config.integer("vocab_size"))
        norm = self.load_norm(config, at / "per_layer_projection_norm", size)
        return PerLayerEnds(ends, at, norm, config.integer("num_hidden_layers"), size)

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        def norm(name: str) -> Norm:
            return self.load_norm(config, at / name)

        hidden, activation = config.integer("hidden_size"), self.activation(config)
        layer = super().load_layer(config, at, index)
        feed_forward, gate = layer.feed_forward, None
        if config.flag("enable_moe_block", False):
            count, size = config.integer("num_experts"), config.integer("moe_intermediate_size")
            top_k = config.integer("top_k_experts")
            router = Router(at / "router.proj", hidden, count, top_k, "softmax_of_chosen")
            mixture = MixtureOfExperts(router, Experts.load(at / "experts", count, hidden, size, activation))
            norms = [feed_forward.norm, norm("post_feedforward_layernorm_1")]
            norms += [norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")]
            both = ExpertsBeside(at, feed_forward.mlp, mixture, norms, hidden)
            feed_forward = FeedForward(NoNorm(), both, feed_forward.after)
        if size := _per_layer_size(config):
            gate = PerLayerGate(at, norm("post_per_layer_input_norm"), hidden, size, activation)
        return Gemma4Layer(at, layer.mixer, feed_forward, gate)

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        attention = self.load_attention(config, at / "self_attn", index)
        mixer_class = SharedKVMixer if isinstance(attention, QueriesOnly) else Mixer
        return mixer_class(norm, attention, self.rope(config, index), after)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        is_doubled = config.flag("use_double_wide_mlp", False) and index >= _first_shared(config)
        size = config.integer("intermediate_size") * (1 + is_doubled)
        return GatedMLP(layer / "mlp", config.integer("hidden_size"), size, self.activation(config))

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        first_shared = _first_shared(config)
        sizes = {"q_proj": spec.num_heads * spec.head_dim}
        if index < first_shared:
            keys_are_values = config.flag("attention_k_eq_v", False) and spec.window is None
            names = ["k_proj"] if keys_are_values else ["k_proj", "v_proj"]
            sizes |= dict.fromkeys(names, spec.num_kv_heads * spec.head_dim)
            kind, k_norm = NormedValues, self.load_norm(config, at / "k_norm", spec.head_dim)
        elif spec in [self.spec(config, earlier) for earlier in range(first_shared)]:
            at.skip("k_proj.", "v_proj.", "k_norm.")  # published checkpoints have them all the same
            kind, k_norm = QueriesOnly, WeightlessRMSNorm(1)  # type: ignore[assignment]
        else:
            raise CheckpointError(
                f"with this num_kv_shared_layers, layer {index} has no like layer to share KV with"
            )
        linear = partial(Linear.load, at, bias=config.flag("attention_bias", False))
        qkv = linear(Outputs(sizes, ("heads", None), 1, partial(by_kv_head, spec, at.num_shards)), hidden)
        out = linear(Outputs({"o_proj": hidden}), sizes["q_proj"], "heads")
        q_norm = self.load_norm(config, at / "q_norm", spec.head_dim)
        attention = kind(spec, qkv, out, at, norms=(q_norm, k_norm))
        if attention.k_scale is not None and first_shared < config.integer("num_hidden_layers"):
            raise ConfigError(
                "layers that share KV cannot use this checkpoint's KV scales; leave kv_cache_dtype out"
            )
        return attention

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        """A config may spell the sizes of the full layers in either of two ways."""
        spec = replace(super().spec(config, index), scale=1.0)
        if "per_layer_config" in config:
            layers = config.section("per_layer_config")
            layers.skip(*layers.values)  # it may describe more layers than the model has
            padded_keys = (key for key in layers.values if str(key).lstrip("0") == str(index or ""))
            sizes = layers.section(next(padded_keys, ""))
            for key in sizes.values.keys() - {"head_dim", "num_key_value_heads"}:
                sizes.require(key, config.values.get(key))
            size = sizes.integer("head_dim", spec.head_dim)
            heads = sizes.integer("num_key_value_heads", spec.num_kv_heads)
        elif spec.window is None:
            size, heads = config.integer("global_head_dim", 512), spec.num_kv_heads
            if config.flag("attention_k_eq_v", False):
                heads = config.integer("num_global_key_value_heads", heads)
        else:
            return spec
        return replace(spec, head_dim=size, num_kv_heads=heads)

    def rope(self, config: ModelConfig, index: int) -> Rope:
        slides, size = self.slides(config, index), self.spec(config, index).head_dim
        if "rope_scaling" in config or not is_by_layer_type(config.section("rope_parameters")):
            raise CheckpointError(
                f"{config.origin} must give Gemma 4's RoPE as rope_parameters with the sections "
                "full_attention and sliding_attention, and with no rope_scaling"
            )
        layer = for_sliding_attention(config, 10_000) if slides else for_full_attention(config)
        if (settings := layer.section("rope_parameters")).values.get("rope_type") == "proportional":
            return Rope.proportional(settings, size)
        return Rope.of(layer, size)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return index < config.integer("num_hidden_layers") - 1 and super().slides(config, index)


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, which embeds pictures and sound with no towers."""

    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    unused = ("vision_embedder.", "embed_vision.", "embed_audio.")


def _first_shared(config: ModelConfig) -> int:
    """Return the first layer that reads another's KV."""
    return config.integer("num_hidden_layers") - config.integer("num_kv_shared_layers", 0, low=0)


def _per_layer_size(config: ModelConfig) -> int:
    return config.integer("hidden_size_per_layer_input", 0, low=0)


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
    def cache_spec(self) -> CacheSpec:
        return SharedKV(self.attention.spec)

    def attend_in(self, ctx: Context) -> Attend:
        """Writing the same KV again costs little, and asks nothing more of a back end."""
        assert ctx.shared_kv is not None
        keys, values = ctx.shared_kv
        return lambda q, k, v, params: ctx.attend(self.attention.spec, q, keys, values, params)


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
