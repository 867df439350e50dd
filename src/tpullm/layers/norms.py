"""Normalization over the last axis, in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tpullm.layers.loader import Loader


class RMSNorm(nnx.Module):
    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self.weight, self.eps = loader.param("weight", size), eps

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return _unit_rms(x, self.eps) * self.weight[...]


class LayerNorm(nnx.Module):
    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self.weight, self.bias, self.eps = loader.param("weight", size), loader.param("bias", size), eps

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return _unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * self.weight[...] + self.bias[...]


Norm = RMSNorm | LayerNorm


def _unit_rms(x: Float[Array, "*batch size"], eps: float) -> Float[Array, "*batch size"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps)
