"""Measures one device's share of a model's weights. The layers need only have shapes."""

import math
from typing import NamedTuple, TypeVar

import jax
from flax import nnx

from tpullm.layers.linear import Linear
from tpullm.layers.moe import MixtureOfExperts

Module = TypeVar("Module")


class WeightCost(NamedTuple):
    """Weights of which each token uses the same share: all if they are dense, and less of experts."""

    num_weights: int
    num_bytes: int
    share: float = 1

    def share_read(self, num_tokens: int) -> float:
        """Return the share that any of the tokens uses, if each chooses evenly among the experts."""
        return 1 - (1 - self.share) ** num_tokens

    def bytes_read(self, num_tokens: int) -> float:
        return self.num_bytes * self.share_read(num_tokens)

    def flops(self, num_tokens: int) -> float:
        return 2 * self.num_weights * self.share * num_tokens


def weight_costs(*modules: nnx.Module) -> list[WeightCost]:
    """Return the cost of the modules' dense weights, and then that of their experts if they have any."""
    num_weights, num_bytes = sum(map(_num_matrix_weights, modules)), bytes_in(modules)
    mixtures = [mixture for module in modules for mixture in modules_in(module, MixtureOfExperts)]
    if not mixtures:
        return [WeightCost(num_weights, num_bytes)]
    stacks, router = [mixture.experts for mixture in mixtures], mixtures[0].router
    experts = WeightCost(sum(map(_num_matrix_weights, stacks)), bytes_in(stacks), router.top_k / router.count)
    return [WeightCost(num_weights - experts.num_weights, num_bytes - experts.num_bytes), experts]


def modules_in(root: nnx.Module, kind: type[Module]) -> list[Module]:
    return [node for _, node in nnx.iter_graph(root) if isinstance(node, kind)]


def bytes_in(root: object) -> int:
    return sum(math.prod(_local_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(root))


def _num_matrix_weights(root: nnx.Module) -> int:
    return sum(
        math.prod(form.out_shape) * form.in_size * (_local_shape(form.weight_type)[0] if form.stacked else 1)
        for form in (layer.form for layer in modules_in(root, Linear))
    )


def _local_shape(leaf: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return leaf.sharding.shard_shape(leaf.shape)
