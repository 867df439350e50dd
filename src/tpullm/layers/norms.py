"""Normalization over the last axis, in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tpullm.layers.loader import Loader


class RMSNorm(nnx.Module):
    def __init__(self, loader: Loader, size: int, eps: float, *, from_one: bool = False) -> None:
        """With `from_one`, the stored weight is the gain less one."""
        self.weight, self.eps, self.from_one = loader.param("weight", size), eps, from_one

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        gain = self.weight[...].astype(jnp.float32)
        return _unit_rms(x, self.eps) * (gain + 1 if self.from_one else gain)


class WeightlessRMSNorm(nnx.Module):
    def __init__(self, eps: float) -> None:
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return _unit_rms(x, self.eps)


class LayerNorm(nnx.Module):
    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self.weight, self.bias, self.eps = loader.param("weight", size), loader.param("bias", size), eps

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return _unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * self.weight[...] + self.bias[...]


Norm = RMSNorm | WeightlessRMSNorm | LayerNorm


def _unit_rms(x: Float[Array, "*batch size"], eps: float) -> Float[Array, "*batch size"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps)
