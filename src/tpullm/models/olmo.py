"""OLMo 2 and 3: norms after each half and not before it, and one norm over all of a token's queries."""

from tpullm.layers.attention import Attention, stored_kv_heads
from tpullm.layers.decoder import FeedForward, Layer, Mixer
from tpullm.layers.loader import Loader
from tpullm.layers.norms import AllHeadsRMSNorm, NoNorm
from tpullm.layers.rope import Positional, Rope, for_full_attention, for_sliding_attention, rope_theta
from tpullm.models.llama import Llama, head_dim, is_local
from tpullm.weights.config import ModelConfig


class Olmo2(Llama):
    defaults = {**Llama.defaults, "rms_norm_eps": 1e-5}

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        first, second = (
            self.load_norm(config, at / f"post_{half}_layernorm") for half in ("attention", "feedforward")
        )
        attention = self.load_attention(config, at / "self_attn", index)
        return Layer(
            Mixer(NoNorm(), attention, self.rope(config, index), after=first),
            FeedForward(NoNorm(), self.load_mlp(config, at, index), after=second),
        )

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, eps = self.spec(config, index), config.number("rms_norm_eps")
        copies = stored_kv_heads(spec, at.num_shards) // spec.num_kv_heads
        norms = (
            AllHeadsRMSNorm(at / "q_norm", spec.num_heads, spec.head_dim, eps),
            AllHeadsRMSNorm(at / "k_norm", spec.num_kv_heads, spec.head_dim, eps, copies),
        )
        bias = config.flag("attention_bias", False)
        return Attention.load(at, spec, config.integer("hidden_size"), bias=bias, norms=norms)


class Olmo3(Olmo2):
    """Three layers in four have a window, and their RoPE is never scaled."""

    defaults = {**Olmo2.defaults, "sliding_window": 4096}

    def rope(self, config: ModelConfig, index: int) -> Positional:
        layer = for_full_attention(config)
        if self.slides(config, index):
            layer = for_sliding_attention(config, rope_theta(layer, 500_000))
        return Rope.of(layer, head_dim(config), theta=500_000)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, (index + 1) % 4 != 0)
