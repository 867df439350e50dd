"""The arithmetic: online softmax of one query tile over successive tiles of KV."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32, Shaped

from tpullm.kernels.pallas.layout import LANES, PoolLayout, Tile
from tpullm.kernels.pallas.work import Item, Scalar

Heads = pl.Slice | slice
Scores = Float[Array, "heads rows slots"]
Operand = Float[Array, "heads slots width"]
LOG2_E = math.log2(math.e)
_REGISTER_FILE = 64 * 8 * LANES
"""How many float32 values the vector registers hold."""
_NO_SCORE = -1e30
"""The maximum of no scores. It is finite, so a row that sees nothing of a tile adds zeros, not NaN."""


class SoftmaxState(NamedTuple):
    """A row is a token's query head. Scores are kept times log2(e), since the hardware computes 2**x."""

    queries: jax.Ref
    visible: jax.Ref
    """Each row's first and last visible position."""
    sinks: jax.Ref
    maximum: jax.Ref
    """The same in every lane."""
    total: jax.Ref
    """Summed lane by lane: the slow sum across lanes waits until the end."""
    weighted: jax.Ref


def allocate_state(layout: PoolLayout, tile: Tile, operand_dtype: np.dtype) -> SoftmaxState:
    heads, rows = layout.spec.num_kv_heads, tile.rows(layout)
    lanes = 1 if tile.slots(layout) % LANES else LANES
    statistic = pltpu.VMEM((heads, rows, lanes), jnp.float32)
    queries = pltpu.VMEM((heads, rows, layout.operand_width), operand_dtype)
    visible = pltpu.VMEM((2, rows, lanes), jnp.int32)
    weighted = pltpu.VMEM((heads, rows, len(layout.value_planes) * LANES), jnp.float32)
    return SoftmaxState._make((queries, visible, statistic, statistic, statistic, weighted))


@dataclass(frozen=True)
class OnlineSoftmax:
    layout: PoolLayout
    tile: Tile
    state: SoftmaxState
    scalars: jax.Ref
    """K's scale, V's scale, then each head's sink if the layer has them."""

    @property
    def has_sinks(self) -> bool:
        return self.scalars.shape[0] > 2

    def spread_sinks(self) -> None:
        """Give each row its head's sink, once for all items."""
        group = self.layout.spec.group
        member = self._row_numbers() % group

        @pl.loop(0, self.layout.spec.num_kv_heads)
        def _(head: Scalar) -> None:
            sinks = jnp.zeros(member.shape, jnp.float32)
            for i in range(group):
                sinks = jnp.where(member == i, self.scalars[2 + head * group + i], sinks)
            self.state.sinks[head] = sinks * LOG2_E

    def begin(self, item: Item, planes: jax.Ref, buffer: Scalar) -> None:
        state, spec = self.state, self.layout.spec
        offset = lax.div(self._row_numbers(), spec.group)
        position, edge = item.position + offset, spec.first_visible(item.text_position + offset) - item.gap
        state.visible[0] = jnp.maximum(edge, item.first_visible)
        state.visible[1] = jnp.maximum(position, item.stored - 1) if spec.bidirectional else position
        for plane in range(planes.shape[2]):
            queries = planes[buffer, :, plane].astype(state.queries.dtype)
            state.queries[:, :, pl.ds(plane * LANES, LANES)] = queries
        # A sink is a score that has been seen already, with weight 1 and no value.
        shape = state.total.shape
        state.maximum[...] = state.sinks[...] if self.has_sinks else jnp.full(shape, _NO_SCORE, jnp.float32)
        state.total[...] = jnp.full(shape, self.has_sinks / shape[-1], jnp.float32)
        state.weighted[...] = jnp.zeros(state.weighted.shape, jnp.float32)

    def absorb(self, kv: jax.Ref, buffer: Scalar, start: Scalar, floor: Scalar) -> None:
        """Attend to the tile in `kv[buffer]`, which begins at position `start`. No row sees below `floor`."""
        step, heads = self.tile.heads, self.layout.spec.num_kv_heads
        if step == heads:
            self._absorb_heads(0, kv, buffer, start, floor)
        else:
            pl.loop(0, heads // step)(lambda i: self._absorb_heads(i * step, kv, buffer, start, floor))

    def finish(self, planes: jax.Ref) -> None:
        state = self.state
        factor = self.scalars[1] / state.total[...].sum(axis=-1, keepdims=True)
        for plane in range(planes.shape[1]):
            planes[:, plane] = state.weighted[:, :, pl.ds(plane * LANES, LANES)] * factor

    def _absorb_heads(
        self, first: Scalar | int, kv: jax.Ref, buffer: Scalar, start: Scalar, floor: Scalar
    ) -> None:
        """Heads with many scores go one by one, staggered: the MXU scores one while the last is weighed."""
        tile, layout = self.tile, self.layout
        together = 1 if tile.rows(layout) * tile.slots(layout) > _REGISTER_FILE else tile.heads
        batches = [pl.ds(first + i, together) for i in range(0, tile.heads, together)]

        def score(heads: Heads) -> Scores:
            keys = self._operand(kv, buffer, heads, layout.key_planes)
            scores = self._scaled(_matmul("hrd,hsd->hrs", self.state.queries[heads], keys))
            return jnp.where(self._visible(start, floor, tile.slots(layout)), scores, -jnp.inf)

        upcoming = score(batches[0])
        for i, heads in enumerate(batches, start=1):
            scores = upcoming
            if i < len(batches):
                upcoming = score(batches[i])
            self._weigh(heads, scores, self._operand(kv, buffer, heads, layout.value_planes))

    def _weigh(self, heads: Heads, scores: Scores, values: Operand) -> None:
        state = self.state
        before = state.maximum[heads]
        maximum = jnp.maximum(before, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp2(scores - _across(maximum, scores.shape[-1]))
        decay = jnp.exp2(before - maximum)
        state.maximum[heads] = maximum
        state.total[heads] = decay * state.total[heads] + _folded(weights, before.shape[-1])
        update = _matmul("hrs,hsd->hrd", weights.astype(values.dtype), values)
        state.weighted[heads] = _across(decay, values.shape[-1]) * state.weighted[heads] + update

    def _operand(self, kv: jax.Ref, buffer: Scalar, heads: Heads, planes: range) -> Operand:
        bits = jnp.concatenate([kv[buffer, heads, plane] for plane in planes], axis=-1)
        return lax.bitcast_convert_type(bits, self.layout.paging.dtype).astype(self.state.queries.dtype)

    def _scaled(self, scores: Scores) -> Scores:
        spec = self.layout.spec
        if spec.soft_cap is None:
            return scores * (self.scalars[0] * (spec.scale * LOG2_E))
        return jnp.tanh(scores * (self.scalars[0] * (spec.scale / spec.soft_cap))) * (spec.soft_cap * LOG2_E)

    def _visible(self, start: Scalar, floor: Scalar, slots: int) -> Shaped[Array, "rows slots"]:
        spec, bounds = self.layout.spec, self.state.visible
        position = start + lax.broadcasted_iota(jnp.int32, (bounds.shape[1], slots), 1)
        last = _across(bounds[1], slots)
        if spec.window is None and spec.chunk is None:
            # The rows have one floor, so the slots below it are put out of reach once for all of them.
            return jnp.where(position < floor, jnp.iinfo(jnp.int32).max, position) <= last
        return (position <= last) & (position >= _across(bounds[0], slots))

    def _row_numbers(self) -> Int32[Array, "rows lanes"]:
        return lax.broadcasted_iota(jnp.int32, self.state.visible.shape[1:], 0)


def _matmul(subscripts: str, a: Float[Array, "h _ _"], b: Float[Array, "h _ _"]) -> Float[Array, "h _ _"]:
    # By default the MXU rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def _across(x: Shaped[Array, "*rows lanes"], width: int) -> Shaped[Array, "*rows _"]:
    """Spread a statistic of each row over `width` columns. Repeating whole registers costs nothing."""
    return x if x.shape[-1] == 1 else jnp.concatenate([x] * (width // LANES), axis=-1)


def _folded(x: Float[Array, "*rows width"], lanes: int) -> Float[Array, "*rows lanes"]:
    if lanes == 1:
        return x.sum(axis=-1, keepdims=True)
    first, *rest = (x[..., i : i + LANES] for i in range(0, x.shape[-1], LANES))
    return sum(rest, first)
