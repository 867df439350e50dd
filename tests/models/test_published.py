"""The published models' shapes, without their weights."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import pytest

from tests.models.published import PUBLISHED
from tpullm.layers.sharding import TENSOR
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors

# Billions of parameters, and gigabytes.
SIZES = {
    "Llama-3-8B": (8.03, 16.06),
    "Llama-3.3-70B": (70.55, 141.1),
    "Llama-3.3-70B-FP8-dynamic": (70.55, 72.7),
    "Qwen3-32B": (32.76, 65.5),
    "Qwen3-VL-8B": (8.767, 17.53),
    "DeepSeek-V3": (671.03, 693.9),
    "Kimi-K2": (1026.41, 1061.4),
    "gpt-oss-120b": (116.83, 65.2),
    "Qwen3.5-35B-A3B": (35.11, 70.22),  # without its MTP head
    "Gemma-4-31B": (30.70, 61.39),  # without its tower
    "Llama-4-Scout": (108.64, 217.3),
    "Llama-4-Maverick": (401.58, 803.2),
    "Gemma-4-12B": (11.91, 23.81),  # without its embedders of pictures and sound
    "Gemma-2-9B": (9.24, 18.48),
    "GLM-4.5-Air": (106.85, 213.7),  # without its MTP head
    "GLM-4.7-Flash": (29.94, 59.89),  # likewise
    "MiniMax-M2.5": (228.69, 237.1),
    "Ministral-3-3B": (3.429, 6.858),  # without its tower
    "OLMoE-1B-7B": (6.919, 13.84),
    "Granite-4.0-H-350M": (0.3403, 0.6813),
    "Granite-4.0-H-Tiny": (6.939, 13.88),
    "Granite-3.3-8B": (8.171, 16.34),
    "LFM2-350M": (0.3545, 0.709),
    "Nemotron-H-56B": (56.32, 112.7),
    "Nemotron-3-Nano": (31.58, 63.16),
    "Nemotron-3-Super": (120.67, 241.3),  # without its MTP head
    "Qwen3-Next-80B": (79.67, 159.4),  # likewise
    "Kimi-Linear-48B": (49.12, 98.25),
    "DeepSeek-V3.2": (671.88, 694.8),  # without its MTP head
    "GLM-5": (743.91, 1487.8),  # likewise
}
COUNTED = [name for name in SIZES if name.startswith(("Granite", "LFM2", "Nemotron", "Qwen3-Next", "Kimi-L"))]
COUNTED += ["DeepSeek-V3.2", "GLM-5"]
SLOW = ("MiniMax-M2.5", "Nemotron-3-Nano", "Nemotron-3-Super", "Qwen3-Next-80B", "Kimi-Linear-48B")
# More devices would each hold a copy of some KV heads, of Mamba's B and C, or of latent attention's first
# projections.
DEVICES = {"Qwen3.5-35B-A3B": 2, "Gemma-4-31B": 4, "Gemma-4-12B": 1, "GLM-4.7-Flash": 2}
DEVICES |= {"Granite-4.0-H-350M": 1, "Granite-4.0-H-Tiny": 1, "Qwen3-Next-80B": 2}
DEVICES |= {"DeepSeek-V3.2": 4, "GLM-5": 4, "Nemotron-3-Nano": 2, "Nemotron-3-Super": 2}

pytestmark = pytest.mark.filterwarnings("error:.*does not read")


def shapes(name, devices, quantization=None):
    mesh = jax.sharding.AbstractMesh((devices,), (TENSOR,))
    return build_model(
        ModelConfig(PUBLISHED[name]), NoTensors(), mesh, jnp.dtype("bfloat16"), quantization, False
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (SIZES[name][0] > 600 or name in SLOW))
        for name in PUBLISHED
    ],
)
@pytest.mark.slow
def test_has_its_known_size_and_splits_evenly(name):
    parameters = total = on_one = 0
    devices = DEVICES.get(name, 8)
    for path, leaf in jax.tree.leaves_with_path(shapes(name, devices)):
        if "scale" not in jax.tree_util.keystr(path):
            parameters += leaf.size * (2 if leaf.dtype == jnp.uint8 else 1)
        total += leaf.size * leaf.dtype.itemsize
        on_one += math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
    assert (parameters / 1e9, total / 1e9) == pytest.approx(SIZES[name], rel=2e-3)
    # Every device holds the whole of latent attention's first projections.
    assert on_one < (1.02 if "kv_lora_rank" in PUBLISHED[name] else 1.01) * total / devices


@pytest.mark.oracle
@pytest.mark.thorough
@pytest.mark.parametrize("name", COUNTED)
def test_has_as_many_parameters_as_in_transformers(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    keys = PUBLISHED[name] | {"quantization_config": None}
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
    biases = [tensor for key, tensor in theirs.named_buffers() if key.endswith("e_score_correction_bias")]
    leaves = jax.tree.leaves_with_path(shapes(name, 1))
    ours = sum(leaf.size for path, leaf in leaves if "scale" not in jax.tree_util.keystr(path))
    assert ours == theirs.num_parameters() + sum(bias.numel() for bias in biases)


@pytest.mark.slow
def test_sizing_allocates_no_weights():
    tracemalloc.start()
    try:
        shapes("Llama-4-Scout", 8, "fp8")
        shapes("Llama-3-8B", 32, "int8")
        shapes("Granite-4.0-H-Tiny", 2)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_layers_of_a_kind_share_a_structure():
    layers = shapes("Llama-4-Maverick", 8).layers
    assert len({jax.tree.structure(layer.mixer) for layer in layers}) == 2
    assert len({jax.tree.structure(layer.feed_forward) for layer in layers}) == 2
