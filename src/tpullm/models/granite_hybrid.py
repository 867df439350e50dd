"""Granite 4.0: Mamba-2 in most layers, and in some models experts beside the MLP."""

from tpullm.layers.decoder import After, Mixer, Tokenwise
from tpullm.layers.loader import Loader
from tpullm.layers.mamba import Mamba, mamba_spec
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import Experts, MixtureOfExperts, Router
from tpullm.layers.norms import Norm
from tpullm.layers.rope import ROPE_KEYS, Positional
from tpullm.models.granite import Granite
from tpullm.weights.config import ModelConfig

_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}


class GraniteHybrid(Granite):
    idle_keys = f"""
        {ROPE_KEYS} position_embedding_type num_attention_heads attention_multiplier num_experts_per_tok
        mamba_n_heads mamba_n_groups mamba_expand mamba_d_head mamba_d_state mamba_d_conv mamba_proj_bias
        mamba_conv_bias mamba_chunk_size time_step_limit time_step_min time_step_max
    """

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        config.require("normalization_function", "rmsnorm")
        key = "layers_block_type" if "layers_block_type" in config else "layer_types"
        if key in config and not _IS_MAMBA[config.layer_type(key, index, _IS_MAMBA)]:
            return super().load_mixer(config, at, index, norm, after)
        config.require("hidden_act", "silu")
        hidden, heads = config.integer("hidden_size"), config.integer("mamba_n_heads", 128)
        head_size = config.integer("mamba_expand", 2) * hidden // heads
        config.require("mamba_d_head", head_size, "auto")
        sizes = config.integer("mamba_d_state", 256), head_size, config.integer("mamba_d_conv", 4)
        spec = mamba_spec(config, config.integer("mamba_n_groups", 1), heads, *sizes)
        bias, conv_bias = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", True)
        return Mamba(at / "mamba", norm, spec, hidden, bias=bias, conv_bias=conv_bias, after=after)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        hidden, activation = config.integer("hidden_size"), self.activation(config)
        size = config.integer("shared_intermediate_size", 1024)
        mlp = GatedMLP(
            layer / "shared_mlp", hidden, size, activation, names=("input_linear", "output_linear")
        )
        if not (count := config.integer("num_local_experts", 8, low=0)):
            return mlp
        at, size = layer / "block_sparse_moe", config.integer("intermediate_size")
        top_k = config.integer("num_experts_per_tok", 2)
        gate = at.under("router.layer", "router", holding="weight")
        router = Router(gate, hidden, count, top_k, "softmax_of_chosen")
        if at.has("experts.gate_up_proj"):  # as transformers holds them
            return MixtureOfExperts(
                router, Experts.load(at / "experts", count, hidden, size, activation), mlp
            )
        stacks = ("input_linear.weight", "output_linear.weight")
        return MixtureOfExperts(router, Experts.load(at, count, hidden, size, activation, stacks=stacks), mlp)

    def rope(self, config: ModelConfig, index: int) -> Positional | None:
        has_rope = config.choice("position_embedding_type", ["nope", "rope"], "nope") == "rope"
        return super().rope(config, index) if has_rope else None
