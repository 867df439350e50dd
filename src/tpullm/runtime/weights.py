"""A model's weights as users see them: nested dicts of arrays, in the layout that the steps run on."""

from typing import Any

import jax
from jax.tree_util import KeyPath

from tpullm.layers.decoder import Decoder

Params = dict[str, Any]


class ParamTree:
    """Converts between a Decoder and its `Params`, without touching an array."""

    def __init__(self, model: Decoder) -> None:
        flat, self._model_structure = jax.tree.flatten_with_path(model)
        places: Params = {}
        for index, (path, _) in enumerate(flat):
            *parents, name = _names(path)
            node = places
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = index
        self._order, self._structure = jax.tree.flatten(places)
        self.types: Params = self.params(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), model)
        )

    def params(self, model: Decoder) -> Params:
        leaves = jax.tree.leaves(model)
        return jax.tree.unflatten(self._structure, [leaves[index] for index in self._order])

    def model(self, params: Params) -> Decoder:
        leaves = dict(zip(self._order, self._structure.flatten_up_to(params), strict=True))  # type: ignore[attr-defined]
        return jax.tree.unflatten(self._model_structure, [leaves[index] for index in range(len(leaves))])


def _names(path: KeyPath) -> list[str]:
    """The last key is that of the array inside its `nnx.Param`."""
    return [jax.tree_util.keystr((key,), simple=True) for key in path[:-1]]
