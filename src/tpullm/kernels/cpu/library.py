"""Opens the compiled library, and calls it from inside a program."""

import ctypes
import importlib.util
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import jax
import numpy as np
from jaxtyping import Array

from tpullm.base.arguments import config_check
from tpullm.base.resources import allowed_cores, performance_cores
from tpullm.kernels.cpu import toolchain
from tpullm.kernels.cpu.calls import DTYPES, TARGET, Addressed, call_kernel

ISA_VARIABLE = "TPULLM_CPU_ISA"
THREADS_VARIABLE = "TPULLM_NUM_THREADS"
_FEW_THREADS, _MOST_BY_DEFAULT, _MOST_THREADS = 4, 64, 1024
_REINSTALL = "install tpullm again with a C++17 compiler on the PATH (pip's -v shows the build)"


class Unavailable(Exception):
    """Why the native kernels cannot run here."""


class _HostArray(ctypes.Structure):
    """An `Array` of csrc/call.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_ssize_t)),
    )


@dataclass(frozen=True)
class Library:
    level: str
    num_threads: int

    def run(self, kernel: str, inputs: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]) -> None:
        """Fill `results` at once, with no program to compile. Every array must be contiguous."""
        arrays = {**inputs, **results}
        assert all(array.flags.c_contiguous for array in arrays.values())
        described = [
            _HostArray(array.ctypes.data, DTYPES.index(array.dtype.name), array.ndim, array.ctypes.shape)
            for array in arrays.values()
        ]
        names, table = " ".join(arrays).encode(), (_HostArray * len(arrays))(*described)
        if reason := _load().tpullm_run(kernel.encode(), names, table, len(arrays)):
            raise ValueError(f"in the native {kernel} kernel, {reason.decode()}")

    def call(
        self,
        kernel: str,
        inputs: Mapping[str, Array | Addressed | None],
        results: Mapping[str, jax.ShapeDtypeStruct],
        settings: Mapping[str, float],
    ) -> Sequence[Array]:
        """Inputs that are None are left out. A result named "new_x" takes the memory of the input "x"."""
        arrays = {name: array for name, array in inputs.items() if array is not None}
        return call_kernel(kernel, arrays, results, settings)


@cache
def open_library() -> Library:
    """Load the library or raise Unavailable. Its instruction set and threads are chosen once a process."""
    library = _load()
    if library.tpullm_checksum() != toolchain.checksum():
        raise Unavailable(f"their sources have changed since they were compiled; {_REINSTALL}")
    library.tpullm_run.restype = ctypes.c_char_p  # an older library lacks it
    names = itertools.takewhile(bool, map(library.tpullm_level, itertools.count()))
    levels = [name.decode() for name in names]
    if not levels:
        raise Unavailable("this CPU has no AVX2")
    level, num_threads = _capped(levels), choose_num_threads()
    library.tpullm_start(level.encode(), num_threads)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.tpullm_xla_call), platform="cpu")
    return Library(level, num_threads)


@cache
def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tpullm.kernels.cpu._kernels")
    if spec is None:
        raise Unavailable(f"they were not compiled; {_REINSTALL}")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Unavailable(f"their library cannot be loaded ({error}); {_REINSTALL}") from None
    library.tpullm_level.restype, library.tpullm_checksum.restype = ctypes.c_char_p, ctypes.c_uint
    return library


def choose_num_threads() -> int:
    """A step is hundreds of short jobs, each of which waits for its slowest thread.

    So a core's second hardware thread and an efficiency core are used only where there are few others.
    """
    if text := os.environ.get(THREADS_VARIABLE, "").strip():
        return config_check.integer(
            THREADS_VARIABLE, int(text) if text.isdecimal() else text, 1, _MOST_THREADS
        )
    return min(allowed_cores(), max(performance_cores(), _FEW_THREADS), _MOST_BY_DEFAULT)


def _capped(levels: list[str]) -> str:
    if cap := os.environ.get(ISA_VARIABLE):
        known = next(list(names) for names in toolchain.LEVELS.values() if levels[0] in names)
        config_check.choice(ISA_VARIABLE, cap, known)
    return cap if cap in levels else levels[-1]
