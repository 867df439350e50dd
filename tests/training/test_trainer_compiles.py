"""A layer's gradient, as the trainer takes it, for accelerators that are described and not present."""

import jax
import numpy as np
import pytest

from tests.tools.compile.test_gpus import MODELS, no_persistent_cache  # noqa: F401
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm.config import EngineConfig
from tpullm.dense.forward import Carry, DenseLayer, DenseStages, for_gradients
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import mesh_of
from tpullm.tools.compile.topology import described_gpus
from tpullm.training import Example
from tpullm.training.packing import sorted_texts, split
from tpullm.weights.config import ModelConfig

LENGTH = 6144
NAMES = ["Llama-3.1-8B", "Qwen3.5-4B", "gpt-oss-20b"]


def gradient_of_a_layer(name, mesh, quantization=None):
    """Return a function that passes a gradient through a frozen layer, its arguments, and its stages."""
    config = MODELS[name] | {"num_hidden_layers": 4}
    config |= {"layer_types": config["layer_types"][:4]} if "layer_types" in config else {}
    setup = ModelSetup(ModelConfig(config), EngineConfig(quantization=quantization), mesh)
    model = for_gradients(setup.shapes, setup.backend, frozen=True)
    stages = DenseStages(model, mesh)
    ids = [[1] * (LENGTH // 2) + [token] * (LENGTH // 8) for token in (2, 3, 4, 5)]
    (batch,) = split(sorted_texts([Example(x, np.ones(len(x))) for x in ids], (0, 0)), LENGTH, np.inf, 0)

    def gradient(layer, x, texts):
        def total(x):
            carry, _ = stages.compiled_layer(
                texts, DenseLayer(layer, {}, None, None), Carry(x, {}), (), False
            )
            return (carry.x**2).sum()

        return jax.grad(total)(x)

    inputs = np.zeros((LENGTH, model.hidden_size), np.float32), batch.texts(is_recurrent=stages.is_recurrent)
    whole = jax.NamedSharding(mesh, jax.P())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), inputs)
    return jax.jit(gradient), (model.layers[0], *types), stages


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name != NAMES[0])) for name in NAMES]
)
def test_on_a_gpu_it_fits_the_estimate_that_passes_are_cut_by(name):
    gradient, arguments, stages = gradient_of_a_layer(name, mesh_of(described_gpus("a100")))
    scratch = gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert scratch < LENGTH * stages.footprint.recomputed


@pytest.mark.tpu_lowering
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name != NAMES[0])) for name in NAMES]
)
def test_it_lowers_for_a_tpu_with_no_scores_of_all_tokens(name):
    mesh = abstract_mesh("v6e", 4)
    gradient, arguments, _ = gradient_of_a_layer(name, mesh, None if "oss" in name else "int4")
    with jax.sharding.use_abstract_mesh(mesh):
        text = lowered_for_tpu(gradient, arguments)
    assert "all_reduce" in text
    assert f"{LENGTH}x{LENGTH}x" not in text
