"""GLM-4.5 to 4.7: DeepSeek's experts and MTP head. Only GLM-4.7-Flash has its latent attention too."""

from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.layers.rope import Positional, Rope
from tpullm.models.deepseek import DeepseekMoE, DeepseekV3
from tpullm.models.llama import head_dim
from tpullm.weights.config import ModelConfig

_DEFAULTS = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True}


class Glm4MoE(DeepseekMoE):
    defaults = _DEFAULTS | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
    }

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        bias = config.flag("attention_bias", False)
        norms = self.load_head_norms(config, at) if config.flag("use_qk_norm", False) else None
        return Attention.load(at, spec, hidden, bias=bias, out_bias=False, norms=norms)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, head_dim(config), 0.5)


class Glm4MoELite(DeepseekV3):
    defaults = _DEFAULTS | {
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_interleave": True,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    }
    reads_mlp_types = True
