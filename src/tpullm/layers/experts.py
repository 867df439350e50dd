"""A layer's experts, stacked and split between devices, in each layout that checkpoints use."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.weights.matrices import Matrix, read_matrix
from tpullm.weights.weight_map import ExpertStack

Inner = Float[Array, "rows size"]


@dataclass(frozen=True)
class Gating:
    activation: str

    def __call__(self, gate: Inner, up: Inner) -> Inner:
        return ACTIVATIONS[self.activation](gate) * up


@dataclass(frozen=True)
class ClampedSwiGLU:
    alpha: float
    limit: float

    def __call__(self, gate: Inner, up: Inner) -> Inner:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


class Experts(nnx.Module):
    """Gated MLPs. A device holds a run of whole experts."""

    def __init__(self, gate: Linear, up: Linear, down: Linear, gating: Gating | ClampedSwiGLU) -> None:
        self.gate, self.up, self.down, self.gating = gate, up, down, gating

    @classmethod
    def load(
        cls,
        loader: Loader,
        count: int,
        hidden_size: int,
        size: int,
        activation: str,
        *,
        transposed: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> "Experts":
        """Load a module for each expert, or two fused tensors, which are [in, out] if `transposed`."""

        def fused(name: str, out_size: int, in_size: int) -> Matrix:
            if transposed:
                return Matrix(loader.read(name, count, in_size, out_size).swapaxes(1, 2))
            return Matrix(loader.read(name, count, out_size, in_size))

        def separate(name: str, out_size: int, in_size: int) -> list[Matrix]:
            return [read_matrix(loader / i / name, out_size, in_size)[None] for i in range(count)]

        loader.record_experts(
            ExpertStack(
                f"{loader.prefix}gate_up_proj", names[:2], (count, 2 * size, hidden_size), transposed
            ),
            ExpertStack(f"{loader.prefix}down_proj", names[2:], (count, hidden_size, size), transposed),
        )
        if loader.has("gate_up_proj"):
            both, down = fused("gate_up_proj", 2 * size, hidden_size), fused("down_proj", hidden_size, size)
            return cls.of_stacks(loader, both[:, :size], both[:, size:], down, Gating(activation))
        return cls(
            _stacked(loader, separate(names[0], size, hidden_size)),
            _stacked(loader, separate(names[1], size, hidden_size)),
            _stacked(loader, separate(names[2], hidden_size, size), outliers=True),
            Gating(activation),
        )

    @classmethod
    def of_stacks(
        cls, loader: Loader, gate: Matrix, up: Matrix, down: Matrix, gating: Gating | ClampedSwiGLU
    ) -> "Experts":
        return cls(
            _stacked(loader, [gate]), _stacked(loader, [up]), _stacked(loader, [down], outliers=True), gating
        )

    def __call__(
        self, x: Float[Array, "rows hidden"], expert: Int[Array, "..."] | None
    ) -> Float[Array, "rows hidden"]:
        """`Backend.run_experts` calls this, and its `matmul` knows what `expert` means."""
        return self.down(self.gating(self.gate(x, expert), self.up(x, expert)), expert)


def _stacked(loader: Loader, parts: Sequence[Matrix], *, outliers: bool = False) -> Linear:
    return Linear(loader, parts, ("experts", None), outliers=outliers)
