"""A user's JAX function, taken apart into a program and the values that it closes over.

The values are then data, so a function that differs only in them compiles nothing.
"""

import hashlib
import inspect
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Float32, Int32

from tpullm.batch.interventions import TracedFunction, layer_and_kind, reads_of
from tpullm.errors import RequestError
from tpullm.executor.compat import Hoisted, key_data
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.token_axis import holds_token_constants, telling_length, token_dependence
from tpullm.layers.decoder import Decoder
from tpullm.layers.sites import site_shapes
from tpullm.params import Edit


@dataclass(frozen=True)
class Computation:
    """What a function computes, whatever its values are."""

    key: bytes
    hoisted: Hoisted = field(compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class LargeValues:
    """The values that are too large for each token to have a copy. Equal ones are one object."""

    values: Sequence[np.ndarray]


@dataclass(frozen=True, eq=False)
class Traced:
    """A function's program and the values that it closes over. Each row is given its own small ones."""

    computation: Computation
    small: Sequence[np.ndarray]
    large: LargeValues


Shape = tuple[int, ...]
TraceForLength = Callable[[int], ClosedJaxpr]
_MOST_IN_A_SMALL_VALUE = 2**14
_MOST_IN_A_TRACE = 2**25
"""How many values a NumPy array as long as the longest sequence may have."""
_SHORT_LENGTH = 5
_PAST_MOST_INDICES = 1024
"""A length at which an edit that indexes or slices the tokens is likely to trace."""
_MOST_LENGTHS_TRIED = 16
_CALLS_BACK = "calls back to Python, where a failure would stop the whole step"
_known: weakref.WeakValueDictionary[bytes, Traced] = weakref.WeakValueDictionary()
_known_large: weakref.WeakValueDictionary[bytes, LargeValues] = weakref.WeakValueDictionary()
"""Through these, requests hold one copy of the values that they share, such as a sparse autoencoder."""
_digests: dict[int, bytes] = {}
"""The digests of JAX's arrays, which cannot change, for as long as each lives."""


class FunctionTracer:
    """Lists a model's sites, and traces users' functions for them. The model needs no weights."""

    def __init__(self, model: Decoder, max_length: int) -> None:
        self._model, self._max_length = model, max_length

    @cached_property
    def sites(self) -> Mapping[str, tuple[int, ...]]:
        return site_shapes(self._model)

    def edit(self, site: str, function: Callable) -> TracedFunction:
        _, kind = layer_and_kind(site)
        read_shapes = [self.sites[read] for read in reads_of(function)]
        return trace_edit(f"its edit of {kind}", function, self.sites[site], self._max_length, read_shapes)

    def transform(self, function: Callable) -> TracedFunction:
        """Trace a `logits_transform`. A token that was masked stays so, whatever it makes of the -inf."""
        name = "its logits_transform"

        def masked(logits: Float32[Array, "vocab"], position: Int32[Array, ""]) -> Float32[Array, "vocab"]:
            return jnp.where(logits == -jnp.inf, logits, call_edit(name, function, logits, position))

        try:
            jaxpr = _jaxpr_of(masked, (self._model.vocab_size,), ())
        except Exception as error:
            return _failed(name, error)
        return _function_of(name, jaxpr)


def call_edit(
    name: str, function: Callable, x: Float32[Array, "*shape"], positions: Int32[Array, "..."], *read: Array
) -> Float32[Array, "*shape"]:
    """Call an edit, with the positions if it has a parameter for them, and check its result.

    `read` has the values of the sites that an `Edit` reads.
    """
    arguments: list[object] = [x]
    if isinstance(function, Edit):
        arguments.append(dict(zip(function.reads, read, strict=True)))
        function = function.function
    if _takes_more(function, len(arguments)):
        arguments.append(positions)
    result = function(*arguments)
    if not isinstance(result, (jax.Array, np.ndarray)) or result.shape != x.shape:
        got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
        raise RequestError(f"{name} returned {got}, and must return an array of shape {x.shape}")
    return jnp.asarray(result, x.dtype)


def trace_edit(
    name: str, function: Callable, shape: Shape, max_length: int, read_shapes: Sequence[Shape] = ()
) -> TracedFunction:
    """Trace an edit for one token of this shape. Raises RequestError if it depends on the token axis."""

    def for_length(length: int) -> ClosedJaxpr:
        x, *read = ((1, length, *each) for each in (shape, *read_shapes))
        return _jaxpr_of(partial(call_edit, name, function), x, (1, length), *read)

    try:
        one_token = for_length(1)
    except Exception as error:
        if length := _fitting_length(for_length, error, max_length):
            raise _not_per_token(name, f"it fits a sequence of {length} tokens, and not one token") from None
        return _failed(name, error)
    traced = _function_of(name, one_token)
    if traced.error is None and (cause := _dependence(for_length, one_token, max_length)):
        raise _not_per_token(name, cause)
    return traced


def steering(vector: Float32[np.ndarray, "hidden"]) -> Traced:
    """Return the built-in edit that adds `vector`."""
    return replace(_adding(len(vector)), small=[vector])


@cache
def _adding(size: int) -> Traced:
    vector = np.zeros(size, np.float32)
    hoisted, _ = Hoisted.of(_jaxpr_of(lambda x, positions: x + vector, (size,), ()))
    return Traced(_computation("steering", hoisted, 1), [vector], LargeValues([]))


@on_own_mesh
def _jaxpr_of(function: Callable, shape: Shape, positions_shape: Shape, *read_shapes: Shape) -> ClosedJaxpr:
    x, *read = (jax.ShapeDtypeStruct(each, np.float32) for each in (shape, *read_shapes))
    return jax.make_jaxpr(function)(x, jax.ShapeDtypeStruct(positions_shape, np.int32), *read)


def _dependence(for_length: TraceForLength, one_token: ClosedJaxpr, max_length: int) -> str | None:
    """A short trace finds most causes cheaply. Only a long one passes the bounds of every slice."""
    for least in (_SHORT_LENGTH, max_length + 1):
        length = telling_length(one_token, least)
        try:
            sequence = for_length(length)
        except Exception as error:
            return f"given {length} tokens, it fails with {described_error(error)}"
        if cause := token_dependence(one_token, sequence, length):
            return cause
        too_long = max_length * one_token.out_avals[0].size > _MOST_IN_A_TRACE  # type: ignore[attr-defined]
        if too_long and holds_token_constants(sequence, length):
            return "it makes a NumPy array with a token axis, where jax.numpy or x.shape[2:] would do"
    return None


def _fitting_length(for_length: TraceForLength, error: Exception, max_length: int) -> int | None:
    """Find a length that an edit takes, though it raised for one token. A mismatch of shapes names it."""
    named = [int(digits) for digits in re.findall(r"\b\d{1,9}\b", str(error))]
    for length in dict.fromkeys([*named[:_MOST_LENGTHS_TRIED], min(max_length, _PAST_MOST_INDICES)]):
        if 1 < length <= max_length:
            with suppress(Exception):
                for_length(length)
                return length
    return None


def _not_per_token(name: str, cause: str) -> RequestError:
    return RequestError(
        f"{name} depends on the token axis: {cause}. While generating, an edit is given one token at a time, "
        "so choose tokens by their positions. For x.at[:, 3].add(v), write "
        "lambda x, positions: jnp.where((positions == 3)[..., None], x + v, x), with a None for each axis "
        "after the tokens'. The prompt's last token is at len(prompt_token_ids) - 1, and an array with a row "
        "for each token is read as jnp.asarray(rows)[positions]. To mix tokens, use engine.model.apply"
    )


@on_own_mesh
def _function_of(name: str, jaxpr: ClosedJaxpr) -> TracedFunction:
    try:
        hoisted, values = Hoisted.of(jaxpr)
        if jaxpr.effects:
            raise RequestError(f"{name} {_CALLS_BACK}")
        computation = _computation(name, hoisted, len(values))
        count = sum(value.size <= _MOST_IN_A_SMALL_VALUE for value in values)
        small = list(map(_copied, values[:count]))
        large_key = b"".join(map(_digest, values[count:]))
        large = _known_large.get(large_key) or LargeValues(list(map(_copied, values[count:])))
    except Exception as error:
        return _failed(name, error)
    # The program's key has the shapes and types of the small values.
    small_bytes = b"".join(value.tobytes() for value in small)
    key = hashlib.sha256(computation.key + small_bytes + large_key).digest()
    traced = Traced(computation, small, _known_large.setdefault(large_key, large))
    return TracedFunction(key, None, _known.setdefault(key, traced))


def _failed(name: str, error: Exception) -> TracedFunction:
    message = str(error) if isinstance(error, RequestError) else f"{name} raised {described_error(error)}"
    return TracedFunction(hashlib.sha256(message.encode(errors="replace")).digest(), message)


@lru_cache(maxsize=64)
def _computation(name: str, hoisted: Hoisted, num_values: int) -> Computation:
    """Key a program by its lowered text, which is the same for all that compute alike, in every process."""
    # JAX caches what it traces for as long as the function lives, so it is given lambdas that die here.
    types = jax.eval_shape(lambda *values: list(map(key_data, values)), *hoisted.types)
    values, arguments = types[:num_values], types[num_values:]
    # Returning the inputs keeps unused ones in the text. With `keep_unused`, JAX would never free it.
    text = jax.jit(lambda *inputs: (hoisted.run(*inputs), inputs)).lower(values, *arguments).as_text()
    if re.search(r"custom_call @\w*callback", text):
        raise RequestError(f"{name} {_CALLS_BACK}")
    if "stablehlo.rng_bit_generator" in text:  # under vmap, it draws every token's bits from the first key
        raise RequestError(
            f"{name} has an rbg key, whose bits depend on the batch; "
            "use jax.random.key(seed, impl='threefry2x32')"
        )
    return Computation(hashlib.sha256(text.encode()).digest(), hoisted)


def _copied(value: Array) -> np.ndarray:
    """Copy a value, since the caller may go on to change theirs."""
    return np.array(key_data(value), jax.dtypes.canonicalize_dtype(key_data(value).dtype))


def _digest(value: Array) -> bytes:
    if (digest := _digests.get(id(value))) is None:
        array = np.ascontiguousarray(key_data(value))
        hasher = hashlib.sha256(repr((array.shape, array.dtype.name)).encode())
        hasher.update(array.view(np.uint8).data)
        digest = hasher.digest()
        if isinstance(value, jax.Array):
            weakref.finalize(value, _digests.pop, id(value), None)
            _digests[id(value)] = digest
    return digest


def described_error(error: Exception) -> str:
    """Put an error that a user's function caused on one line."""
    text = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError)):
        return f"{text} (it is traced, as under jax.jit, so use jax.numpy and jnp.where)"
    return text


def _takes_more(function: Callable, count: int) -> bool:
    """Say whether a function needs a positional argument after the first `count`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[count : count + 1]
    except ValueError:  # a builtin
        return False
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
