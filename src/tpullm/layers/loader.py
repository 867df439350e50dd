"""Hands each layer its weights as it is built, already on their devices, and its backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpullm.errors import ConfigError
from tpullm.kernels.backend import XLA, Backend
from tpullm.kernels.operands import aligned_empty
from tpullm.layers.sharding import MESH_AXES, Axes, UnevenSplit, sharding_for
from tpullm.weights.schemes import Scheme
from tpullm.weights.tensors import TensorReader, Tensors
from tpullm.weights.weight_map import ExpertStack, Module, RecordingTensors


@dataclass(frozen=True)
class Loader(TensorReader):
    """`loader / "mlp"` is the loader of the tensors whose names continue with "mlp."."""

    tensors: Tensors
    mesh: Mesh
    dtype: np.dtype
    quantization: str | None = None
    scheme: Scheme | None = None
    fp8_cache: bool = False
    prefix: str = ""
    backend: Backend = XLA

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.") if name != "" else self

    @property
    def num_shards(self) -> int:
        return self.mesh.size

    def shards_along(self, axis: str) -> int:
        """Return between how many devices a logical axis is split."""
        return self.num_shards if MESH_AXES[axis] else 1

    def unquantized(self) -> "Loader":
        """Return a loader that ignores `quantization`, for parts that are small or sensitive."""
        return replace(self, quantization=None)

    def under(self, *prefixes: str, holding: str) -> "Loader":
        """Return the loader of the first of several prefixes under which the tensor `holding` exists."""
        return next((self / p for p in prefixes if (self / p).has(holding)), self / prefixes[0])

    def param(self, name: str, *shape: int) -> nnx.Param:
        """Load a tensor that every device holds whole."""
        return self.place([self.read(name, *shape)], (None,) * len(shape))

    def scalar(self, value: np.ndarray, dtype: np.dtype | None = None) -> nnx.Param:
        number = np.asarray(value, dtype)
        array = jax.make_array_from_callback((), sharding_for(self.mesh, ()), lambda _: number)
        return self._recorded(nnx.Param(array), [value], 0)

    def place(
        self, parts: Sequence[np.ndarray], axes: Axes, along: int = 0, dtype: np.dtype | type | None = None
    ) -> nnx.Param:
        """Join `parts` along an axis and put them on the mesh. A host reads only its own devices' slices."""
        dtype, sharding = self.dtype if dtype is None else dtype, sharding_for(self.mesh, axes)
        offsets = np.cumsum([0, *(part.shape[along] for part in parts)]).tolist()
        shape = (*parts[0].shape[:along], offsets[-1], *parts[0].shape[along + 1 :])
        for size, axis, mesh_axis in zip(shape, axes, sharding.spec, strict=True):
            if mesh_axis and size % self.num_shards:
                raise UnevenSplit(f"the {axis} axis of {self.module} has size {size}")
        if self.is_abstract:
            return nnx.Param(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            start, stop, _ = index[along].indices(shape[along])
            pieces = []
            for part, offset in zip(parts, offsets, strict=False):
                within = slice(max(0, start - offset), max(0, stop - offset))
                piece = np.asarray(part)[(*index[:along], within, *index[along + 1 :])]
                pieces.append(self._cast(piece, dtype))
            # Always a copy: a CPU device could otherwise go on reading the checkpoint's file.
            return np.concatenate(
                pieces, along, out=aligned_empty(sharding.shard_shape(shape), np.dtype(dtype))
            )

        return self._recorded(nnx.Param(jax.make_array_from_callback(shape, sharding, shard)), parts, along)

    def record_experts(self, *stacks: ExpertStack) -> None:
        """Say how these experts can be spelt, so that an update may give them in either form."""
        if isinstance(self.tensors, RecordingTensors):
            self.tensors.weight_map.experts[self.prefix] = stacks

    def _cast(self, values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        with np.errstate(over="ignore"):
            cast = values.astype(dtype, copy=False)
        if cast.dtype == np.float16 != values.dtype and (too_large := values[np.isinf(cast)]).size:
            raise ConfigError(
                f"{self.module or 'the model'} has a weight of {float(too_large[0]):g}, and float16 ends "
                "at 65504; use dtype='float32', or dtype='bfloat16' on a device that has it"
            )
        return cast

    def _recorded(self, param: nnx.Param, parts: Sequence[np.ndarray], along: int) -> nnx.Param:
        if isinstance(self.tensors, RecordingTensors):
            self.tensors.record(param, parts, along)
        return param


class BackendUser(nnx.Module):
    backend: Backend = XLA

    def use(self, backend: Backend) -> None:
        self.backend = backend


def with_backend(module: Module, backend: Backend) -> Module:
    """Return a copy, which shares every array that the two backends lay out alike."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for user in [node for _, node in nnx.iter_graph(copy) if isinstance(node, BackendUser)]:
        user.use(backend)
    return copy
