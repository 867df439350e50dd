"""The one linear layer, and the quantization behind it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int8, Shaped

from tpullm.layers.loader import Loader
from tpullm.layers.sharding import MESH_AXES, TENSOR, Axes, summed


@dataclass(frozen=True)
class Outputs:
    """Which stored matrices make up a layer's outputs, and how they are laid side by side.

    Fusing matrices that share an input saves calls. The fused outputs keep an axis for whatever is
    split between devices, so their layout is the same on every mesh.
    """

    sizes: Mapping[str, int]
    axes: Axes = ("hidden",)
    along: int = 0
    arrange: Callable[[str, np.ndarray], np.ndarray] = lambda name, tensor: tensor
    """Gives a matrix, a bias or a scale its output axes in place of its first axis."""


class Linear(nnx.Module):
    """Weights are kept [out, in], as checkpoints store them: no slower on a CPU, and faster for the LM head."""

    def __init__(
        self,
        loader: Loader,
        outputs: Outputs,
        in_size: int,
        in_axis: str = "hidden",
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        def place(
            parts: Mapping[str, np.ndarray], *more_axes: str, dtype: np.dtype | None = None
        ) -> nnx.Param:
            arranged = [outputs.arrange(name, part) for name, part in parts.items()]
            return loader.place(arranged, (*outputs.axes, *more_axes), outputs.along, dtype)

        def matrix(name: str, size: int) -> np.ndarray:
            stored = loader / name
            return (
                stored.read("weight", in_size, size).T if transposed else stored.read("weight", size, in_size)
            )

        sizes = outputs.sizes.items()
        self.weight, self.scale = place_matrices(
            {n: matrix(n, size) for n, size in sizes}, place, in_axis, loader
        )
        self.bias = place({n: (loader / n).read("bias", size) for n, size in sizes}) if bias else None
        self.dtype = loader.dtype
        self.in_shards = loader.num_shards if MESH_AXES[in_axis] else 1

    def __call__(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens *out"]:
        """The result is float32."""
        y = project(x, self.weight, self.scale, self.in_shards)
        if self.in_shards > 1:
            y = summed(y.astype(self.dtype), self.in_shards).astype(jnp.float32)
        return y if self.bias is None else y + self.bias[...]


def place_matrices(
    matrices: Mapping[str, np.ndarray], place: Callable[..., nnx.Param], in_axis: str, loader: Loader
) -> tuple[nnx.Param, nnx.Param | None]:
    """A weight and, if the loader quantizes, a scale for each of its outputs."""
    if loader.quantization is None:
        return place(matrices, in_axis), None
    pairs = {name: (m, m[:, 0]) if loader.is_abstract else _to_int8(m) for name, m in matrices.items()}
    return (
        place({name: values for name, (values, _) in pairs.items()}, in_axis, dtype=np.dtype(np.int8)),
        place({name: scale for name, (_, scale) in pairs.items()}, dtype=np.dtype(np.float32)),
    )


def project(
    x: Float[Array, "tokens in"], weight: nnx.Param, scale: nnx.Param | None, in_shards: int = 1
) -> Float[Array, "tokens *out"]:
    if scale is None:
        # Mixed types would take XLA's CPU back end off its fast path.
        return _dot(x.astype(weight[...].dtype), weight[...], jnp.float32)
    peak = jnp.abs(x).max(axis=1, keepdims=True)
    step = jnp.maximum(peak if in_shards == 1 else jax.lax.pmax(peak, TENSOR), 1e-30) / 127
    y = _dot(jnp.round(x / step).astype(jnp.int8), weight[...], jnp.int32)
    return y * step.reshape(-1, *[1] * (y.ndim - 1)) * scale[...]


def _dot(
    x: Shaped[Array, "tokens in"], weight: Shaped[Array, "*out in"], dtype: type
) -> Shaped[Array, "tokens *out"]:
    # Without this, accelerators would round float32 operands.
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jax.lax.dot_general(x, weight, (((1,), (weight.ndim - 1,)), ((), ())), precision, dtype)


def _to_int8(
    matrix: Float[np.ndarray, "out in"],
) -> tuple[Int8[np.ndarray, "out in"], Float[np.ndarray, "out"]]:
    matrix = matrix.astype(np.float32)
    scale = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / 127
    return np.rint(matrix / scale[:, None]).astype(np.int8), scale
