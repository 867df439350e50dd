"""Settings that must be in place before JAX starts, and that make tiny models compile quickly."""

import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, workers share the card
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads spin, on cores that other workers need

REAL_OPTIONS = {}


def optimize(wanted):
    """A tiny model would spend most of its time on optimizing its machine code."""
    import jax

    from tpullm.kernels.cpu.backend import CPU_COMPILER_OPTIONS

    jax.config.update("jax_disable_most_optimizations", not wanted)
    level = "xla_backend_optimization_level"
    real = REAL_OPTIONS.setdefault(level, CPU_COMPILER_OPTIONS[level])
    CPU_COMPILER_OPTIONS[level] = real if wanted else 0
