"""DeepSeek V3 and Kimi K2: latent attention, and experts that are chosen group by group."""

from tpullm.layers.decoder import Tokenwise
from tpullm.layers.heads import MtpHead
from tpullm.layers.latent import LatentAttention, LatentSizes
from tpullm.layers.loader import Loader
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.rope import Positional, Rope, yarn_sharpening
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig


class DeepseekV3(Llama):
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "rope_interleave": True,
    }

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        # transformers ignores this, but the code that comes with the checkpoints does not.
        config.require("moe_layer_freq", 1)
        super().__init__(config, loader)
        # The layers after the last predict further tokens, and are loaded apart.
        extra = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1, low=0), low=0)
        for index in range(len(self.layers), len(self.layers) + min(extra, len(self.layers))):
            loader.under(*self.bodies, holding="norm.weight").skip(f"layers.{index}.")

    def load_mtp(self, config: ModelConfig, loader: Loader) -> MtpHead:
        at = loader.under(*self.bodies, holding="norm.weight") / "layers" / len(self.layers)
        layer = self.load_layer(config, at, len(self.layers))
        return self.mtp_head(config, at, layer, ("enorm", "hnorm", "shared_head.norm", "eh_proj"))

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> LatentAttention:  # type: ignore[override]
        sizes = LatentSizes(
            config.integer("hidden_size"),
            config.integer("num_attention_heads"),
            config.integer("q_lora_rank") if "q_lora_rank" in config else None,
            config.integer("kv_lora_rank", 512),
            config.integer("qk_nope_head_dim", 128),
            config.integer("qk_rope_head_dim", 64),
            config.integer("v_head_dim", 128),
        )
        scale = (sizes.unrotated + sizes.rotated) ** -0.5 * yarn_sharpening(config)
        bias, adjacent_pairs = config.flag("attention_bias", False), config.flag("rope_interleave", False)
        return LatentAttention(at, sizes, scale, bias=bias, adjacent_pairs=adjacent_pairs)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        if index < config.integer("first_k_dense_replace", 3, low=0):
            return super().load_mlp(config, layer, index)
        return MixtureOfExperts.grouped(config, layer / "mlp", self.activation(config))

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, config.integer("qk_rope_head_dim", 64), 1)
