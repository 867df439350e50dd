"""What each release offered is still there. The tests of traces and checkpoints open its samples."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}
NEEDS_AN_EXTRA = {"tpullm.evaluation": pytest.mark.oracle}


def breaks(then, now):
    """Why a call that fitted the parameters `then` might not fit `now`."""
    # A default that is a dataclass may gain fields at its end.
    now = [next((old for old in then if new.startswith(old.removesuffix(")") + ", ")), new) for new in now]
    positional = [entry for entry in then if " POSITIONAL" in entry]
    if now[: len(positional)] != positional:
        return "its positional parameters changed"
    if gone := [entry for entry in then if entry not in now]:
        return f"it lost or changed {gone}"
    if new := [
        entry for entry in now if entry not in then and entry.endswith("required") and "VAR_" not in entry
    ]:
        return f"it now needs {new}"
    return None


def test_a_break_is_recognized():
    def parameters(source):
        return surface.parameters(eval(f"lambda {source}: None"))

    then = parameters("a, b=1, *, c=2")
    assert not breaks(then, parameters("a, b=1, more=0, *, d=0, c=2"))
    for now in ("b, a=1, *, c=2", "a, b=2, *, c=2", "a, b=1", "a, b=1, *, c=2, d"):
        assert breaks(then, parameters(now))


@pytest.mark.parametrize(
    ("release", "module"),
    [
        pytest.param(release, module, marks=NEEDS_AN_EXTRA.get(module, ()))
        for release in sorted(RELEASES)
        for module in RELEASES[release]["modules"]
    ],
)
def test_names_and_parameters(release, module):
    then, now = RELEASES[release]["modules"][module], surface.of_module(module)
    assert then and not then.keys() - now.keys()
    assert not {name: why for name in then if then[name] and (why := breaks(then[name], now[name]))}


@pytest.mark.parametrize("release", sorted(RELEASES))
def test_flags(release):
    for command, flags in RELEASES[release]["commands"].items():
        assert "--dtype" in flags and set(flags) <= set(surface.flags(command))
