"""One device's share of a model's weights, read off layers that have shapes alone."""

import math
from typing import TypeVar

import jax
from flax import nnx

from tpullm.layers.linear import Linear

Module = TypeVar("Module")


def modules_in(root: nnx.Module, kind: type[Module]) -> list[Module]:
    return [node for _, node in nnx.iter_graph(root) if isinstance(node, kind)]


def multiplied_in(root: nnx.Module) -> int:
    """The number of weights in matrices."""
    return sum(
        math.prod(form.out_shape) * form.in_size * (_local(form.weight_type)[0] if form.stacked else 1)
        for form in (layer.form for layer in modules_in(root, Linear))
    )


def bytes_in(root: object) -> int:
    return sum(math.prod(_local(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(root))


def _local(leaf: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return leaf.sharding.shard_shape(leaf.shape)
