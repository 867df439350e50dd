"""Padding is skipped wherever rows are known to be the step's tokens, and nowhere else."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.layers.devices import mesh_of
from tpullm import layers
from tpullm.layers.linear import with_live_rows
from tpullm.weights.tensors import RandomTensors


class Reversing(nnx.Module):
    def __init__(self, mlp):
        self.mlp = mlp

    def __call__(self, x):
        return self.mlp(x[::-1])[::-1]


def test_only_built_in_modules_skip_their_padding(installed):
    dtype = np.dtype(np.float32)
    loader = layers.Loader(RandomTensors(0, dtype), mesh_of(1), dtype, backend=installed)
    mlp, x = layers.GatedMLP(loader, 8, 16, "silu"), np.random.default_rng(0).normal(size=(5, 8)).astype("f4")
    whole = np.asarray(mlp(x))
    assert whole.all()
    np.testing.assert_array_equal(with_live_rows(mlp, jnp.int32(2))(x), whole * (np.arange(5) < 2)[:, None])
    np.testing.assert_array_equal(with_live_rows(Reversing(mlp), jnp.int32(2))(x), whole)
