"""The native kernels in a process of their own, built with sanitizers or for another CPU."""

import math
import platform
import subprocess
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from tpullm.kernels.cpu import toolchain
from tpullm.kernels.cpu.calls import DTYPES

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror", "-I", str(toolchain.SOURCES)]
SANITIZED = [
    "-O1",
    "-fsanitize=address",
    "--param=asan-instrumentation-with-call-threshold=0",
]  # builds sooner
MACHINE = platform.machine().replace("arm64", "aarch64")


class Refused(Exception):
    pass


def cpu_flags():
    return set(Path("/proc/cpuinfo").read_text().split())


def runs_here(level):
    """Directly, or with emulated.h."""
    return MACHINE != "x86_64" or level == "avx2" or "avx512bw" in cpu_flags()


def build_driver(machine, folder):
    """The command that starts it."""
    program = folder / "driver"
    if machine != MACHINE:
        compiler, flags, command = f"{machine}-linux-gnu-g++", ["-static"], [f"qemu-{machine}", program]
    else:
        emulates = runs_here("avx512") and machine == "x86_64" and "avx512_bf16" not in cpu_flags()
        shim = ["-include", str(HERE / "emulated.h")] if emulates else []
        compiler, flags, command = "g++", SANITIZED + shim, [program]
    # Every install compiles the levels that cannot run here, so the smallest stands in for them.
    stand_in = [*toolchain.LEVELS["x86_64"]["avx2"], "-DTPULLM_INTEGERS", "-O0", "-Wno-unused-function"]
    idle = {level: stand_in for level in toolchain.LEVELS["x86_64"] if not runs_here(level)}
    with mock.patch.dict(toolchain.LEVELS["x86_64"], idle):
        toolchain.build([compiler], machine, HERE / "driver.cc", STRICT + flags, folder, program)
    return command


class Remote:
    """Stands in for a `Library`."""

    num_threads = 3

    def __init__(self, command, level):
        self.level = level
        self._process = subprocess.Popen([*command, level], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout.readline() == b"ready\n"

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def run(self, kernel, inputs, results):
        for array, filled in zip(results.values(), self.call(kernel, inputs, results, {}), strict=True):
            array[...] = filled

    def call(self, kernel, inputs, results, settings):
        given = {name: array for name, array in inputs.items() if array is not None}
        if any(isinstance(array, jax.core.Tracer) for array in given.values()):
            return jax.pure_callback(
                lambda given: self.call(kernel, given, results, settings), list(results.values()), given
            )
        given = {name: np.asarray(array) for name, array in given.items()}
        numbers = [len(settings), len(given) + len(results), len(given), *map(float, settings.values())]
        for name, array in (given | results).items():
            dtype = DTYPES.index(array.dtype.name) if array.dtype.name in DTYPES else len(DTYPES)
            alias = list(given).index(name[4:]) if name.startswith("new_") else -1
            numbers += [dtype, _size(array), alias, len(array.shape), *array.shape]
        lines = [kernel, " ".join([*given, *results]), " ".join(settings), " ".join(map(str, numbers)), ""]
        self._process.stdin.write("\n".join(lines).encode() + b"".join(a.tobytes() for a in given.values()))
        self._process.stdin.flush()
        answer = self._process.stdout.readline()
        assert answer, "the kernel crashed"
        if answer.strip():
            raise Refused(answer.decode())
        read = self._process.stdout.read
        return [np.frombuffer(read(_size(t)), t.dtype).reshape(t.shape) for t in results.values()]


def _size(array):
    return math.prod(array.shape) * array.dtype.itemsize
