"""Where a model's tensors come from: a checkpoint, a seed, or nowhere."""

import math
import re
import zlib
from bisect import bisect_left
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from tpullm.errors import CheckpointError
from tpullm.weights.safetensors import SafetensorsFolder
from tpullm.weights.saved import SavedWeights, is_saved
from tpullm.weights.schemes import Scheme

# Buffers that older versions of transformers saved, and that are derived from the config.
_DERIVED = re.compile(r".*(rotary_emb\.inv_freq|\.attn\.bias|\.attn\.masked_bias)")
FLOATS = ("float16", "bfloat16", "float32", "float64")
_SPREAD = 32
"""The standard deviation of random 8-bit values."""


class Tensors:
    names: Collection[str] = ()
    """Those that are stored. A source that makes its tensors up has none."""

    def has(self, name: str) -> bool:
        return name in self.names

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        """Return a tensor of floats, or of quantized values if a `dtype` is given."""
        raise NotImplementedError

    def skip(self, prefix: str) -> None:
        """Leave the tensors whose names start with `prefix` unread on purpose."""


def open_weights(folder: Path) -> SafetensorsFolder | SavedWeights:
    return SavedWeights(folder) if is_saved(folder) else SafetensorsFolder(folder)


class StoredTensors(Tensors):
    """A checkpoint's tensors. It keeps count of those that have been read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._weights = folder, open_weights(folder)
        self.names = self._weights.names
        self._sorted = sorted(self.names)
        self._unread = {name for name in self._weights.names if not _DERIVED.fullmatch(name)}
        self.on_read: Callable[[], object] = lambda: None

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        if not self.has(name):
            raise CheckpointError(f"{self._folder} has no tensor {name!r}, which its config.json calls for")
        tensor = self._weights.read(name)
        # A single number is saved with no axes or with one.
        if tensor.shape != shape and not (shape == () and tensor.size == 1):
            raise CheckpointError(
                f"{name!r} in {self._folder} has shape {tensor.shape}, but its config.json calls for {shape}"
            )
        if tensor.dtype.name not in (FLOATS if dtype is None else [dtype.name]):
            raise CheckpointError(
                f"{name!r} in {self._folder} is stored as {tensor.dtype}, but its config.json calls for "
                f"{'unquantized floats' if dtype is None else dtype}; check quantization_config there"
            )
        self._count(name)
        return tensor.reshape(shape)

    def skip(self, prefix: str) -> None:
        index = bisect_left(self._sorted, prefix)
        while index < len(self._sorted) and self._sorted[index].startswith(prefix):
            self._count(self._sorted[index])
            index += 1

    @property
    def unread(self) -> list[str]:
        return sorted(self._unread)

    def _count(self, name: str) -> None:
        if name in self._unread:
            self._unread.remove(name)
            self.on_read()


class RandomTensors(Tensors):
    """Seeded weights. Each is cut from one short random sequence, so that an 8B model is ready in seconds."""

    def __init__(self, seed: int, dtype: np.dtype) -> None:
        noise = np.random.default_rng(seed % 2**64).standard_normal(1_000_003, np.float32)
        self._noise = (0.02 * noise).astype(dtype)

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        # Scales bring quantized values to about the size of the other weights.
        if name.endswith(("weight_scale", "weight_scale_inv")):
            return np.full(shape, 0.02 / _SPREAD, np.float32)
        if name.endswith("scales"):
            return np.full(shape, 0.003, np.float32) if dtype is None else np.full(shape, 120, dtype)
        noise = np.roll(self._noise, zlib.crc32(name.encode()))
        if dtype is not None:
            return np.resize(_quantized_noise(noise[: math.prod(shape)], dtype), shape)
        values = np.resize(noise, shape)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        return values + 1 if is_norm else values


class NoTensors(Tensors):
    """Shapes alone, for sizing and compiling a model that is never run."""

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        return hollow(shape, np.dtype(np.float16) if dtype is None else dtype)


class TensorReader:
    """The host's half of a `Loader`, which reads the tensors whose names start with `prefix`."""

    tensors: Tensors
    prefix: str
    quantization: str | None
    """What to quantize matrices to as they are loaded."""
    scheme: Scheme | None
    """How the checkpoint's own matrices are quantized."""

    @property
    def module(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.tensors, NoTensors)

    def has(self, name: str) -> bool:
        return self.tensors.has(self.prefix + name)

    def read(self, name: str, *shape: int, dtype: np.dtype | None = None) -> np.ndarray:
        return self.tensors.read(self.prefix + name, shape, dtype)

    def skip(self, *prefixes: str) -> None:
        """Leave tensors unread on purpose. Any others that stay unread make loading fail."""
        for prefix in prefixes:
            self.tensors.skip(self.prefix + prefix)


def hollow(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros that take no memory, even once they are sliced, transposed or reshaped."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


def _quantized_noise(noise: np.ndarray, dtype: np.dtype) -> np.ndarray:
    noise = noise.astype(np.float32)
    if dtype.name in ("uint8", "int32"):  # packed nibbles
        return np.random.default_rng(noise[:8].view(np.uint32)).integers(2**32, size=len(noise)).astype(dtype)
    return np.clip(noise * (_SPREAD / 0.02), -127, 127).astype(dtype)
