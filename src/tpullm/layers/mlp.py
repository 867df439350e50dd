"""Feed-forward layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpullm.kernels.operands import Normalization
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader

Rows = Float[Array, "tokens hidden"]
GATED, UNGATED = ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")


class MLP(nnx.Module):
    def __init__(self, up: Linear, activation: str, down: Linear) -> None:
        self.up, self.activation, self.down = up, activation, down

    @classmethod
    def load(
        cls,
        loader: Loader,
        names: tuple[str, str],
        hidden_size: int,
        size: int,
        activation: str,
        *,
        bias: bool = True,
        transposed: bool = False,
    ) -> "MLP":
        linear = partial(Linear.load, loader, bias=bias, transposed=transposed)
        up = linear(Outputs({names[0]: size}, ("mlp",)), hidden_size)
        return cls(up, activation, linear(Outputs({names[1]: hidden_size}), size, "mlp", outliers=True))

    def __call__(
        self, x: Float[Array, "tokens in"], *, norm: Normalization | None = None, residual: Rows | None = None
    ) -> Rows:
        return self.down(self.up(x, norm=norm, activation=self.activation), residual=residual)


class GatedMLP(nnx.Module):
    def __init__(
        self,
        loader: Loader,
        hidden_size: int,
        size: int,
        activation: str,
        *,
        bias: bool = False,
        names: Sequence[str] = GATED,
    ) -> None:
        """`names` are those of the gate, the values and the output. One matrix may be the first two."""

        def stacked(_: str, tensor: np.ndarray) -> np.ndarray:
            return tensor.reshape(-1, size, *tensor.shape[1:])

        *inputs, output = names
        sizes = dict.fromkeys(inputs, 2 * size // len(inputs))
        outputs = Outputs(sizes, (None, "mlp"), 0, stacked)
        self.gate_up = Linear.load(loader, outputs, hidden_size, bias=bias, gated=True)
        down = Outputs({output: hidden_size})
        self.down = Linear.load(loader, down, size, "mlp", bias=bias, outliers=True)
        self.activation = activation

    def __call__(self, x: Rows, *, norm: Normalization | None = None, residual: Rows | None = None) -> Rows:
        return self.down(self.gate_up(x, norm=norm, activation=self.activation), residual=residual)
