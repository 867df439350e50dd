"""What depends on JAX's version or on its private modules, in one place."""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
"""These primitives only call a jaxpr, unless they are differentiated."""


class KeyValueStore(Protocol):
    def key_value_set(self, key: str, value: str) -> None: ...

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str: ...

    def key_value_delete(self, key: str) -> None: ...


def coordination_store() -> KeyValueStore:
    """The store of `jax.distributed`. Unlike a collective, a read from it can time out."""
    from jax._src.distributed import global_state

    assert global_state.client is not None
    return global_state.client


def uncommitted(array: jax.Array) -> jax.Array:
    """Return an array on one device as `jnp.asarray` would have made it. The two share their memory."""
    from jax._src.array import ArrayImpl

    data: Any = array.addressable_data(0)
    return ArrayImpl(jax.core.ShapedArray(data.shape, data.dtype), data.sharding, [data], committed=False)


@dataclass(frozen=True)
class Hoisted:
    """A jaxpr of one result, whose constants and numbers have become its first inputs, smallest first."""

    signature: Hashable
    """Those with equal ones compute the same. Others may too."""
    jaxpr: Jaxpr = field(compare=False)

    @classmethod
    def of(cls, closed: Any) -> tuple["Hoisted", list]:
        """Return it with its values. Calls are opened, since they hide what they close over."""
        values: dict[Var, Any] = {}
        equations = []

        def hoisted(value: object, aval: Any) -> Var:
            values[variable := Var(aval)] = value
            return variable

        def opened(closed: Any, operands: Sequence[Var]) -> list[Var]:
            jaxpr = closed.jaxpr
            constants = (hoisted(x, var.aval) for x, var in zip(closed.consts, jaxpr.constvars, strict=True))
            renamed = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

            def read(x: Any) -> Var:
                if isinstance(x, Literal):
                    return hoisted(np.asarray(x.val, x.aval.dtype), x.aval)  # type: ignore[attr-defined]
                return renamed[x]

            for equation in jaxpr.eqns:
                inputs: list[Any] = list(map(read, equation.invars))
                if (callee := called_jaxpr(equation)) is not None:
                    results = opened(callee, inputs)
                else:
                    results = [Var(var.aval) for var in equation.outvars]
                    equations.append(_with_own_constants(equation).replace(invars=inputs, outvars=results))
                renamed.update(zip(equation.outvars, results, strict=True))
            return list(map(read, jaxpr.outvars))

        results = opened(closed, closed.jaxpr.invars)
        variables = sorted(values, key=lambda var: values[var].size)
        inputs = [*variables, *closed.jaxpr.invars]
        numbers = {var: i for i, var in enumerate([*inputs, *(var for e in equations for var in e.outvars)])}
        signature = (
            *(var.aval for var in inputs),
            *((e.primitive, e.ctx, *map(numbers.get, e.invars), *e.params.items()) for e in equations),
            numbers[results[0]],
        )
        names = closed.jaxpr.debug_info.with_unknown_names()
        jaxpr = Jaxpr((), inputs, results, equations, debug_info=names)
        return cls(signature, jaxpr), [values[var] for var in variables]

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in self.jaxpr.invars]  # type: ignore[attr-defined]

    def run(self, values: Sequence, *arguments: object) -> Any:
        """A random key's value is its data."""
        typed = [
            jax.random.wrap_key_data(value, impl=var.aval.dtype._impl) if _is_key(var.aval) else value  # type: ignore[attr-defined]
            for value, var in zip(values, self.jaxpr.invars, strict=False)
        ]
        return jax.core.eval_jaxpr(self.jaxpr, (), *typed, *arguments)[0]


def nested_jaxprs(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """Return the jaxprs among an equation's parameters, such as a loop's body or the branches of a `cond`."""
    params: list[object] = []
    for param in equation.params.values():
        params += param if type(param) is tuple else [param]
    return [_closed(param) for param in params if isinstance(param, (Jaxpr, ClosedJaxpr))]


def called_jaxpr(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Return the jaxpr that an equation calls, if it does nothing else."""
    return nested_jaxprs(equation)[0] if equation.primitive.name in _CALLS else None


def key_data(value: Any) -> Any:
    """Return a random key's bits, and any other value as it is."""
    return jax.random.key_data(value) if isinstance(value, jax.Array) and _is_key(value) else value


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def _holds_constants(equation: JaxprEqn) -> bool:
    bodies = nested_jaxprs(equation)
    return any(body.consts or any(map(_holds_constants, body.jaxpr.eqns)) for body in bodies)


def _with_own_constants(equation: JaxprEqn) -> JaxprEqn:
    """Copy the arrays inside a loop or a branch, which share their memory with the caller's."""

    def copied(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(copied, param))
        if not isinstance(param, (Jaxpr, ClosedJaxpr)):
            return param
        closed = _closed(param)
        jaxpr = closed.jaxpr.replace(eqns=list(map(_with_own_constants, closed.jaxpr.eqns)))
        return ClosedJaxpr(jaxpr, deepcopy(closed.consts)) if closed is param else jaxpr

    if not _holds_constants(equation):
        return equation
    return equation.replace(params={name: copied(param) for name, param in equation.params.items()})
