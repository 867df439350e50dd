"""Each notebook runs in a real kernel, and is stored with its outputs."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


def marked(path):
    """The longest four wait for --thorough, since the docs' examples run the same calls."""
    return pytest.param(
        path,
        marks=[pytest.mark.thorough] * path.stem.endswith(("steering", "calculator", "circuits", "kv-cache")),
    )


def shown(cell):
    """Its kinds of output and their text: the first word alone, if it "varies" with the CPU or a library."""
    outputs = [output for output in cell.get("outputs", ()) if output.get("name") != "stderr"]
    text = "".join(output.get("text") or output.data["text/plain"] for output in outputs)
    if "varies" in cell.metadata.get("tags", ()):
        text = re.sub(r"\d+", "0", re.match(r"\W*\w+", text)[0])
    return {kind for output in outputs for kind in output.get("data", ())}, text


@pytest.mark.notebook
@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS], ids=lambda path: path.stem)
def test_it_runs_and_shows_what_is_stored(path, tmp_path):
    import nbclient
    import nbformat

    ran = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    for now, stored in zip(ran.cells, nbformat.read(path, 4).cells, strict=True):
        assert shown(now) == shown(stored), stored.source


def test_they_are_stored_run_and_without_errors():
    assert len(NOTEBOOKS) == 10
    for path in NOTEBOOKS:
        cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
        assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
        assert not any("ename" in o or o.get("name") == "stderr" for cell in cells for o in cell["outputs"])
