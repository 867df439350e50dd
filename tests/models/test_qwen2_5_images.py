"""Qwen2.5-VL's published shapes, and what is refused."""

import json

import jax
import jax.numpy as jnp
import pytest

from tests.tiny_vision import noise, write_config
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm import CheckpointError, ConfigError, Engine, RequestError
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.layers.sharding import TENSOR
from tpullm.models.registry import build_model
from tpullm.tools.compile import job
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors


def published(layers, hidden, inner, heads, kv_heads, tower_inner):
    return {
        "model_type": "qwen2_5_vl",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "max_position_embeddings": 128_000,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "torch_dtype": "bfloat16",
        "vision_config": {"hidden_size": 1280, "intermediate_size": tower_inner, "out_hidden_size": hidden},
        "vocab_size": 152_064,
    }


SMALLEST = published(36, 2048, 11_008, 16, 2, 3420) | {"tie_word_embeddings": True, "vocab_size": 151_936}
DUMMY = {"load_format": "dummy", "max_model_len": 64, "num_blocks": 8}


@pytest.mark.parametrize(
    ("config", "devices", "parameters"),
    [
        (SMALLEST, 2, 3_754_622_976),
        pytest.param(published(28, 3584, 18_944, 28, 4, 3420), 4, 8_292_166_656, marks=pytest.mark.thorough),
        pytest.param(published(64, 5120, 27_648, 40, 8, 3456), 8, 33_452_718_336, marks=pytest.mark.thorough),
        pytest.param(published(80, 8192, 29_568, 64, 8, 3456), 8, 73_410_777_344, marks=pytest.mark.thorough),
    ],
)
def test_the_published_models_have_their_sizes(config, devices, parameters):
    mesh = jax.sharding.AbstractMesh((devices,), (TENSOR,))
    model = build_model(ModelConfig(config), NoTensors(), mesh, jnp.dtype("bfloat16"), None, False)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == parameters
    assert [i for i, block in enumerate(model.tower.blocks) if not block.windowed] == [7, 15, 23, 31]


@pytest.mark.tpu_lowering
@pytest.mark.parametrize(("devices", "sums"), [(4, 2), (8, 1)])
def test_the_tower_lowers_for_a_tpu(devices, sums):
    """Eight devices share its attention, and each holds its MLP whole."""
    mesh, config = abstract_mesh("v6e", devices), EngineConfig(max_model_len=8192, num_blocks=256)
    setup = ModelSetup(ModelConfig(SMALLEST | {"num_hidden_layers": 1}), config, mesh)
    model = setup.model(NoTensors(), packed=True)
    encoder = setup.executor(model, setup.limits, model.vocab_size).encoder
    with jax.sharding.use_abstract_mesh(mesh):
        texts = {name.partition("[")[0]: lowered_for_tpu(*call) for name, *call in encoder.largest_programs()}
    assert list(texts) == ["vision_stem", "vision_windowed_block", "vision_block", "vision_merger"]
    assert texts["vision_windowed_block"].count("stablehlo.all_reduce") == sums


@pytest.mark.gpu_compiler
@pytest.mark.thorough
def test_the_tower_compiles_for_a_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALLEST | {"num_hidden_layers": 1}))
    report = job.run("gpu", "a100", str(tmp_path), {"max_num_batched_tokens": 16})
    assert {"vision_windowed_block[1280]", "vision_block[1280]"} < set(report.programs)


def test_what_it_cannot_run_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match="window_size.* is 5, under a token's 6 pixels"):
        Engine(write_config(tmp_path, "qwen2_5_vl", vision={"window_size": 5}), **DUMMY)
    with pytest.raises(ConfigError, match="deterministic"):
        Engine(write_config(tmp_path, "qwen2_5_vl"), deterministic=True, **DUMMY)
    with pytest.raises(RequestError, match="still images only"):
        Engine(tmp_path, **DUMMY).add_request({"prompt": "a", "multi_modal_data": {"video": noise(9, 9)}})
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    with pytest.raises(CheckpointError, match="image_mean in preprocessor_config.json"):
        Engine(tmp_path, **DUMMY)
