"""Turns on JAX's persistent compilation cache, for a user who has not set one."""

import hashlib
import platform
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tpullm.base.files import cache_folder
from tpullm.config import GIB

_MOST_BYTES = 4 * GIB
_NO_LIMIT = -1
_CPU_INFO = Path("/proc/cpuinfo")
_LEAST_TIME, _JAX_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs", 1.0
_awaiting_first_step = threading.Event()


@cache
def use_default_cache() -> None:
    """The setting is the whole process's, so it is made once, and a later change of the user's stands."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = cache_folder(f"jax-{_kind_of_cpu()}")
    except (OSError, RuntimeError) as error:  # the second is for a user with no home
        warnings.warn(
            f"Compiled programs will not be kept for the next run ({error}). Set JAX_COMPILATION_CACHE_DIR "
            "to a folder that you can write to, or JAX_ENABLE_COMPILATION_CACHE=false to do without.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if settings["jax_compilation_cache_max_size"] == _NO_LIMIT:
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    _awaiting_first_step.set()
    reset_cache()  # if anything has been compiled, JAX may have noted that there is no cache


@contextmanager
def keeping_first_programs() -> Iterator[None]:
    """Keep the programs of the process's first step however fast they compile, to shorten the next start.

    JAX looks at every file of the cache when it adds one, so other quick programs are better left out.
    """
    is_first = _awaiting_first_step.is_set() and jax.config.values[_LEAST_TIME] == _JAX_LEAST_SECONDS
    _awaiting_first_step.clear()
    if is_first:
        jax.config.update(_LEAST_TIME, 0)
    try:
        yield
    finally:
        if is_first:
            jax.config.update(_LEAST_TIME, _JAX_LEAST_SECONDS)


def _kind_of_cpu() -> str:
    """Machines may share a home, and one's code may use instructions that another lacks."""
    text = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    digest = hashlib.sha256((features[1] if features else platform.processor()).encode())
    return f"{platform.machine()}-{digest.hexdigest()[:8]}"
