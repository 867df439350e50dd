"""Activations times a matrix in each format. A weight is dequantized only for the length of its matmul."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Float32, Int, Int8, Integer, Shaped, UInt8

from tpullm.kernels.operands import ACTIVATIONS, KEPT, TENSOR, DeviceMatrix, WeightFormat
from tpullm.kernels.xla.products import product

Inputs = Float[Array, "tokens in"]
Product = Float[Array, "tokens *out"]
LEFT_OVER = 254
"""One step of a token's first int8 row is this many steps of its second."""
_by_rows = partial(jax.lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ())))


def matmul(x: Inputs, matrix: DeviceMatrix, rounds_activations: bool) -> Product:
    """Compute `x @ matrix.T`, without the bias."""
    form, narrow = matrix.form, x.astype(matrix.form.dtype)
    if matrix.scale is None:
        return dot(narrow, matrix.weight)
    if form.bits == 4:  # parting the activations is far cheaper than interleaving the weights
        even, odd = _dequantize_parts(matrix)
        return dot(narrow[:, 0::2], even) + dot(narrow[:, 1::2], odd)
    if form.group_size:
        return dot(narrow, _dequantize_parts(matrix)[0])
    if form.int8_activations and rounds_activations:
        return int8_dot(x, matrix.weight, form.in_shards, form.outliers, form.dtype) * matrix.scale
    return dot(narrow, matrix.weight) * matrix.scale


def epilogue(
    y: Product, bias: Array | None, gated: bool, activation: str | None, residual: Array | None
) -> Float[Array, "tokens *result"]:
    """Add the bias, apply the activation, which in a gated matrix gates the values, and add the residual."""
    if bias is not None:
        y += bias
    if activation is None:
        return checkpoint_name(y if residual is None else residual + y, KEPT)
    y = checkpoint_name(y, KEPT)
    y = ACTIVATIONS[activation](y[:, 0]) * y[:, 1] if gated else ACTIVATIONS[activation](y)
    return y if residual is None else residual + y


def dequantize_matrix(matrix: DeviceMatrix) -> Float[Array, "*out in"]:
    """Return a matrix's values, for a product of another shape than `matmul`'s."""
    weight = matrix.weight
    if matrix.scale is not None:
        weight = jnp.stack(_dequantize_parts(matrix), axis=-1).reshape(*weight.shape[:-1], -1)
    return weight if matrix.order is None else weight[..., jnp.argsort(matrix.order)]


def dequantize(
    form: WeightFormat, codes: Array, scale: Float32[Array, "..."], zero: Float32[Array, "..."] | None
) -> list[Float32[Array, "..."]]:
    """Return the values, or for 4 bits the even and the odd inputs' values. Each code comes with a scale."""
    if form.weight_type.dtype != jnp.uint8:
        return [codes.astype(jnp.float32) * scale]
    parts = [codes & 15, codes >> 4] if form.bits == 4 else [codes]
    if form.is_mxfp4:
        return [_e2m1(part) * scale for part in parts]
    middle = 8 if form.bits == 4 else 128
    return [(part.astype(jnp.float32) - (middle if zero is None else zero)) * scale for part in parts]


def _dequantize_parts(matrix: DeviceMatrix) -> list[Float32[Array, "..."]]:
    form, codes, scale, zero = matrix.form, matrix.weight, matrix.scale, matrix.zero
    assert scale is not None

    def spread(by_group: Array) -> Float32[Array, "..."]:
        by_group = by_group.astype(jnp.float32).reshape(*codes.shape[:-1], -1)
        return jnp.repeat(by_group, codes.shape[-1] // by_group.shape[-1], axis=-1)

    scale = spread(power_of_two(scale) if form.is_mxfp4 else scale)
    return dequantize(form, codes, scale, None if zero is None else spread(zero))


def reorder_inputs(x: Inputs, order: Int[Array, "*tokens in"] | None, in_shards: int) -> Inputs:
    """Gather each column's input. Sorting a matrix's columns by group moved some from other devices."""
    if order is None:
        return x
    if in_shards > 1:
        x = jax.lax.all_gather(x, TENSOR, axis=1, tiled=True)
    if order.ndim == 1:
        return jnp.take(x, order, axis=1, mode="clip")
    return jnp.take_along_axis(x, order, axis=1, mode="clip")


def dot(x: Shaped[Array, "tokens in"], weight: Shaped[Array, "*out in"]) -> Shaped[Array, "tokens *out"]:
    """Multiply in the dtype of `x`. Sums are float32, or int32 for int8."""
    # Mixed types would take XLA's CPU compiler off its fast path.
    # It would also transpose a weight of more than two axes on every call.
    matrix = weight.astype(x.dtype).reshape(-1, weight.shape[-1])
    if x.dtype == jnp.int8:
        y = _by_rows(x, matrix, preferred_element_type=jnp.int32)
    else:
        y = product(_by_rows, x, matrix)
    return y.reshape(len(x), *weight.shape[:-1])


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def int8_dot(
    x: Inputs, weight: Int8[Array, "*out in"], in_shards: int, outliers: bool, dtype: np.dtype
) -> Product:
    """`dtype` is the model's, in which derivatives are multiplied."""
    rows, step = quantize_activations(x, in_shards, outliers)
    y = dot(rows, weight).astype(jnp.float32)
    if outliers:
        y = y[: len(x)] + y[len(x) :] / LEFT_OVER
    return y * step.reshape(-1, *[1] * (y.ndim - 1))


@int8_dot.defjvp
def _int8_dot_jvp(
    in_shards: int, outliers: bool, dtype: np.dtype, values: tuple, tangents: tuple
) -> tuple[Product, Product]:
    """Take the slope of the unrounded product. That of rounding is zero, so nothing before it would learn."""
    x, weight = values
    _, slope = jax.jvp(lambda x: dot(x.astype(dtype), weight), (x,), tangents[:1])
    return int8_dot(x, weight, in_shards, outliers, dtype), slope


def quantize_activations(
    x: Inputs, in_shards: int, outliers: bool
) -> tuple[Int8[Array, "_ in"], Float[Array, "tokens 1"]]:
    """Round each token to int8, scaled by its own peak. Return the rows, and each token's step.

    With `outliers`, a few inputs dwarf the rest, which would round to nothing. What rounding left over
    then goes through the same matmul as a second int8 row.
    """
    peak = jnp.abs(x).max(axis=1, keepdims=True)
    step = jnp.maximum(peak if in_shards == 1 else jax.lax.pmax(peak, TENSOR), 1e-30) / 127
    steps = x / step
    rows = jnp.round(steps)
    if outliers:
        rows = jnp.concatenate([rows, jnp.round((steps - rows) * LEFT_OVER)])
    return rows.astype(jnp.int8), step


def power_of_two(exponent: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Decode an MXFP4 scale. It has float32's bias, so in float32's exponent field it is the power."""
    return jax.lax.bitcast_convert_type(exponent.astype(jnp.int32) << 23, jnp.float32)


def _e2m1(nibbles: Integer[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Decode a sign bit, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Arithmetic fuses where a lookup would not."""
    code = (nibbles & 7).astype(jnp.float32)
    size = jnp.where(code <= 4, code / 2, jnp.where(code == 7, 6, code - 2))
    return jnp.where(nibbles >= 8, -size, size)
