"""Products with float32 sums, whose gradients multiply operands as narrow as their own.

JAX would transpose a product of 16-bit operands and a float32 result into one with a float32 operand, which
tensor cores take at a fraction of the speed, or not at all.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32

Bilinear = Callable[..., Array]
"""Multiplies two arrays, and takes `precision` and `preferred_element_type` as `jnp.einsum` does."""


def product(multiply: Bilinear, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Multiply two arrays of one dtype."""
    if a.dtype == jnp.float32:  # accelerators would round these at any lower precision
        return multiply(a, b, precision=jax.lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    return _narrow_product(multiply, a, b)


def einsum(subscripts: str, a: Array, b: Array, dtype: np.dtype) -> Float32[Array, "..."]:
    """Multiply in `dtype`, but in float32 on a CPU, where XLA has no bfloat16 product of most forms."""

    def in_type(dtype: np.dtype | type, a: Array, b: Array) -> Array:
        return product(partial(jnp.einsum, subscripts), a.astype(dtype), b.astype(dtype))

    if dtype == jnp.float32:
        return in_type(dtype, a, b)
    cpu, others = partial(in_type, jnp.float32), partial(in_type, dtype)
    return jax.lax.platform_dependent(a, b, cpu=cpu, default=others)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _narrow_product(multiply: Bilinear, a: Array, b: Array) -> Float32[Array, "..."]:
    return multiply(a, b, preferred_element_type=jnp.float32)


def _narrow_product_jvp(multiply: Bilinear, values: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The tangent is rounded to the operands' dtype. Transposed, that rounds the cotangent first."""
    (a, b), (da, db) = values, tangents
    first, *rest = (
        multiply(*pair, preferred_element_type=a.dtype).astype(jnp.float32)
        for pair in ((da, b), (a, db))
        if not any(isinstance(operand, SymbolicZero) for operand in pair)
    )
    return _narrow_product(multiply, a, b), sum(rest, first)


_narrow_product.defjvp(_narrow_product_jvp, symbolic_zeros=True)
