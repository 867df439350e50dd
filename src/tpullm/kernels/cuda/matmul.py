"""Chooses between cuBLAS and csrc/matmul.cu for a product, and chooses that kernel's tiles."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.kernels.cuda.cards import Card
from tpullm.kernels.cuda.launch import WARP, Launcher
from tpullm.kernels.cuda.source import Constants
from tpullm.kernels.operands import DeviceMatrix, WeightFormat
from tpullm.kernels.xla.matmul import dot

_FEW_ROWS = 16
"""With no more rows than this, a product's time is that of reading its weights."""
_MANY_ROWS = 512
"""From here on, it pays to write a matrix out for cuBLAS, on a card where that multiplies twice as fast."""
_MOST_STAGES, _MOST_SPLITS = 4, 8
_RESERVED_SHARED_BYTES = 1024
"""A card keeps this much of its shared memory for each thread block."""


class Tile(NamedTuple):
    rows: int
    warps: int
    out_fragments: int
    """A warp takes 16 outputs this many times."""
    slabs: int
    """A step reads 64 bytes of each output's weights this many times."""
    blocks_per_sm: int
    stages: int = _MOST_STAGES

    @property
    def outputs(self) -> int:
        return 16 * self.warps * self.out_fragments

    def stage_bytes(self, form: WeightFormat) -> int:
        return 64 * self.slabs * (self.outputs + self.rows * 8 * form.dtype.itemsize // _bits(form))

    def steps(self, form: WeightFormat) -> int:
        return -(-form.in_size * _bits(form) // (8 * 64 * self.slabs))


def is_for_cublas(card: Card, form: WeightFormat, rows: int) -> bool:
    """Say whether cuBLAS is the faster for these rows. A quantized matrix must then be written out first."""
    if form.stacked:
        return False
    if form.bits is None:
        return True
    has_whole_chunks = math.gcd(form.in_size, form.group_size or 0) % 8 == 0
    return rows >= _MANY_ROWS and card.has_group_products and form.dtype.itemsize == 2 and has_whole_chunks


def written_bytes(card: Card, form: WeightFormat, rows: int) -> int:
    """Count the bytes of the matrix that a product of these rows writes out, if it does."""
    is_written = form.bits is not None and is_for_cublas(card, form, rows)
    return is_written * math.prod(form.out_shape) * form.in_size * form.dtype.itemsize


def through_cublas(
    launch: Launcher, x: Float[Array, "rows in"], matrix: DeviceMatrix
) -> Float[Array, "rows *out"]:
    """Compute `x @ matrix.T` in float32, without the bias."""
    form, x = matrix.form, x.astype(matrix.form.dtype)
    if matrix.scale is None:
        return dot(x, matrix.weight)
    (values,) = launch(
        "dequantize",
        {"after": x, "weight": matrix.weight, "scale": matrix.scale, "zero": matrix.zero},
        {"values": jax.ShapeDtypeStruct((*form.out_shape, form.in_size), form.dtype)},
        _format_constants(matrix),
        grid=[math.prod(form.out_shape)],
        threads=4 * WARP,
    )
    return dot(x, values) if form.group_size else dot(x, values) * matrix.scale


def matmul(
    launch: Launcher, x: Float[Array, "rows in"], matrix: DeviceMatrix, counts: Int[Array, "experts"] | None
) -> Float[Array, "rows *out"]:
    """Compute `x @ matrix.T + bias` in float32. `counts` are the rows of each expert, in turn."""
    form, weight, scale, zero, bias, _ = matrix
    if x.shape[1:] != (form.in_size,):  # the kernel would read past the end
        raise TypeError(f"a matrix of {form.in_size} inputs cannot multiply an array of shape {x.shape}")
    rows, outputs = len(x), math.prod(form.out_shape)
    experts = 1 if counts is None else len(counts)
    # An expert often has twice its share of the rows, and reads its weights again for each tile.
    tile = _tile(launch.card, form, rows if counts is None else 2 * rows // experts)
    row_tiles = min(rows, experts + max(0, rows - experts) // tile.rows)
    out_tiles, steps = -(-outputs // tile.outputs), tile.steps(form)
    steps_per_split = -(-steps // _splits(launch.card, tile, row_tiles * out_tiles))
    splits = -(-steps // steps_per_split)

    constants = {
        **_format_constants(matrix),
        "ROWS": rows,
        "OUTPUTS": outputs,
        "EXPERTS": experts,
        "RUN": _run(form),
        "ROW_TILE": tile.rows,
        "OUT_FRAGMENTS": tile.out_fragments,
        "SLABS": tile.slabs,
        "STAGES": tile.stages,
        "STEPS_PER_SPLIT": steps_per_split,
    }
    inputs = {"x": x.astype(form.dtype), "weight": weight, "scale": scale, "zero": zero}
    inputs["bias"] = None if bias is None else bias.astype(form.dtype)
    inputs["counts"] = None if counts is None else counts.astype(jnp.int32)
    (partials,) = launch(
        "matmul",
        inputs,
        {"y": jax.ShapeDtypeStruct((splits, rows, *form.out_shape), np.float32)},
        constants,
        grid=[row_tiles, out_tiles, splits] if counts is None else [out_tiles, row_tiles, splits],
        threads=WARP * tile.warps,
        shared_bytes=tile.stages * tile.stage_bytes(form),
        blocks_per_sm=tile.blocks_per_sm,
    )
    first, *others = jnp.unstack(partials)
    return sum(others, first)  # in turn, inside whatever XLA computes next


def _format_constants(matrix: DeviceMatrix) -> Constants:
    form = matrix.form
    return {
        "T": form.dtype,
        "Code": matrix.weight.dtype,
        "Scale": np.dtype(np.float32) if matrix.scale is None else matrix.scale.dtype,
        "BITS": _bits(form),
        "INPUTS": form.in_size,
        "GROUP_SIZE": form.group_size or 0,
        "NUM_GROUPS": form.in_size // (form.group_size or form.in_size),
    }


def _bits(form: WeightFormat) -> int:
    return form.bits or 8 * form.dtype.itemsize


def _run(form: WeightFormat) -> int:
    """Count the weights in a row, of the 16 bytes that a lane takes, that are sure to share a scale."""
    return math.gcd(128 // _bits(form), form.group_size or 0)


def _splits(card: Card, tile: Tile, blocks: int) -> int:
    """A matrix with few outputs would leave most of a card idle, so its inputs are split too."""
    return min(max(1, tile.blocks_per_sm * card.num_sms // blocks), _MOST_SPLITS)


def _tile(card: Card, form: WeightFormat, typical_rows: int) -> Tile:
    """The shapes are the fastest on an H100, cut down to the card's shared memory."""
    bits, rows = _bits(form), max(8, 1 << (typical_rows - 1).bit_length())
    if form.dtype.itemsize == 4 or _run(form) * bits < 128:  # these need more registers for each weight
        tile = Tile(min(rows, 32), warps=4, out_fragments=1, slabs=1 if bits == 4 else 2, blocks_per_sm=1)
    elif rows <= _FEW_ROWS and form.bits:
        tile = Tile(rows, warps=4, out_fragments=1, slabs=2, blocks_per_sm=4)
    elif rows <= _FEW_ROWS:
        tile = Tile(rows, warps=2, out_fragments=1, slabs=4, blocks_per_sm=3)
    elif form.bits:  # the more rows, the fewer times a weight is dequantized
        slabs = 1 if bits == 4 and rows > 32 else 2
        most_rows = 64 if form.stacked else 128  # finding its expert takes a tile's last registers
        tile = Tile(min(rows, most_rows), warps=4, out_fragments=2, slabs=slabs, blocks_per_sm=2)
    else:
        # Compiled for a B200, 64 rows need more than the 168 registers that three blocks leave a thread.
        blocks_per_sm = 2 if card.capability >= 100 and rows > 32 else 3
        tile = Tile(min(rows, 64), warps=4, out_fragments=2, slabs=2, blocks_per_sm=blocks_per_sm)
    return _fitted(tile, card, form)


def _fitted(tile: Tile, card: Card, form: WeightFormat) -> Tile:
    """Give up stages, and then blocks on an SM, until the rest fit."""
    least_stages, most_stages = (2, tile.stages) if card.has_async_copies else (1, 1)
    room = (card.shared_bytes + _RESERVED_SHARED_BYTES) // tile.blocks_per_sm - _RESERVED_SHARED_BYTES
    stages = min(most_stages, room // tile.stage_bytes(form))
    if stages >= least_stages:
        return tile._replace(stages=stages)
    return _fitted(tile._replace(blocks_per_sm=tile.blocks_per_sm - 1), card, form)
