"""Activations times a matrix in each encoding. A weight is widened only for the length of its product."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, Shaped, UInt8

from tpullm.layers.sharding import TENSOR

Inputs = Float[Array, "tokens in"]
Product = Float[Array, "tokens *out"]


def dot(
    x: Shaped[Array, "tokens in"], weight: Shaped[Array, "*out in"], dtype: type = jnp.float32
) -> Shaped[Array, "tokens *out"]:
    # Without this, accelerators would round float32 operands.
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    # Mixed types would take XLA's CPU back end off its fast path.
    # It would also transpose a weight of more than two axes on every call.
    matrix = weight.astype(x.dtype).reshape(-1, weight.shape[-1])
    y = jax.lax.dot_general(x, matrix, (((1,), (1,)), ((), ())), precision, dtype)
    return y.reshape(len(x), *weight.shape[:-1])


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def int8_dot(x: Inputs, weight: Int8[Array, "*out in"], in_shards: int, outliers: bool) -> Product:
    """Each token is scaled by its own peak.

    With `outliers`, a few inputs dwarf the rest, which would round to nothing. What rounding left over
    then goes through the same product as a second int8 row.
    """
    peak = jnp.abs(x).max(axis=1, keepdims=True)
    step = jnp.maximum(peak if in_shards == 1 else jax.lax.pmax(peak, TENSOR), 1e-30) / 127
    steps = x / step
    rows = jnp.round(steps)
    if outliers:
        rows = jnp.concatenate([rows, jnp.round((steps - rows) * 254)])
    y = dot(rows.astype(jnp.int8), weight, jnp.int32).astype(jnp.float32)
    if outliers:
        y = y[: len(x)] + y[len(x) :] / 254
    return y * step.reshape(-1, *[1] * (y.ndim - 1))


@int8_dot.defjvp
def _through_rounding(
    in_shards: int, outliers: bool, values: tuple, tangents: tuple
) -> tuple[Product, Product]:
    """The slope of the unrounded product. That of rounding is zero, and nothing before it would learn."""
    x, weight = values
    return int8_dot(x, weight, in_shards, outliers), dot(tangents[0], weight)


def block_dot(x: Inputs, weight: Float[Array, "*out in"], scale: Float[Array, "*out groups"]) -> Product:
    return dot(x, weight.astype(jnp.float32) * _spread(scale, weight))


def awq_dot(
    x: Inputs,
    packed: UInt8[Array, "*out pairs"],
    scale: Float[Array, "*out groups"],
    zero: UInt8[Array, "*out groups"],
) -> Product:
    scale, zero = _spread(scale, packed), _spread(zero.astype(jnp.float32), packed)
    return _paired_dot(x, ((packed & 15) - zero) * scale, ((packed >> 4) - zero) * scale)


def mxfp4_dot(
    x: Inputs, packed: UInt8[Array, "*out pairs"], exponent: UInt8[Array, "*out groups"]
) -> Product:
    # The exponent has float32's bias, so in float32's exponent field it is the scale.
    scale = _spread(jax.lax.bitcast_convert_type(exponent.astype(jnp.uint32) << 23, jnp.float32), packed)
    return _paired_dot(x, _e2m1(packed & 15) * scale, _e2m1(packed >> 4) * scale)


def _paired_dot(x: Inputs, even: Float[Array, "*out pairs"], odd: Float[Array, "*out pairs"]) -> Product:
    """Parting the activations is far cheaper than interleaving the weights."""
    return dot(x[:, 0::2], even) + dot(x[:, 1::2], odd)


def _spread(by_group: Float[Array, "*out groups"], like: Shaped[Array, "*out in"]) -> Float[Array, "*out in"]:
    return jnp.repeat(by_group, like.shape[-1] // by_group.shape[-1], axis=-1)


def _e2m1(nibbles: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A sign bit, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Arithmetic fuses where a table lookup would not."""
    code = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(code <= 4, code / 2, jnp.where(code == 7, 6, code - 2))
    return jnp.where(nibbles >= 8, -size, size)
