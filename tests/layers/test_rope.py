import json

import pytest

from tests.models import tiny
from tpullm import ConfigError, Engine
from tpullm.layers.rope import Rope, max_positions
from tpullm.weights.config import ModelConfig, overridden

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN = {"max_position_embeddings": 40960}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 40960),
        ({"rope_scaling": YARN}, 131072),
        ({"rope_parameters": YARN}, 131072),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, 81920),
        ({"rope_scaling": YARN | {"factor": None}}, 40960),
        ({"rope_scaling": YARN, "max_position_embeddings": 131072}, 131072),
        ({"rope_scaling": YARN, "max_position_embeddings": 200_000}, 200_000),
        # Published configs of these kinds already count the factor.
        ({"rope_scaling": tiny.LINEAR}, 40960),
        ({"rope_scaling": tiny.LLAMA3}, 40960),
    ],
)
def test_yarn_raises_the_length_limit(keys, expected):
    assert max_positions(ModelConfig(QWEN | keys)) == expected


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 1e6, "rope_scaling": None},
        {"rope_theta": 1e6, "rope_scaling": tiny.LINEAR},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}},
    ],
)
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("theta", [{}, {"rope_theta": 500.0}])
def test_an_override_counts_in_either_spelling(tmp_path, stored, spelling, theta):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | stored))
    overrides = {spelling: YARN} | theta
    expected = Rope.of(ModelConfig(QWEN | {"rope_scaling": YARN, "rope_theta": 1e6} | theta), 16)
    assert Rope.of(ModelConfig.read(tmp_path, overrides), 16) == expected
    assert Rope.of(ModelConfig(overridden(QWEN | stored, overrides)), 16) == expected


def test_the_base_alone_can_be_overridden():
    stored = QWEN | {"rope_parameters": YARN | {"rope_theta": 1e6}}
    expected = Rope.of(ModelConfig(QWEN | {"rope_scaling": YARN, "rope_theta": 500.0}), 16)
    assert Rope.of(ModelConfig(overridden(stored, {"rope_theta": 500.0})), 16) == expected


def test_an_engine_has_the_raised_limit(tiny_llama):
    yarn = YARN | {"original_max_position_embeddings": 64}
    with pytest.raises(ConfigError, match="more than the 256 positions"):
        Engine(
            tiny_llama, hf_overrides={"max_position_embeddings": 64, "rope_scaling": yarn}, max_model_len=257
        )
