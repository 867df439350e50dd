"""OLMo 2 and 3: norms after each half and not before it, and one norm over all of a token's queries."""

from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.layers.rope import Positional, Rope, for_full_attention, for_sliding_attention, rope_theta
from tpullm.models.llama import Llama, head_dim, is_local
from tpullm.weights.config import ModelConfig


class Olmo2(Llama):
    defaults = {**Llama.defaults, "rms_norm_eps": 1e-5}
    norms_before = (None, None)
    norms_after = ("post_attention_layernorm", "post_feedforward_layernorm")

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, bias = self.spec(config, index), config.flag("attention_bias", False)
        norms = self.load_all_heads_norms(config, at, spec)
        return Attention.load(at, spec, config.integer("hidden_size"), bias=bias, norms=norms)


class Olmo3(Olmo2):
    """Three layers in four have a window, and their RoPE is never scaled."""

    defaults = {**Olmo2.defaults, "sliding_window": 4096}
    theta = 500_000
    idle_keys = "sliding_window"

    def rope(self, config: ModelConfig, index: int) -> Positional:
        layer = for_full_attention(config)
        if self.slides(config, index):
            # Only a base outside the sections is that of both types of layer.
            layer = for_sliding_attention(config, rope_theta(config, self.theta))
        return Rope.of(layer, head_dim(config), self.theta)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, (index + 1) % 4 != 0)
