"""An estimate of the memory that a gradient's activations take."""

import math
from typing import NamedTuple

import jax

from tpullm.layers.decoder import Decoder, Layer
from tpullm.layers.linear import Linear
from tpullm.layers.moe import MixtureOfExperts

_COPIES_AT_WORK = 5
"""While a layer is differentiated, its products also exist activated, as gradients and as an adapter's."""


class Footprint(NamedTuple):
    """The bytes for each token, on each device."""

    kept: int
    """If every layer's products are kept for the backward pass."""
    recomputed: int
    """If only the layers' inputs are."""

    @classmethod
    def of(cls, model: Decoder) -> "Footprint":
        widths = [model.hidden_size + _width(layer) for layer in model.layers]
        recomputed = len(widths) * model.hidden_size + _COPIES_AT_WORK * max(widths)
        return cls(4 * (sum(widths) + recomputed), 4 * recomputed)


def _width(part: Layer | MixtureOfExperts, rows_of_experts: int = 1) -> int:
    """Count the outputs of the products that one token goes through."""

    def counts(node: object) -> bool:
        return node is not part and isinstance(node, (Linear, MixtureOfExperts))

    total = 0
    for node in jax.tree.leaves(part, is_leaf=counts):
        if isinstance(node, MixtureOfExperts):
            total += _width(node, node.router.top_k)
        elif isinstance(node, Linear):
            total += math.prod(node.form.out_shape) * (rows_of_experts if node.form.stacked else 1)
    return total
