"""Qwen3-VL-MoE: Qwen3-VL with Qwen3-MoE's experts."""

from tpullm.errors import CheckpointError
from tpullm.layers.decoder import Tokenwise
from tpullm.layers.experts import Experts
from tpullm.layers.loader import Loader
from tpullm.models.qwen3_moe import Qwen3MoE
from tpullm.models.qwen3_vl import Qwen3VL, Qwen3VLText
from tpullm.weights.config import ModelConfig


class Qwen3VLMoEText(Qwen3VLText, Qwen3MoE):
    defaults = {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
    }

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        config.require("norm_topk_prob", True)  # transformers always normalizes
        return super().load_mlp(config.with_defaults({"norm_topk_prob": True}), layer, index)

    def load_experts(self, at: Loader, count: int, hidden: int, size: int, activation: str) -> Experts:
        """The published tensors are [in, out], and transformers may save either way. Their shapes tell."""
        try:
            return Experts.load(at, count, hidden, size, activation, transposed=True)
        except CheckpointError:
            return super().load_experts(at, count, hidden, size, activation)


class Qwen3VLMoE(Qwen3VLMoEText, Qwen3VL):
    """The same text model, behind Qwen3-VL's tower."""
