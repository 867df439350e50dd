"""How csrc/ is compiled. setup.py runs this file before the package exists, so it imports none of it."""

import os
import subprocess
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"

_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
LEVELS = {
    "x86_64": {
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512_vnni": [*_AVX512, "-mavx512vnni", "-DTPULLM_INTEGERS"],
        "avx512_bf16": [*_AVX512, "-mavx512bf16", "-DTPULLM_NARROW"],
    },
    "aarch64": {
        "neon": [],
        "neon_dotprod": ["-march=armv8.2-a+dotprod", "-DTPULLM_INTEGERS"],
        "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm", "-DTPULLM_INTEGERS"],
        "neon_bf16": ["-march=armv8.2-a+bf16", "-DTPULLM_NARROW"],
    },
}
"""Each machine's instruction sets, from the plainest on."""

# Without contraction, a sum's bits do not depend on where the compiler inlined it.
_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
_SHARED = [
    "call.cc",
    "pool.cc",
    "matmul.cc",
    "compact.cc",
    "attention.cc",
    "recurrent.cc",
    "rowwise.cc",
    "dense.cc",
    "library.cc",
]


def checksum() -> int:
    paths = sorted([*SOURCES.rglob("*.cc"), *SOURCES.rglob("*.h")])
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def build(
    compiler: Sequence[str], machine: str, entry: Path, flags: Sequence[str], objects: Path, target: Path
) -> None:
    """Compile the kernels with `entry`, the file that calls them. Raise OSError or CalledProcessError."""
    command = [*compiler, *_FLAGS, "-pthread", f"-DTPULLM_CHECKSUM={checksum()}u", *flags]
    # Of the copies of a standard template, the linker keeps the first. So the plainest code comes first.
    units = {"entry": [str(entry)]}
    units |= {name: [str(SOURCES / name)] for name in _SHARED}
    for level, level_flags in LEVELS[machine].items():
        units[level] = [*level_flags, f"-DTPULLM_LEVEL={level}", str(SOURCES / "level.cc")]

    def compile_unit(name: str) -> None:
        subprocess.run([*command, "-c", *units[name], "-o", objects / f"{name}.o"], check=True)

    objects.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, [*LEVELS[machine], "entry", *_SHARED]))  # the slowest first
    subprocess.run([*command, *(objects / f"{name}.o" for name in units), "-o", target], check=True)
