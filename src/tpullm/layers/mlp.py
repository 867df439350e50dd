"""Feed-forward layers."""

from collections.abc import Callable
from functools import partial

import jax
from flax import nnx
from jaxtyping import Array, Float

from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class MLP(nnx.Module):
    def __init__(self, up: Linear, activation: str, down: Linear) -> None:
        self.up, self.activation, self.down = up, activation, down

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))


class GatedMLP(nnx.Module):
    def __init__(
        self, loader: Loader, hidden_size: int, size: int, activation: str, *, bias: bool = False
    ) -> None:
        outputs = Outputs(
            {"gate_proj": size, "up_proj": size}, (None, "mlp"), 0, lambda _, tensor: tensor[None]
        )
        self.gate_up = Linear.load(loader, outputs, hidden_size, bias=bias)
        self.down = Linear.load(
            loader, Outputs({"down_proj": hidden_size}), size, "mlp", bias=bias, outliers=True
        )
        self.activation = activation

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        both = self.gate_up(x)
        return self.down(ACTIVATIONS[self.activation](both[:, 0]) * both[:, 1])
