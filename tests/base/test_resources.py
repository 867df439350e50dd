"""Limits of cgroups, in folders that are laid out as Linux lays them out."""

import gc
import os
from types import SimpleNamespace

import psutil
import pytest

from tpullm import ConfigError, Engine
from tpullm.base import resources
from tpullm.base.resources import allowed_cores, available_memory
from tpullm.kernels.cpu.library import choose_num_threads

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Put the process in these cgroups, on a machine with 8 cores and 64 GiB available."""
    monkeypatch.setattr(resources, "_OWN_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def lay_out(path, files, root="/"):
        (tmp_path / "cgroup").write_text(
            f"4:cpuset:/other\n3:cpu,cpuacct:{path}\n2:memory:{path}\n0::{path}\n"
        )
        (tmp_path / "mountinfo").write_text(
            "21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"30 21 0:26 {root} {tmp_path}/v2 rw shared:4 master:2 - cgroup2 cgroup2 rw,nsdelegate\n"
            f"31 21 0:27 {root} {tmp_path}/cpuset rw - cgroup cgroup rw,cpuset\n"
            f"32 21 0:28 {root} {tmp_path}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"33 21 0:29 {root} {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
        )
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return lay_out


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("path", "files", "cores"),
    [
        ("/", {"v2/cpu.max": "150000 100000"}, 2),
        ("/", {"v2/cpu.max": "max 100000"}, 8),
        ("/", {"v2/cpu.max": "9900 100"}, 8),
        ("/jobs/7", {"v2/jobs/7/cpu.max": "300000 100000", "v2/jobs/8/cpu.max": "1000 100000"}, 3),
        ("/jobs/7", {"v2/jobs/7/cpu.max": "max 100000", "v2/jobs/cpu.max": "5000 100000"}, 1),
        ("/jobs/7", v1_quota("cpu,cpuacct/jobs/7", 600000) | v1_quota("cpu,cpuacct/jobs", 400000), 4),
        ("/jobs/7", v1_quota("cpu,cpuacct/jobs/7", -1), 8),
    ],
)
def test_the_tightest_quota_bounds_the_cores(lay_out, path, files, cores):
    lay_out(path, files)
    assert allowed_cores() == cores


def test_a_container_may_see_only_its_own_part_of_the_hierarchy(lay_out):
    lay_out(r"/docker/a\x2db", v1_quota("cpu,cpuacct", 200000), root=r"/docker/a\134x2db")
    assert allowed_cores() == 2
    lay_out("/docker/c", {}, root="/docker/d")
    assert allowed_cores() == 8


def test_a_system_without_cgroups_has_all_of_the_machine(lay_out):
    assert (allowed_cores(), available_memory()) == (8, 64 * GIB)


def cpus(field, values):
    return {f"system/cpu/cpu{number}/{field}": value for number, value in enumerate(values)}


def in_pairs(count):
    return [f"{number // 2 * 2}-{number // 2 * 2 + 1}" for number in range(count)]


SIBLINGS = "topology/thread_siblings_list"
INTEL_HYBRID = cpus(SIBLINGS, [*in_pairs(12), *range(12, 20)]) | {"cpu_atom/cpus": "12-15,16,17-19"}


@pytest.mark.parametrize(
    ("affinity", "files", "threads"),
    [
        (range(16), cpus(SIBLINGS, in_pairs(16)), 8),
        (range(0, 16, 2), cpus(SIBLINGS, in_pairs(16)), 8),
        (range(2), cpus(SIBLINGS, in_pairs(2)), 2),
        (range(6), cpus(SIBLINGS, in_pairs(6)), 4),
        (range(20), INTEL_HYBRID, 6),
        (range(12, 20), INTEL_HYBRID, 8),
        (range(10), cpus("cpu_capacity", [380] * 4 + [870] * 5 + [1024]), 6),
        (range(12), {}, 12),
        (range(192), {}, 64),
        (range(16), cpus(SIBLINGS, in_pairs(16)) | {"v2/cpu.max": "300000 100000"}, 3),
    ],
)
def test_the_kernels_take_a_thread_for_each_fast_core(
    lay_out, tmp_path, monkeypatch, affinity, files, threads
):
    lay_out("/", files)
    monkeypatch.setattr(resources, "_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity)
    monkeypatch.delenv("TPULLM_NUM_THREADS", raising=False)
    assert choose_num_threads() == threads
    monkeypatch.setenv("TPULLM_NUM_THREADS", "100")
    assert choose_num_threads() == 100


@pytest.mark.parametrize("text", ["0", "-2", "four", "2.5", "5000"])
def test_a_bad_number_of_threads_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("TPULLM_NUM_THREADS", text)
    with pytest.raises(ConfigError, match=f"TPULLM_NUM_THREADS must be .*{text}"):
        choose_num_threads()


def test_a_load_leaves_the_collector_as_it_was_even_if_it_fails(tiny_llama):
    before = gc.get_threshold()
    Engine(tiny_llama)
    with pytest.raises(ConfigError):
        Engine(tiny_llama, max_model_len=10**9)
    assert gc.get_threshold() == before


def v2_memory(folder, limit, high="max"):
    stat = f"anon {GIB}\nfile {3 * GIB}\nshmem {GIB}\nactive_file {GIB}\ninactive_file {GIB}"
    files = {"max": limit, "high": high, "current": 4 * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in files.items()}


def v1_memory(folder, limit):
    stat = f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 4 * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        (v2_memory("v2/jobs/7", 5 * GIB), 3),
        (v2_memory("v2/jobs/7", "max") | v2_memory("v2/jobs", 6 * GIB), 4),
        (v2_memory("v2/jobs/7", 9 * GIB, high=GIB), 0),
        (v2_memory("v2/jobs/7", 100 * GIB), 64),
        (v1_memory("memory/jobs/7", V1_UNLIMITED), 64),
        (v1_memory("memory/jobs/7", V1_UNLIMITED) | v1_memory("memory/jobs", 7 * GIB), 5),
    ],
)
def test_memory_is_what_the_tightest_limit_leaves_besides_cached_files(lay_out, files, gib):
    lay_out("/jobs/7", files)
    assert available_memory() == gib * GIB


def test_a_pool_fits_its_container_or_is_refused(lay_out, tiny_llama):
    unlimited = Engine(tiny_llama).state().num_blocks
    lay_out("/", {"v2/memory.max": 1_000_000, "v2/memory.current": 0})
    block_bytes = 16 * 2 * 2 * 2 * 8 * 4
    assert Engine(tiny_llama).state().num_blocks < 500_000 // block_bytes < unlimited
    with pytest.raises(ConfigError, match="GiB are free"):
        Engine(tiny_llama, num_blocks=1000)
