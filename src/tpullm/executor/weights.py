"""A model's weights as users see them: nested dicts of arrays, laid out alike for all kernels and meshes."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr

from tpullm.base.arguments import config_check
from tpullm.errors import ConfigError
from tpullm.executor.finite import are_finite
from tpullm.executor.placement import lent_sharding, pinned, placed
from tpullm.layers.backend_user import Module
from tpullm.layers.copies import Copies, copies_in, gather
from tpullm.layers.sharding import TENSOR

Params = dict[str, Any]


class ParamTree(Generic[Module]):
    """Converts between a module and its `Params`, which hold once what the devices hold in copies."""

    def __init__(self, model: Module) -> None:
        shapes = types_of(model)
        flat, self._model_structure = jax.tree.flatten_with_path(shapes)
        # The last key of a path is that of the array inside its `nnx.Param`.
        names = [tuple(keystr((key,), simple=True) for key in path[:-1]) for path, _ in flat]
        self._order, self._structure = jax.tree.flatten(unflatten_dict({n: i for i, n in enumerate(names)}))
        copies = copies_in(shapes)
        self._leaves = [_Leaf(leaf, copies.get(id(leaf))) for _, leaf in flat]
        self.types = self._nested([leaf.lent_type for leaf in self._leaves])

    def params(self, model: Module) -> Params:
        return self._nested(list(map(_Leaf.lend, self._leaves, jax.tree.leaves(model))))

    def model(self, params: Params) -> Module:
        """Return the module with these params, in its own dtypes. It is pure and differentiable."""
        return jax.tree.unflatten(self._model_structure, map(_Leaf.expand, self._leaves, self._flat(params)))

    def as_loaded(self, params: Params) -> Module:
        """Return the module with conformed params, which lie just where those that were loaded did."""
        return jax.tree.unflatten(self._model_structure, map(_Leaf.load, self._leaves, self._flat(params)))

    def conform(self, params: object) -> Params:
        """`params` as arrays of `self.types`, or a ConfigError that names the leaf at fault.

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

    def _nested(self, leaves: list) -> Params:
        return jax.tree.unflatten(self._structure, [leaves[index] for index in self._order])

    def _flat(self, params: Params) -> list:
        leaves = dict(zip(self._order, self._structure.flatten_up_to(params), strict=True))  # type: ignore[attr-defined]
        return [leaves[index] for index in range(len(leaves))]


class _Leaf:
    """One array, as the engine holds it and as it is lent to users."""

    def __init__(self, held: jax.ShapeDtypeStruct, copies: Copies | None) -> None:
        self._copies, self._sharding = copies, held.sharding
        shape, sharding = held.shape, held.sharding
        if copies:
            shape = (*shape[: copies.axes.start], *copies.shape, *shape[copies.axes.stop :])
            sharding = _split_beside(copies.axes, shape, sharding)
        self.lent_type = jax.ShapeDtypeStruct(shape, held.dtype, sharding=lent_sharding(sharding))

    def lend(self, held: jax.Array) -> jax.Array:
        if self._copies:
            held = _gather_to(held, self._copies.originals, self._copies.axes, self.lent_type.sharding)
        return placed(held, self.lent_type.sharding)

    def load(self, lent: jax.Array) -> jax.Array:
        if self._copies:
            lent = _gather_to(lent, self._copies.sources, self._copies.axes, self._sharding)
        return placed(lent, self._sharding)

    def expand(self, lent: jax.Array | np.ndarray) -> jax.Array:
        array = pinned(lent, self.lent_type.sharding)
        if self._copies:  # before the cast, so that the copies' gradients are summed in a master copy's type
            array = gather(jnp.asarray(array), self._copies.sources, self._copies.axes)
        return jnp.asarray(array, self.lent_type.dtype)


def _split_beside(axes: range, shape: tuple[int, ...], sharding: NamedSharding) -> NamedSharding:
    """The `axes` that had copies are too short to split, so another is split if one divides evenly."""
    even = [axis for axis, size in enumerate(shape) if axis not in axes and size % sharding.mesh.size == 0]
    spec = [TENSOR if axis in even[:1] else None for axis in range(len(shape))]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


@partial(jax.jit, static_argnames=("axes", "sharding"))
def _gather_to(array: jax.Array, indices: jax.Array, axes: range, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(gather(array, indices, axes), sharding)


def types_of(model: Module) -> Module:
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
        return placed(copy, wanted.sharding)
    if leaf.is_deleted():
        raise ConfigError(f"{name} has been deleted, as an array is when it is donated to a jitted function")
    if leaf.dtype != wanted.dtype or leaf.weak_type:
        leaf = jax.lax.convert_element_type(leaf, wanted.dtype)
    return placed(leaf, wanted.sharding)
