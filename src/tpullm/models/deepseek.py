"""DeepSeek V3 and Kimi K2: latent attention, and experts that are chosen group by group."""

from typing import ClassVar

from tpullm.layers.decoder import Tokenwise
from tpullm.layers.heads import MtpHead
from tpullm.layers.latent import LatentAttention, LatentSizes
from tpullm.layers.loader import Loader
from tpullm.layers.moe import GROUPED_KEYS, MixtureOfExperts
from tpullm.layers.rope import Positional, Rope, yarn_sharpening
from tpullm.models.llama import Defaults, Llama
from tpullm.weights.config import TEXT_MODEL_TYPE, ModelConfig


class DeepseekMoE(Llama):
    """DeepSeek's experts and its MTP head, around any attention."""

    idle_keys = f"{GROUPED_KEYS} first_k_dense_replace qk_head_dim"
    reads_mlp_types: ClassVar[bool] = False
    """Whether a config may list its dense layers in `mlp_layer_types`, as transformers saves some."""

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        # transformers ignores this, but the code that comes with the checkpoints does not.
        config.require("moe_layer_freq", 1)
        super().__init__(config, loader)
        extra = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1, low=0), low=0)
        self.skip_layers_after_last(loader, extra)

    def load_mtp(self, config: ModelConfig, loader: Loader) -> MtpHead:
        at = self.body(loader) / "layers" / len(self.layers)
        layer = self.load_layer(config, at, len(self.layers))
        return self.mtp_head(config, at, layer, ("enorm", "hnorm", "shared_head.norm", "eh_proj"))

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        if self.is_dense(config, index):
            return super().load_mlp(config, layer, index)
        return MixtureOfExperts.grouped(config, layer / "mlp", self.activation(config))

    def is_dense(self, config: ModelConfig, index: int) -> bool:
        if self.reads_mlp_types and "mlp_layer_types" in config:
            is_mtp = index >= config.integer("num_hidden_layers")  # which the list lacks
            return not is_mtp and config.layer_type("mlp_layer_types", index, ("dense", "sparse")) == "dense"
        return index < config.integer("first_k_dense_replace", low=0)


class DeepseekV3(DeepseekMoE):
    defaults: ClassVar[Defaults] = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "rope_interleave": True,
    }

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

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, config.integer("qk_rope_head_dim", 64), 1)


class KimiK25(DeepseekV3):
    """The text model of Kimi K2.5."""

    unused = ("vision_tower.", "mm_projector.")
    stacks = ("layers", "blocks")  # transformers saves the text's layers under the tower's name for them
    idle_keys = f"""
        {DeepseekV3.idle_keys} use_unified_vision_chunk video_placeholder projection_hidden_size
        projection_layer_norm_eps
    """

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require(TEXT_MODEL_TYPE, "kimi_k2", "deepseek_v3")
        super().__init__(config, loader)
