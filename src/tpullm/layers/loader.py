"""Hands each layer its weights as it is built, already on their devices."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpullm.kernels.backend import XLA, Backend
from tpullm.layers.sharding import Axes, UnevenSplit, sharding_for
from tpullm.weights.schemes import Scheme
from tpullm.weights.tensors import NoTensors, Tensors


class TrackedTensors(Tensors):
    """Tensors that are told where they went. The model that is built from them has shapes alone."""

    @abstractmethod
    def placed(
        self, parts: Sequence[np.ndarray], along: int, dtype: np.dtype, result: jax.ShapeDtypeStruct
    ) -> None: ...


@dataclass(frozen=True)
class Loader:
    """`loader / "mlp"` is the loader of the tensors whose names continue with "mlp."."""

    tensors: Tensors
    mesh: Mesh
    dtype: np.dtype
    quantization: str | None = None
    """What to quantize matrices to as they are loaded."""
    scheme: Scheme | None = None
    """How the checkpoint's own matrices are quantized."""
    fp8_cache: bool = False
    prefix: str = ""
    kernels: Backend = XLA

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.") if name != "" else self

    @property
    def num_shards(self) -> int:
        return self.mesh.size

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.tensors, (NoTensors, TrackedTensors))

    def has(self, name: str) -> bool:
        return self.tensors.has(self.prefix + name)

    def under(self, *prefixes: str, holding: str) -> "Loader":
        """The first of several spellings of a prefix under which a tensor exists."""
        return next((self / p for p in prefixes if (self / p).has(holding)), self / prefixes[0])

    def read(self, name: str, *shape: int, dtype: np.dtype | None = None) -> np.ndarray:
        return self.tensors.read(self.prefix + name, shape, dtype)

    def skip(self, *prefixes: str) -> None:
        """Leave tensors unread on purpose. Any others that stay unread make loading fail."""
        for prefix in prefixes:
            self.tensors.skip(self.prefix + prefix)

    def param(self, name: str, *shape: int) -> nnx.Param:
        """A tensor that every device holds whole."""
        return self.place([self.read(name, *shape)], (None,) * len(shape))

    def scalar(self, value: np.ndarray) -> nnx.Param:
        sharding = sharding_for(self.mesh, ())
        if isinstance(self.tensors, TrackedTensors):
            self.tensors.placed([value], 0, value.dtype, result := jax.ShapeDtypeStruct((), value.dtype))
            return nnx.Param(result)
        return nnx.Param(jax.make_array_from_callback((), sharding, lambda _: value))

    def place(
        self, parts: Sequence[np.ndarray], axes: Axes, along: int = 0, dtype: np.dtype | None = None
    ) -> nnx.Param:
        """Join `parts` along an axis and put them on the mesh. A host reads only its own devices' slices."""
        dtype, sharding = self.dtype if dtype is None else dtype, sharding_for(self.mesh, axes)
        sizes = [part.shape[along] for part in parts]
        shape = (*parts[0].shape[:along], sum(sizes), *parts[0].shape[along + 1 :])
        for size, axis, mesh_axis in zip(shape, axes, sharding.spec, strict=True):
            if mesh_axis and size % self.num_shards:
                raise UnevenSplit(f"the {axis} axis of {self.prefix.rstrip('.')} has size {size}")
        result = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        if isinstance(self.tensors, TrackedTensors):
            self.tensors.placed(parts, along, dtype, result)
        if self.is_abstract:
            return nnx.Param(result)

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            start, stop, _ = index[along].indices(shape[along])
            pieces = [
                part[(*index[:along], slice(max(0, start - at), max(0, stop - at)), *index[along + 1 :])]
                for part, at in zip(parts, np.cumsum([0, *sizes]), strict=False)
            ]
            # Always a copy: a CPU device could otherwise go on reading the checkpoint's file.
            return np.concatenate([piece.astype(dtype, copy=False) for piece in pieces], along)

        return nnx.Param(jax.make_array_from_callback(shape, sharding, shard))
