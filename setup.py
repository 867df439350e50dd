"""Builds the CPU kernels. If that fails the package is installed without them, and runs on XLA."""

import importlib.util
import os
import platform
import runpy
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

toolchain = runpy.run_path("src/tpullm/kernels/cpu/toolchain.py")


class BuildKernels(build_ext):
    def build_extension(self, extension):
        machine = platform.machine().replace("arm64", "aarch64")
        jaxlib = importlib.util.find_spec("jaxlib")
        if machine not in toolchain["LEVELS"] or jaxlib is None:
            raise CompileError("the kernels need an x86-64 or Arm CPU, and jaxlib's headers")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ["-shared", "-isystem", str(Path(jaxlib.origin).parent / "include")]
        flags += shlex.split(os.environ.get("CXXFLAGS", ""))
        door = toolchain["SOURCES"] / "xla.cc"
        try:
            toolchain["build"](compiler, machine, door, flags, Path(self.build_temp), target)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


setup(
    # The library knows nothing of Python, so one wheel serves every version.
    ext_modules=[Extension("tpullm.kernels.cpu._kernels", [], optional=True, py_limited_api=True)],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
