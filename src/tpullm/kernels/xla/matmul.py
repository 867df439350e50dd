"""Activations times a matrix in each encoding. A weight is widened only for the length of its product."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8, Integer, Shaped, UInt8

from tpullm.kernels.operands import TENSOR, DeviceMatrix

Inputs = Float[Array, "tokens in"]
Product = Float[Array, "tokens *out"]
LEFT_OVER = 254
"""The steps of a token's second int8 row, to one of its first."""


def product(x: Inputs, matrix: DeviceMatrix) -> Product:
    """Without the bias."""
    form, weight, scale, zero, *_ = matrix
    narrow = x.astype(form.dtype)
    if scale is None:
        return dot(narrow, weight)
    match form.encoding:
        case "int8":
            return int8_dot(x, weight, form.in_shards, form.outliers) * scale
        case "block":
            return block_dot(narrow, weight, scale)
        case "int4" | "uint4":
            return uint4_dot(narrow, weight, scale, zero)
        case "uint8":
            return uint8_dot(narrow, weight, scale, zero)
        case "mxfp4":
            return mxfp4_dot(narrow, weight, scale)
    return dot(narrow, weight) * scale


def widened(matrix: DeviceMatrix) -> Float[Array, "*out in"]:
    """The values of a matrix that is not MXFP4, for a product of another shape than `product`'s."""
    form, weight, scale, zero, _, order = matrix
    if form.encoding in ("int4", "uint4"):
        weight = jnp.stack([weight & 15, weight >> 4], axis=-1).reshape(*weight.shape[:-1], -1)
    if weight.dtype == jnp.uint8:
        middle = 128 if form.encoding == "uint8" else 8
        weight = weight.astype(jnp.float32) - (middle if zero is None else _spread(zero, weight))
    if scale is not None:
        weight = weight.astype(jnp.float32) * _spread(scale.reshape(*weight.shape[:-1], -1), weight)
    return weight if order is None else weight[..., jnp.argsort(order)]


def reordered(x: Inputs, order: Int[Array, "*tokens in"] | None, in_shards: int) -> Inputs:
    """The input of each column. Sorting a matrix's columns by group moved some from other devices."""
    if order is None:
        return x
    if in_shards > 1:
        x = jax.lax.all_gather(x, TENSOR, axis=1, tiled=True)
    if order.ndim == 1:
        return jnp.take(x, order, axis=1, mode="clip")
    return jnp.take_along_axis(x, order, axis=1, mode="clip")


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
    rows, step = int8_rows(x, in_shards, outliers)
    y = dot(rows, weight, jnp.int32).astype(jnp.float32)
    if outliers:
        y = y[: len(x)] + y[len(x) :] / LEFT_OVER
    return y * step.reshape(-1, *[1] * (y.ndim - 1))


def int8_rows(
    x: Inputs, in_shards: int, outliers: bool
) -> tuple[Int8[Array, "_ in"], Float[Array, "tokens 1"]]:
    """Each token is scaled by its own peak, and has its own step.

    With `outliers`, a few inputs dwarf the rest, which would round to nothing. What rounding left over
    then goes through the same product as a second int8 row.
    """
    peak = jnp.abs(x).max(axis=1, keepdims=True)
    step = jnp.maximum(peak if in_shards == 1 else jax.lax.pmax(peak, TENSOR), 1e-30) / 127
    steps = x / step
    rows = jnp.round(steps)
    if outliers:
        rows = jnp.concatenate([rows, jnp.round((steps - rows) * LEFT_OVER)])
    return rows.astype(jnp.int8), step


@int8_dot.defjvp
def _through_rounding(
    in_shards: int, outliers: bool, values: tuple, tangents: tuple
) -> tuple[Product, Product]:
    """The slope of the unrounded product. That of rounding is zero, and nothing before it would learn."""
    x, weight = values
    return int8_dot(x, weight, in_shards, outliers), dot(tangents[0], weight)


def block_dot(x: Inputs, weight: Float[Array, "*out in"], scale: Float[Array, "*out groups"]) -> Product:
    return dot(x, weight.astype(jnp.float32) * _spread(scale, weight))


def uint4_dot(
    x: Inputs,
    packed: UInt8[Array, "*out pairs"],
    scale: Float[Array, "*out groups"],
    zero: UInt8[Array, "*out groups"] | None,
) -> Product:
    scale = _spread(scale.astype(jnp.float32), packed)
    middle = jnp.float32(8) if zero is None else _spread(zero.astype(jnp.float32), packed)
    return _paired_dot(x, ((packed & 15) - middle) * scale, ((packed >> 4) - middle) * scale)


def uint8_dot(
    x: Inputs,
    codes: UInt8[Array, "*out in"],
    scale: Float[Array, "*out groups"],
    zero: UInt8[Array, "*out groups"] | None,
) -> Product:
    middle = jnp.float32(128) if zero is None else _spread(zero.astype(jnp.float32), codes)
    return dot(x, (codes - middle) * _spread(scale, codes))


def mxfp4_dot(
    x: Inputs, packed: UInt8[Array, "*out pairs"], exponent: UInt8[Array, "*out groups"]
) -> Product:
    scale = _spread(power_of_two(exponent), packed)
    return _paired_dot(x, e2m1(packed & 15) * scale, e2m1(packed >> 4) * scale)


def _paired_dot(x: Inputs, even: Float[Array, "*out pairs"], odd: Float[Array, "*out pairs"]) -> Product:
    """Parting the activations is far cheaper than interleaving the weights."""
    return dot(x[:, 0::2], even) + dot(x[:, 1::2], odd)


def _spread(
    by_group: Shaped[Array, "*out groups"], like: Shaped[Array, "*out in"]
) -> Shaped[Array, "*out in"]:
    return jnp.repeat(by_group, like.shape[-1] // by_group.shape[-1], axis=-1)


def power_of_two(exponent: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exponent has float32's bias, so in float32's exponent field it is the power."""
    return jax.lax.bitcast_convert_type(exponent.astype(jnp.int32) << 23, jnp.float32)


def e2m1(nibbles: Integer[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A sign bit, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Arithmetic fuses where a table lookup would not."""
    code = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(code <= 4, code / 2, jnp.where(code == 7, 6, code - 2))
    return jnp.where(nibbles >= 8, -size, size)
