"""DeepSeek V3.2: V3, in which a token attends only to those that an indexer selects."""

from typing import ClassVar

from tpullm.layers.indexer import Indexer, has_indexer, layer_kind
from tpullm.layers.latent import LatentAttention
from tpullm.layers.loader import Loader
from tpullm.models.deepseek import DeepseekV3
from tpullm.models.llama import Defaults
from tpullm.weights.config import ModelConfig


class DeepseekV32(DeepseekV3):
    defaults: ClassVar[Defaults] = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 163840,
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
    }
    idle_keys = f"{DeepseekV3.idle_keys} index_topk_freq index_skip_topk_offset"  # a pattern goes before them
    reads_mlp_types = True

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> LatentAttention:  # type: ignore[override]
        layer_kind(config, "layer_types", index, ["indexed_attention", "deepseek_sparse_attention"])
        attention, indexer = super().load_attention(config, at, index), None
        if has_indexer(config, index):
            indexer = Indexer(config, at / "indexer", attention.sizes.rotated)
        else:
            at.skip("indexer.")
        attention.select_with(indexer, config.integer("index_topk"))
        return attention
