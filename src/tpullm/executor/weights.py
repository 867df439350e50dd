"""A model's weights as users see them: nested dicts of arrays, laid out alike for all backends and meshes.

A jitted update must return them as it was given them. An optimizer makes its count with `jnp.zeros`,
uncommitted. If any other argument is committed, so is the count that comes back, and the second call compiles
again. So a model on JAX's default device alone lends uncommitted arrays, for which a sharding of None stands.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr
from jaxtyping import Array, Bool, Int

from tpullm.base.arguments import config_check
from tpullm.base.resources import allowed_cores
from tpullm.errors import ConfigError
from tpullm.executor.compat import uncommitted
from tpullm.executor.programs import types_of
from tpullm.layers.attention import Attention
from tpullm.layers.linear import Linear
from tpullm.layers.mamba import Mamba, channels_by_key_head, projection_by_key_head
from tpullm.layers.norms import AllHeadsRMSNorm
from tpullm.layers.sharding import TENSOR
from tpullm.weights.weight_map import Module

_CACHED_BYTES = 1 << 19
_THREADS = 4
"""One core cannot use all of the memory's bandwidth."""

Params = dict[str, Any]


class ParamTree(Generic[Module]):
    """Converts between a module and its `Params`, which hold once what the devices hold in copies."""

    def __init__(self, model: Module) -> None:
        shapes = types_of(model)
        leaves, self._structure = jax.tree.flatten_with_path(shapes)
        # The last key of a path is that of the array inside its `nnx.Param`.
        self._keys = [tuple(keystr((key,), simple=True) for key in path[:-1]) for path, _ in leaves]
        copies = _copies_in(shapes)
        self._leaves = [_Leaf(leaf, copies.get(id(leaf))) for _, leaf in leaves]
        self.types = self._nested([leaf.lent_type for leaf in self._leaves])

    def params(self, model: Module) -> Params:
        return self._nested(list(map(_Leaf.lend, self._leaves, jax.tree.leaves(model))))

    def model(self, params: Params) -> Module:
        """Return the module with these params, in its own dtypes. It is pure and differentiable."""
        return jax.tree.unflatten(self._structure, map(_Leaf.expand, self._leaves, self._flat(params)))

    def as_loaded(self, params: Params) -> Module:
        """Return the module with conformed params, which lie just where those that were loaded did."""
        return jax.tree.unflatten(self._structure, map(_Leaf.load, self._leaves, self._flat(params)))

    def conform(self, params: object) -> Params:
        """Return `params` as arrays of `self.types`, or raise a ConfigError that names the leaf at fault.

        A JAX array that already fits is shared with the caller, so it must never be deleted or donated.
        """
        conformed = _conformed("params", params, self.types)
        leaves = jax.tree.leaves_with_path(conformed)
        floats = {keystr(path): leaf for path, leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}
        finite = are_finite(list(floats.values()))
        if faulty := [name for name, is_finite in zip(floats, finite, strict=True) if not is_finite]:
            others = f", and so do {len(faulty) - 1} more arrays" if faulty[1:] else ""
            raise ConfigError(
                f"params{faulty[0]} holds a NaN, an infinity or a value too large for "
                f"{floats[faulty[0]].dtype}{others}; weights must be finite"
            )
        return conformed

    def _nested(self, leaves: list) -> Params:
        return unflatten_dict(dict(sorted(zip(self._keys, leaves, strict=True))))

    def _flat(self, params: Params) -> list:
        by_key = flatten_dict(params)
        return [by_key[key] for key in self._keys]


def lent_sharding(sharding: NamedSharding) -> NamedSharding | None:
    """Return the sharding that users see in place of the engine's own."""
    default, chosen = jax.local_devices()[0], jax.config.jax_default_device  # type: ignore[attr-defined]
    is_default = sharding.device_set == {default} and chosen in (None, default)
    return None if is_default else sharding


def placed(array: jax.Array | np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Return `array` itself if it lies there. The result may share its memory in any case."""
    if not isinstance(array, jax.Array):
        if sharding is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    if sharding is None:
        if not array.committed:
            return array
        device = jax.local_devices()[0]
        return uncommitted(array if array.devices() == {device} else jax.device_put(array, device))
    return array if array.committed and array.sharding == sharding else jax.device_put(array, sharding)


def pinned(array: jax.Array | np.ndarray, sharding: NamedSharding | None) -> jax.Array | np.ndarray:
    """Give the gradient of a traced array this sharding, where the compiler would choose one of its own."""
    if sharding is None or not isinstance(array, jax.core.Tracer):
        return array
    return jax.lax.with_sharding_constraint(array, sharding)


@dataclass(frozen=True, eq=False)
class _Copies:
    """The values that an array repeats along some neighbouring axes, so that each device has its own.

    A trainer must see each of them once. Copies would get different gradients, and all count in a norm.
    """

    first_axis: int
    shape: tuple[int, ...]
    """The sizes of those axes on one device."""
    sources: Int[np.ndarray, "*on_mesh"]
    """For each place on the mesh, the flat index of its value on one device."""

    @classmethod
    def side_by_side(cls, axis: int, size: int, count: int) -> "_Copies":
        """Describe an axis of `size` places, along which each value comes `count` times."""
        return cls(axis, (size // count,), np.arange(size) // count)

    @property
    def axes(self) -> range:
        return range(self.first_axis, self.first_axis + len(self.shape))

    @cached_property
    def originals(self) -> Int[np.ndarray, "*on_one_device"]:
        """For each value, the flat index of its first copy on the mesh."""
        return np.unique(self.sources, return_index=True)[1].reshape(self.shape)


class _Leaf:
    """One array, as the engine holds it and as it is lent to users."""

    def __init__(self, loaded: jax.ShapeDtypeStruct, copies: _Copies | None) -> None:
        self._copies, self._sharding = copies, loaded.sharding
        shape, sharding = loaded.shape, loaded.sharding
        if copies:
            shape = (*shape[: copies.axes.start], *copies.shape, *shape[copies.axes.stop :])
            sharding = _split_beside(copies.axes, shape, sharding)
        self.lent_type = jax.ShapeDtypeStruct(shape, loaded.dtype, sharding=lent_sharding(sharding))

    def lend(self, loaded: jax.Array) -> jax.Array:
        if self._copies:
            loaded = _gather_to(loaded, self._copies.originals, self._copies.axes, self.lent_type.sharding)
        return placed(loaded, self.lent_type.sharding)

    def load(self, lent: jax.Array) -> jax.Array:
        if self._copies:
            lent = _gather_to(lent, self._copies.sources, self._copies.axes, self._sharding)
        return placed(lent, self._sharding)

    def expand(self, lent: jax.Array | np.ndarray) -> jax.Array:
        array = pinned(lent, self.lent_type.sharding)
        if self._copies:  # before the cast, so that the copies' gradients are summed in a master copy's type
            array = _gather(jnp.asarray(array), self._copies.sources, self._copies.axes)
        # The gradient of a master copy would be rounded on its way through float16, often to zero.
        keeps_master = (self.lent_type.dtype, array.dtype) == (np.float16, np.float32)
        if isinstance(array, jax.Array) and (keeps_master or array.dtype == self.lent_type.dtype):
            return array  # outside `jit`, a gradient would copy it for a cast that changes nothing
        return jnp.asarray(array, array.dtype if keeps_master else self.lent_type.dtype)


def _split_beside(axes: range, shape: tuple[int, ...], sharding: NamedSharding) -> NamedSharding:
    """The `axes` that had copies are too short to split, so another is split if one divides evenly."""
    even = [axis for axis, size in enumerate(shape) if axis not in axes and size % sharding.mesh.size == 0]
    spec = [TENSOR if axis in even[:1] else None for axis in range(len(shape))]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


@partial(jax.jit, static_argnames=("axes", "sharding"))
def _gather_to(array: jax.Array, indices: jax.Array, axes: range, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(_gather(array, indices, axes), sharding)


def _gather(x: Array, indices: Int[Array | np.ndarray, "..."], axes: range) -> Array:
    """Return `x` with the values at these flat indices in place of its `axes`."""
    flat = x.reshape(*x.shape[: axes.start], -1, *x.shape[axes.stop :])
    return jnp.take(flat, indices, axes.start, mode="clip")


def _copies_in(module: nnx.Module) -> dict[int, _Copies]:
    """Return the copies in each array that has some, by the array's `id`."""
    copied: list[tuple[nnx.Param | None, _Copies]] = []
    for _, node in nnx.iter_graph(module):
        if isinstance(node, Attention) and node.kv_copies > 1:
            qkv, copies = node.qkv, _kv_head_copies(node)
            copied += [(param, copies) for param in (qkv.weight, qkv.scale, qkv.zero, qkv.bias)]
        elif isinstance(node, Mamba) and node.copies > 1:
            copied += _mamba_copies(node)
        elif isinstance(node, AllHeadsRMSNorm) and node.copies > 1:
            heads = node.weight.get_value().shape[0]
            copied.append((node.weight, _Copies.side_by_side(0, heads, node.copies)))
        elif isinstance(node, Linear) and node.scale is not None and node.scale_copies > 1:
            *outputs, groups = node.scale.get_value().shape
            copies = _Copies.side_by_side(len(outputs), groups, node.scale_copies)
            copied += [(node.scale, copies), (node.zero, copies)]
    return {id(param.get_value()): copies for param, copies in copied if param is not None}


def _kv_head_copies(attention: Attention) -> _Copies:
    """Each copy of a KV head has its own share of the queries, and of their gates, before the shared rows."""
    spec, outputs, count = attention.spec, attention.qkv.outputs, attention.kv_copies
    stored_heads, width = attention.qkv.form.weight_type.shape[:2]
    # Gemma 4 has layers without values, or without keys and values.
    shared = 2 * spec.head_dim if outputs is None else int(np.sum(outputs.rows[0] == outputs.rows[1]))
    heads, unshared = stored_heads // count, count * (width - shared)
    places = np.arange(heads * (unshared + shared)).reshape(heads, -1)
    queries = places[:, :unshared].reshape(heads, -1, count, spec.group * spec.head_dim).swapaxes(1, 2)
    keys_values = places[:, unshared:].repeat(count, axis=0)
    return _Copies(0, places.shape, np.concatenate([queries.reshape(stored_heads, -1), keys_values], axis=1))


def _mamba_copies(mamba: Mamba) -> list[tuple[nnx.Param | None, _Copies]]:
    """Each copy of a key head repeats its queries and keys, in the projection and in the convolution."""
    spec, linear = mamba.whole_spec, mamba.projection

    def copies(axis: int, arrange: Callable[..., np.ndarray], num_rows: int) -> _Copies:
        rows = np.arange(num_rows)
        whole, split = arrange(spec, spec.key_heads, rows), arrange(spec, spec.key_heads * mamba.copies, rows)
        return _Copies(axis, whole.shape, np.argsort(whole, axis=None)[split])

    assert linear.outputs is not None
    outputs, channels = linear.outputs.sizes["in_proj"], spec.key_heads * spec.channels
    in_projection = copies(0, projection_by_key_head, outputs)
    return [
        *((param, in_projection) for param in (linear.weight, linear.scale, linear.zero, linear.bias)),
        (mamba.taps, copies(1, channels_by_key_head, channels)),
        (mamba.conv_bias, copies(0, channels_by_key_head, channels)),
    ]


def _conformed(name: str, value: object, wanted: Params | jax.ShapeDtypeStruct) -> Any:
    if not isinstance(wanted, dict):
        return _conformed_array(name, value, wanted)
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a dict like that in engine.params, got a {type(value).__name__}")
    if value.keys() != wanted.keys():
        missing = [f"lacks {key!r}" for key in wanted if key not in value]
        unknown = [f"has the unknown key {key!r}" for key in value if key not in wanted]
        raise ConfigError(f"{name} {' and '.join(missing[:1] + unknown[:1])}; it must be like engine.params")
    return {key: _conformed(f"{name}[{key!r}]", value[key], wanted[key]) for key in wanted}


def _conformed_array(name: str, leaf: object, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer):
        raise ConfigError(f"{name} is being traced; update the weights outside jax.jit and jax.grad")
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        raise config_check.refuse(name, leaf, "a NumPy or JAX array")
    if leaf.shape != wanted.shape:
        raise ConfigError(f"{name} has shape {leaf.shape}, and the model's has shape {wanted.shape}")
    # Integers are quantized values or the bits of floats, and a cast would make nonsense of either.
    castable = jnp.issubdtype(wanted.dtype, jnp.floating)
    if leaf.dtype != wanted.dtype and not (castable and jnp.issubdtype(leaf.dtype, jnp.floating)):
        needed = "floats" if castable else wanted.dtype
        raise ConfigError(f"{name} holds {leaf.dtype}, and must hold {needed}")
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


def are_finite(arrays: Sequence[Array]) -> list[bool]:
    if all(a.is_fully_addressable and next(iter(a.devices())).platform == "cpu" for a in arrays):
        # XLA's reductions on a CPU take several times as long, and NumPy reads the same memory.
        shards = [[np.asarray(s.data) for s in a.addressable_shards if not s.replica_id] for a in arrays]
        with ThreadPoolExecutor(min(allowed_cores(), _THREADS)) as pool:
            return list(pool.map(lambda pieces: all(map(_finite_on_host, pieces)), shards))
    return np.asarray(_finite_on_device(list(arrays))).tolist()


@jax.jit
def _finite_on_device(arrays: list[Array]) -> Bool[Array, "arrays"]:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays])


def _finite_on_host(array: np.ndarray) -> bool:
    """Read as integers, the floats of one sign are in order of size, and those not finite come last."""
    dtype = array.dtype
    unsigned, signed = f"u{dtype.itemsize}", f"i{dtype.itemsize}"
    largest, lowest = np.array([jnp.finfo(dtype).max, jnp.finfo(dtype).min], dtype).view(unsigned).tolist()
    bits, step = array.reshape(-1).view(unsigned), _CACHED_BYTES // dtype.itemsize
    pieces = (bits[start : start + step] for start in range(0, len(bits), step))
    return all(piece.max() <= lowest and piece.view(signed).max() <= largest for piece in pieces)
