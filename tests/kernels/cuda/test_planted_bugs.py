"""Shows that the emulator can fail. Each bug is planted in a copy of the kernels, in a process of its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tpullm.kernels.cuda.source import SOURCES

pytestmark = [pytest.mark.emulated, pytest.mark.cpu_only]
ATTENTION = "AttentionCase(AttentionSpec(2, 1, 16, 0.25), F16, F16, 16)"
MATMUL = "MatmulCase(F16, 1024, U8, 4, FLOAT32, 128, True)"
SCRIPT = """
import pathlib, sys
import jax, numpy as np
from tpullm.kernels.checks import *
from tpullm.kernels.cuda import source
from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS
F16, U8, source.SOURCES = np.dtype("f2"), np.dtype("u1"), pathlib.Path(sys.argv[1])
sys.exit({case}.difference(CudaBackend.emulated(GPUS["{gpu}"].card), jax.devices()[0]))
"""
WRONG, PAST_THE_END, ENDLESS = "differ from XLA's", "heap-buffer-overflow", "it never ends"
THOROUGH = pytest.mark.thorough

# name: (file, text, its replacement, the case, what it must end with, the card)
BUGS = {
    "a missing barrier": ("common.h", "__syncthreads();  // every thread", "//", ATTENTION, WRONG, "a100"),
    "a read past the end": (
        "matmul.cu",
        "min(output, last)",
        "output",
        MATMUL,
        PAST_THE_END,
        "a100",
    ),
    "a wrong fragment layout": (
        "attention.cu",
        "q[f], k[0], k[2]",
        "q[f], k[0], k[1]",
        ATTENTION,
        WRONG,
        "a100",
    ),
}
MORE_BUGS = {
    "a T4's halves swapped": (
        "common.h",
        "a[2].bits, a[3].bits, b1",
        "a[3].bits, a[2].bits, b1",
        MATMUL,
        WRONG,
        "t4",
    ),
    "a copy not awaited": (
        "common.h",
        "await_copies<PENDING>",
        "await_copies<PENDING + 1>",
        MATMUL,
        WRONG,
        "a100",
    ),
    "a row of ldmatrix out of line": (
        "common.h",
        "/ 16 * 8))",
        "/ 16 * 4))",
        ATTENTION,
        "not that of a chunk",
        "a100",
    ),
    "a shuffle by some lanes": (
        "common.h",
        "peak = max_across<4>(peak);",
        "if (quad_member()) peak = max_across<4>(peak);",
        ATTENTION,
        "only some of a warp's lanes",
        "a100",
    ),
    "a split left out": ("merge_attention.cu", "int n = 0;", "int n = 1;", ATTENTION, WRONG, "a100"),
}
CASE_OF_FILE = {
    "common.h": MATMUL,
    "attention.cu": ATTENTION,
    "norm_rows.cu": "NormCase(FLOAT32)",
    "distribution.h": "SamplingCase()",
}
EVERY_BARRIER = {
    f"{file}: {line}": (file, line, "", case, f"{WRONG}|{ENDLESS}|only some of a (block|warp)", "a100")
    for file, case in CASE_OF_FILE.items()
    for line in re.findall(r"__syncthreads\(\);.*", (SOURCES / file).read_text())
}


def run(folder, case, gpu, sanitized):
    environment = {**os.environ, "LD_PRELOAD": "", "ASAN_OPTIONS": "detect_leaks=0"}
    if sanitized:
        names = [f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so")]
        environment["LD_PRELOAD"] = " ".join(subprocess.getoutput(f"c++ {name}") for name in names)
    command = [sys.executable, "-c", SCRIPT.format(case=case, gpu=gpu), folder]
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False, timeout=60
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, stderr=ENDLESS)


@pytest.mark.parametrize(
    "name", [*BUGS, *(pytest.param(name, marks=THOROUGH) for name in MORE_BUGS | EVERY_BARRIER)]
)
def test_a_planted_bug_is_found(tmp_path, name):
    file, text, replacement, case, symptom, gpu = (BUGS | MORE_BUGS | EVERY_BARRIER)[name]
    path = shutil.copytree(SOURCES, tmp_path / "csrc") / file
    assert path.read_text().count(text) == 1
    path.write_text(path.read_text().replace(text, replacement))
    done = run(path.parent, case, gpu, sanitized=symptom == PAST_THE_END)
    assert done.returncode and re.search(symptom, done.stderr), done.stderr[-2000:]


@THOROUGH
@pytest.mark.parametrize("case", CASE_OF_FILE.values())
def test_the_same_cases_pass_with_no_bug(case):
    done = run(SOURCES, case, "a100", sanitized=True)
    assert not done.returncode, done.stderr[-2000:]


def test_every_barrier_is_listed():
    assert sum(path.read_text().count("__syncthreads();") for path in SOURCES.iterdir()) == len(EVERY_BARRIER)
