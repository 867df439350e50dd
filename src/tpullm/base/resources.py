"""The cores and the memory that this process may use, which in a container are less than the machine's."""

import ctypes
import gc
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import psutil

_OWN_PROC = Path("/proc/self")
_NEVER = 2**30
_DEVICES = Path("/sys/devices")
_MEMORY_FILES = (
    # The limit, the usage, and the prefix in memory.stat of the totals that include nested groups.
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def allowed_cores() -> int:
    """Count the cores of the process's affinity, or fewer under a cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        match (_read(group / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdecimal():  # no quota is "max" or -1
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def performance_cores() -> int:
    """Count the physical cores of the process's affinity, leaving out a hybrid CPU's efficiency cores."""
    if not hasattr(os, "sched_getaffinity"):
        on_apple_silicon = subprocess.getoutput("sysctl -n hw.perflevel0.physicalcpu")
        return int(on_apple_silicon) if on_apple_silicon.isdecimal() else psutil.cpu_count(logical=False) or 1
    allowed = set(os.sched_getaffinity(0))
    # Intel's efficiency cores are listed. Arm's have a capacity well below that of the fastest.
    allowed = allowed - _cpu_list(_read(_DEVICES / "cpu_atom/cpus")) or allowed
    folders = [_DEVICES / f"system/cpu/cpu{number}" for number in allowed]
    capacities = {folder: int(_read(folder / "cpu_capacity") or 1) for folder in folders}
    fastest = max(capacities.values())
    fast = [folder for folder in folders if capacities[folder] > 2 / 3 * fastest]
    return len({_read(folder / "topology/thread_siblings_list") or folder for folder in fast})


def available_memory() -> int:
    """Count the bytes that the process can take before the machine or one of its cgroups runs out."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read(group / limit_file).strip()
            if limit.isdecimal():
                # Usage includes cached files, such as the checkpoint, which the kernel drops to make room.
                cached = sum(int(stats.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
                used = int(_read(group / usage_file) or 0) - cached
                available = min(available, int(limit) - used)
    return max(0, available)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc would keep it, in pieces that later arrays do not fit."""
    gc.collect(0)  # JAX lets go of the NumPy arrays under its own at the next collection, however small
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Put off the collections that walk the whole heap, which in a large process take seconds.

    Loading would set off many, and one would use up the time that a template or a tool's schema is allowed.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # an outer block or another thread will put it back
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and of those above it, since each one's limit binds."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read(_OWN_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for line in _read(_OWN_PROC / "mountinfo").splitlines():
        place, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container is often shown only its own part of the hierarchy, which begins at `root`.
        root, mount_point = map(_unescaped, place.split()[3:5])
        if paths[kind].is_relative_to(root):
            inside = paths[kind].relative_to(root)
            yield from (Path(mount_point, level) for level in (inside, *inside.parents))


def _cpu_list(text: str) -> set[int]:
    """Read Linux's form of a set of CPUs, such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def _unescaped(field: str) -> str:
    """Undo mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _read(path: Path) -> str:
    """Return a file's text, or nothing where the system has no such file or hides it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
