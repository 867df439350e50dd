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

from tpullm.kernels.operands import TENSOR, DeviceMatrix
from tpullm.kernels.pallas.layout import LANES, round_up


def pack(matrix: DeviceMatrix) -> DeviceMatrix:
    def packed(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        mesh, local = plain.sharding.mesh, plain.sharding.shard_shape(plain.shape)
        count = local[0] if matrix.form.stacked else 1
        shape = (mesh.size * count, local[-1], round_up(math.prod(matrix.form.out_shape), LANES))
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
    if not matrix.form.group_size:
        return matrix
    return matrix.map_groups(convert)._replace(weight=convert(matrix.weight, matrix.form.weight_type))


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
