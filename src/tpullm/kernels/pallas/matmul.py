"""Rows times a matrix, or each row's expert or adapter. Weights are dequantized in VMEM, never in HBM.

A tile has all the inputs of some outputs. So no sum crosses tiles, and an expert's weights are copied once
however many tiles its rows reach into.

A matrix with groups is packed with each output as a column, so that a group's scales are one row, which
applies to a run of rows of the weight. Each array becomes [devices x matrices, inputs or groups, outputs],
with whole registers of outputs. No value changes, so unpacking gives back the same bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float32, Int32, Shaped

from tpullm.batch.inputs import round_up
from tpullm.kernels.operands import TENSOR, DeviceMatrix, WeightFormat, convert_shards
from tpullm.kernels.pallas.layout import LANES, MIB, vmem_budget
from tpullm.kernels.xla.matmul import LEFT_OVER, dequantize, power_of_two

Parts = Shaped[Array, "parts rows in"]
"""For 4-bit weights, the even and the odd inputs. For int8, the rounded inputs and perhaps what was left."""
Result = Float32[Array, "rows out"]

WEIGHT_TILE_BYTES = 2 * MIB
_ROW_TILE_BYTES = 8 * MIB
_MOST_OUTPUTS = 2048
MOST_ADAPTER_OUTPUTS = 8192
_WITH_INT8 = ("TPU v5 lite", "TPU v5e", "TPU v5", "TPU v5p", "TPU v6 lite", "TPU v6e")
_WITH_FP8 = ("TPU7x",)


@dataclass(frozen=True)
class Target:
    """What a kernel is built for."""

    device_kind: str | None
    """None is for no chip in particular, and can only be interpreted."""
    interpret: bool | pltpu.InterpretParams

    def multiplies(self, x: Array | jax.Ref, weight: Array) -> bool:
        """Say whether the MXU takes these as they are. Its int4 is of no use, as activations are wider."""
        if x.dtype == jnp.int8:
            return self.device_kind in (None, *_WITH_INT8)
        return self.device_kind in _WITH_FP8 and (x.dtype, weight.dtype) == (jnp.bfloat16, jnp.float8_e4m3fn)

    def compiler_params(self, *semantics: str) -> pltpu.CompilerParams:
        limit = vmem_budget(self.device_kind) if self.device_kind else None
        return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=limit)  # type: ignore[arg-type]


class Weights(NamedTuple):
    """Each has a first axis of matrices. All have a last axis of outputs, but a weight without groups."""

    weight: Array
    scale: Array | None = None
    zero: Array | None = None
    bias: Array | None = None


def pack_columns(matrix: DeviceMatrix) -> DeviceMatrix:
    def packed(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        mesh, local = plain.sharding.mesh, plain.sharding.shard_shape(plain.shape)
        count = local[0] if matrix.form.stacked else 1
        shape = (mesh.size * count, local[-1], round_up(math.prod(matrix.form.out_shape), LANES))
        result = jax.ShapeDtypeStruct(shape, plain.dtype, sharding=NamedSharding(mesh, PartitionSpec(TENSOR)))
        return convert_shards(partial(_to_columns, count=count), array, result)

    return _converted(matrix, packed)


def unpack_columns(matrix: DeviceMatrix) -> DeviceMatrix:
    def unpacked(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        return convert_shards(partial(_to_rows, shape=plain.sharding.shard_shape(plain.shape)), array, plain)

    return _converted(matrix, unpacked)


def as_rows(matrix: DeviceMatrix) -> DeviceMatrix:
    """Unpack one device's slice of a matrix, or of a single expert's, under `jit`."""

    def unpacked(array: Array, plain: jax.ShapeDtypeStruct) -> Array:
        shape = plain.sharding.shard_shape(plain.shape)
        return _to_rows(array, shape) if array.ndim == 3 else _to_rows(array[None], shape[1:])

    return _converted(matrix, unpacked)


def _converted(matrix: DeviceMatrix, convert: Callable[[Array, jax.ShapeDtypeStruct], Array]) -> DeviceMatrix:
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


def row_tile(rows: int, row_bytes: int, *, experts: bool) -> int:
    """Rows are padded to a multiple of this. An expert has few, and works on the whole of their tiles."""
    if experts:
        return 32 if rows <= 256 else 128
    most = max(n for n in (32, 64, 128, 256, 512) if n == 32 or n * row_bytes <= _ROW_TILE_BYTES)
    return min(round_up(rows, 32), most)


def adapter_row_tile(rows: int) -> int:
    return min(round_up(rows, 8), 64)


def output_tile(outputs: int, weight: Array | jax.ShapeDtypeStruct) -> int:
    """The tiles are about equal, and the last may be short."""
    output_bytes = weight.size * weight.dtype.itemsize // (weight.shape[0] * outputs)
    most = min(max(WEIGHT_TILE_BYTES // output_bytes // LANES, 1) * LANES, _MOST_OUTPUTS)
    return outputs if outputs <= most else round_up(pl.cdiv(outputs, pl.cdiv(outputs, most)), LANES)


def bytes_in_row(x: Parts | jax.ShapeDtypeStruct) -> int:
    return x.shape[0] * x.shape[2] * x.dtype.itemsize


@partial(jax.jit, static_argnames=("form", "target"))
def dense_product(x: Parts, weights: Weights, *, form: WeightFormat, target: Target) -> Result:
    rows, outputs = x.shape[1], _num_outputs(weights, form)
    height, width = row_tile(rows, bytes_in_row(x), experts=False), output_tile(outputs, weights.weight)

    def kernel(x: jax.Ref, weights: Weights, out: jax.Ref) -> None:
        out[...] = _product(x, weights, form, target)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, outputs), jnp.float32),
        grid=(rows // height, pl.cdiv(outputs, width)),
        in_specs=[
            pl.BlockSpec((len(x), height, x.shape[2]), lambda i, j: (0, i, 0)),
            _weight_specs(weights, form, width, lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((height, width), lambda i, j: (i, j)),
        compiler_params=target.compiler_params("parallel", "parallel"),
        interpret=target.interpret,
        name="quantized_matmul",
    )(x, weights)


@partial(jax.jit, static_argnames=("form", "target"))
def expert_product(
    x: Parts, weights: Weights, counts: Int32[Array, "experts"], *, form: WeightFormat, target: Target
) -> Result:
    """Rows are sorted by expert, and those left over become anything. An expert without rows is not read."""
    rows, outputs = x.shape[1], _num_outputs(weights, form)
    height, width = row_tile(rows, bytes_in_row(x), experts=True), output_tile(outputs, weights.weight)
    if form.bits is None:
        multiply = partial(gmm, tiling=(height, x.shape[2], width), transpose_rhs=True)
        with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
            return multiply(x[0], weights.weight, counts, interpret=target.interpret)

    # A visit is one expert's work on one tile of rows.
    visits, num_visits = make_group_metadata(
        group_sizes=counts,
        m=rows,
        tm=height,
        start_group=jnp.int32(0),
        num_nonzero_groups=len(counts),
        visit_empty_groups=False,
    )

    def kernel(
        starts: jax.Ref, experts: jax.Ref, tiles: jax.Ref, x: jax.Ref, weights: Weights, out: jax.Ref
    ) -> None:
        visit = pl.program_id(1)
        expert = experts[visit]
        row = tiles[visit] * height + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
        in_expert = (row >= starts[expert]) & (row < starts[expert + 1])
        out[...] = jnp.where(in_expert, _product(x, weights, form, target), out[...])

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(pl.cdiv(outputs, width), num_visits),
            in_specs=[
                pl.BlockSpec((len(x), height, x.shape[2]), lambda j, v, _, experts, tiles: (0, tiles[v], 0)),
                _weight_specs(weights, form, width, lambda j, v, _, experts, tiles: (experts[v], j)),
            ],
            out_specs=pl.BlockSpec((height, width), lambda j, v, _, experts, tiles: (tiles[v], j)),
        ),
        compiler_params=target.compiler_params("parallel", "arbitrary"),
        interpret=target.interpret,
        name="quantized_experts",
    )(*visits, x, weights)


@partial(jax.jit, static_argnames="target")
def adapter_product(
    x: Float32[Array, "rows in"],
    down: Float32[Array, "slots rank in"],
    up: Float32[Array, "slots rank out"],
    slots: Int32[Array, "rows 1"],
    *,
    target: Target,
) -> Float32[Array, "rows out"]:
    """The rows are whole tiles, each of which reads only its rows' slots. Slot -1 gives anything."""
    (count, rank, outputs), height = up.shape, adapter_row_tile(len(x))
    width = min(outputs, MOST_ADAPTER_OUTPUTS)
    # A visit is one slot's work on one tile of rows. Those that are needed come first, in order.
    needed = (slots.reshape(-1, height, 1) == jnp.arange(count)).any(axis=1).ravel()
    tiles, visited = jnp.divmod(jnp.argsort(~needed, stable=True)[: len(x)].astype(jnp.int32), count)

    def of_rows(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, size), lambda j, v, tiles, visited: (tiles[v], 0))

    return pl.pallas_call(
        _adapter_kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(outputs, width), needed.sum(dtype=jnp.int32)),
            in_specs=[
                of_rows(x.shape[1]),
                pl.BlockSpec((None, rank, x.shape[1]), lambda j, v, tiles, visited: (visited[v], 0, 0)),
                pl.BlockSpec((None, rank, width), lambda j, v, tiles, visited: (visited[v], 0, j)),
                of_rows(1),
            ],
            out_specs=pl.BlockSpec((height, width), lambda j, v, tiles, visited: (tiles[v], j)),
        ),
        compiler_params=target.compiler_params("parallel", "arbitrary"),
        interpret=target.interpret,
        name="low_rank",
    )(tiles, visited, x, down, up, slots)


def _adapter_kernel(
    _: jax.Ref, visited: jax.Ref, x: jax.Ref, down: jax.Ref, up: jax.Ref, slots: jax.Ref, out: jax.Ref
) -> None:
    dot = partial(jax.lax.dot_general, precision=jax.lax.Precision.HIGHEST)
    low = dot(x[...], down[...], (((1,), (1,)), ((), ())))
    in_slot = jnp.broadcast_to(slots[...], out.shape) == visited[pl.program_id(1)]
    out[...] = jnp.where(in_slot, dot(low, up[...], (((1,), (0,)), ((), ()))), out[...])


def _num_outputs(weights: Weights, form: WeightFormat) -> int:
    return weights.weight.shape[2 if form.group_size else 1]


def _weight_specs(weights: Weights, form: WeightFormat, width: int, place: Callable) -> Weights:
    """`place` gives the matrix, and the tile of its outputs, for a point of the grid."""

    def in_columns(*point: object) -> tuple:
        matrix, tile = place(*point)
        return matrix, 0, tile

    specs = jax.tree.map(lambda array: pl.BlockSpec((None, array.shape[1], width), in_columns), weights)
    if form.group_size:
        return specs
    in_rows = pl.BlockSpec((None, width, weights.weight.shape[2]), lambda *point: (*place(*point), 0))
    return specs._replace(weight=in_rows)


def _product(x: jax.Ref, tile: Weights, form: WeightFormat, target: Target) -> Result:
    """Multiply one tile of rows by one tile of weights."""
    assert tile.scale is not None
    if not form.group_size:
        y = _dot(x[0], tile.weight[...], target, along=1)
        if x.shape[0] > 1:
            y += _dot(x[1], tile.weight[...], target, along=1) / LEFT_OVER
        y *= tile.scale[...]
    elif target.multiplies(x, tile.weight) and (size := x.shape[2] // tile.scale.shape[0]) % LANES == 0:
        # The weights stay fp8, so each group's product is scaled and not its weights.
        products = (
            _dot(x[0, :, start : start + size], tile.weight[start : start + size], target)
            * tile.scale[pl.ds(group, 1)]
            for group, start in enumerate(range(0, x.shape[2], size))
        )
        y = reduce(jnp.add, products)
    else:
        y = reduce(jnp.add, (_dot(x[i], values, target) for i, values in enumerate(_dequantize(tile, form))))
    return y if tile.bias is None else y + _floats(tile.bias[...])


def _dequantize(tile: Weights, form: WeightFormat) -> list[Float32[Array, "in out"]]:
    """Return the values that each part of the inputs is multiplied by."""
    assert tile.scale is not None
    codes, scale = tile.weight[...], tile.scale[...]

    def spread(by_group: Float32[Array, "groups out"]) -> Float32[Array, "in out"]:
        groups, width = by_group.shape
        by_input = jnp.broadcast_to(by_group[:, None], (groups, len(codes) // groups, width))
        return by_input.reshape(codes.shape)

    scale = spread(power_of_two(scale) if form.is_mxfp4 else _floats(scale))
    zero = None if tile.zero is None else spread(_floats(tile.zero[...]))
    return dequantize(form, codes.astype(jnp.int32) if codes.dtype == jnp.uint8 else codes, scale, zero)


def _dot(x: Shaped[Array, "rows in"], weight: Array, target: Target, along: int = 0) -> Result:
    """`along` is the weight's axis of inputs."""
    if not target.multiplies(x, weight):
        x = _floats(x).astype(jnp.bfloat16) if x.dtype == jnp.int8 else x  # which holds each int8 exactly
        weight = _floats(weight).astype(x.dtype)
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    sums = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    return _floats(jax.lax.dot_general(x, weight, (((1,), (along,)), ((), ())), precision, sums))


def _floats(x: Array) -> Array:
    """Every chip converts through 32 bits."""
    return (x.astype(jnp.int32) if jnp.issubdtype(x.dtype, jnp.integer) else x).astype(jnp.float32)
