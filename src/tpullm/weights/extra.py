"""A checkpoint's `extra`: its arrays go to Orbax, and the rest of the tree to JSON. No class is stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

from tpullm.errors import CheckpointError, ConfigError
from tpullm.weights import saved

Node = dict[str, Any]
Key = str | int
_PLAIN = (type(None), bool, int, float, str)
_KEY_KINDS = ("threefry2x32", "rbg", "unsafe_rbg")


@dataclass(frozen=True)
class Extra:
    tree: Node
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, extra: object) -> "Extra":
        arrays: dict[str, np.ndarray] = {}
        try:
            return cls(_encode("extra", extra, arrays), arrays)
        except RecursionError:
            raise ConfigError("extra contains itself, or is nested too deeply to be saved") from None

    def write(self, save: Path) -> None:
        checksums = saved.write_arrays(save / "extra", self.arrays) if self.arrays else {}
        saved.write_record(save / saved.EXTRA, {"tree": self.tree, "arrays": checksums})


def read_extra(path: object, like: object) -> Any:
    folder = saved.local_path(path)
    if not saved.is_saved(save := saved.latest_save(folder)):
        raise CheckpointError(f"{folder} is not a folder that save_checkpoint or save_state wrote.")
    record = saved.read_record(save / saved.EXTRA)
    with saved.interpreting(save / saved.EXTRA):
        arrays = saved.read_arrays(save / "extra", record["arrays"]) if record["arrays"] else {}
        plain = _decode(record["tree"], arrays)
    return fit("extra", plain, like)


def _children(value: object) -> tuple[list[tuple[Key, object]], Any] | None:
    """Return a node's keys and children and the structure that rebuilds it, or None for a leaf."""
    flat, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    if value is None or (len(flat) == 1 and not flat[0][0]):
        return None
    return [(_key(path), child) for path, child in flat], structure


def _key(path: KeyPath) -> Key:
    match path[0]:
        case SequenceKey(idx=key) | GetAttrKey(name=key):
            return key
        case DictKey(key=key):
            return key  # type: ignore[return-value]
    return str(path[0])


def _encode(name: str, value: object, arrays: dict[str, np.ndarray]) -> Node:
    if isinstance(value, dict) and set(map(type, value)) not in (set(), {str}, {int}):
        raise ConfigError(f"the keys of {name} must be all strings or all integers, got {list(value)[:4]}")
    if type(value) in _PLAIN:
        return {"value": value}
    if (node := _children(value)) is None:
        return _encode_array(name, value, arrays)
    items = [[key, _encode(f"{name}[{key!r}]", child, arrays)] for key, child in node[0]]
    if type(value) in (list, tuple):
        return {type(value).__name__: [child for _, child in items]}
    return {"dict": items}


def _encode_array(name: str, value: object, arrays: dict[str, np.ndarray]) -> Node:
    if isinstance(value, jax.core.Tracer) or (isinstance(value, jax.Array) and value.is_deleted()):
        raise ConfigError(f"{name} has no values: it was donated to a jitted function, or is being traced")
    node: Node = {}
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        node["key"], value = str(jax.random.key_impl(value)), jax.random.key_data(value)
        if node["key"] not in _KEY_KINDS:
            raise ConfigError(f"{name} is a key of kind {node['key']}; save its jax.random.key_data")
    is_array = isinstance(value, (jax.Array, np.ndarray, np.generic))
    if not is_array or not any(jnp.issubdtype(np.asarray(value).dtype, k) for k in (jnp.number, jnp.bool_)):
        raise ConfigError(
            f"{name} is a {type(value).__name__}{' of objects or text' if is_array else ''}, and extra can "
            "hold only a pytree of numeric arrays, numbers, strings, booleans and None"
        )
    array = np.asarray(value)
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if not array.size:  # which Orbax refuses
        return node | {"empty": list(array.shape), "dtype": array.dtype.name}
    arrays[number := str(len(arrays))] = array
    return node | {"array": number}


def _decode(node: Node, arrays: dict[str, np.ndarray]) -> object:
    match node:
        case {"value": value}:
            return value
        case {"list": nodes}:
            return [_decode(child, arrays) for child in nodes]
        case {"tuple": nodes}:
            return tuple(_decode(child, arrays) for child in nodes)
        case {"dict": items}:
            return {key: _decode(child, arrays) for key, child in items}
    array = arrays[node["array"]] if "array" in node else np.zeros(node["empty"], jnp.dtype(node["dtype"]))
    return jax.random.wrap_key_data(jnp.asarray(array), impl=node["key"]) if "key" in node else array


def fit(name: str, stored: object, like: object) -> object:
    """Return what was stored, in the classes and places of `like`."""
    if like is None:
        return stored
    if (node := _children(like)) is None:
        return _fit_leaf(name, stored, like)
    if not isinstance(stored, (dict, list, tuple)):
        raise CheckpointError(f"{name} was saved as a leaf, but `like` has a {type(like).__name__} there")
    children, structure = node
    items = stored if isinstance(stored, dict) else dict(enumerate(stored))
    if odd := sorted(items.keys() ^ dict(children).keys(), key=str):
        holder = "the checkpoint" if odd[0] in items else "`like`"
        raise CheckpointError(f"only {holder} has {name}[{odd[0]!r}]; `like` must have the saved structure")
    return jax.tree.unflatten(structure, [fit(f"{name}[{k!r}]", items[k], child) for k, child in children])


def _fit_leaf(name: str, stored: Any, like: object) -> object:
    if isinstance(stored, (dict, list, tuple)):
        raise CheckpointError(f"{name} was saved as a {type(stored).__name__}, but `like` has a leaf there")
    if not isinstance(like, (jax.Array, jax.ShapeDtypeStruct, np.ndarray)):
        return stored
    if isinstance(stored, (str, type(None))) or np.shape(stored) != like.shape:
        got = repr(stored) if isinstance(stored, (str, type(None))) else f"with shape {np.shape(stored)}"
        raise CheckpointError(f"{name} was saved {got}, but `like` has an array of shape {like.shape} there")
    if isinstance(like, np.ndarray):
        return stored
    is_placed = like.committed if isinstance(like, jax.Array) else like.sharding is not None
    return jax.device_put(stored, like.sharding if is_placed else None)
