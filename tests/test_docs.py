"""The examples in the docs and the notebooks run. A page's blocks share their variables."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "docs/testing.md",
        "notebooks/stepping.ipynb",
        pytest.param("docs/reference.md", marks=pytest.mark.hub),
        pytest.param("README.md", marks=pytest.mark.hub),
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    text = (ROOT / page).read_text()
    if page.endswith(".ipynb"):
        blocks = [
            "".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"
        ]
    else:
        blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})
