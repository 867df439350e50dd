"""What update_weights accepts, and what it makes of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.layers.devices import mesh_of
from tests.tiny_models import CONFIG
from tpullm import ConfigError
from tpullm.executor import weights
from tpullm.executor.weights import ParamTree
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import RandomTensors

MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def built(devices=1, dtype="bfloat16", **keys):
    config, dtype = ModelConfig(CONFIG | {"num_hidden_layers": 1} | keys), jnp.dtype(dtype)
    model = build_model(config, RandomTensors(0, dtype), mesh_of(devices), dtype, None, False)
    tree = ParamTree(model)
    return tree, tree.params(model)


def test_arrays_that_fit_are_shared_and_can_still_be_donated():
    tree, params = built()
    kept = tree.conform(params)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, kept, params)))
    assert not kept["ends"]["norm"]["weight"].is_deleted()
    jax.jit(lambda x: x + 1, donate_argnums=0)(params["ends"]["norm"]["weight"])
    assert kept["ends"]["norm"]["weight"].is_deleted()
    with pytest.raises(ConfigError, match=r"params\['ends'\]\['norm'\]\['weight'\] has been deleted"):
        tree.conform(params)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.full(x.shape, 0.5),
        lambda x: jax.device_put(np.full(x.shape, 0.5, x.dtype)),
        lambda x: jax.device_put(np.full(x.shape, 0.5, np.float16), jax.devices("cpu")[3]),
        lambda x: jnp.full(x.shape, 0.5),
    ],
    ids=["numpy", "uncommitted", "elsewhere", "weak"],
)
def test_other_arrays_are_cast_and_placed_so_that_nothing_recompiles(devices, make):
    tree, params = built(devices, "float32")
    program = jax.jit(lambda params: params["ends"]["norm"]["weight"].sum())
    program(params)
    assert program(tree.conform(jax.tree.map(make, params))) == 20
    assert program._cache_size() == 1


def test_the_callers_memory_is_not_kept():
    tree, params = built()

    def aligned(x):  # which a CPU device would use in place
        memory = np.zeros(x.nbytes + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)

    host = jax.tree.map(aligned, params)
    kept = tree.conform(host)
    jax.tree.map(lambda x: x.fill(1), host)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(kept))


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        ({}, "lacks 'weight'"),
        ({"weight": np.ones(40), "bias": np.ones(40)}, "unknown key 'bias'"),
        (np.ones(40), "must be a dict"),
        ({"weight": None}, "NumPy or JAX array"),
        ({"weight": np.ones(41)}, r"shape \(41,\).*\(40,\)"),
        ({"weight": np.ones(40, int)}, "holds int64"),
        ({"weight": np.full(40, np.nan)}, "NaN"),
        ({"weight": np.full(40, -np.finfo(np.float32).max)}, "too large for bfloat16"),
    ],
)
def test_a_refusal_names_the_leaf(norm, message):
    tree, params = built()
    params["ends"]["norm"] = norm
    with pytest.raises(ConfigError, match=rf"params\['ends'\]\['norm'\].*{message}"):
        tree.conform(params)


def test_a_nan_in_the_last_expert_is_found():
    tree, params = built(2, **MOE)
    down = params["layers"]["0"]["feed_forward"]["mlp"]["experts"]["down"]
    down["weight"] = np.array(down["weight"])
    down["weight"].view(jnp.bfloat16)[-1, -1, -1] = np.nan
    with pytest.raises(ConfigError, match=r"\['experts'\]\['down'\]\['weight'\] holds a NaN"):
        tree.conform(params)


@pytest.mark.parametrize("dtype", [jnp.dtype(name) for name in ["float8_e4m3fn", "bfloat16", "float32"]])
def test_both_finite_checks_agree_with_numpy(dtype):
    largest = float(jnp.finfo(dtype).max)
    values = np.array([0, -0.0, largest, -largest, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    arrays = [jax.device_put(np.array([-1, value, 1], dtype)) for value in values]
    assert weights.are_finite(arrays) == [True] * 4 + [False] * 4
    assert weights._finite_on_device(arrays).tolist() == [True] * 4 + [False] * 4
