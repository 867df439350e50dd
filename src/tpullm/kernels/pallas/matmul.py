"""Rows times a matrix, or times each row's own expert. Weights are dequantized in VMEM, never in HBM.

A tile has all the inputs of some outputs. So no sum crosses tiles, and an expert's weights are copied once
however many tiles its rows reach into.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata
from jaxtyping import Array, Float32, Int32, Shaped

from tpullm.kernels.operands import WeightFormat
from tpullm.kernels.pallas.layout import LANES, round_up
from tpullm.kernels.pallas.tiles import MIB, vmem_budget
from tpullm.kernels.xla.matmul import LEFT_OVER, dequantize, power_of_two

Parts = Shaped[Array, "parts rows in"]
"""For 4-bit weights, the even and the odd inputs. For int8, the rounded inputs and perhaps what was left."""
Result = Float32[Array, "rows out"]

WEIGHT_TILE_BYTES = 2 * MIB
_ROW_TILE_BYTES = 8 * MIB
_MOST_OUTPUTS = 2048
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


def row_tile(rows: int, row_bytes: int, *, experts: bool) -> int:
    """Rows are padded to a multiple of this. An expert has few, and works on the whole of their tiles."""
    if experts:
        return 32 if rows <= 256 else 128
    most = max(n for n in (32, 64, 128, 256, 512) if n == 32 or n * row_bytes <= _ROW_TILE_BYTES)
    return min(round_up(rows, 32), most)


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
        with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
            tiling = (height, x.shape[2], width)
            return gmm(
                x[0], weights.weight, counts, tiling=tiling, transpose_rhs=True, interpret=target.interpret
            )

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
