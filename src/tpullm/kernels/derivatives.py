"""Gives a kernel a gradient of its own, and leaves every other transformation to its XLA form.

`jax.custom_vjp` would rule out forward mode, and would need a rule for `vmap` besides.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Function = Callable[..., Sequence[Array]]
Backward = Callable[..., Sequence[Array | None]]
"""Takes the result's gradient and then the arguments. It returns the gradient of each, or None."""


class _Forms(NamedTuple):
    """One function of arrays."""

    kernel: Function
    xla: Function
    types: tuple[jax.core.AbstractValue, ...]
    """Those of its results."""
    backward: Backward | None = None
    transposed: "_Forms | None" = None
    """Set if this is a tangent. That is linear in its last arguments, one for each result of `transposed`."""


def with_gradient(kernel: Callable, backward: Backward, xla: Callable, *arguments: Any) -> Array:
    """Return `kernel(*arguments)`, which is one array. An argument is an array or None."""
    given = [index for index, argument in enumerate(arguments) if argument is not None]

    def spread(arrays: Sequence[Array]) -> list[Array | None]:
        by_index = dict(zip(given, arrays, strict=True))
        return [by_index.get(index) for index in range(len(arguments))]

    def flat_backward(gradient: Array, *arrays: Array) -> list[Array | None]:
        gradients = backward(gradient, *spread(arrays))
        return [gradients[index] for index in given]

    def flat(function: Callable) -> Function:
        return lambda *arrays: [function(*spread(arrays))]

    arrays = [jnp.asarray(arguments[index]) for index in given]
    types = tuple(jax.make_jaxpr(flat(kernel))(*arrays).out_avals)
    return _kernel_p.bind(*arrays, forms=_Forms(flat(kernel), flat(xla), types, flat_backward))[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, forms: _Forms) -> tuple[list, list]:
    moved = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count, backward = len(primals), forms.backward

    def of_moved(primals: Sequence[Array], *values: Array) -> Sequence[Array]:
        by_index = dict(zip(moved, values, strict=True))
        return forms.xla(*(by_index.get(index, primal) for index, primal in enumerate(primals)))

    def xla_tangent(*arrays: Array) -> Sequence[Array]:
        primals = arrays[:count]
        return jax.jvp(partial(of_moved, primals), [primals[i] for i in moved], list(arrays[count:]))[1]

    def xla_backward(gradient: Array, *primals: Array) -> Sequence[Array]:
        return jax.vjp(partial(of_moved, primals), *(primals[i] for i in moved))[1]([gradient])

    def kernel_backward(gradient: Array, *primals: Array) -> Sequence[Array]:
        gradients = backward(gradient, *primals)  # type: ignore[misc]
        return [gradients[i].astype(primals[i].dtype) for i in moved]  # type: ignore[union-attr]

    results, arrays = _kernel_p.bind(*primals, forms=forms), [*primals, *(tangents[i] for i in moved)]
    if backward is None:
        return results, list(xla_tangent(*arrays))
    # The tangent stays one operation, so that `jax.grad` can transpose it into the backward kernel.
    transposed = _Forms(kernel_backward, xla_backward, tuple(jax.typeof(primals[i]) for i in moved))
    tangent = _Forms(xla_tangent, xla_tangent, forms.types, transposed=transposed)
    return results, _kernel_p.bind(*arrays, forms=tangent)


def _transpose(gradients: Sequence[Any], *arrays: Any, forms: _Forms) -> list[Array | None]:
    assert forms.transposed, "only a tangent is transposed"
    if isinstance(gradients[0], ad.Zero):
        return [None] * len(arrays)
    primals = arrays[: -len(forms.transposed.types)]
    results = _kernel_p.bind(gradients[0], *primals, forms=forms.transposed)
    tangents = zip(arrays[len(primals) :], results, strict=True)
    return [None] * len(primals) + [result if ad.is_undefined_primal(x) else None for x, result in tangents]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, forms: _Forms) -> tuple[list, list[int]]:
    results = jax.vmap(forms.xla, tuple(axes))(*arrays)
    return list(results), [0] * len(results)


def _run(*arrays: Array, forms: _Forms) -> Sequence[Array]:
    return forms.kernel(*map(jnp.asarray, arrays))


_kernel_p = Primitive("kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(lambda *_, forms: forms.types)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_kernel_p] = _jvp
ad.primitive_transposes[_kernel_p] = _transpose
batching.primitive_batchers[_kernel_p] = _batch
