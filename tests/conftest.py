"""What every test runs under, and the checkpoints that many share."""

import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tests import compiling, shapes
from tests.tiny_models import write_tiny_llama

shapes.install()

# What differs between versions: JAX's compiler and FFI, Orbax, and Python's tracing and `re`.
BOTH_VERSIONS = (
    "engine/test_",
    "text/grammar/",
    "kernels/cpu/",
    "kernels/test_pallas.py",
    "executor/",
    "training/test_checkpoints.py",
)

ON_GPU = not os.environ["JAX_PLATFORMS"].startswith("cpu")
LACKS_DEVICES = re.compile(
    r"at most this host's \d+ devices|is for (CPU|TPU)s, and this engine runs on a GPU"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    purpose = (
        "keep each of -n's workers on one core, which is a fifth faster and leaves the kernels one thread"
    )
    parser.addoption("--one-core-each", action="store_true", help=purpose)


def pytest_configure(config):
    if config.getoption("--one-core-each") and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(BOTH_VERSIONS):
        item.add_marker("both_versions")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if ON_GPU and item.get_closest_marker("cpu_only"):
        pytest.skip("it is about CPUs, or needs their virtual devices")
    compiling.optimize(any(item.get_closest_marker(name) for name in ("hub", "optimized", "tpu_compiler")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """On a GPU, a test is skipped if its engine asks for devices that the machine lacks."""
    report = yield
    if ON_GPU and report.failed and call.excinfo and (found := LACKS_DEVICES.search(str(call.excinfo.value))):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], found[0])
    return report


@pytest.fixture(autouse=True)
def true_shapes():
    shapes.calls.clear()
    yield
    found, shapes.violations[:] = sorted(set(shapes.violations)), []
    assert not found, "\n".join(["Arrays do not fit their annotations:", *found])


@pytest.fixture(scope="session")
def installed():
    """The native kernels that were built with the package."""
    from tpullm.kernels.cpu.backend import NativeBackend
    from tpullm.kernels.cpu.library import Unavailable, open_library

    if ON_GPU:
        pytest.skip("the native kernels are for CPUs")
    try:
        return NativeBackend.of(open_library())
    except Unavailable as reason:
        pytest.skip(f"the native kernels cannot run, because {reason}")


@pytest.fixture(params=["xla", "native"])
def kernels(request):
    from tpullm.kernels.backend import XLA

    return XLA if request.param == "xla" else request.getfixturevalue("installed")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
