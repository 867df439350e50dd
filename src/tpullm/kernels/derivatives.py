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

Arrays = Sequence[Array]


class _Forms(NamedTuple):
    """One function from arrays to a list of arrays."""

    kernel: Callable[..., Arrays]
    xla: Callable[..., Arrays]
    types: tuple[jax.core.AbstractValue, ...]
    """Those of its results."""
    backward: Callable[[Arrays, Arrays], Sequence[Any]] | None = None
    transposed: "_Forms | None" = None
    """Set if this is a tangent. That is linear in its last arguments, one for each result of `transposed`."""


def with_gradient(kernel: Callable, backward: Callable, xla: Callable, *arguments: Any) -> Any:
    """Return `kernel(*arguments)`. Each argument is an array or None.

    `backward` takes the result's gradient and then the arguments, and returns a gradient or None for each.
    """
    arrays, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
    traced, result = jax.make_jaxpr(kernel, return_shape=True)(*jax.tree.unflatten(structure, arrays))
    as_result = partial(jax.tree.unflatten, jax.tree.structure(result))

    def flat(function: Callable) -> Callable[..., Arrays]:
        return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    def flat_backward(gradients: Arrays, arrays: Arrays) -> list[Array | None]:
        arguments = jax.tree.unflatten(structure, arrays)
        pairs = zip(arguments, backward(as_result(gradients), *arguments), strict=True)
        return [gradient for argument, gradient in pairs if argument is not None]

    forms = _Forms(flat(kernel), flat(xla), tuple(traced.out_avals), flat_backward)
    return as_result(_kernel_p.bind(*arrays, forms=forms))


def _jvp(primals: Arrays, tangents: Sequence[Any], *, forms: _Forms) -> tuple[list[Array], list[Array]]:
    moved = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count, moved_types = len(primals), tuple(jax.typeof(primals[index]) for index in moved)

    def of_moved(primals: Arrays, *values: Array) -> list[Array]:
        by_index = dict(zip(moved, values, strict=True))
        return list(forms.xla(*(by_index.get(index, primal) for index, primal in enumerate(primals))))

    # Each of these three takes the primals, and then the tangents or the results' gradients.

    def xla_tangent(*arrays: Array) -> list[Array]:
        function = partial(of_moved, arrays[:count])
        return jax.jvp(function, [arrays[index] for index in moved], list(arrays[count:]))[1]

    def xla_backward(*arrays: Array) -> Arrays:
        _, pull_back = jax.vjp(partial(of_moved, arrays[:count]), *(arrays[index] for index in moved))
        return pull_back(list(arrays[count:]))

    def kernel_backward(*arrays: Array) -> Arrays:
        assert forms.backward
        gradients = forms.backward(arrays[count:], arrays[:count])
        return [gradients[index].astype(arrays[index].dtype) for index in moved]

    results, arrays = _kernel_p.bind(*primals, forms=forms), [*primals, *(tangents[index] for index in moved)]
    if forms.backward is None:
        return results, xla_tangent(*arrays)
    # The tangent stays one operation, so that `jax.grad` can transpose it into the backward kernel.
    transposed = _Forms(kernel_backward, xla_backward, moved_types)
    return results, _kernel_p.bind(
        *arrays, forms=_Forms(xla_tangent, xla_tangent, forms.types, None, transposed)
    )


def _transpose(gradients: Sequence[Any], *arrays: Any, forms: _Forms) -> list[Array | None]:
    assert forms.transposed, "only a tangent is transposed"
    primals = arrays[: -len(forms.transposed.types)]
    results = _kernel_p.bind(*primals, *map(ad.instantiate_zeros, gradients), forms=forms.transposed)
    tangents = zip(arrays[len(primals) :], results, strict=True)
    of_tangents = [result if ad.is_undefined_primal(x) else None for x, result in tangents]
    return [*(None for _ in primals), *of_tangents]


def _batch(arrays: Arrays, axes: Sequence[int | None], *, forms: _Forms) -> tuple[list[Array], list[int]]:
    results = jax.vmap(forms.xla, tuple(axes))(*arrays)
    return list(results), [0] * len(results)


def _run(*arrays: Array, forms: _Forms) -> Arrays:
    return forms.kernel(*map(jnp.asarray, arrays))


_kernel_p = Primitive("kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(lambda *_, forms: forms.types)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_kernel_p] = _jvp
ad.primitive_transposes[_kernel_p] = _transpose
batching.primitive_batchers[_kernel_p] = _batch
