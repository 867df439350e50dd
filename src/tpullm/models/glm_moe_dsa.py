"""GLM-5: DeepSeek V3.2 in other sizes. From GLM-5.2 on, most layers take an earlier layer's selection."""

from tpullm.layers.loader import Loader
from tpullm.models.deepseek_v32 import DeepseekV32
from tpullm.weights.config import ModelConfig


class GlmMoeDsa(DeepseekV32):
    defaults = {
        **DeepseekV32.defaults,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }
    idle_keys = f"{DeepseekV32.idle_keys} index_share_for_mtp_iteration"  # it only changes what is drafted

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require("moe_router_dtype", "float32")
        super().__init__(config, loader)
