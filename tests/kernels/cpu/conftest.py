"""Each test that takes `native` runs on the installed library, and in CI on every instruction set too."""

import re
from functools import cache

import pytest

from tests.kernels.cpu import remote
from tpullm.kernels.cpu import toolchain
from tpullm.kernels.cpu.backend import NativeBackend

REMOTES = [
    pytest.param(
        (machine, level),
        id=level,
        marks=pytest.mark.sanitized if machine == remote.MACHINE else pytest.mark.qemu,
    )
    for machine, levels in toolchain.LEVELS.items()
    for level in levels
    if machine in (remote.MACHINE, "aarch64")
]
_INTEGERS = r"odd_sizes\[.*-int[48]\]|a_rows_bits"
ADDED_BY_LEVEL = {
    "neon_dotprod": _INTEGERS,
    "neon_i8mm": _INTEGERS,
    "neon_bf16": r"a_rows_bits|packed_or_plain|(odd_sizes|each_feature).*-(float|uint4|bfloat16|fp8)\]",
}


def pytest_itemcollected(item):
    """Each of Arm's later levels runs in CI only the tests of what it adds."""
    for level, added in ADDED_BY_LEVEL.items():
        if level in item.name and not re.search(added, item.name):
            item.add_marker("thorough")


@pytest.fixture(scope="session")
def driver_for(tmp_path_factory):
    return cache(lambda machine: remote.build_driver(machine, tmp_path_factory.mktemp(machine)))


@pytest.fixture(scope="session", params=["installed", *REMOTES])
def native(request, driver_for):
    if request.param == "installed":
        yield request.getfixturevalue("installed")
        return
    machine, level = request.param
    if machine == remote.MACHINE and not remote.runs_here(level):
        pytest.skip(f"this CPU cannot run {level}")
    library = remote.Remote(driver_for(machine), level)
    yield NativeBackend.of(library)
    library.close()
