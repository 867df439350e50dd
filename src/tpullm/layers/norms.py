"""Normalization over the last axis, in float32."""

from typing import TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tpullm.kernels.operands import Normalization
from tpullm.layers.loader import BackendUser, Loader
from tpullm.layers.sharding import summed


class Norm(BackendUser):
    @property
    def normalization(self) -> Normalization:
        raise NotImplementedError

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return self.backend.norm(x, self.normalization)


class RMSNorm(Norm):
    def __init__(self, loader: Loader, size: int, eps: float, *, from_one: bool = False) -> None:
        """With `from_one`, the stored weight is the gain less one."""
        self.weight, self.eps, self.from_one = loader.param("weight", size), eps, from_one
        self.use(loader.backend)

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.eps, self.weight[...], offset=float(self.from_one))


class WeightlessRMSNorm(Norm):
    def __init__(self, eps: float) -> None:
        self.eps = eps

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.eps)


class LayerNorm(Norm):
    def __init__(self, loader: Loader, size: int, eps: float) -> None:
        self.weight, self.bias, self.eps = loader.param("weight", size), loader.param("bias", size), eps
        self.use(loader.backend)

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.eps, self.weight[...], self.bias[...], centred=True)


class NoNorm(Norm):
    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return x


class AllHeadsRMSNorm(Norm):
    """Normalizes all of a token's heads together, whichever devices hold them."""

    def __init__(self, loader: Loader, heads: int, head_dim: int, eps: float, copies: int = 1) -> None:
        """The devices hold `copies` of each head, side by side."""
        gains = loader.read("weight", heads * head_dim).reshape(heads, head_dim).repeat(copies, axis=0)
        self.weight = loader.place([gains], ("heads", None))
        self.eps, self.num_shards, self.copies = eps, loader.num_shards, copies

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        mean = summed(jnp.square(x).mean(axis=(1, 2), keepdims=True), self.num_shards) / self.num_shards
        return x * jax.lax.rsqrt(mean + self.eps) * self.weight[...]


def fused_or_applied(
    norm: Norm, x: Float[Array, "tokens size"]
) -> tuple[Float[Array, "tokens size"], Normalization | None]:
    """Return the input and the `norm` to give a `Linear`, so that it multiplies `norm(x)`."""
    return (x, norm.normalization) if can_fuse(norm) else (norm(x), None)


def can_fuse(norm: object) -> TypeGuard[Norm]:
    """Say whether `normalization` is all that it does. A user's family may bring any module as a norm."""
    return type(norm).__call__ is Norm.__call__
