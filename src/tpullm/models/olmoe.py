"""OLMoE: Llama with experts in place of every MLP, and one norm over all of a token's queries."""

from tpullm.layers.attention import Attention, ClippedAttention
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts, MixtureOfExperts, Router, Scoring
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig


class OlmoE(Llama):
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        bias, norms = config.flag("attention_bias", False), self.load_all_heads_norms(config, at, spec)
        if "clip_qkv" not in config:
            return Attention.load(at, spec, hidden, bias=bias, norms=norms)
        attention = ClippedAttention.load(at, spec, hidden, bias=bias, norms=norms)
        attention.limit = config.number("clip_qkv")
        return attention

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> MixtureOfExperts:
        count = config.integer("num_experts", config.integer("num_local_experts", 64))
        at, hidden, size = layer / "mlp", config.integer("hidden_size"), config.integer("intermediate_size")
        scoring: Scoring = "softmax_of_chosen" if config.flag("norm_topk_prob", False) else "softmax"
        router = Router(at / "gate", hidden, count, config.integer("num_experts_per_tok", 8), scoring)
        experts = Experts.load(at / "experts", count, hidden, size, self.activation(config))
        return MixtureOfExperts(router, experts)
