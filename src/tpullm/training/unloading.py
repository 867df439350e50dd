"""Loading in reverse: a live model's weights under the names and shapes that its checkpoint had.

No family says how to undo its fusing, transposing and padding. It is built again from tensors whose elements
are labels, and where a label ends up in a parameter, that element's value is found in the live one.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from tpullm.errors import CheckpointError, ConfigError
from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import TrackedTensors
from tpullm.weights.tensors import Tensors

Build = Callable[[Tensors], Decoder]
Sink = Callable[[str, np.ndarray], None]

# A label is a tensor's number above an element's index, and zero for padding. Labels are handed out as opaque
# bytes: a family that computes with a tensor cannot be undone, and so fails instead of mixing them up.
_OPAQUE, _INDEX_BITS = np.dtype("V8"), 40
_AT_ONCE = 1 << 16


def unload(build: Build, names: Collection[str], model: Decoder, sink: Sink) -> list[str]:
    """Hands `sink` each tensor as soon as it is whole. `names` are those that the checkpoint had.

    Returns the names of those that the model was built without on purpose.
    """
    survey = _Survey(names)
    shapes = survey.run(build)
    if model.ends.head is None and shapes.ends.head is not None:
        # The checkpoint held its tied table twice. Their labels differ, but their values did not.
        twins = {name for leaf in jax.tree.leaves(shapes.ends.head) for name in survey.sources(leaf)}
        survey = _Survey(set(names) - twins)
        shapes = survey.run(build)
    _Scatter(survey, survey.match(shapes, model), sink).run(build)
    return sorted(survey.unused)


@dataclass(frozen=True)
class _Placement:
    result: jax.ShapeDtypeStruct
    sources: frozenset[str]


class _Labels(TrackedTensors):
    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._numbers: dict[str, int] = {}
        self._by_number: dict[int, str] = {}

    def run(self, build: Build) -> Decoder:
        try:
            return build(self)
        except (CheckpointError, ConfigError):
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"this model cannot be saved, since its family computes with a tensor on loading ({error}); "
                "only slicing, joining, reshaping and transposing can be undone"
            ) from error

    def has(self, name: str) -> bool:
        return name in self.names

    def skip(self, prefix: str) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        number = self._numbers.setdefault(name, len(self._numbers) + 1)
        self.shapes[name], self._by_number[number] = shape, name
        if not shape:  # a scale, which its layer checks is a positive number
            return np.array(number, np.float32)
        return self.labels(number << _INDEX_BITS, shape).view(_OPAQUE)

    def labels(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        raise NotImplementedError

    def opened(self, part: np.ndarray) -> np.ndarray:
        if part.dtype == _OPAQUE:
            return part.view(np.int64)
        if part.shape == () and float(part) in self._by_number:
            return np.array(int(part) << _INDEX_BITS)
        return np.broadcast_to(np.int64(0), part.shape)  # a constant of the family's own

    def name(self, label: int) -> str:
        return self._by_number[label >> _INDEX_BITS]


class _Survey(_Labels):
    """Finds which tensors go into which parameter. A tensor's labels are all alike, and take no memory."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(names)
        self.placements: list[_Placement] = []
        self._skipped: set[str] = set()

    @property
    def unused(self) -> set[str]:
        placed = {name for placement in self.placements for name in placement.sources}
        return (self._skipped | self.shapes.keys()) - placed

    def skip(self, prefix: str) -> None:
        self._skipped.update(name for name in self.names if name.startswith(prefix))

    def labels(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.int64(first), shape)

    def placed(
        self, parts: Sequence[np.ndarray], along: int, dtype: np.dtype, result: jax.ShapeDtypeStruct
    ) -> None:
        labels: set[int] = set()
        for part in map(self.opened, parts):
            labels.update(np.unique(part[tuple(slice(None if s else 1) for s in part.strides)]).tolist())
        self.placements.append(_Placement(result, frozenset(map(self.name, labels - {0}))))

    def sources(self, leaf: object) -> frozenset[str]:
        return next((p.sources for p in self.placements if p.result is leaf), frozenset())

    def match(self, shapes: Decoder, model: Decoder) -> list[jax.Array | None]:
        """The live array of each placement."""
        live = dict(jax.tree.leaves_with_path(model))
        arrays, sourced = {}, {id(p.result) for p in self.placements if p.sources}
        for path, leaf in jax.tree.leaves_with_path(shapes):
            array = live.pop(path, None)
            if array is None or array.shape != leaf.shape:
                raise _not_stored(path)
            if id(leaf) in sourced:
                arrays[id(leaf)] = array
            elif isinstance(leaf, jax.ShapeDtypeStruct) or not np.array_equal(leaf, array):
                raise _not_stored(path)
        if live:
            raise _not_stored(next(iter(live)))
        return [arrays.get(id(placement.result)) for placement in self.placements]


class _Scatter(_Labels):
    """Gives every element its own label, and fills tensors as their parameters are placed."""

    def __init__(self, survey: _Survey, arrays: Sequence[jax.Array | None], sink: Sink) -> None:
        super().__init__(survey.names)
        self._turns, self._sink = enumerate(zip(survey.placements, arrays, strict=True)), sink
        self._last_turn = {name: i for i, p in enumerate(survey.placements) for name in p.sources}
        self._open: dict[str, _Tensor] = {}

    def labels(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.arange(first, first + math.prod(shape), dtype=np.int64).reshape(shape)

    def placed(
        self, parts: Sequence[np.ndarray], along: int, dtype: np.dtype, result: jax.ShapeDtypeStruct
    ) -> None:
        turn, (placement, array) = next(self._turns)
        for name in placement.sources - self._open.keys():
            self._open[name] = _Tensor(name, self.shapes[name], dtype)
        if array is not None:
            values = _on_host(array).view(dtype)
            ends = np.cumsum([part.shape[along] for part in parts[:-1]], dtype=int)
            for part, own in zip(
                parts, np.split(values, ends, along) if parts[1:] else [values], strict=True
            ):
                self._store(self.opened(part).reshape(-1), own.reshape(-1))
        for name in sorted(placement.sources):
            if self._last_turn[name] == turn:
                self._sink(name, self._open.pop(name).whole())

    def _store(self, labels: np.ndarray, values: np.ndarray) -> None:
        for at in range(0, len(labels), _AT_ONCE):
            some, own = labels[at : at + _AT_ONCE], values[at : at + _AT_ONCE]
            if some[0] and (np.diff(some) == 1).all():  # most are runs, which are far quicker to copy
                start = int(some[0]) % (1 << _INDEX_BITS)
                self._open[self.name(int(some[0]))].store(slice(start, start + len(some)), own)
                continue
            numbers = some >> _INDEX_BITS
            for number in range(max(numbers.min(), 1), numbers.max() + 1):
                if (chosen := numbers == number).any():
                    first = number << _INDEX_BITS
                    self._open[self.name(first)].store(some[chosen] - first, own[chosen])


class _Tensor:
    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._name, self._values = name, np.zeros(shape, dtype)
        self._bits = self._values.reshape(-1).view(f"u{dtype.itemsize}")
        self._filled = np.zeros(self._values.size, bool)

    def store(self, index: slice | np.ndarray, values: np.ndarray) -> None:
        bits, seen = values.astype(self._values.dtype, copy=False).view(self._bits.dtype), self._filled[index]
        differs = seen.any() and (self._bits[index] != bits)[seen].any()
        self._bits[index], self._filled[index] = bits, True
        if differs or (self._bits[index] != bits).any():
            raise ConfigError(
                f"this model holds {self._name!r} in several places, and they now differ; a checkpoint has "
                "room for one, so make them equal with update_weights"
            )

    def whole(self) -> np.ndarray:
        if not self._filled.all():
            raise ConfigError(f"this model cannot be saved, because it keeps only part of {self._name!r}")
        return self._values


def _on_host(array: jax.Array) -> np.ndarray:
    """Through a copy, or JAX would keep what it fetched from an accelerator as long as the array lives."""
    is_local = len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu"
    return np.asarray(array if is_local else jax.device_put(array, array.sharding, may_alias=False))


def _not_stored(path: jax.tree_util.KeyPath) -> ConfigError:
    name = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
    return ConfigError(f"this model cannot be saved, because no tensor of its checkpoint holds {name}")
