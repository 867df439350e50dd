"""Gemma 2: norms on both sides of each half, a window in every other layer, and soft caps."""

from dataclasses import replace
from typing import ClassVar

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Ends
from tpullm.layers.embedding import Tables
from tpullm.layers.loader import Loader
from tpullm.models.llama import Defaults, Llama, is_local
from tpullm.weights.config import ModelConfig


class Gemma2(Llama):
    defaults: ClassVar[Defaults] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    norms_before = ("input_layernorm", "pre_feedforward_layernorm")
    norms_after = ("post_attention_layernorm", "post_feedforward_layernorm")
    norms_from_one = True
    idle_keys = "hidden_act sliding_window sliding_window_size"

    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        gain = float(at.dtype.type(config.integer("hidden_size") ** 0.5))  # rounded, as it was in training
        soft_cap = config.number("final_logit_softcapping", 0) or None
        return Ends(tables, self.load_norm(config, at / "norm"), gain=gain, soft_cap=soft_cap)

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        soft_cap = config.number("attn_logit_softcapping", 0) or None
        spec = replace(self.spec(config, index), scale=scale, soft_cap=soft_cap)
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        return Attention.load(at, spec, hidden, bias=bias)

    def activation(self, config: ModelConfig) -> str:
        return config.choice("hidden_activation", list(ACTIVATIONS), "gelu_pytorch_tanh")

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, index % 2 == 0)
