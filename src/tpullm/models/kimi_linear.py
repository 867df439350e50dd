"""Kimi Linear: Kimi's delta nets, with latent attention and no RoPE in every fourth layer."""

from tpullm.errors import CheckpointError
from tpullm.kernels.states import KdaSpec
from tpullm.layers.decoder import After, Mixer, Tokenwise
from tpullm.layers.delta_net import KimiDeltaNet
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.norms import Norm
from tpullm.layers.rope import ROPE_KEYS
from tpullm.models.deepseek import DeepseekV3
from tpullm.models.llama import is_local
from tpullm.weights.config import ModelConfig

_ALIASES = {
    "max_position_embeddings": "model_max_length",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "norm_topk_prob": "moe_renormalize",
    "scoring_func": "moe_router_activation_func",
}


class KimiLinear(DeepseekV3):
    defaults = {
        "max_position_embeddings": 1_048_576,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
    }
    idle_keys = f"""
        {DeepseekV3.idle_keys} {ROPE_KEYS} num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim
        qk_rope_head_dim v_head_dim linear_num_heads linear_head_dim linear_conv_kernel_dim
    """
    reads_mlp_types = True

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require("mla_use_nope", True)
        config.require("use_grouped_topk", True)
        super().__init__(config.with_aliases(_ALIASES), loader)

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        linear = config.section("linear_attn_config")
        linear.skip("num_heads", "head_dim", "short_conv_kernel_size")
        linear.require("gate_lower_bound")
        linear.require("use_full_rank_gate", False)
        if not is_local(config, index, _is_listed_as_linear(linear, index), "linear_attention"):
            return super().load_mixer(config, at, index, norm, after)
        config.require("hidden_act", "silu")
        heads = linear.integer("num_heads", config.integer("linear_num_heads", 32))
        size = linear.integer("head_dim", config.integer("linear_head_dim", 128))
        width = linear.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4))
        spec = KdaSpec(heads, 1, size, size, width, config.number("rms_norm_eps"))
        return KimiDeltaNet(at / "self_attn", norm, spec, config.integer("hidden_size"))

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        if not self.is_dense(config, index):
            at = layer.under("block_sparse_moe", "mlp", holding="gate.weight")
            return MixtureOfExperts.grouped(config, at, self.activation(config), ("w1", "w3", "w2"))
        # transformers saves a dense MLP under the name of the experts.
        at = layer.under("mlp", "block_sparse_moe", holding="down_proj.weight")
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        return GatedMLP(at, hidden, size, self.activation(config))

    def rope(self, config: ModelConfig, index: int) -> None:  # type: ignore[override]
        return None


def _is_listed_as_linear(linear: ModelConfig, index: int) -> bool:
    """The lists count layers from 1."""
    if "kda_layers" not in linear or "full_attn_layers" not in linear:
        return index == 0 or index % 4 != 0
    is_linear, is_full = (index + 1 in linear.integers(key) for key in ("kda_layers", "full_attn_layers"))
    if is_linear == is_full:
        raise CheckpointError(
            f"{linear.origin} must have {index + 1} in either kda_layers or full_attn_layers"
        )
    return is_linear
