"""Tiny configs with indexed attention. Their budget is far below the length of any test's prompt."""

from tests.models import tiny

# With this many heads, a score is seldom exactly 0. transformers breaks such ties in no fixed way.
_INDEXED = tiny.FAMILIES["deepseek_v3"] | {"index_topk": 5, "index_n_heads": 24, "index_head_dim": 12}
FAMILIES = {
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED
    | {
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
}


def save(folder, family, keys=None):
    return tiny.save(folder, family, FAMILIES[family] | (keys or {}))
