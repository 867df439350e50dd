"""A model's weights as users see them: nested dicts of arrays, laid out alike for all kernels."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.tree_util import keystr

from tpullm.base.arguments import config_check
from tpullm.errors import ConfigError
from tpullm.layers.decoder import Decoder
from tpullm.runtime.finite import are_finite

Params = dict[str, Any]


class ParamTree:
    """Converts between a Decoder and its `Params`, without touching an array."""

    def __init__(self, model: Decoder) -> None:
        flat, self._model_structure = jax.tree.flatten_with_path(model)
        # The last key of a path is that of the array inside its `nnx.Param`.
        names = [tuple(keystr((key,), simple=True) for key in path[:-1]) for path, _ in flat]
        self._order, self._structure = jax.tree.flatten(unflatten_dict({n: i for i, n in enumerate(names)}))
        self.types: Params = self.params(types_of(model))

    def params(self, model: Decoder) -> Params:
        leaves = jax.tree.leaves(model)
        return jax.tree.unflatten(self._structure, [leaves[index] for index in self._order])

    def model(self, params: Params) -> Decoder:
        leaves = dict(zip(self._order, self._structure.flatten_up_to(params), strict=True))  # type: ignore[attr-defined]
        return jax.tree.unflatten(self._model_structure, [leaves[index] for index in range(len(leaves))])

    def conform(self, params: object) -> Params:
        """`params` as committed arrays of `self.types`, or a ConfigError that names the leaf at fault.

        A JAX array that already fits is shared with the caller, so it must never be deleted or donated.
        """
        given = _matched("params", params, self.types)
        arrays = [_placed(name, leaf, wanted) for name, leaf, wanted in given]
        floats = [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.floating)]
        finite = are_finite([arrays[i] for i in floats])
        if faulty := [i for i, is_finite in zip(floats, finite, strict=True) if not is_finite]:
            others = f", and so do {len(faulty) - 1} more arrays" if faulty[1:] else ""
            raise ConfigError(
                f"{given[faulty[0]][0]} holds a NaN, an infinity or a value too large for "
                f"{arrays[faulty[0]].dtype}{others}; weights must be finite"
            )
        return jax.tree.unflatten(self._structure, arrays)

    @staticmethod
    def deleted(params: object) -> bool:
        """Whether an array of any tree is gone, as it is once it has been donated to a jitted function."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves(params))


def types_of(model: Decoder) -> Decoder:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), model)


def _matched(name: str, given: object, wanted: object) -> list[tuple[str, object, Any]]:
    """Each leaf's name, value and type, in the order in which JAX flattens dicts."""
    if not isinstance(wanted, dict):
        return [(name, given, wanted)]
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must be a dict like that in engine.params, got a {type(given).__name__}")
    if given.keys() != wanted.keys():
        missing = [f"lacks {key!r}" for key in wanted if key not in given]
        unknown = [f"has the unknown key {key!r}" for key in given if key not in wanted]
        raise ConfigError(f"{name} {' and '.join(missing[:1] + unknown[:1])}; it must be like engine.params")
    return [leaf for key in sorted(wanted) for leaf in _matched(f"{name}[{key!r}]", given[key], wanted[key])]


def _placed(name: str, leaf: object, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer):
        raise ConfigError(f"{name} is being traced; update the weights outside jax.jit and jax.grad")
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        raise config_check.refuse(name, leaf, "a NumPy or JAX array")
    if leaf.shape != wanted.shape:
        raise ConfigError(f"{name} has shape {leaf.shape}, and the model's has shape {wanted.shape}")
    # Integers are quantized values or the bits of floats, and a cast would make nonsense of either.
    castable = jnp.issubdtype(wanted.dtype, jnp.floating)
    if leaf.dtype != wanted.dtype and not (castable and jnp.issubdtype(leaf.dtype, jnp.floating)):
        raise ConfigError(
            f"{name} holds {leaf.dtype}, and must hold {'floats' if castable else wanted.dtype}"
        )
    if not isinstance(leaf, jax.Array):
        # Always a copy: a CPU device would otherwise go on reading the caller's memory.
        with np.errstate(over="ignore", invalid="ignore"):
            copy = np.array(leaf, wanted.dtype, order="C")
        return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda index: copy[index])
    if leaf.is_deleted():
        raise ConfigError(f"{name} has been deleted, as an array is when it is donated to a jitted function")
    if leaf.dtype != wanted.dtype or leaf.weak_type:
        leaf = jax.lax.convert_element_type(leaf, wanted.dtype)
    fits = leaf.committed and leaf.sharding == wanted.sharding
    return leaf if fits else jax.device_put(leaf, wanted.sharding)
