"""The one linear layer. Whatever its matrix's encoding, that is how it stays in device memory."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from tpullm.errors import CheckpointError
from tpullm.layers import products
from tpullm.layers.loader import Loader
from tpullm.layers.matrices import Matrix, quantized, read_matrix
from tpullm.layers.sharding import MESH_AXES, Axes, summed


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


@dataclass(frozen=True)
class Origin:
    """The stored matrices that a layer was made of, which adapters go by. Like layers have equal ones."""

    sizes: tuple[tuple[str, int], ...]
    """Each one's name within its decoder layer, such as "self_attn.q_proj", and its number of outputs."""
    in_size: int
    out_axes: Axes
    in_axis: str
    out_shape: tuple[int, ...]
    outputs: Outputs = field(repr=False, compare=False)

    @classmethod
    def of(
        cls, prefix: str, outputs: Outputs, in_size: int, in_axis: str, out_shape: tuple[int, ...]
    ) -> "Origin":
        within = re.sub(r"^(.*?\.)??\d+\.", "", prefix)
        sizes = tuple((within + name, size) for name, size in outputs.sizes.items())
        return cls(sizes, in_size, outputs.axes, in_axis, out_shape, outputs)

    @property
    def rows(self) -> Int[np.ndarray, "*out"]:
        """The stored row of each output, counted through the matrices in turn."""
        start, parts = 0, []
        for name, size in self.outputs.sizes.items():
            parts.append(self.outputs.arrange(name, np.arange(start, start := start + size, dtype=np.int32)))
        return np.concatenate(parts, self.outputs.along)


class Linear(nnx.Module):
    """Weights are kept [out, in], as checkpoints store them: no slower on a CPU, and faster for the head."""

    origin: Origin | None = None
    correction: Callable[[products.Inputs], products.Product] | None = None
    """What adapters add to the product. It is set only on a copy inside a trace."""

    def __init__(
        self,
        loader: Loader,
        parts: Sequence[Matrix],
        out_axes: Axes,
        in_axis: str = "hidden",
        along: int = 0,
        *,
        outliers: bool = False,
    ) -> None:
        """Joins `parts` along an output axis. `outliers` says that a few inputs may dwarf the others."""
        if len({part.encoding for part in parts}) > 1:
            raise CheckpointError(
                f"only some of the matrices in {loader.prefix[:-1]} are quantized, but they run as one"
            )
        parts = [quantized(part, loader) for part in parts]

        def place(arrays: Sequence[np.ndarray | None], *, as_stored: bool) -> nnx.Param | None:
            if not (held := [array for array in arrays if array is not None]):
                return None
            axes = (*out_axes, in_axis)[: held[0].ndim]
            return loader.place(held, axes, along, held[0].dtype if as_stored else None)

        self.encoding, self.dtype, self.outliers = parts[0].encoding, loader.dtype, outliers
        self.in_shards = _shards(loader, in_axis)
        self.weight_dtype = loader.dtype if self.encoding == "float" else parts[0].weight.dtype
        weights = [part.weight for part in parts]
        self.weight = loader.place(weights, (*out_axes, in_axis), along, self.weight_dtype)
        self.scale = place([part.scale for part in parts], as_stored=True)
        self.zero = place([part.zero for part in parts], as_stored=True)
        self.bias = place([part.bias for part in parts], as_stored=False)

    @classmethod
    def load(
        cls,
        loader: Loader,
        outputs: Outputs,
        in_size: int,
        in_axis: str = "hidden",
        *,
        bias: bool = False,
        transposed: bool = False,
        outliers: bool = False,
    ) -> "Linear":
        def read(name: str, size: int) -> Matrix:
            stored = loader / name
            if transposed:
                matrix = Matrix(stored.read("weight", in_size, size).T)
            else:
                matrix = read_matrix(stored, size, in_size, _shards(loader, in_axis))
            matrix = replace(matrix, bias=stored.read("bias", size) if bias else None)
            return matrix.map(partial(outputs.arrange, name))

        parts = [read(name, size) for name, size in outputs.sizes.items()]
        layer = cls(loader, parts, outputs.axes, in_axis, outputs.along, outliers=outliers)
        layer.origin = Origin.of(loader.prefix, outputs, in_size, in_axis, layer.weight.shape[:-1])
        return layer

    def __call__(
        self, x: Float[Array, "tokens in"], expert: Int[Array, ""] | None = None
    ) -> Float[Array, "tokens *out"]:
        """The result is float32. `expert` picks one matrix out of a stack."""

        def take(param: nnx.Param | None) -> Array:
            assert param is not None
            return param[...] if expert is None else picked(param[...], expert)

        y = self._product(x, take)
        if self.correction is not None:
            y += self.correction(x)
        if self.in_shards > 1:
            y = summed(y.astype(self.dtype), self.in_shards).astype(jnp.float32)
        return y if self.bias is None else y + take(self.bias)

    def _product(
        self, x: Float[Array, "tokens in"], take: Callable[[nnx.Param | None], Array]
    ) -> Float[Array, "tokens *out"]:
        weight, narrow = take(self.weight), x.astype(self.dtype)
        match self.encoding:
            case "float":
                return products.dot(narrow, weight)
            case "int8":
                return products.int8_dot(x, weight, self.in_shards, self.outliers) * take(self.scale)
            case "channel":
                return products.dot(narrow, weight) * take(self.scale)
            case "block":
                return products.block_dot(narrow, weight, take(self.scale))
            case "awq":
                return products.awq_dot(narrow, weight, take(self.scale), take(self.zero))
            case "mxfp4":
                return products.mxfp4_dot(narrow, weight, take(self.scale))


def picked(stack: Shaped[Array, "count *shape"], index: Int[Array, ""]) -> Shaped[Array, "*shape"]:
    """`stack[index]`, for which XLA's CPU back end would widen a whole stack of narrow floats."""

    def as_integers(stack: Array, index: Array) -> Array:
        stack, index = jax.lax.optimization_barrier((stack, index))  # keeps the cast inside a loop
        return stack.view(f"u{stack.dtype.itemsize}")[index].view(stack.dtype)

    return jax.lax.platform_dependent(
        stack, index, cpu=as_integers, default=lambda stack, index: stack[index]
    )


def _shards(loader: Loader, axis: str) -> int:
    return loader.num_shards if MESH_AXES[axis] else 1
