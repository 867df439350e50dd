"""LFM2 and 2.5: gated short convolutions, with attention in a few layers."""

from tpullm.layers.attention import Attention
from tpullm.layers.decoder import After, Mixer, Tokenwise
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.norms import Norm
from tpullm.layers.rope import ROPE_KEYS
from tpullm.layers.short_conv import ShortConv
from tpullm.models.llama import Llama, head_dim, is_local
from tpullm.weights.config import ModelConfig

_ALIASES = {
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embedding",
    "intermediate_size": "block_ff_dim",
}


class Lfm2(Llama):
    defaults = {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    final_norm = "embedding_norm"
    norms_before = ("operator_norm", "ffn_norm")
    theta = 1_000_000
    idle_keys = f"""
        {ROPE_KEYS} num_attention_heads conv_L_cache conv_bias block_ffn_dim_multiplier block_multiple_of
        block_dim block_norm_eps block_mlp_init_scale block_out_init_scale block_use_xavier_init num_heads
        conv_dim conv_dim_out conv_use_xavier_init
    """

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require("block_use_swiglu", True)
        config.require("use_pos_enc", True)
        super().__init__(config.with_aliases(_ALIASES), loader)

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        is_unlisted = "full_attn_idxs" in config and index not in config.integers("full_attn_idxs")
        if not is_local(config, index, is_unlisted, "conv"):
            return super().load_mixer(config, at, index, norm, after)
        width, bias = config.integer("conv_L_cache", 3), config.flag("conv_bias", False)
        return ShortConv(at / "conv", norm, config.integer("hidden_size"), width, bias=bias)

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        q_norm, k_norm = (self.load_norm(config, at / f"{x}_layernorm", head_dim(config)) for x in "qk")
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        return Attention.load(at, spec, hidden, bias=False, norms=(q_norm, k_norm), out="out_proj")

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            size = 2 * size // 3
            if "block_ffn_dim_multiplier" in config:
                size = int(size * config.number("block_ffn_dim_multiplier"))
                size += -size % config.integer("block_multiple_of", 256)
        return GatedMLP(layer / "feed_forward", hidden, size, "silu", names=("w1", "w3", "w2"))
