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

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A tiny model would spend most of its time on optimizing its machine code."""
    import jax

    optimized = any(item.get_closest_marker(name) for name in ("hub", "optimized", "tpu_compiler"))
    jax.config.update("jax_disable_most_optimizations", not optimized)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
