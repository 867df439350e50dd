"""Where a model's tensors come from: a checkpoint, a seed, or nowhere."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from tpullm.checkpoints.safetensors import Weights
from tpullm.errors import CheckpointError

# Buffers that older versions of transformers saved, and that are derived from the config.
_DERIVED = re.compile(r".*(rotary_emb\.inv_freq|\.attn\.bias|\.attn\.masked_bias)")


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...


class StoredTensors:
    """A checkpoint's tensors. It keeps count of those that have been read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._weights = folder, Weights(folder)
        self._unread = {name for name in self._weights.names if not _DERIVED.fullmatch(name)}
        self.on_read: Callable[[], object] = lambda: None

    def has(self, name: str) -> bool:
        return name in self._weights.names

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not self.has(name):
            raise CheckpointError(f"{self._folder} has no tensor {name!r}, which its config.json calls for")
        tensor = self._weights.read(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name!r} in {self._folder} has shape {tensor.shape}, but its config.json calls for {shape}"
            )
        if name in self._unread:
            self._unread.remove(name)
            self.on_read()
        return tensor

    @property
    def unread(self) -> list[str]:
        return sorted(self._unread)


class RandomTensors:
    """Seeded weights. Each is cut from one short random sequence, so that an 8B model is ready in seconds."""

    def __init__(self, seed: int, dtype: np.dtype) -> None:
        noise = np.random.default_rng(seed % 2**64).standard_normal(1_000_003, np.float32)
        self._noise = (0.02 * noise).astype(dtype)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.resize(np.roll(self._noise, zlib.crc32(name.encode())), shape)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        return values + 1 if is_norm else values


class NoTensors:
    """Shapes alone, for sizing and compiling a model that is never run."""

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.zeros((), np.float16), shape)
