"""`update_weights` by name: tensors spelt as in the checkpoint or as in transformers, put into a module."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from tpullm.base.arguments import config_check, is_array
from tpullm.errors import CheckpointError, ConfigError
from tpullm.weights.names import EMBEDDING, HEAD, canonical_name, joined_from
from tpullm.weights.tensors import FLOATS, Tensors
from tpullm.weights.tracking import ReadTensor
from tpullm.weights.weight_map import ExpertStack, Module, WeightMap, dotted

Readers = dict[str, Callable[[tuple[int, ...], np.dtype | None], np.ndarray]]
"""By stored name, what reads a tensor of a shape, and of a dtype if it is quantized."""
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".output_scale")


class NamedUpdate:
    """The tensors that a user gave. It finds one under any spelling, and notes those that nothing took."""

    def __init__(self, tensors: Mapping[str, Any], stored: Collection[str]) -> None:
        self.tensors = {str(name): value for name, value in tensors.items()}
        for name in [name for name in self.tensors if joined_from(name) and name not in stored]:
            self.tensors |= _split(name, self.tensors.pop(name))
        self.untaken = set(self.tensors)
        self._respelt = {canonical_name(name): name for name in self.tensors if name not in stored}
        self._last_read: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def find(self, name: str) -> str | None:
        """Return the name under which one of the checkpoint's tensors was given, if it was."""
        return name if name in self.tensors else self._respelt.get(canonical_name(name))

    def spellings(self, names: Iterable[str]) -> dict[str, str]:
        """Return those of `names` that were given, each with the name that it was given under."""
        return {name: spelling for name in names if (spelling := self.find(name))}

    def take(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        """Return a tensor on the host. It must hold `dtype`, or floats of any kind if that is None."""
        value = self.tensors[name]
        if not is_array(value):
            raise config_check.refuse(repr(name), value, "a NumPy, JAX or PyTorch array")
        if tuple(value.shape) != shape and not (shape == () and tuple(value.shape) == (1,)):
            raise CheckpointError(f"{name!r} has shape {tuple(value.shape)}, and the checkpoint has {shape}")
        given_dtype = str(value.dtype).removeprefix("torch.")
        if given_dtype not in (FLOATS if dtype is None else [dtype.name]):
            raise CheckpointError(f"{name!r} holds {given_dtype}, and must hold {dtype or 'floats'}")
        if type(value).__module__.startswith("torch"):  # NumPy cannot read its narrow floats, or its GPUs
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value
        self.untaken.discard(name)
        return np.asarray(value, dtype).reshape(shape)

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        """Return a tensor for the model to run with, whose floats must all be finite."""
        if (name, shape) not in self._last_read:
            value = self.take(name, shape, dtype)
            if dtype is None:
                value = config_check.floats(repr(name), value, *map(str, shape))
            if name.endswith(_KV_SCALES) and not shape and value <= 0:
                raise CheckpointError(f"{name!r} is {value}, and a scale must be positive and finite")
            self._last_read = {(name, shape): value}  # fused experts are asked for once for each expert
        return self._last_read[name, shape]


def updated(
    module: Module, weight_map: WeightMap, update: NamedUpdate, build: Callable[[Tensors], object]
) -> Module | None:
    """Return a copy of an unpacked module with the given tensors, or None if it has none of them.

    Only the parts that they make are replaced. A quantized module is built from them whole.
    """
    # A tensor that went into no parameter may have been used in some way that was not recorded.
    can_replay = weight_map.is_replayable and not update.spellings(weight_map.unplaced)
    current = weight_map.reader(module) if can_replay else _refuse_missing
    tensors = _AsStored(update, weight_map, current)
    if not tensors.readers:
        return None
    if can_replay:
        return jax.tree.map_with_path(tensors.updated_array, module)
    arrays = jax.tree.leaves(build(tensors))
    if len(arrays) != len(jax.tree.leaves(module)):
        raise ConfigError(
            "these tensors make a model of another structure, as an embedding and a head do if equal"
        )
    return jax.tree.unflatten(jax.tree.structure(module), arrays)


def _split(name: str, joined: Any) -> dict[str, Any]:
    """The last part takes any remainder, so that a wrong size is refused when it is read."""
    if not is_array(joined) or not joined.ndim:
        return {name: joined}
    *parts, last = joined_from(name)
    size = len(joined) // (len(parts) + 1)
    split = {part: joined[index * size : (index + 1) * size] for index, part in enumerate(parts)}
    return split | {last: joined[len(parts) * size :]}


class _AsStored(Tensors):
    """The given tensors under the names and in the shapes of the checkpoint. `current` reads the others."""

    def __init__(self, update: NamedUpdate, weight_map: WeightMap, current: ReadTensor) -> None:
        self.names, self._map, self._current = weight_map.stored, weight_map, current
        spellings = update.spellings(weight_map.shapes)
        self.readers: Readers = {name: partial(update.read, spellings[name]) for name in spellings}
        self.readers |= _tied_table_readers(update, weight_map)
        for stacks in weight_map.experts.values():
            transposed = _is_given_transposed(update, stacks)
            for stack in stacks:
                self.readers |= _expert_readers(update, weight_map, stack, transposed, current)

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        return self.readers[name](shape, dtype) if name in self.readers else self._current(name)

    def updated_array(self, path: jax.tree_util.KeyPath, old: jax.Array) -> jax.Array:
        parts = self._map.parts.get(dotted(path[:-1]), [])
        changed = [part for part in parts if self.readers.keys() & part.recipe.names]
        if not changed:
            return old
        values, is_new = np.zeros(old.shape, old.dtype), np.zeros(old.shape, bool)
        for where, recipe in changed:
            assert recipe.replay
            with np.errstate(over="ignore"):  # the caller refuses what is not finite
                values[where] = recipe.replay(lambda name: self.read(name, self._map.shapes[name]))
            is_new[where] = True
        new = _placed_like(old, values)
        return new if is_new.all() else jnp.where(_placed_like(old, is_new), new, old)


def _tied_table_readers(update: NamedUpdate, weight_map: WeightMap) -> Readers:
    """A trainer lists a tied table twice, and a checkpoint may hold it under either name."""
    if weight_map.tied_table is None:
        return {}
    table_names = (f"{EMBEDDING}.weight", f"{HEAD}.weight", canonical_name(weight_map.tied_table))
    spellings = [name for name in update.tensors if canonical_name(name) in table_names]

    def read(shape: tuple[int, ...], dtype: np.dtype | None) -> np.ndarray:
        first, *others = spellings
        table = update.read(first, shape, dtype)
        for other in others:
            if not np.array_equal(table, update.read(other, shape, dtype)):
                raise ConfigError(f"{other!r} differs from {first!r}, and this model has one table for both")
        return table

    return {name: read for name in weight_map.shapes if spellings and canonical_name(name) in table_names}


def _is_given_transposed(update: NamedUpdate, stacks: Sequence[ExpertStack]) -> bool:
    """Versions of transformers hold fused experts either way round. Their shapes tell, unless square."""
    for stack in stacks:
        shape = np.shape(update.tensors.get(update.find(stack.name) or "", ()))
        if shape[1:] in (stack.shape[1:], stack.shape[:0:-1]) and shape[1] != shape[2]:
            return shape != stack.shape
    return stacks[0].transposed


def _expert_readers(
    update: NamedUpdate, weight_map: WeightMap, stack: ExpertStack, transposed: bool, current: ReadTensor
) -> Readers:
    """Convert experts that were given fused, or one by one, to the form that the checkpoint has."""
    fused, places = update.find(stack.name), stack.separate()
    separate = {spelling: places[name] for name, spelling in update.spellings(places).items()}
    if fused and separate:
        raise ConfigError(f"{stack.name} is given both fused and expert by expert; give one form")

    def matrices(dtype: np.dtype | None) -> Shaped[np.ndarray, "experts out in"]:
        if fused:
            shape = (stack.shape[0], *stack.shape[:0:-1]) if transposed else stack.shape
            return _swapped(update.read(fused, shape, dtype), transposed)
        joined = np.empty(stack.shape, np.float32)
        if len(separate) < len(places):
            joined[...] = _swapped(current(stack.name), stack.transposed)
        for spelling, place in separate.items():
            joined[place] = update.read(spelling, joined[place].shape)
        return joined

    def read_fused(shape: tuple[int, ...], dtype: np.dtype | None) -> np.ndarray:
        if shape != weight_map.shapes[stack.name]:  # a family may try one way round, and then the other
            raise CheckpointError(f"{stack.name!r} does not have shape {shape}")
        return _swapped(matrices(dtype), stack.transposed)

    def read_one(place: tuple[int, slice], shape: tuple[int, ...], dtype: np.dtype | None) -> np.ndarray:
        return matrices(dtype)[place]

    if stack.name in weight_map.shapes:
        return {stack.name: read_fused} if fused or separate else {}
    return {name: partial(read_one, place) for name, place in places.items()} if fused else {}


def _swapped(stack: np.ndarray, transposed: bool) -> np.ndarray:
    return stack.swapaxes(1, 2) if transposed else stack


def _refuse_missing(name: str) -> np.ndarray:
    raise CheckpointError(
        f"{name!r} is missing; a quantized model, or one that computes with its tensors on loading, takes "
        "all its tensors at once"
    )


def _placed_like(old: jax.Array, values: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(old.shape, old.sharding, lambda index: values[index])
