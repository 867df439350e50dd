"""The published models' shapes, without their weights."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import pytest

from tests.models.published import PUBLISHED
from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.tensors import NoTensors
from tpullm.layers.sharding import TENSOR
from tpullm.models.registry import build_model

# Billions of parameters, and gigabytes.
SIZES = {
    "Llama-3-8B": (8.03, 16.06),
    "Llama-3.3-70B": (70.55, 141.1),
    "Llama-3.3-70B-FP8-dynamic": (70.55, 72.7),
    "Qwen3-32B": (32.76, 65.5),
    "Qwen3-VL-8B": (8.767, 17.53),
    "gpt-oss-120b": (116.83, 65.2),
    "Llama-4-Scout": (108.64, 217.3),
    "Llama-4-Maverick": (401.58, 803.2),
}


def shapes(name, devices, quantization=None):
    mesh = jax.sharding.AbstractMesh((devices,), (TENSOR,))
    return build_model(
        ModelConfig(PUBLISHED[name]), NoTensors(), mesh, jnp.dtype("bfloat16"), quantization, False
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_has_its_known_size_and_splits_eight_ways(name):
    parameters = total = on_one = 0
    for path, leaf in jax.tree.leaves_with_path(shapes(name, 8)):
        if "scale" not in jax.tree_util.keystr(path):
            parameters += leaf.size * (2 if leaf.dtype == jnp.uint8 else 1)
        total += leaf.size * leaf.dtype.itemsize
        on_one += math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
    assert (parameters / 1e9, total / 1e9) == pytest.approx(SIZES[name], rel=2e-3)
    assert on_one < 1.01 * total / 8


def test_sizing_allocates_no_weights():
    tracemalloc.start()
    try:
        shapes("Llama-4-Scout", 8, "fp8")
        shapes("Llama-3-8B", 32, "int8")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_layers_of_a_kind_share_a_structure():
    layers = shapes("Llama-4-Maverick", 8).layers
    assert len({jax.tree.structure(layer.mixer) for layer in layers}) == 2
    assert len({jax.tree.structure(layer.feed_forward) for layer in layers}) == 2
