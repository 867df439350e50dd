"""Joins the native calls of a traced function wherever no operation of XLA's lies between them.

Each call costs XLA microseconds, and a small model's step has hundreds. A Llama layer's become one. The same
kernels run on the same values, so no result changes.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from tpullm.batch.inputs import round_up
from tpullm.kernels.cpu.calls import InBuffer, InTable, NativeCall, Operand, native_call_p
from tpullm.kernels.operands import ALIGNMENT

MOST_JOINED_BYTES = 4 << 20
"""XLA reuses memory between calls and not within one, and calls with such large results are not short."""

Atom = Any
"""A jaxpr's variable or literal. A literal has no hash, so atoms are keyed by their `id`."""


def fused(function: Callable) -> Callable:
    @wraps(function)
    def run(*arguments: object) -> object:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        jaxpr = closed.jaxpr.replace(eqns=_fused_equations(closed.jaxpr))
        values = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    return run


def _fused_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Hold native calls back in a group until something needs one of their results."""
    readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_read = {id(atom): position for position, atoms in enumerate(readers) for atom in atoms}
    equations: list[JaxprEqn] = []
    group = _Group()

    def close_group(position: int) -> _Group:
        equations.extend(group.equations(lambda var: last_read.get(id(var), -1) >= position))
        return _Group()

    for position, equation in enumerate(jaxpr.eqns):
        if equation.primitive is native_call_p:
            if not group.can_take(equation):
                group = close_group(position)
            group.add_call(equation)
        elif _is_reshape(equation):
            group.add_reshape(equation)
            if not group.makes(equation.outvars[0]):
                equations.append(equation)
        else:
            if any(map(group.makes, equation.invars)):
                group = close_group(position)
            equations.append(equation)
    close_group(len(jaxpr.eqns))
    return equations


class _Group:
    """Calls of one kernel each that will become one call. A reshape between them only renames memory."""

    def __init__(self) -> None:
        self._calls: list[JaxprEqn] = []
        self._reshapes: list[JaxprEqn] = []
        self._origins: dict[int, Atom] = {}
        """For each reshaped array, the one whose memory it names."""
        self._inputs: dict[int, Atom] = {}
        self._results: dict[int, Var] = {}
        self._updates: dict[int, Var] = {}
        """For each input that is updated in place, the result that takes its memory."""

    def makes(self, atom: Atom) -> bool:
        return self._key(atom) in self._results

    def can_take(self, equation: JaxprEqn) -> bool:
        """An array that a kernel updates in place must come from outside, and serve no other kernel."""
        keys = list(map(self._key, equation.invars))
        updated = [keys[index] for index, _ in equation.params["call"].aliases]
        if any(key in self._inputs or key in self._results for key in updated):
            return False
        if any(key in self._updates for key in keys):
            return False
        in_place = list(map(id, self._updates.values()))
        made = [var for key, var in self._results.items() if key not in in_place]
        return sum(map(_num_bytes, made)) <= MOST_JOINED_BYTES

    def add_call(self, equation: JaxprEqn) -> None:
        self._calls.append(equation)
        self._inputs |= {self._key(x): self._origin(x) for x in equation.invars if not self.makes(x)}
        self._results |= {id(var): var for var in equation.outvars}
        for index, result in equation.params["call"].aliases:
            self._inputs[self._key(equation.invars[index])] = equation.invars[index]  # in the result's shape
            self._updates[self._key(equation.invars[index])] = equation.outvars[result]

    def add_reshape(self, equation: JaxprEqn) -> None:
        self._origins[id(equation.outvars[0])] = self._origin(equation.invars[0])
        self._reshapes.append(equation)

    def equations(self, is_read_later: Callable[[Var], bool]) -> list[JaxprEqn]:
        """Return the one call, and the reshapes of what it returns. Its last result holds all the others."""
        if not self._calls:
            return []
        names = [*self._results.values(), *(reshape.outvars[0] for reshape in self._reshapes)]
        wanted = {*map(self._key, filter(is_read_later, names)), *map(id, self._updates.values())}
        returned = {key: var for key, var in self._results.items() if key in wanted}

        places = {key: InBuffer(number) for number, key in enumerate([*self._inputs, *returned])}
        scratch_buffer, scratch_bytes = len(places), 0
        for key, var in self._results.items():
            if key not in returned:
                places[key] = InBuffer(scratch_buffer, scratch_bytes)
                scratch_bytes += round_up(_num_bytes(var), ALIGNMENT)
        results = list(returned.values())
        if scratch_bytes:
            results.append(Var(jax.core.ShapedArray((scratch_bytes,), np.uint8)))

        kernels = []
        for equation in self._calls:
            new_places = [places[self._key(atom)] for atom in (*equation.invars, *equation.outvars)]
            (kernel,) = equation.params["call"].kernels
            kernels.append(kernel._replace(operands=tuple(_moved(x, new_places) for x in kernel.operands)))
        aliases = [(places[key].buffer, list(returned).index(id(var))) for key, var in self._updates.items()]
        call = NativeCall(tuple(kernels), tuple(var.aval for var in results), tuple(aliases))
        joined = self._calls[0].replace(
            invars=[*self._inputs.values()], outvars=results, params={"call": call}
        )
        return [joined, *(each for each in self._reshapes if self._key(each.outvars[0]) in returned)]

    def _origin(self, atom: Atom) -> Atom:
        return self._origins.get(id(atom), atom)

    def _key(self, atom: Atom) -> int:
        return id(self._origin(atom))


def _moved(operand: Operand, new_places: Sequence[InBuffer]) -> Operand:
    place = operand.place
    if isinstance(place, InTable):
        table, row = new_places[place.table].buffer, new_places[place.row].buffer
        return operand._replace(place=InTable(table, row, place.column))
    return operand._replace(place=new_places[place.buffer])


def _is_reshape(equation: JaxprEqn) -> bool:
    return equation.primitive is jax.lax.reshape_p and equation.params["dimensions"] is None


def _num_bytes(atom: Atom) -> int:
    return math.prod(atom.aval.shape) * atom.aval.dtype.itemsize
