"""Gemma 3's text model: norms on both sides of each half, and a RoPE for each kind of attention."""

from dataclasses import replace
from typing import ClassVar

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Ends, FeedForward, Layer, Mixer
from tpullm.layers.embedding import TokenTable
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, RMSNorm
from tpullm.layers.rope import Rope, for_full_attention, for_sliding_attention
from tpullm.models.llama import Defaults, Llama, head_dim, is_local
from tpullm.weights.config import ModelConfig


class Gemma3(Llama):
    # The multimodal checkpoints' configs leave out every key that has its default.
    defaults: ClassVar[Defaults] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    unused: ClassVar[tuple[str, ...]] = (
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    )

    def load_ends(
        self, config: ModelConfig, at: Loader, tables: tuple[TokenTable, TokenTable | None]
    ) -> Ends:
        gain = float(at.dtype.type(config.integer("hidden_size") ** 0.5))  # rounded, as it was in training
        soft_cap = config.number("final_logit_softcapping", 0) or None
        return Ends(tables, self.load_norm(config, at / "norm"), gain=gain, soft_cap=soft_cap)

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        def norm(name: str) -> Norm:
            return self.load_norm(config, at / f"{name}_layernorm")

        attention = self.load_attention(config, at / "self_attn", index)
        return Layer(
            Mixer(norm("input"), attention, self.rope(config, index), norm("post_attention")),
            FeedForward(norm("pre_feedforward"), self.load_mlp(config, at, index), norm("post_feedforward")),
        )

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        config.require("attn_logit_softcapping")  # transformers reads it but does not apply it
        return Attention.load(
            at,
            replace(self.spec(config, index), scale=config.number("query_pre_attn_scalar", 256) ** -0.5),
            config.integer("hidden_size"),
            bias=config.flag("attention_bias", False),
            norms=self.load_head_norms(config, at),
        )

    def load_norm(self, config: ModelConfig, at: Loader, size: int | None = None) -> Norm:
        return RMSNorm(
            at, size or config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6), from_one=True
        )

    def activation(self, config: ModelConfig) -> str:
        return config.choice("hidden_activation", list(ACTIVATIONS), "gelu_pytorch_tanh")

    def rope(self, config: ModelConfig, index: int) -> Rope:
        if self.slides(config, index):
            theta = config.number("rope_local_base_freq", 10_000)
            return Rope.of(for_sliding_attention(config, theta), head_dim(config))
        return Rope.of(for_full_attention(config), head_dim(config), theta=1_000_000)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, (index + 1) % config.integer("sliding_window_pattern", 6) != 0)
