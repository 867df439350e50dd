"""What depends on JAX's version or on its private modules, in one place."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


class KeyValueStore(Protocol):
    def key_value_set(self, key: str, value: str) -> None: ...

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str: ...

    def key_value_delete(self, key: str) -> None: ...


def coordination_store() -> KeyValueStore:
    """The store of `jax.distributed`. Unlike a collective, a read from it can time out."""
    from jax._src.distributed import global_state

    assert global_state.client is not None
    return global_state.client


@dataclass(frozen=True)
class Hoisted:
    """A jaxpr of one result, whose constants and numbers have become its first inputs, smallest first."""

    signature: Hashable
    """Those with equal ones compute the same. Others may too."""
    jaxpr: Jaxpr = field(compare=False)

    @classmethod
    def of(cls, closed: Any) -> tuple["Hoisted", list]:
        """With the values. Jitted functions are opened, since they hide what they close over."""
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
                return (
                    hoisted(np.asarray(x.val, x.aval.dtype), x.aval) if isinstance(x, Literal) else renamed[x]  # type: ignore[attr-defined]
                )

            for equation in jaxpr.eqns:
                inputs = list(map(read, equation.invars))
                if equation.primitive.name == "jit":
                    results = opened(equation.params["jaxpr"], inputs)
                else:
                    results = [Var(var.aval) for var in equation.outvars]
                    equations.append(equation.replace(invars=inputs, outvars=results))
                renamed.update(zip(equation.outvars, results, strict=True))
            return list(map(read, jaxpr.outvars))

        results = opened(closed, closed.jaxpr.invars)
        variables = sorted(values, key=lambda var: values[var].size)
        inputs = [*variables, *closed.jaxpr.invars]
        numbers = {var: i for i, var in enumerate([*inputs, *(var for e in equations for var in e.outvars)])}
        signature = (
            *(var.aval for var in inputs),
            *((e.primitive, *map(numbers.get, e.invars), *e.params.items()) for e in equations),
            numbers[results[0]],
        )
        names = closed.jaxpr.debug_info.with_unknown_names()
        return cls(signature, Jaxpr((), inputs, results, equations, debug_info=names)), [
            values[v] for v in variables
        ]

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in self.jaxpr.invars]  # type: ignore[attr-defined]

    def run(self, values: Sequence, *arguments: object) -> Any:
        """A random key's value is its data."""
        typed = [
            jax.random.wrap_key_data(value, impl=var.aval.dtype._impl) if is_key(var.aval) else value  # type: ignore[attr-defined]
            for value, var in zip(values, self.jaxpr.invars, strict=False)
        ]
        return jax.core.eval_jaxpr(self.jaxpr, (), *typed, *arguments)[0]


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
