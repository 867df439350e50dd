"""Tensors under a checkpoint's names, turned into a module. The family's own loading does the work."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpullm.errors import CheckpointError, ConfigError
from tpullm.layers.decoder import Decoder
from tpullm.layers.kernel_user import Module
from tpullm.layers.loader import TrackedTensors
from tpullm.training.given import HEAD, GivenTensors, bare_name
from tpullm.training.unloading import Build
from tpullm.weights.tensors import NoTensors, Tensors


def reloaded(build: Build, module: Module, given: GivenTensors, quantized: bool) -> tuple[Module, set[str]]:
    """Return a model or a draft head with the `given` tensors in place of its own, and the names it reads."""
    is_tied = isinstance(module, Decoder) and module.ends.head is None
    table_shape = (module.vocab_size, module.hidden_size) if is_tied else None  # type: ignore[attr-defined]
    tensors = (_Whole if quantized else _Part)(given, table_shape)
    new, (old, structure) = jax.tree.leaves(build(tensors)), jax.tree.flatten(module)
    if len(new) != len(old):
        raise ConfigError(
            "these tensors make a model of another structure, as an embedding and a head do if equal"
        )
    return jax.tree.unflatten(structure, map(tensors.merged, new, old)), tensors.names


def names_read_by(build: Build, stored: Collection[str]) -> set[str]:
    """Return the names of the tensors that a module is made of, without reading any."""
    build(survey := _NameSurvey(stored))
    return survey.names


class _NameSurvey(NoTensors):
    def __init__(self, stored: Collection[str]) -> None:
        self._stored = stored
        self.names: set[str] = set()

    def has(self, name: str) -> bool:
        if name in self._stored:  # packed integers are asked for, and not read, when only shapes are wanted
            self.names.add(name)
        return name in self._stored

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        self.names.add(name)
        return super().read(name, shape, dtype)


class _Whole(Tensors):
    """Every tensor must be given."""

    def __init__(self, given: GivenTensors, tied_table_shape: tuple[int, int] | None) -> None:
        self._given, self._is_tied = given, tied_table_shape is not None
        self._unread_table_shape = tied_table_shape
        self.names: set[str] = set()

    def has(self, name: str) -> bool:
        return self._given.has(name) and not (self._is_tied and bare_name(name) == HEAD)

    def skip(self, prefix: str) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        self.names.add(name)
        spellings = [found] if (found := self._given.find(name)) else []
        if shape == self._unread_table_shape:  # a trainer lists a tied table twice, and a checkpoint may not
            self._unread_table_shape = None
            spellings += self._given.heads
        if not spellings:
            return self.missing(name, shape)
        tensor = self._given.read(spellings[0], shape, dtype)
        for other in spellings[1:]:
            if not np.array_equal(tensor, self._given.read(other, shape)):
                raise ConfigError(
                    f"{other!r} differs from {spellings[0]!r}, and this model has one table for both"
                )
        return tensor

    def missing(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        raise CheckpointError(f"{name!r} is missing; a quantized model takes all its tensors at once")

    def merged(self, new: Any, old: jax.Array) -> jax.Array:
        return new


class _Part(_Whole, TrackedTensors):
    """A tensor that is not given is all NaN, which marks what to keep however it is joined to others."""

    def __init__(self, given: GivenTensors, tied_table_shape: tuple[int, int] | None) -> None:
        super().__init__(given, tied_table_shape)
        self._arrays: dict[int, tuple[object, jax.Array]] = {}
        self._has_scale = False

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        self._has_scale = not shape and self._given.find(name) is not None
        return super().read(name, shape, dtype)

    def missing(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.float32("nan" if shape else 1), shape)  # a layer checks its scale

    def placed(
        self, parts: Sequence[np.ndarray], along: int, dtype: np.dtype, result: jax.ShapeDtypeStruct
    ) -> None:
        if not result.shape:
            if self._has_scale:
                self._arrays[id(result)] = result, jnp.asarray(parts[0])
        elif not all(
            np.isnan(part[tuple(slice(None if s else 1) for s in part.strides)]).all() for part in parts
        ):
            with np.errstate(over="ignore"):
                joined = np.concatenate([part.astype(dtype, copy=False) for part in parts], along)
            array = jax.make_array_from_callback(result.shape, result.sharding, lambda index: joined[index])
            self._arrays[id(result)] = result, array

    def merged(self, new: Any, old: jax.Array) -> jax.Array:
        return _filled(self._arrays.pop(id(new))[1], old) if id(new) in self._arrays else old


@jax.jit
def _filled(new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(new), old, new)
