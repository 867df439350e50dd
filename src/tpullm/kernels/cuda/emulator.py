"""Compiles the same kernels for a CPU, where csrc/emulator.cc runs them. It needs a C++ compiler."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jax
import jaxlib
import numpy as np

from tpullm.base.files import cache_folder
from tpullm.kernels.cuda import source
from tpullm.kernels.cuda.source import BuildError, c_type

TARGET = "tpullm_emulate_cuda"
IS_SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
"""Whether AddressSanitizer was preloaded into this process. Kernels are then compiled for it."""

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
_SANITIZERS = ["-g", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]


def library_of(text: str, kernel: str, inputs: Sequence[np.dtype | None], results: Sequence[np.dtype]) -> str:
    """Compile a kernel. The compiler holds its parameters to these dtypes. None is an absent array."""
    open_emulator()
    types = [dtype and f"const {c_type(dtype)}" for dtype in inputs] + list(map(c_type, results))
    arguments = [f"({name}*)arrays[{i}]" if name else "nullptr" for i, name in enumerate(types)]
    entry = f'extern "C" void emulated_kernel(void** arrays) {{ {kernel}({", ".join(arguments)}); }}'
    flags = ["-O1", "-DEMULATED", *(_SANITIZERS if IS_SANITIZED else ())]
    return str(_compiled(text + entry, flags))


@cache
def open_emulator() -> None:
    text = f"// {jaxlib.__version__}\n{(source.SOURCES / 'emulator.cc').read_text()}"
    path = _compiled(text, ["-O2", "-isystem", jax.ffi.include_dir()])
    library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)  # the kernels call it
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[TARGET]), platform="cpu")


def _compiled(text: str, flags: Sequence[str]) -> Path:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS, *flags]
    try:
        path = (
            cache_folder("emulator") / f"{hashlib.sha256(repr((text, command)).encode()).hexdigest()[:32]}.so"
        )
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder) / path.name
                command += [f"-I{source.SOURCES}", "-x", "c++", "-", "-o", str(draft)]
                subprocess.run(command, input=text, capture_output=True, text=True, check=True)
                draft.replace(path)
    except (OSError, RuntimeError) as error:
        raise BuildError(f"emulating CUDA needs a C++17 compiler and a cache folder: {error}") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"a kernel could not be compiled for this CPU:\n{error.stderr[:2000]}") from None
    return path
