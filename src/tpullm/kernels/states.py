"""The kinds of recurrent layer: what each keeps between steps, and what it hands to `Backend.recur`.

Every array has an axis of heads, along which it is split between devices.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int, Int32

from tpullm.batch.inputs import Ragged, padded

Projected = Float32[Array, "tokens _ projected"]
"""A layer's input projection. Its spec says what lies where."""
Rates = Float32[Array, "tokens heads 1+decays group"]
"""How strongly the delta rule writes a token and how much it forgets, before their activations."""
Mixed = Float32[Array, "tokens heads group value_dim"]
"""What a layer's output projection takes."""
ConvState = Float32[Array, "slots heads width-1 channels"]
"""The convolution's latest inputs."""
SsmState = Float32[Array, "slots heads _ _"]
"""Matrices from keys to values."""
StateTable = Int[Array, "rows 5"]
"""A row's first token, its number of tokens, how many enter its state, and the slots it reads and writes."""
Shape = tuple[int, ...]


class RecurrentState(NamedTuple):
    conv_state: ConvState
    ssm_state: SsmState | None


class RecurrentSpec:
    """One recurrent layer, as one device sees it."""

    operation: ClassVar[str]
    """Its name among `Backend.kernels`."""

    @property
    def state_shapes(self) -> tuple[Shape, Shape | None]:
        """The shapes of one slot of a `RecurrentState`."""
        raise NotImplementedError

    @property
    def mixed_shape(self) -> Shape:
        """The shape of one token's result."""
        raise NotImplementedError

    def state_types(self, slots: int) -> RecurrentState:
        types = (shape and jax.ShapeDtypeStruct((slots, *shape), np.float32) for shape in self.state_shapes)
        return RecurrentState._make(types)


@dataclass(frozen=True)
class DeltaSpec(RecurrentSpec):
    """A gated delta net. Each key head serves `group` value heads.

    `Projected` has each key head's query, key and values, and then the gates of its outputs.
    """

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    width: int
    """The convolution's width, in tokens."""
    eps: float
    operation = "delta_net"

    @property
    def channels(self) -> int:
        """The number of convolved channels in one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def decays(self) -> int:
        """The number of rates at which a value head forgets."""
        return 1

    @property
    def state_shapes(self) -> tuple[Shape, Shape]:
        conv_shape = (self.key_heads, self.width - 1, self.channels)
        return conv_shape, (self.key_heads, self.group * self.key_dim, self.value_dim)

    @property
    def mixed_shape(self) -> Shape:
        return self.key_heads, self.group, self.value_dim


@dataclass(frozen=True)
class KdaSpec(DeltaSpec):
    """Kimi delta attention. Each channel of a key has its own decay, and the gates are sigmoids."""

    operation = "kda"

    @property
    def decays(self) -> int:
        return self.key_dim


class DeltaParams(NamedTuple):
    conv_weight: Float32[Array, "key_heads width channels"]
    log_rate: Float32[Array, "key_heads group"]
    rate_bias: Float32[Array, "key_heads decays*group"]
    gain: Float[Array, "value_dim"]


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    """Mamba-2, in the words of attention. C is a query and B is a key, which `group` heads of values share.

    `Projected` has each key head's query, key and values, then the gates of its outputs, and then the
    step size of each value head. The result is gated, and not yet normalized.
    """

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    width: int
    """The convolution's width, in tokens."""
    least_step: float = 0
    largest_step: float = math.inf
    operation = "mamba"

    @property
    def channels(self) -> int:
        """The number of convolved channels in one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def state_shapes(self) -> tuple[Shape, Shape]:
        """The value heads lie side by side, because one alone would not fill a TPU's lanes."""
        conv_shape = (self.key_heads, self.width - 1, self.channels)
        return conv_shape, (self.key_heads, self.key_dim, self.group * self.value_dim)

    @property
    def mixed_shape(self) -> Shape:
        return self.key_heads, self.group, self.value_dim


class MambaParams(NamedTuple):
    conv_weight: Float32[Array, "width key_heads channels"]
    conv_bias: Float32[Array, "key_heads channels"] | None
    log_rate: Float32[Array, "value_heads"]
    step_bias: Float32[Array, "value_heads"]
    skip: Float32[Array, "value_heads"]
    """D: how much of its own value a token's output gets."""


@dataclass(frozen=True)
class ConvSpec(RecurrentSpec):
    """A short convolution, gated before and after. A device's channels count as one head.

    `Projected` has the gates of the inputs, the gates of the outputs, and the inputs, as if they were heads.
    """

    channels: int
    width: int
    operation = "short_conv"

    @property
    def state_shapes(self) -> tuple[Shape, None]:
        return (1, self.width - 1, self.channels), None

    @property
    def mixed_shape(self) -> Shape:
        return 1, 1, self.channels


class ConvParams(NamedTuple):
    conv_weight: Float32[Array, "width channels"]
    conv_bias: Float32[Array, "channels"] | None


RecurrentParams = DeltaParams | MambaParams | ConvParams


def state_table(
    ragged: Ragged, states: Int32[np.ndarray, "rows 3"], max_rows: int
) -> Int32[np.ndarray, "max_rows 5"]:
    """Build a step's `StateTable`. Rows of several tokens come first, in order, and rows of none pad it."""
    table = np.column_stack([ragged.query_starts[:-1], np.diff(ragged.query_starts), states])
    return padded(table[np.argsort(table[:, 1] == 1, kind="stable")], max_rows)
