"""Finds what keeps JAX from an accelerator that the machine has. It starts neither JAX nor a device."""

import ctypes
import os
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

_DEVICE_FILES = Path("/dev")
_CUDA_MAJORS = (12, 13)
_PLUGIN_PARTS = ("plugin", "pjrt")


def installation_problems(platforms: str | None) -> list[str]:
    """Return a message for each kind of accelerator that JAX is wrongly installed for, with the remedy.

    `platforms` is JAX's `jax_platforms`. A device that it leaves out is not looked at.
    """
    wanted = set((platforms or "gpu,tpu").split(","))
    problems = [
        _libtpu_problem() if "tpu" in wanted else None,
        _cuda_problem() if wanted & {"gpu", "cuda"} else None,
    ]
    return [f"{problem} Then restart Python." for problem in problems if problem]


def libtpu_requirement() -> str:
    """Return the pip requirement for the libtpu that this JAX pins."""
    requirements = metadata.requires("jax") or ()
    return next(line.partition(";")[0] for line in requirements if line.startswith("libtpu"))


def _libtpu_problem() -> str | None:
    installed = _version("libtpu")
    if installed is None or not _has_device_file("accel[0-9]*", "vfio/[0-9]*"):
        return None
    pinned = Requirement(libtpu_requirement())
    oldest = next(iter(pinned.specifier)).version.removesuffix(".*")
    if Version(installed) >= Version(oldest):
        return None
    jax = _version("jax")
    return (
        f"libtpu {installed} is older than the {oldest} that JAX {jax} was built for, so TPU kernels may "
        f"not compile. Run `pip install 'jax[tpu]=={jax}'`."
    )


def _cuda_problem() -> str | None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not _has_device_file("nvidiactl", "dxg") or (driver := _driver_cuda_major()) is None:
        return None
    if driver < _CUDA_MAJORS[0]:
        return f"The NVIDIA driver runs CUDA {driver}, which JAX does not. Install driver 580 or later."
    names = {f"jax-cuda{major}-{part}": major for major in _CUDA_MAJORS for part in _PLUGIN_PARTS}
    installed = {name: version for name in names if (version := _version(name))}
    majors, jaxlib = {names[name] for name in installed}, _version("jaxlib")
    stale = [name for name, version in installed.items() if _release(version) != _release(jaxlib)]
    if not installed:
        problem = "This machine has an NVIDIA card, but JAX was installed without CUDA and cannot use it."
    elif len(majors) > 1:
        problem = "JAX has plugins for both CUDA 12 and CUDA 13, and can load only one."
    elif max(majors) > driver:
        problem = f"JAX's plugin is for CUDA {max(majors)}, but the NVIDIA driver runs CUDA {driver} at most."
    elif stale:
        problem = f"{stale[0]} is version {installed[stale[0]]}, and jaxlib {jaxlib} needs its own version."
    else:
        return None
    major = min(driver, _CUDA_MAJORS[-1])
    command = f"pip install 'jax[cuda{major}]=={_version('jax')}'"
    if others := [name for name in installed if names[name] != major]:
        command = f"pip uninstall -y {' '.join(others)} && {command}"
    return f"{problem} Run `{command}`."


def _driver_cuda_major() -> int | None:
    """Return the newest CUDA that the NVIDIA driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def _has_device_file(*patterns: str) -> bool:
    return any(any(_DEVICE_FILES.glob(pattern)) for pattern in patterns)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str | None) -> tuple[int, ...]:
    """JAX matches its plugin by these numbers, whatever follows them."""
    return Version(version).release if version else ()
