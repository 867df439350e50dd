"""Chooses the tiles of csrc/matmul.cu, which multiplies by a quantized matrix or by a stack of experts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.kernels.cuda.cards import Card
from tpullm.kernels.cuda.launch import WARP, Launcher
from tpullm.kernels.operands import DeviceMatrix, WeightFormat

_WARPS = 4
_MOST_ROWS = 64
_MOST_STAGES = 4
_BLOCKS_PER_SM = 2
_WEIGHT_BYTES_PER_PARTIAL_BYTE = 8
"""Splitting the inputs may add an eighth to the bytes that a product moves."""


class Tile(NamedTuple):
    rows: int
    out_fragments: int
    """A warp takes 16 outputs this many times."""
    slabs: int
    """A step reads 64 bytes of each output's weights this many times."""
    stages: int
    shared_bytes: int

    @property
    def outputs(self) -> int:
        return 16 * _WARPS * self.out_fragments


def matmul(
    launch: Launcher, x: Float[Array, "rows in"], matrix: DeviceMatrix, counts: Int[Array, "experts"] | None
) -> Float[Array, "rows *out"]:
    """Compute `x @ matrix.T + bias` in float32. `counts` are the rows of each expert, in turn."""
    form, weight, scale, zero, bias, _ = matrix
    if x.shape[1:] != (form.in_size,):  # the kernel would read past the end
        raise TypeError(f"a matrix of {form.in_size} inputs cannot multiply an array of shape {x.shape}")
    rows, outputs, bits = len(x), math.prod(form.out_shape), _bits(form)
    experts = 1 if counts is None else len(counts)
    # An expert often has twice its share of the rows, and reads its weights again for each tile.
    tile = _tile(launch.card, form, rows if counts is None else max(16, 2 * rows // experts))
    row_tiles = min(rows, experts + max(0, rows - experts) // tile.rows)
    out_tiles, row_bytes = -(-outputs // tile.outputs), form.in_size * bits // 8

    # A matrix with few outputs would leave most of a card idle, so its inputs are split too.
    wanted = -(-_BLOCKS_PER_SM * launch.card.num_sms // (row_tiles * out_tiles))
    affordable = experts * row_bytes // (_WEIGHT_BYTES_PER_PARTIAL_BYTE * 2 * 4 * rows)
    steps = -(-row_bytes // (64 * tile.slabs))
    steps_per_split = -(-steps // max(1, min(wanted, affordable)))
    splits = -(-steps // steps_per_split)

    constants = {
        "T": form.dtype,
        "Code": weight.dtype,
        "Scale": np.dtype(np.float32) if scale is None else scale.dtype,
        "BITS": bits,
        "ROWS": rows,
        "INPUTS": form.in_size,
        "OUTPUTS": outputs,
        "EXPERTS": experts,
        "GROUP_SIZE": form.group_size or 0,
        "NUM_GROUPS": form.in_size // (form.group_size or form.in_size),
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
        grid=[row_tiles, out_tiles, splits],
        threads=WARP * _WARPS,
        shared_bytes=tile.shared_bytes,
    )
    first, *others = jnp.unstack(partials)
    return sum(others, first)  # in turn, inside whatever XLA computes next


def _bits(form: WeightFormat) -> int:
    return form.bits or 8 * form.dtype.itemsize


def _run(form: WeightFormat) -> int:
    """Count the weights in a row, of the 16 bytes that a lane takes, that are sure to share a scale."""
    return math.gcd(128 // _bits(form), form.group_size or 0)


def _tile(card: Card, form: WeightFormat, typical_rows: int) -> Tile:
    bits, is_wide = _bits(form), form.dtype.itemsize == 4
    rows = min(max(8, 1 << (typical_rows - 1).bit_length()), _MOST_ROWS // 2 if is_wide else _MOST_ROWS)
    # Two fragments read each input half as often, but halve the thread blocks and need more registers.
    has_many_blocks = form.stacked or rows > 16 or math.prod(form.out_shape) >= 256 * card.num_sms
    out_fragments = 2 if has_many_blocks and _run(form) * bits == 128 and not is_wide else 1
    slabs = 1 if bits == 4 else 2
    weight_pitch, x_pitch = 64 * slabs | 64, 64 * slabs * 8 * form.dtype.itemsize // bits | 64
    stage_bytes = 16 * _WARPS * out_fragments * weight_pitch + rows * x_pitch
    stages = 1
    if card.has_async_copies:
        stages = max(2, min(_MOST_STAGES, card.shared_bytes // _BLOCKS_PER_SM // stage_bytes))
    return Tile(rows, out_fragments, slabs, stages, stages * stage_bytes)
