"""Llama 4's text model: chunked attention with RoPE, full attention without, and a shared expert."""

from dataclasses import replace
from typing import ClassVar

from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Tokenwise
from tpullm.layers.experts import Experts
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import MixtureOfExperts, Router
from tpullm.layers.norms import WeightlessRMSNorm
from tpullm.layers.rope import Positional, Rope, TemperatureTuning
from tpullm.models.llama import Llama, has_rope, head_dim, is_local
from tpullm.weights.config import ModelConfig


class Llama4(Llama):
    defaults = {
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    unused: ClassVar[tuple[str, ...]] = (
        "vision_model.",
        "multi_modal_projector.",
        "model.vision_model.",
        "model.multi_modal_projector.",
    )

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        rotates, eps = has_rope(config, index), config.number("rms_norm_eps")
        chunked = is_local(config, index, rotates and "attention_chunk_size" in config, "chunked_attention")
        normed = rotates and config.flag("use_qk_norm", True)
        return Attention.load(
            at,
            replace(
                self.spec(config, index), chunk=config.integer("attention_chunk_size") if chunked else None
            ),
            config.integer("hidden_size"),
            bias=config.flag("attention_bias", False),
            norms=(WeightlessRMSNorm(eps), WeightlessRMSNorm(eps)) if normed else None,
            adjacent_pairs=rotates,
        )

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        at = layer / "feed_forward"
        hidden, activation = config.integer("hidden_size"), self.activation(config)
        on_interval = (index + 1) % config.integer("interleave_moe_layer_step", 1) == 0
        if not (index in config.integers("moe_layers") if "moe_layers" in config else on_interval):
            return GatedMLP(at, hidden, config.integer("intermediate_size_mlp"), activation)
        count, size = config.integer("num_local_experts"), config.integer("intermediate_size")
        return MixtureOfExperts(
            at,
            Router(at / "router", hidden, count, config.integer("num_experts_per_tok", 1), "sigmoid"),
            Experts.load(at / "experts", count, hidden, size, activation, transposed=True),
            GatedMLP(at / "shared_expert", hidden, size, activation),
            weigh_inputs=True,
        )

    def rope(self, config: ModelConfig, index: int) -> Positional | None:
        if has_rope(config, index):
            rope = Rope.of(config, head_dim(config), theta=500_000)
            # The model's norm follows the rotation. They commute, except that the norm undoes a gain.
            return replace(rope, gain=1.0) if config.flag("use_qk_norm", True) else rope
        if not config.values.get("attn_temperature_tuning"):  # published configs have 4 for true
            return None
        return TemperatureTuning(config.integer("floor_scale", 8192), config.number("attn_scale", 0.1))
