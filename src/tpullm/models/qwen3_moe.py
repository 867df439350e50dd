"""Qwen3-MoE: Qwen3 with experts in place of most MLPs."""

from tpullm.layers.decoder import Tokenwise
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts, MixtureOfExperts, Router, Scoring
from tpullm.models.qwen2 import Qwen2
from tpullm.models.qwen3 import Qwen3
from tpullm.weights.config import ModelConfig


class Qwen3MoE(Qwen3):
    defaults = {**Qwen2.defaults, "num_key_value_heads": 4}
    idle_keys = "num_experts_per_tok norm_topk_prob mlp_only_layers"

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        if not has_experts(config, index):
            return super().load_mlp(config, layer, index)
        count = config.integer("num_experts" if "num_experts" in config else "num_local_experts")
        at = layer / "mlp"
        hidden, size = config.integer("hidden_size"), config.integer("moe_intermediate_size")
        scoring: Scoring = "softmax_of_chosen" if config.flag("norm_topk_prob", False) else "softmax"
        router = Router(at / "gate", hidden, count, config.integer("num_experts_per_tok", 8), scoring)
        experts = self.load_experts(at / "experts", count, hidden, size, self.activation(config))
        return MixtureOfExperts(router, experts)

    def load_experts(self, at: Loader, count: int, hidden: int, size: int, activation: str) -> Experts:
        return Experts.load(at, count, hidden, size, activation)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return "sliding_window" in config and config.flag("use_sliding_window", False)


def has_experts(config: ModelConfig, index: int) -> bool:
    is_sparse = (index + 1) % config.integer("decoder_sparse_step", 1) == 0
    return is_sparse and index not in config.integers("mlp_only_layers")
