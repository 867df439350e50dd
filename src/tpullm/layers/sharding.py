"""How a model is split between devices.

A step runs under `shard_map`, so each layer sees its own device's slice of its weights and says where
devices must talk. The compiler is left no room to gather a weight.
"""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from tpullm.kernels.operands import TENSOR

MESH_AXES: dict[str | None, str | None] = {
    "heads": TENSOR,
    "mlp": TENSOR,
    "experts": TENSOR,
    "vocab": TENSOR,
    "hidden": None,
    None: None,
}
"""The mesh axis that each logical axis of a weight is split along."""

BY_HEAD = PartitionSpec(None, TENSOR)
"""The split of an array whose second axis is of heads."""

Axes = tuple[str | None, ...]


class UnevenSplit(Exception):
    """A layer cannot be split between this many devices."""


def sharding_for(mesh: Mesh, axes: Axes) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES[axis] for axis in axes)))


def summed(x: Float[Array, "*shape"], num_shards: int) -> Float[Array, "*shape"]:
    """Return the sum of every device's `x`."""
    return x if num_shards == 1 else jax.lax.psum(x, TENSOR)
