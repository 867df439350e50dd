"""Matrices with groups, as the matmul kernel reads them. No value changes, so unpacking gives the same bits.

Each output becomes a column, so that a group's scales are one row, which applies to a run of rows of the
weight. Each array becomes [devices x matrices, inputs or groups, outputs], with whole registers of outputs.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from tpullm.kernels.operands import FOUR_BITS, TENSOR, DeviceMatrix, Encoding, WeightFormat
from tpullm.kernels.pallas.layout import LANES, round_up

IN_COLUMNS: tuple[Encoding, ...] = ("block", "uint8", *FOUR_BITS)  # type: ignore[assignment]


def pack(matrix: DeviceMatrix) -> DeviceMatrix:
    def packed(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        count, width, outputs = _sizes(matrix.form, plain)
        mesh = plain.sharding.mesh
        shape = (mesh.size * count, width, round_up(outputs, LANES))
        result = jax.ShapeDtypeStruct(shape, plain.dtype, sharding=NamedSharding(mesh, PartitionSpec(TENSOR)))
        return _on_each_device(partial(_to_columns, count=count), array, result)

    return _each_array(packed, matrix)


def unpack(matrix: DeviceMatrix) -> DeviceMatrix:
    def unpacked(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        return _on_each_device(partial(_to_rows, shape=plain.sharding.shard_shape(plain.shape)), array, plain)

    return _each_array(unpacked, matrix)


def _each_array(
    convert: Callable[[Array, jax.ShapeDtypeStruct], Array], matrix: DeviceMatrix
) -> DeviceMatrix:
    if matrix.form.encoding not in IN_COLUMNS:
        return matrix
    pairs = zip((matrix.weight, matrix.scale, matrix.zero), matrix.form.types, strict=True)
    weight, scale, zero = (None if a is None or plain is None else convert(a, plain) for a, plain in pairs)
    assert weight is not None
    return matrix._replace(weight=weight, scale=scale, zero=zero)


def _sizes(form: WeightFormat, plain: jax.ShapeDtypeStruct) -> tuple[int, int, int]:
    local = plain.sharding.shard_shape(plain.shape)
    return local[0] if form.stacked else 1, local[-1], math.prod(form.out_shape)


@partial(jax.jit, static_argnames="count")
def _to_columns(rows: Shaped[Array, "*out width"], count: int) -> Shaped[Array, "count width _"]:
    columns = rows.reshape(count, -1, rows.shape[-1]).swapaxes(1, 2)
    return jnp.pad(columns, ((0, 0), (0, 0), (0, -columns.shape[2] % LANES)))


@partial(jax.jit, static_argnames="shape")
def _to_rows(columns: Shaped[Array, "count width _"], shape: tuple[int, ...]) -> Shaped[Array, "*out width"]:
    return columns[:, :, : math.prod(shape[:-1]) // len(columns)].swapaxes(1, 2).reshape(shape)


def _on_each_device(convert: Callable[[Array], Array], array: Array, result: jax.ShapeDtypeStruct) -> Array:
    if isinstance(array, jax.ShapeDtypeStruct):
        return result  # type: ignore[return-value]
    with jax.ensure_compile_time_eval():  # `engine.params` may be read inside the user's `jit`
        shards = [convert(shard.data) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(result.shape, result.sharding, shards)
