"""The programs of each released manual run on today's code.

`COMMIT/programs` holds them as they were released: each page's Python blocks, each notebook's code cells, and
each example. Never edit them. If CHANGELOG.md breaks one on purpose, add its upgrade step to UPGRADES.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.manual import ROOT, program_of
from tpullm import ConfigError
from tpullm.models import registry


class Upgrade(NamedTuple):
    changelog: str
    """Words of the entry that asks for this step."""
    old: str
    new: str


UPGRADES: dict[str, list[Upgrade]] = {}

MARKERS = {
    "page-testing": "",
    "page-inspecting": "",
    "page-load": "",
    "page-README": "hub",
    "page-reference": "hub",
    "page-datasets": "hub thorough",
    "page-images": "hub thorough",
    "page-research": "hub thorough",
    "page-tools": "hub",
    "page-training": "hub thorough",
    "page-extending": "oracle thorough",
    "page-kernel": "",
    "notebook-1-stepping": "hub thorough",
    "notebook-2-paging": "",
    "notebook-3-policy": "thorough",
    "notebook-4-find-a-bug": "thorough",
    "notebook-5-grammars-drafts-images": "hub thorough",
    "notebook-6-grpo-and-steering": "hub thorough",
    "notebook-7-pallas-and-tpus": "thorough",
    "notebook-8-calculator": "hub thorough",
    "notebook-9-circuits": "hub thorough",
    "example-policies": "slow",
    "example-own_model": "thorough",
    "example-grpo": "hub thorough",
    "example-calculator": "hub thorough",
    "example-draft_head": "hub thorough",
}
ARGUMENTS = {
    "example-grpo": ["--steps", "2"],
    "example-draft_head": ["head", "--topics", "1", "--steps", "2", "--tests", "1"],
}
SCALED_DOWN = {"example-calculator": ("STEPS, GROUP, LENGTH = 20, 8,", "STEPS, GROUP, LENGTH = 2, 2,")}
"""It takes no arguments, and its whole run takes minutes."""

PROGRAMS = sorted(Path(__file__).parent.glob("*/programs/*.txt"))


def marked(path):
    markers = MARKERS[path.stem].split()
    kind, name = path.stem.split("-", 1)
    page = ROOT / ("README.md" if name == "README" else f"docs/{name}.md")
    if kind == "page" and page.exists() and program_of(page) == path.read_text("utf-8"):
        markers.append("thorough")  # tests/test_docs.py runs the very same program
    marks = [getattr(pytest.mark, marker) for marker in markers]
    return pytest.param(path, marks=marks, id=f"{path.parts[-3]}-{path.stem}")


def replaced(source, old, new):
    assert old in source
    return source.replace(old, new)


@pytest.mark.parametrize("path", [marked(path) for path in PROGRAMS])
def test_it_runs(path, tmp_path, monkeypatch):
    source = path.read_text("utf-8")
    for upgrade in UPGRADES.get(path.stem, ()):
        assert upgrade.changelog in (ROOT / "CHANGELOG.md").read_text("utf-8")
        source = replaced(source, upgrade.old, upgrade.new)
    if path.stem in SCALED_DOWN:
        source = replaced(source, *SCALED_DOWN[path.stem])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.stem, *ARGUMENTS.get(path.stem, ())])
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))  # one program registers a family
    if "find-a-bug" in path.stem:  # if it fails halfway, its bug must not stay planted
        from tpullm.sched.blocks import BlockPool

        monkeypatch.setattr(BlockPool, "release", BlockPool.release)
    # The kernel's page gets as far as its last call, which needs a TPU.
    with pytest.raises(ConfigError, match="on a TPU") if path.stem == "page-kernel" else nullcontext():
        exec(compile(source, path, "exec"), {"__name__": "__main__"})
