"""Settings that must be in place before JAX starts, and the checkpoints that many tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.tiny_models import write_tiny_llama

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads spin, on cores that other workers need

REAL_OPTIONS = {}
# What differs between versions: JAX's compiler and FFI, Orbax, and Python's tracing and `re`.
BOTH_VERSIONS = (
    "core/",
    "grammar/",
    "kernels/cpu/",
    "kernels/test_pallas.py",
    "runtime/",
    "training/test_checkpoints.py",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(BOTH_VERSIONS):
        item.add_marker("both_versions")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A tiny model would spend most of its time on optimizing its machine code."""
    import jax

    from tpullm.runtime.platform import CPU_COMPILER_OPTIONS

    optimized = any(item.get_closest_marker(name) for name in ("hub", "optimized", "tpu_compiler"))
    jax.config.update("jax_disable_most_optimizations", not optimized)
    level = "xla_backend_optimization_level"
    real = REAL_OPTIONS.setdefault(level, CPU_COMPILER_OPTIONS[level])
    CPU_COMPILER_OPTIONS[level] = real if optimized else 0


@pytest.fixture(scope="session")
def installed():
    """The native kernels that were built with the package."""
    from tpullm.kernels.cpu.library import Unavailable, open_library
    from tpullm.kernels.cpu.native import NativeKernels

    try:
        return NativeKernels.of(open_library())
    except Unavailable as reason:
        pytest.skip(f"the native kernels cannot run, because {reason}")


@pytest.fixture(params=["xla", "native"])
def kernels(request):
    from tpullm.kernels.base import XLA

    return XLA if request.param == "xla" else request.getfixturevalue("installed")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
