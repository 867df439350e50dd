"""A user's JAX function, taken apart into a program and the values that it closes over.

The values are then data, so a function that differs only in them compiles nothing.
"""

import hashlib
import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from tpullm.boundary.sites import Function
from tpullm.errors import RequestError
from tpullm.runtime.compat import Hoisted, is_key
from tpullm.runtime.platform import on_own_mesh


@dataclass(frozen=True)
class Pure:
    key: bytes
    run: Callable[[Sequence[Array], Array, Array], Array] = field(compare=False, repr=False)
    """It takes the values, and then what the user's function took."""


@dataclass(frozen=True, eq=False)
class Large:
    """The values that are too large for each token to have a copy. Equal ones are one object."""

    values: Sequence[np.ndarray]


@dataclass(frozen=True, eq=False)
class Traced:
    pure: Pure
    small: Sequence[np.ndarray]
    large: Large

    @property
    def values(self) -> list[np.ndarray]:
        return [*self.small, *self.large.values]


_MOST_IN_A_SMALL_VALUE = 2**14
_known: weakref.WeakValueDictionary[bytes, Traced] = weakref.WeakValueDictionary()
_known_large: weakref.WeakValueDictionary[bytes, Large] = weakref.WeakValueDictionary()
"""So that requests hold one copy of the values that they share, such as a sparse autoencoder."""
_digests: dict[int, bytes] = {}
"""Of JAX's arrays, which cannot change, for as long as each lives."""


def called(
    name: str, function: Callable, x: Float32[Array, "*shape"], positions: Int32[Array, "..."]
) -> Float32[Array, "*shape"]:
    """With the positions, if it has a second parameter that needs them."""
    result = function(x, positions) if _takes_positions(function) else function(x)
    if not isinstance(result, (jax.Array, np.ndarray)) or result.shape != x.shape:
        got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise RequestError(f"{name} returned {got}, and must return an array of shape {x.shape}")
    return jnp.asarray(result, x.dtype)


@on_own_mesh
def trace(
    name: str, function: Callable, shape: tuple[int, ...], positions_shape: tuple[int, ...]
) -> Function:
    """`name` is what an error calls it."""
    types = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(positions_shape, np.int32)
    try:
        jaxpr = jax.make_jaxpr(lambda x, positions: called(name, function, x, positions))(*types)
        hoisted, values = Hoisted.of(jaxpr)
        count = sum(value.size <= _MOST_IN_A_SMALL_VALUE for value in values)
        small = list(map(_copied, values[:count]))
        large_key = b"".join(map(_digest, values[count:]))
        large = _known_large.get(large_key) or Large(list(map(_copied, values[count:])))
        if jaxpr.effects or (pure := _pure(hoisted)) is None:
            raise RequestError(f"{name} calls back to Python, where a failure would stop the whole step")
    except Exception as error:
        message = str(error) if isinstance(error, RequestError) else f"{name} raised {_described(error)}"
        return Function(hashlib.sha256(message.encode(errors="replace")).digest(), message)
    key = hashlib.sha256(b"".join([pure.key, *(value.tobytes() for value in small), large_key])).digest()
    traced = Traced(pure, small, _known_large.setdefault(large_key, large))
    return Function(key, None, _known.setdefault(key, traced))


@lru_cache(maxsize=64)
def _pure(hoisted: Hoisted) -> Pure | None:
    """Only the lowered text is the same for all that compute alike, in every process. None has a callback."""
    *values, x, positions = (jax.eval_shape(_plain, type_) for type_ in hoisted.types)
    text = jax.jit(hoisted.run, keep_unused=True).lower(values, x, positions).as_text()
    return None if "callback" in text else Pure(hashlib.sha256(text.encode()).digest(), hoisted.run)


def _plain(value: Array) -> Array:
    return jax.random.key_data(value) if is_key(value) else value


def _copied(value: Array) -> np.ndarray:
    """The caller may go on to change theirs."""
    return np.array(_plain(value), jax.dtypes.canonicalize_dtype(_plain(value).dtype))


def _digest(value: Array) -> bytes:
    if (digest := _digests.get(id(value))) is None:
        digest = hashlib.sha256(np.ascontiguousarray(_plain(value)).view(np.uint8).data).digest()
        if isinstance(value, jax.Array):
            weakref.finalize(value, _digests.pop, id(value), None)
            _digests[id(value)] = digest
    return digest


def _described(error: Exception) -> str:
    text = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError)):
        return f"{text} (it is traced, as under jax.jit, so use jax.numpy and jnp.where)"
    return text


def _takes_positions(function: Callable) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:2]
    except ValueError:  # a builtin
        return False
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
