"""Qwen3-Next: Qwen3.5's text model, with its delta nets' projections fused and its experts optional."""

from tpullm.layers.moe import Scoring
from tpullm.models.qwen3_5 import Qwen35
from tpullm.models.qwen3_moe import has_experts
from tpullm.weights.config import ModelConfig


class Qwen3Next(Qwen35):
    defaults = {**Qwen35.defaults, "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}
    fuses_projections = True

    def scoring(self, config: ModelConfig, index: int) -> Scoring | None:
        if not config.integer("num_experts", low=0) or not has_experts(config, index):
            return None
        return "softmax_of_chosen" if config.flag("norm_topk_prob", True) else "softmax"
