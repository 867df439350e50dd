"""Compiles a kernel to PTX with NVRTC, which needs no driver and no other compiler."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from tpullm.kernels.cuda import source
from tpullm.kernels.cuda.source import BuildError

_LATER_VERSION = re.compile(r"^\.version (8\.[4-9]|9\.\d+)$", re.MULTILINE)
"""A driver refuses PTX of a later version than its own, and pip's NVRTC is often the later of the two. So PTX
is marked as 8.3, which has all that the kernels use, and which drivers take from 545 on."""


@cache
def ptx_of(text: str, capability: int) -> str:
    """The driver compiles the result for the card at hand, which may be of any later capability."""
    nvrtc = _open_nvrtc()
    options = ["-std=c++17", "-default-device", f"-arch=compute_{capability}", f"-I{source.SOURCES}"]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BuildError(f"NVRTC could not compile a kernel:\n{log[:-1].decode()[:2000]}")
        ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return _LATER_VERSION.sub(".version 8.3", ptx[:-1].decode())


@cache
def _open_nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        remedy = "run `pip install cuda-bindings nvidia-cuda-nvrtc`"
        raise BuildError(f"NVRTC cannot be loaded ({reason}); {remedy}") from None
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC 13.0 does not look beside itself
        ctypes.CDLL(str(builtins))
    return nvrtc
