"""The modules that sentence-transformers runs on a pooled vector. The host applies them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float64

from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import StoredTensors

Vector = Float64[np.ndarray, "_"]

_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.ReLU": lambda x: np.maximum(x, 0),
    "torch.nn.modules.activation.Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "torch.nn.modules.activation.Tanh": np.tanh,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Float64[np.ndarray, "out in"]
    bias: Float64[np.ndarray, "out"]
    activation: str
    residual: Float64[np.ndarray, "out in"] | None

    @classmethod
    def read(cls, folder: Path, settings: ModelConfig, width: int) -> "Dense":
        settings.require("in_features", width)
        tensors, size = StoredTensors(folder), settings.integer("out_features")
        weight, bias, residual = tensors.read("linear.weight", (size, width)), np.zeros(size), None
        if settings.flag("bias", True):
            bias = tensors.read("linear.bias", (size,))
        if settings.flag("use_residual", False):
            residual = np.eye(size) if size == width else tensors.read("residual.weight", (size, width))
        return cls(
            weight.astype(np.float64),
            bias.astype(np.float64),
            settings.choice("activation_function", list(_ACTIVATIONS), "torch.nn.modules.activation.Tanh"),
            None if residual is None else residual.astype(np.float64),
        )

    def __call__(self, x: Vector) -> Vector:
        y = _ACTIVATIONS[self.activation](self.weight @ x + self.bias)
        return y if self.residual is None else y + self.residual @ x


@dataclass(frozen=True, eq=False)
class VectorLayerNorm:
    weight: Float64[np.ndarray, "width"]
    bias: Float64[np.ndarray, "width"]

    @classmethod
    def read(cls, folder: Path, width: int) -> "VectorLayerNorm":
        tensors = StoredTensors(folder)
        return cls(
            *(tensors.read(f"norm.{name}", (width,)).astype(np.float64) for name in ("weight", "bias"))
        )

    def __call__(self, x: Vector) -> Vector:
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * self.weight + self.bias


def normalized(x: Vector) -> Vector:
    return x / max(np.linalg.norm(x), 1e-12)
