"""Mistral: Llama with a sliding window, unless the config's is null."""

from typing import ClassVar

from tpullm.models.llama import Defaults, Llama, is_local
from tpullm.weights.config import ModelConfig


class Mistral(Llama):
    defaults: ClassVar[Defaults] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, "sliding_window" in config)
