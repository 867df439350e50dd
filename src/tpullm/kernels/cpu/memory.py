"""Host memory that a CPU device takes over without a copy."""

import math
import threading
import weakref

import numpy as np

_LINE, _HUGE_PAGE = 64, 2 << 20
_CHUNK = 64 << 20


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype).reshape(shape)


class _Arena(threading.local):
    """Lays weights end to end in large chunks, for which NumPy asks Linux for huge pages.

    They then load sooner and stream faster. A chunk is freed with the last array in it.
    """

    chunk: weakref.ref[np.ndarray] | None = None
    used = 0

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size, chunk = math.prod(shape) * dtype.itemsize, self.chunk() if self.chunk else None
        if size > _CHUNK // 4:
            return aligned(shape, dtype)
        if chunk is None or self.used + size > len(chunk):
            chunk = np.empty(_CHUNK, np.uint8)
            self.chunk, self.used = weakref.ref(chunk), -chunk.ctypes.data % _HUGE_PAGE
        start, self.used = self.used, self.used + size + -size % _LINE
        return chunk[start : start + size].view(dtype).reshape(shape)


for_weights = _Arena().take
