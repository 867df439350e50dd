"""Tensors under a checkpoint's names, turned into params. The family's own loading does the work."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.base.arguments import is_array
from tpullm.checkpoints.tensors import Tensors
from tpullm.errors import CheckpointError, ConfigError
from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import TrackedTensors
from tpullm.training.unloading import Build

_HEADS = ("lm_head.weight", "embed_out.weight")


def is_by_name(params: object) -> bool:
    return isinstance(params, Mapping) and any("." in str(key) for key in params)


def reloaded(
    build: Build, names: Collection[str], model: Decoder, given: Mapping[str, Any], quantized: bool
) -> Decoder:
    """`model` with the `given` tensors in place of its own. `names` are those that its checkpoint had."""
    tensors = (_Whole if quantized else _Part)(names, given, model)
    try:
        built = build(tensors)
    except CheckpointError as error:
        raise ConfigError(f"update_weights cannot use these tensors: {error}") from None
    tensors.check_all_used()
    new, (old, structure) = jax.tree.leaves(built), jax.tree.flatten(model)
    if len(new) != len(old):
        raise ConfigError(
            "these tensors make a model of another structure, as an embedding and a head do if equal"
        )
    return jax.tree.unflatten(structure, map(tensors.merged, new, old))


class _Whole(Tensors):
    def __init__(self, names: Collection[str], given: Mapping[str, Any], model: Decoder) -> None:
        self._given, self._stored, self._known = dict(given), set(names), set(names)
        # A trainer lists a tied table twice, and a checkpoint may not.
        self._table_shape = (model.vocab_size, model.hidden_size) if model.ends.head is None else None
        self._heads = [name for name in map(str, given) if self._table_shape and name.endswith(_HEADS)]
        self._stored -= {name for name in names if self._table_shape and name.endswith(_HEADS)}

    def has(self, name: str) -> bool:
        return name in self._stored

    def skip(self, prefix: str) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        self._known.add(name)
        if shape == self._table_shape:
            self._tie(name, shape)
        if name not in self._given:
            return self.missing(name, shape)
        return _checked(name, self._given[name], shape, dtype)

    def missing(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        raise ConfigError(f"{name!r} is missing; a quantized model takes all its tensors at once")

    def merged(self, new: Any, old: jax.Array) -> jax.Array:
        return new

    def check_all_used(self) -> None:
        if unknown := [name for name in self._given if name not in self._known]:
            check.names("update_weights", unknown, sorted(self._known), {})

    def _tie(self, name: str, shape: tuple[int, ...]) -> None:
        self._table_shape = None
        for head in self._heads:
            self._known.add(head)
            table, other = self._given.setdefault(name, self._given[head]), self._given[head]
            if table is not other and not np.array_equal(
                _checked(name, table, shape), _checked(head, other, shape)
            ):
                raise ConfigError(f"{head!r} differs from {name!r}, and this model has one table for both")


class _Part(_Whole, TrackedTensors):
    """A tensor that is not given is all NaN, which marks what to keep however it is joined to others."""

    def __init__(self, names: Collection[str], given: Mapping[str, Any], model: Decoder) -> None:
        super().__init__(names, given, model)
        self._arrays: dict[int, tuple[object, jax.Array]] = {}
        self._has_scale = False

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        self._has_scale = not shape and name in self._given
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


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
    """`dtype` is that of quantized values."""
    if not is_array(value):
        raise check.refuse(repr(name), value, "a NumPy, JAX or PyTorch array")
    if type(value).__module__.startswith("torch"):  # NumPy cannot read its bfloat16, or its GPUs
        value = value.detach().cpu().float() if dtype is None else value.cpu()
    if tuple(value.shape) != shape and not (shape == () and tuple(value.shape) == (1,)):
        raise ConfigError(f"{name!r} has shape {tuple(value.shape)}, and the checkpoint's has shape {shape}")
    if dtype is None and not str(value.dtype).removeprefix("torch.").startswith(("float", "bfloat")):
        raise ConfigError(f"{name!r} holds {value.dtype}, and must hold floats")
    if dtype is None:
        return check.floats(repr(name), value, *map(str, value.shape)).reshape(shape)
    if str(value.dtype).removeprefix("torch.") != dtype.name:
        raise ConfigError(f"{name!r} holds {value.dtype}, and must hold {dtype}")
    return np.asarray(value).reshape(shape)
