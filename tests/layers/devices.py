"""Builds a layer from arrays, and runs it as the runtime would."""

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from tests.models import folders
from tpullm.kernels.backend import XLA
from tpullm.layers.loader import Loader
from tpullm.layers.sharding import TENSOR
from tpullm.weights.config import ModelConfig
from tpullm.weights.schemes import Scheme
from tpullm.weights.tensors import StoredTensors


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), (TENSOR,))


def loader_of(folder, tensors, devices=1, scheme=None, quantization=None, kernels=XLA):
    stored = StoredTensors(folders.write(folder, {}, tensors))
    scheme = Scheme.of(ModelConfig({"quantization_config": scheme}))
    return Loader(stored, mesh_of(devices), np.dtype(np.float32), quantization, scheme, backend=kernels)


def run(layer, loader, x, x_axes=()):
    leaves, structure = jax.tree.flatten(layer)
    program = jax.shard_map(
        lambda leaves, x: jax.tree.unflatten(structure, leaves)(x),
        mesh=loader.mesh,
        in_specs=([leaf.sharding.spec for leaf in leaves], PartitionSpec(*x_axes)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return np.asarray(jax.jit(program)(leaves, x))
