"""What the configs of indexed attention mean, what it costs, and what it refuses."""

import pytest

from tests.helpers import greedy
from tests.layers.devices import mesh_of
from tests.models import folders
from tests.models.tiny_indexed import FAMILIES
from tpullm import CheckpointError, ConfigError, Engine, RequestError
from tpullm.bench.cost_model import CostModel
from tpullm.compression import StreamingLLM
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.weights.config import ModelConfig

GLM = FAMILIES["glm_moe_dsa"] | {"model_type": "glm_moe_dsa"}


def setup_of(keys, **options):
    return ModelSetup(ModelConfig(GLM | keys), EngineConfig(dtype="float32", **options), mesh_of(1))


@pytest.mark.parametrize(
    ("keys", "kinds"),
    [
        ({}, "FFFFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFS"),
        ({"index_topk_freq": 3}, "FFSSFSSF"),
        ({"index_topk_freq": 3, "index_topk_pattern": "FSFFSSSF"}, "FSFFSSSF"),
        ({"index_topk_pattern": ["full", "shared"] * 4}, "FSFSFSFS"),
    ],
)
def test_which_layers_have_an_indexer(keys, kinds):
    setup = setup_of({"num_hidden_layers": 8, "indexer_types": None, "mlp_layer_types": None} | keys)
    assert "".join("FS"[layer.mixer.attention.indexer is None] for layer in setup.shapes.layers) == kinds


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"indexer_types": ["shared", "full"] * 2}, "indexer_types .* no layer before it"),
        ({"indexer_types": ["full"]}, "indexer_types .* nothing for layer 1"),
        ({"index_topk_freq": 8}, "index_topk_freq makes it 'full'"),
        ({"indexer_types": None, "index_topk_pattern": "FXFF"}, "index_topk_pattern .* 'X'"),
        ({"layer_types": ["full_attention"] * 4}, "layer_types"),
        ({"mlp_layer_types": ["hash"] * 4}, "mlp_layer_types"),
        ({"index_kpool": 4}, "index_kpool"),
        ({"index_head_dim": 6}, "index_head_dim"),
        ({"index_topk": 0}, "index_topk"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"moe_router_dtype": "bfloat16"}, "moe_router_dtype"),
    ],
)
def test_a_config_that_cannot_run_is_refused(keys, message):
    with pytest.raises(CheckpointError, match=message):
        setup_of(keys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_backend": type("Mine", (XlaAttention,), {})()}, "attention_backend=Mine"),
        ({"attention_backend": "reference"}, "attention_backend='reference'"),
        ({"deterministic": True}, "deterministic=True cannot be used with indexed attention"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        setup_of({}, **options)


def test_kv_compression_is_refused(tmp_path):
    engine = Engine(
        folders.write(tmp_path, GLM, {}), load_format="dummy", skip_tokenizer_init=True, num_blocks=4
    )
    with pytest.raises(RequestError, match="kv_compression.*latent attention"):
        engine.generate([[1, 2, 3]], greedy(kv_compression=StreamingLLM(budget=16)))


def test_only_layers_with_an_indexer_pay_for_every_key():
    setup, latent, index_key = setup_of({}, block_size=4), 4 * 24, 4 * 12
    assert setup.page_bytes == [4 * (4 * latent + 2 * index_key)]

    def cost(start, length):
        parts = [part.of_rows([(start, length)]) for part in CostModel.of(setup).attention]
        return tuple(map(sum, zip(*parts, strict=True)))

    attending, scoring = 4 * 2 * 6 * (24 + 16), 2 * 2 * 24 * 12
    assert cost(99, 1) == (5 * attending + 100 * scoring, 5 * 4 * latent + 100 * 2 * index_key)
    assert cost(3, 3)[0] == (4 + 5 + 5) * attending + (4 + 5 + 6) * scoring
