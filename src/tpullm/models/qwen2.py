"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the later layers."""

from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.models.llama import Llama, is_local
from tpullm.weights.config import ModelConfig


class Qwen2(Llama):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require("dual_chunk_attention_config")
        super().__init__(config, loader)

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        return Attention.load(at, spec, hidden, bias=True, out_bias=False)

    def slides(self, config: ModelConfig, index: int) -> bool:
        enabled = "sliding_window" in config and config.flag("use_sliding_window", False)
        return enabled and is_local(config, index, index >= config.integer("max_window_layers", 28, low=0))
