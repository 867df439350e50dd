"""The bytes that each kernel copies between HBM and the chip. Tests hold these to the interpreter's copies.

The products' formulas take the types of a launch's arrays, in order, and that of its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from tpullm.batch.inputs import Ragged
from tpullm.kernels.contract import AttentionSpec, Paging
from tpullm.kernels.pallas import matmul
from tpullm.kernels.pallas.attention import PallasAttention
from tpullm.kernels.pallas.layout import LANES, PoolLayout
from tpullm.kernels.pallas.work import Item

Types = Sequence[ShapeDtypeStruct]


class Load(NamedTuple):
    """What shapes do not say of a device's work."""

    experts: float = 0
    """Those of a layer that have rows."""
    expert_rows: float = 0
    adapters: int = 0
    """Each is taken to have rows in every tile."""


def size_of(*arrays: ShapeDtypeStruct) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def dense_product(operands: Types, result: ShapeDtypeStruct, load: Load) -> float:
    (x, *weights), (rows, outputs) = operands, result.shape
    row_tiles = rows // matmul.row_tile(rows, matmul.bytes_in_row(x), experts=False)
    stays = matmul.output_tile(outputs, weights[0]) == outputs  # a tile that stays is not copied again
    return size_of(x, result) + size_of(*weights) * (1 if stays else row_tiles)


def expert_product(operands: Types, result: ShapeDtypeStruct, load: Load) -> float:
    (x, *weights, counts), (rows, outputs) = operands, result.shape
    height = matmul.row_tile(rows, matmul.bytes_in_row(x), experts=True)
    tiles = math.ceil(load.expert_rows / height)
    sweeps = 1 if tiles == 1 else math.ceil(outputs / matmul.output_tile(outputs, weights[0]))
    of_rows = (sweeps * size_of(x) + size_of(result)) * tiles * height / rows
    return of_rows + size_of(*weights) * load.experts / counts.shape[0]


def adapter_product(operands: Types, result: ShapeDtypeStruct, load: Load) -> float:
    (x, down, up, slots), (rows, outputs) = operands, result.shape
    if not load.adapters:
        return 0
    tiles, sweeps = rows // matmul.adapter_row_tile(rows), math.ceil(outputs / matmul.MOST_ADAPTER_OUTPUTS)
    visits = tiles * load.adapters
    factors = (size_of(down) * sweeps + size_of(up)) * visits if load.adapters > 1 else size_of(down, up)
    return size_of(x, slots) * (sweeps if tiles > 1 else 1) + factors / down.shape[0] + size_of(result)


PRODUCTS: dict[str, Callable[[Types, ShapeDtypeStruct, Load], float]] = {
    formula.__name__: formula for formula in (dense_product, expert_product, adapter_product)
}
"""By the name of the jitted function that launches each."""


def attention(
    backend: PallasAttention, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
) -> int:
    layout, tiles = PoolLayout(spec, paging), backend.tiles_for(spec, paging)
    *lists, tables = backend.prepare(ragged, num_tokens, spec, paging)
    strip, heads = layout.strip, spec.num_kv_heads
    strip_bytes = heads * strip * layout.slot_width * layout.bits.itemsize
    planes = len(layout.key_planes) + len(layout.value_planes)
    token_bytes = 4 * heads * (spec.group * planes * LANES + layout.slot_width)
    total = sum(flat.nbytes for flat in lists) + 8  # with the two scales, in SMEM
    for flat, queries in zip(lists, (None, min(tiles.prefill.queries, num_tokens)), strict=True):
        items = Item(*flat[1:].reshape(-1, len(Item._fields))[: flat[0]].T.astype(np.int64))
        read = -(-items.stored // strip) - items.first_visible // strip
        written = -(-items.end // strip) - items.stored // strip
        tokens = items.num_tokens if queries is None else queries
        total += int(((read + written) * strip_bytes + tokens * token_bytes + tables[0].nbytes).sum())
    return total
