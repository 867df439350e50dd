"""The examples in the docs run. A page's blocks share their variables."""

import re
from pathlib import Path

import pytest

from tpullm.models import registry

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "docs/testing.md",
        pytest.param("docs/extending.md", marks=pytest.mark.oracle),
        "docs/inspecting.md",
        "docs/load.md",
        pytest.param("docs/images.md", marks=pytest.mark.hub),
        pytest.param("docs/research.md", marks=pytest.mark.hub),
        pytest.param("docs/training.md", marks=pytest.mark.hub),
        pytest.param("docs/reference.md", marks=pytest.mark.hub),
        pytest.param("docs/tools.md", marks=pytest.mark.hub),
        pytest.param("docs/datasets.md", marks=pytest.mark.hub),
        pytest.param("README.md", marks=pytest.mark.hub),
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    exec(compile("\n".join(blocks), page, "exec"), {})
