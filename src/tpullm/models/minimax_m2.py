"""MiniMax M2: sigmoid-routed experts, one norm over all of a token's queries, and RoPE on part of a head."""

from tpullm.errors import CheckpointError
from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts, GroupedRouter, MixtureOfExperts
from tpullm.layers.rope import Positional, Rope
from tpullm.models.llama import Llama, head_dim
from tpullm.weights.config import ModelConfig

# transformers ignores these keys of the published configs, and computes as if they had these values.
_FIXED = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True}
_FIXED |= {"scoring_func": "sigmoid", "shared_intermediate_size": 0}
_FIXED |= {"layernorm_full_attention_beta": 1, "layernorm_mlp_beta": 1}


class MiniMaxM2(Llama):
    defaults = {"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128}
    theta = 5_000_000
    idle_keys = "layernorm_linear_attention_beta shared_moe_mode"

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        for key, value in _FIXED.items():
            config.require(key, value)
        config.require("sliding_window")
        if set(config.integers("attn_type_list")) - {1}:
            raise CheckpointError(f"{config.name('attn_type_list')} must be all 1, which is full attention")
        super().__init__(config, loader)
        self.skip_layers_after_last(loader, config.integer("num_mtp_modules", 0, low=0))

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        return Attention.load(at, spec, hidden, bias=False, norms=self.load_all_heads_norms(config, at, spec))

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> MixtureOfExperts:
        at = layer.under("block_sparse_moe", "mlp", holding="gate.weight")
        count = config.integer("num_local_experts", config.integer("num_experts", 256))
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        top_k, activation = config.integer("num_experts_per_tok", 8), self.activation(config)
        router = GroupedRouter(at / "gate", hidden, count, top_k, balance_at=at)
        experts = Experts.load(at / "experts", count, hidden, size, activation, names=("w1", "w3", "w2"))
        return MixtureOfExperts(router, experts)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        size = head_dim(config)
        rope = Rope.partial(config, size, config.integer("rotary_dim", size) / size, self.theta)
        config.require("rotary_dim", 2 * len(rope.frequencies))  # partial_rotary_factor may contradict it
        return rope
