"""The weight map: which tensors of the checkpoint each parameter is made of, and how.

It is recorded while a model loads. Saving reads it backwards, an update by name reads it forwards, and
adapters find their targets in it. It lies beside the modules, since whatever a module holds is part of its
structure, and like layers must be equal in structure to be traced once.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from tpullm.errors import ConfigError
from tpullm.weights.tensors import Tensors
from tpullm.weights.tracking import ReadTensor, Recipe, recipe_of, tracked

Module = TypeVar("Module", bound=nnx.Module)
Index = tuple[slice, ...]

_EMBEDDING_PATH, _HEAD_PATH = "ends.embedding.rows.weight", "ends.head.rows.weight"
# Positions go through a recipe as opaque bytes, so one that computes fails instead of mixing them up.
_OPAQUE = np.dtype("V8")
_ELEMENTS_AT_ONCE = 1 << 16


class ParamPart(NamedTuple):
    """A slice of a parameter, and how it is made. A fused matrix has one for each of its projections."""

    where: Index
    recipe: Recipe


@dataclass(frozen=True)
class ExpertStack:
    """A tensor with one matrix for every expert. Checkpoints hold it either fused or expert by expert."""

    name: str
    projections: tuple[str, ...]
    """The modules of one expert whose rows it joins."""
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""
    transposed: bool
    """Whether the fused tensor has its inputs before its outputs."""

    def separate(self) -> dict[str, tuple[int, slice]]:
        """Return the name of each expert's own tensor, with its expert and its rows in the stack."""
        prefix, size = self.name[: self.name.rfind(".") + 1], self.shape[1] // len(self.projections)
        return {
            f"{prefix}{expert}.{projection}.weight": (expert, slice(index * size, (index + 1) * size))
            for expert in range(self.shape[0])
            for index, projection in enumerate(self.projections)
        }


@dataclass
class WeightMap:
    stored: Collection[str]
    """The names in the checkpoint. Random weights have none."""
    parts: dict[str, list[ParamPart]] = field(default_factory=dict)
    """By parameter path, such as "layers.0.mixer.attention.qkv.weight", in the order of loading."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of every tensor that was read."""
    skipped: set[str] = field(default_factory=set)
    """Prefixes of the tensors that were left unread on purpose."""
    experts: dict[str, Sequence[ExpertStack]] = field(default_factory=dict)
    """The stacks of each mixture, by the prefix of their names."""
    constants: dict[str, jax.Array] = field(default_factory=dict)
    """The first values of parameters that a family made without its loader."""
    dropped: list[str] = field(default_factory=list)
    """The tensors of parameters that were loaded, and that the model does not hold."""

    @cached_property
    def uses(self) -> dict[str, list[tuple[str, ParamPart]]]:
        """Where each tensor went. They are ordered by the last parameter that needed them."""
        uses: dict[str, list[tuple[str, ParamPart]]] = {}
        for path, parts in self.parts.items():
            named = [(name, part) for part in parts for name in part.recipe.names]
            for name, part in sorted(named, key=lambda pair: pair[0]):
                uses[name] = [*uses.pop(name, []), (path, part)]
        return uses

    @cached_property
    def is_replayable(self) -> bool:
        """Whether each parameter can be made again by itself, which a quantized one cannot."""
        return all(part.recipe.replay for parts in self.parts.values() for part in parts)

    @property
    def tied_table(self) -> str | None:
        """The tensor that serves as both the embedding and the head, if one does."""
        is_tied = _EMBEDDING_PATH in self.parts and _HEAD_PATH not in self.parts
        return self.names_in(_EMBEDDING_PATH)[0] if is_tied else None

    @property
    def tables(self) -> tuple[str, str]:
        """The tensors of the embedding and of the head, which may be the same."""
        embedding = self.names_in(_EMBEDDING_PATH)[0]
        return embedding, self.tied_table or self.names_in(_HEAD_PATH)[0]

    @property
    def unplaced(self) -> set[str]:
        """The tensors that were read and are in no parameter, less the second copy of a tied table."""
        table_shape = self.shapes.get(self.tied_table or "")
        return {name for name in self.shapes.keys() - self.uses.keys() if self.shapes[name] != table_shape}

    @property
    def unused(self) -> list[str]:
        """The tensors that a save must copy from the checkpoint."""
        prefixes = tuple(self.skipped)
        skipped = {name for name in self.stored if name.startswith(prefixes)}
        return sorted(self.unplaced | (skipped - self.uses.keys()))

    def names_in(self, path: str) -> list[str]:
        return [name for part in self.parts.get(path, ()) for name in part.recipe.names]

    def is_transposed(self, name: str) -> bool:
        """Tell whether a stored matrix has its inputs before its outputs. A square one's shape cannot."""
        # A parameter has its inputs last, so its first two elements are neighbouring inputs.
        first_two = self._positions(name, self.uses[name][0][1].recipe)[:2]
        return bool((np.diff(first_two) != 1).any())

    def export(self, module: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
        """Return the tensors that an unpacked module is made of, one at a time, or refuse at once."""
        for path, array in _arrays_by_path(module).items():
            if path in self.parts and all(part.recipe.names for part in self.parts[path]):
                continue
            if path not in self.constants or not np.array_equal(self.constants[path], array):
                raise _cannot_save(f"no tensor of its checkpoint holds {path}")
        read = self.reader(module)
        return ((name, read(name)) for name in self.uses)

    def reader(self, module: nnx.Module) -> ReadTensor:
        """Return a function that gathers a tensor's current values from an unpacked module."""
        arrays = _arrays_by_path(module)
        on_host = lru_cache(2)(lambda path: _on_host(arrays[path]))  # a fused tensor may fill two

        def read(name: str) -> np.ndarray:
            tensor = _GatheredTensor(name, self.shapes[name], arrays[self.uses[name][0][0]].dtype)
            for path, part in self.uses[name]:
                tensor.store(self._positions(name, part.recipe), on_host(path)[part.where].reshape(-1))
            return tensor.complete()

        return read

    def _positions(self, name: str, recipe: Recipe) -> np.ndarray:
        """Return where in a tensor each element of a part comes from, counted from 1, or 0 for elsewhere."""

        def numbered(source: str) -> np.ndarray:
            size = math.prod(self.shapes[source])
            positions = np.arange(1, size + 1, dtype=np.int64) if source == name else np.zeros(size, np.int64)
            return positions.reshape(self.shapes[source]).view(_OPAQUE)

        try:
            if recipe.replay and (positions := recipe.replay(numbered)).dtype == _OPAQUE:
                return positions.view(np.int64).reshape(-1)
        except (TypeError, ValueError):
            pass
        raise _cannot_save(
            f"its family computes with {name!r} on loading, and only slicing, joining, reshaping and "
            "transposing can be undone"
        )


class RecordingTensors(Tensors):
    """Hands out another source's tensors as tracked arrays, and is told by the loader where they went."""

    def __init__(self, source: Tensors) -> None:
        self.source, self.names, self.weight_map = source, source.names, WeightMap(source.names)
        self.placed: list[tuple[nnx.Param, list[ParamPart]]] = []

    def skip(self, prefix: str) -> None:
        self.source.skip(prefix)
        self.weight_map.skipped.add(prefix)

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        tensor = self.source.read(name, shape, dtype)
        self.weight_map.shapes[name] = shape
        return tracked(tensor, Recipe((name,), (lambda read: read(name)) if dtype is None else None))

    def record(self, param: nnx.Param, arrays: Sequence[np.ndarray], axis: int) -> None:
        """Note that a parameter is these arrays, joined along an axis."""
        parts: list[ParamPart] = []
        stop = 0
        for array in arrays:
            start, stop = stop, stop + (array.shape[axis] if array.ndim else 0)
            is_padding = parts and not recipe_of(array).names and not array.any()
            if not is_padding:
                where = (*[slice(None)] * axis, slice(start, stop)) if array.ndim else ()
                parts.append(ParamPart(where, recipe_of(array)))
        self.placed.append((param, parts))


def load_recorded(build: Callable[[Tensors], Module], tensors: Tensors) -> tuple[Module, WeightMap]:
    """Build a module from `tensors`, and return it with its map."""
    recording = RecordingTensors(tensors)
    module, weight_map = build(recording), recording.weight_map
    # Only the finished module knows the parameters' paths. One that is used twice has two.
    paths: dict[int, list[str]] = {}
    arrays = _arrays_by_path(module)
    for path, array in arrays.items():
        paths.setdefault(id(array), []).append(path)
    for param, parts in recording.placed:
        if id(param.get_value()) in paths:
            weight_map.parts |= dict.fromkeys(paths[id(param.get_value())], parts)
        else:
            weight_map.dropped += parts[0].recipe.names
    recording.placed.clear()  # a layer may hold on to its loader, which must not keep weights alive
    weight_map.constants = {path: array for path, array in arrays.items() if path not in weight_map.parts}
    return module, weight_map


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _arrays_by_path(module: nnx.Module) -> Mapping[str, jax.Array]:
    # The last key of a path is that of the array inside its `nnx.Param`.
    return {dotted(path[:-1]): array for path, array in jax.tree.leaves_with_path(module)}


class _GatheredTensor:
    """A tensor that is filled from the parameters that hold its elements, some of them more than once."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._name, self._values = name, np.zeros(shape, dtype)
        self._bits = self._values.reshape(-1).view(f"u{dtype.itemsize}")
        self._is_filled = np.zeros(self._values.size, bool)

    def store(self, positions: np.ndarray, values: np.ndarray) -> None:
        bits = values.astype(self._values.dtype, copy=False).view(self._bits.dtype)
        for start in range(0, len(bits), _ELEMENTS_AT_ONCE):
            chunk = slice(start, start + _ELEMENTS_AT_ONCE)
            indices = positions[chunk] - 1
            if indices[0] >= 0 and (np.diff(indices) == 1).all():  # most are runs, which copy far faster
                self._store(slice(indices[0], indices[-1] + 1), bits[chunk])
            else:
                self._store(indices[indices >= 0], bits[chunk][indices >= 0])

    def complete(self) -> np.ndarray:
        if not self._is_filled.all():
            raise _cannot_save(f"it keeps only part of {self._name!r}")
        return self._values

    def _store(self, index: slice | np.ndarray, bits: np.ndarray) -> None:
        was_filled = self._is_filled[index]
        differs = was_filled.any() and (self._bits[index] != bits)[was_filled].any()
        self._bits[index], self._is_filled[index] = bits, True
        if differs or (self._bits[index] != bits).any():
            raise ConfigError(
                f"this model holds {self._name!r} in several places, and they now differ; a checkpoint has "
                "room for one, so make them equal with update_weights"
            )


def _on_host(array: jax.Array) -> np.ndarray:
    """Fetch a copy, or JAX would keep what it fetched from an accelerator as long as the array lives."""
    is_local = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array if is_local else jax.device_put(array, array.sharding, may_alias=False))


def _cannot_save(reason: str) -> ConfigError:
    return ConfigError(f"this model cannot be saved, because {reason}")
