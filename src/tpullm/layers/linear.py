"""The one linear layer. Whatever its matrix's format, that is how it stays in device memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.kernels.backend import Backend
from tpullm.kernels.operands import DeviceMatrix, Normalization, WeightFormat
from tpullm.kernels.xla.matmul import Inputs, Product
from tpullm.layers.loader import BackendUser, Loader
from tpullm.layers.sharding import Axes, summed
from tpullm.weights.matrices import Matrix, joint_order, quantized, read_matrix
from tpullm.weights.weight_map import Module


@dataclass(frozen=True)
class Outputs:
    """Which stored matrices make up a layer's outputs, and how they are laid side by side.

    Fusing matrices that share an input saves calls. The fused outputs keep an axis for whatever is
    split between devices, so their layout is the same on every mesh.
    """

    sizes: Mapping[str, int] = field(hash=False)
    axes: Axes = ("hidden",)
    along: int = 0
    arrange: Callable[[str, np.ndarray], np.ndarray] = field(default=lambda name, rows: rows, compare=False)
    """Gives a matrix, a bias or a scale its output axes in place of its first axis."""

    @property
    def rows(self) -> Int[np.ndarray, "*out"]:
        """The stored row of each output, counted through the matrices in turn."""
        start, parts = 0, []
        for name, size in self.sizes.items():
            parts.append(self.arrange(name, np.arange(start, start + size, dtype=np.int32)))
            start += size
        return np.concatenate(parts, self.along)


class SkipsPadding(nnx.Module):
    num_live_rows: Int[Array, ""] | None = None
    """Rows from this one on are padding, which may come back as any finite numbers."""


class Linear(BackendUser, SkipsPadding):
    """Weights are [out, in], as checkpoints store them, unless the backend has packed them."""

    outputs: Outputs | None = None
    """The layout of a projection, which adapters can add to. A table or a stack of experts has none."""
    correction: Callable[[Inputs], Product] | None = None
    """What adapters add to the product."""

    def __init__(
        self,
        loader: Loader,
        parts: Sequence[Matrix],
        out_axes: Axes,
        in_axis: str = "hidden",
        along: int = 0,
        *,
        outliers: bool = False,
        gated: bool = False,
    ) -> None:
        """Join `parts` along an output axis. `WeightFormat` says what the flags mean."""
        stacked = out_axes[0] == "experts"
        order = joint_order(loader, parts, stacked=stacked)
        in_shards = loader.shards_along(in_axis)
        parts = [quantized(part, loader, in_shards) for part in parts]

        def place(arrays: Sequence[np.ndarray | None], *, as_stored: bool) -> nnx.Param | None:
            if not (present := [array for array in arrays if array is not None]):
                return None
            axes = (*out_axes, in_axis)[: present[0].ndim]
            return loader.place(present, axes, along, present[0].dtype if as_stored else None)

        self.dtype = loader.dtype
        stored = parts[0].weight.dtype if parts[0].bits else loader.dtype
        self.weight = loader.place([part.weight for part in parts], (*out_axes, in_axis), along, stored)
        self.scale = place([part.scale for part in parts], as_stored=True)
        self.zero = place([part.zero for part in parts], as_stored=True)
        self.scale_copies = parts[0].scale_copies
        self.bias = place([part.bias for part in parts], as_stored=False)
        order_axes = ("experts", in_axis) if stacked else (in_axis,)
        self.order = None if order is None else loader.place([order], order_axes, 0, order.dtype)
        self.form = WeightFormat(
            loader.dtype,
            _type_of(self.weight),
            None if self.scale is None else _type_of(self.scale),
            None if self.zero is None else _type_of(self.zero),
            bits=parts[0].bits,
            int8_activations=parts[0].int8_activations,
            outliers=outliers,
            stacked=stacked,
            gated=gated,
            in_shards=in_shards,
        )
        self.use(loader.backend)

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
        gated: bool = False,
    ) -> Self:
        def read(name: str, size: int) -> Matrix:
            stored = loader / name
            if transposed:
                weight = stored.read("weight", in_size, size).T
                matrix = Matrix(weight, bias=stored.read("bias", size) if bias else None)
            else:
                matrix = read_matrix(stored, size, in_size, loader.shards_along(in_axis), bias=bias)
            return matrix.map(partial(outputs.arrange, name))

        parts = [read(name, size) for name, size in outputs.sizes.items()]
        layer = cls(loader, parts, outputs.axes, in_axis, outputs.along, outliers=outliers, gated=gated)
        layer.outputs = outputs
        return layer

    @property
    def matrix(self) -> DeviceMatrix:
        params = (self.weight, self.scale, self.zero, self.bias, self.order)
        return DeviceMatrix(self.form, *(None if p is None else p.get_value() for p in params))  # type: ignore[arg-type]

    def use(self, backend: Backend) -> None:
        is_ready = backend.layout is not None and backend.layout == self.backend.layout
        matrix = self.matrix if is_ready else backend.pack(self.backend.unpack(self.matrix))
        for param, array in zip((self.weight, self.scale, self.zero), matrix[1:], strict=False):
            if param is not None:
                param.set_value(array)
        self.backend = backend

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        expert: Int[Array, "..."] | None = None,
        *,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
    ) -> Float[Array, "tokens *out"]:
        """Compute `residual + activation(linear(norm(x)))` in float32. `expert` picks from a stack."""
        matrix, shards = self.matrix, self.form.in_shards
        if self.correction is None and shards == 1:
            return self.backend.matmul(x, matrix, expert, norm, activation, residual, self.num_live_rows)
        x = self.backend.norm(x, norm)
        added = None if self.correction is None else self.correction(x)
        y = self.backend.matmul(
            x, matrix._replace(bias=None), residual=added, num_live_rows=self.num_live_rows
        )
        if shards > 1:
            # bfloat16 halves the traffic. A sum that joins the residual stream may be too large for float16.
            y = summed(y.astype(self.dtype) if self.dtype == jnp.bfloat16 else y, shards).astype(jnp.float32)
        return self.backend.epilogue(y, matrix.bias, self.form.gated, activation, residual)


def with_live_rows(module: Module, count: Int[Array, ""] | None) -> Module:
    """Return a copy, for use in one trace, whose matmuls and experts skip the rows from `count` on."""
    if count is None:
        return module
    told = jax.tree.map(lambda leaf: leaf, module)
    pending: list[object] = [told]
    while pending:
        node = pending.pop()
        if isinstance(node, Linear) and node.form.stacked:  # an expert is given its own rows alone
            continue
        # A user's code may reshape or sort its rows before it multiplies them, so its parts take them all.
        if isinstance(node, SkipsPadding) and _is_built_in(type(node).__call__):
            node.num_live_rows = nnx.data(count)
        if isinstance(node, nnx.List):
            pending += node
        elif isinstance(node, nnx.Module) and _is_built_in(type(node)):
            pending += vars(node).values()
    return told


def without_float16(module: Module) -> Module:
    """Return a copy that multiplies in float32 where it did in float16. Its weights stay as they are."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for _, node in nnx.iter_graph(copy):
        if isinstance(node, Linear) and node.dtype == np.float16:
            node.dtype = np.dtype(np.float32)
            node.form = replace(node.form, dtype=node.dtype)
    return copy


def _is_built_in(definition: Callable) -> bool:
    return str(definition.__module__).startswith("tpullm.")


def _type_of(param: nnx.Param) -> jax.ShapeDtypeStruct:
    array = param.get_value()
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
