"""Qwen3: Qwen2 with a norm on each head of queries and keys in place of the biases."""

from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.models.qwen2 import Qwen2
from tpullm.weights.config import ModelConfig


class Qwen3(Qwen2):
    defaults = {**Qwen2.defaults, "head_dim": 128}

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        config.require("use_qk_norm", True)
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        bias = config.flag("attention_bias", False)
        return Attention.load(at, spec, hidden, bias=bias, norms=self.load_head_norms(config, at))
