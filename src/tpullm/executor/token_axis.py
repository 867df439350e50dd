"""Tells whether a function treats each token alone, by reading its jaxpr.

The function is traced for one token and for a sequence. The sequence's length divides no number in the first
trace, so any axis that it divides in the second is the token axis. No equation may move values along that
axis, and the two traces must otherwise compute the same.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from tpullm.executor.compat import called_jaxpr, key_data, nested_jaxprs

_LAYOUT = {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "squeeze", "transpose"}
_LOOPS_AND_BRANCHES = {"cond", "scan", "while"}
_OPAQUE = {"ffi_call", "native_call", "pallas_call", "shard_map"}
_MOST_COMPARED = 2**14
"""Constants with more values than this are compared by their shapes."""


@dataclass(frozen=True)
class _Mixed:
    """The array depends on other tokens, or on how many there are."""

    cause: str


@dataclass(frozen=True)
class _TokenIndex:
    """The array holds each token's own index, which may serve only to pick that same token."""

    columns: tuple[int, ...] | None = None
    """The places on the last axis that hold it, unless all do."""


class _Known(Enum):
    FALSE = "JAX tests every index for being negative, and a token's own index never is"


_Mark = _Mixed | _TokenIndex | _Known | None
"""None says that each token's part of the array depends on that token alone."""


def telling_length(one_token: ClosedJaxpr, least: int) -> int:
    """Return a length of at least `least` that cannot be confused with a number in this trace."""
    equations = _equations(one_token)
    atoms = [atom for equation in equations for atom in (*equation.invars, *equation.outvars)]
    numbers = {size for atom in (*one_token.jaxpr.invars, *atoms) for size in _shape(atom)}
    numbers |= {int(value) for value in _constants(one_token) if _is_integer(value)}
    numbers |= {equation.params.get("length", 0) for equation in equations}  # of a scan
    return next(length for length in count(least) if all(number % length for number in numbers if number))


def holds_token_constants(sequence: ClosedJaxpr, length: int) -> bool:
    """Whether the function built a NumPy array with a token axis, which a longer trace would allocate."""
    return any(_token_axes(np.shape(value), length) for value in _constants(sequence))


def token_dependence(one_token: ClosedJaxpr, sequence: ClosedJaxpr, length: int) -> str | None:
    """Say how a token's result depends on the rest of the sequence, or return None if it does not."""
    (mark,) = _marks_of_results(sequence, [None] * len(sequence.in_avals), length)
    if mark is not None:
        return _as_mixed(mark).cause
    if Counter(_arithmetic(one_token, length)) != Counter(_arithmetic(sequence, length)):
        return f"it computes one thing for a token and another for {length} tokens"
    return None


def _marks_of_results(closed: ClosedJaxpr, operands: Sequence[_Mark], length: int) -> list[_Mark]:
    jaxpr = closed.jaxpr
    marks = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        marks[variable] = _mark_of_constant(value, length)

    def read(atom: Any) -> _Mark:
        return _mark_of_constant(atom.val, length) if isinstance(atom, Literal) else marks[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if (callee := called_jaxpr(equation)) is not None:
            results = _marks_of_results(callee, inputs, length)
        else:
            results = [_mark_of_equation(equation, inputs, length)] * len(equation.outvars)
        marks.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _mark_of_constant(value: Any, length: int) -> _Mark:
    if _is_integer(value) and value and int(value) % length == 0:
        return _Mixed("it uses the number of tokens")
    for axis in _token_axes(np.shape(value), length):
        array = np.asarray(key_data(value))
        if (array != array.take([0], axis)).any():
            return _Mixed("it uses an array that has a token axis")
    return None


def _mark_of_equation(equation: JaxprEqn, operands: Sequence[_Mark], length: int) -> _Mark:
    name = equation.primitive.name
    if name == "iota" and _token_axes(equation.params["shape"], length) == [equation.params["dimension"]]:
        return _TokenIndex()
    if name == "select_n" and operands[0] is _Known.FALSE:
        return operands[1]
    if mixed := [mark for mark in operands if isinstance(mark, _Mixed)]:
        return mixed[0]
    if name in _LOOPS_AND_BRANCHES:
        marks = list(operands)
        for body in nested_jaxprs(equation):
            marks += _marks_of_results(body, [None] * len(body.in_avals), length)
        if mark := next(filter(None, marks), None):
            return _as_mixed(mark)
        return _Mixed("it loops over the tokens") if _carries_between_tokens(equation, length) else None
    if _crosses_tokens(equation, operands, length):
        return _Mixed(f"its {name} works along the token axis")
    return _mark_of_index_arithmetic(equation, operands, length) if any(operands) else None


def _mark_of_index_arithmetic(equation: JaxprEqn, operands: Sequence[_Mark], length: int) -> _Mark:
    """Follow a token's own index from `arange` to the gather or scatter that it was made for."""
    name, last = equation.primitive.name, equation.invars[-1]
    is_whole = [mark == _TokenIndex() for mark in operands]
    keeps_extent = _extents(_shape(last), length) == _extents(_shape(equation.outvars[0]), length)
    if name == "convert_element_type" or (name in _LAYOUT and is_whole[0] and keeps_extent):
        return operands[0]
    if name == "lt" and is_whole[0] and isinstance(last, Literal) and last.val == 0:
        return _Known.FALSE
    if name == "concatenate" and equation.params["dimension"] == len(_shape(last)) - 1:
        widths = [_shape(atom)[-1] for atom in equation.invars]
        marked = [index for index, mark in enumerate(operands) if mark]
        if all(is_whole[index] and widths[index] == 1 for index in marked):
            return _TokenIndex(tuple(sum(widths[:index]) for index in marked))
    if _is_indexing(equation) and not any((operands[0], *operands[2:])):
        return None  # `_indexes_other_tokens` has checked the indices
    return _as_mixed(_TokenIndex())


def _as_mixed(mark: _Mark) -> _Mixed:
    return mark if isinstance(mark, _Mixed) else _Mixed("it counts along the token axis")


def _carries_between_tokens(equation: JaxprEqn, length: int) -> bool:
    """A scan stacks its outputs on a new axis, so a result without one is a carry."""
    if equation.primitive.name != "scan" or equation.params["length"] % length:
        return False
    (body,) = nested_jaxprs(equation)
    return any(_shape(a) == _shape(b) for a, b in zip(equation.outvars, body.jaxpr.outvars, strict=True))


def _crosses_tokens(equation: JaxprEqn, operands: Sequence[_Mark], length: int) -> bool:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = ([_shape(atom) for atom in atoms] for atoms in (equation.invars, equation.outvars))
    extents = [_extents(shape, length) for shape in (*inputs, *outputs)]
    if not any(extents):
        return False
    # An array has one token axis at most, every result keeps it, and only a uniform array may add it.
    if any(len(sizes) > 1 for sizes in extents) or not all(extents[len(inputs) :]):
        return True
    if not any(extents[: len(inputs)]):
        return name not in ("broadcast_in_dim", "iota")
    axis = next(iter(_token_axes(inputs[0], length)), None)
    if name == "reshape":
        (new_axis,) = _token_axes(outputs[0], length)
        keeps_order = math.prod(inputs[0][:axis]) == math.prod(outputs[0][:new_axis])
        return not keeps_order or params["dimensions"] is not None
    if len({sizes[0] for sizes in extents if sizes}) > 1 or name in _OPAQUE:
        return True
    if _is_indexing(equation):
        return _indexes_other_tokens(equation, axis, operands[1], length)
    if name == "conv_general_dilated":
        return axis != params["dimension_numbers"].lhs_spec[0] or bool(extents[1])
    if name == "dynamic_update_slice":
        return not extents[1]
    return axis is not None and _works_along(equation, axis)


def _works_along(equation: JaxprEqn, axis: int) -> bool:
    """These primitives move values along an axis without changing its size."""
    name, params = equation.primitive.name, equation.params
    if name.startswith("cum") or name == "top_k":
        return axis == params["axis"]
    if name == "sort":
        return axis == params["dimension"]
    if name == "rev":
        return axis in params["dimensions"]
    if name == "pad":
        return any(params["padding_config"][axis])
    if name == "fft":
        return axis >= len(_shape(equation.invars[0])) - len(params["fft_lengths"])
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] > 1 or any(params["padding"][axis])
    return False


def _indexes_other_tokens(equation: JaxprEqn, axis: int | None, indices_mark: _Mark, length: int) -> bool:
    """Judge a gather or a scatter whose operand has its tokens on `axis`, or is a table without any."""
    numbers, indices = equation.params["dimension_numbers"], _shape(equation.invars[1])
    if equation.primitive.name == "gather":
        indexed, collapsed = numbers.start_index_map, numbers.collapsed_slice_dims
        spans_tokens = axis is not None and equation.params["slice_sizes"][axis] > 1
    else:
        indexed, collapsed = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        has_tokens = _token_axes(_shape(equation.invars[2]), length)
        spans_tokens = bool(has_tokens) and has_tokens[0] in numbers.update_window_dims
    if isinstance(indices_mark, _TokenIndex):
        columns = indices_mark.columns or range(indices[-1])
        return [indexed[column] for column in columns] != [axis] or axis not in collapsed
    return not (axis is None or spans_tokens or axis in numbers.operand_batching_dims)


def _arithmetic(closed: ClosedJaxpr, length: int) -> Iterator[object]:
    """List the primitives and constants of a trace, in a form that its length does not change."""
    for equation in _equations(closed):
        if equation.primitive.name not in _LAYOUT and called_jaxpr(equation) is None:
            yield equation.primitive.name
    for value in _constants(closed):
        if _is_integer(value):
            yield int(value) if int(value) % length else int(value) // length
            continue
        shape = tuple(size if size % length else size // length for size in np.shape(value))
        if math.prod(shape) > _MOST_COMPARED:
            yield shape
        else:
            yield np.asarray(key_data(value))[tuple(map(slice, shape))].tobytes()


def _live_parts(closed: ClosedJaxpr) -> Iterator[tuple[list[JaxprEqn], list[Any]]]:
    """For a jaxpr and each inside it, give the equations and the constants that its results depend on."""
    equations, atoms = [], list(closed.jaxpr.outvars)
    needed = set(map(id, atoms))
    for equation in reversed(closed.jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            equations.append(equation)
            atoms += equation.invars
            needed.update(map(id, equation.invars))
    constants = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    yield equations, [*literals, *(value for variable, value in constants if id(variable) in needed)]
    for equation in equations:
        for nested in nested_jaxprs(equation):
            yield from _live_parts(nested)


def _equations(closed: ClosedJaxpr) -> list[JaxprEqn]:
    return [equation for equations, _ in _live_parts(closed) for equation in equations]


def _constants(closed: ClosedJaxpr) -> list[Any]:
    return [value for _, constants in _live_parts(closed) for value in constants]


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _token_axes(shape: Sequence[int], length: int) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and size % length == 0]


def _extents(shape: Sequence[int], length: int) -> list[int]:
    """Return the size of each token axis. One that a reshape has merged with later axes is a multiple."""
    return [shape[axis] for axis in _token_axes(shape, length)]


def _is_indexing(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("gather", "scatter"))


def _is_integer(value: Any) -> bool:
    return np.shape(value) == () and np.asarray(key_data(value)).dtype.kind == "i"
