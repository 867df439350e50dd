"""SmolLM3: Llama with no RoPE in every fourth layer."""

from tpullm.layers.rope import ROPE_KEYS, Positional
from tpullm.models.llama import Llama, has_rope, is_local
from tpullm.weights.config import ModelConfig


class SmolLM3(Llama):
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True}
    theta = 2_000_000
    idle_keys = f"{ROPE_KEYS} no_rope_layer_interval"

    def rope(self, config: ModelConfig, index: int) -> Positional | None:
        return super().rope(config, index) if has_rope(config, index) else None

    def slides(self, config: ModelConfig, index: int) -> bool:
        enabled = "sliding_window" in config and config.flag("use_sliding_window", False)
        return is_local(config, index, enabled and not has_rope(config, index))
