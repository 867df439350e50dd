"""Each notebook runs in a real kernel, and is stored with its outputs."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_what_is_stored(path, tmp_path):
    import nbclient
    import nbformat

    def shown(notebook):
        return [
            {kind for o in cell.get("outputs", ()) for kind in o.get("data", ())} for cell in notebook.cells
        ]

    ran = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    assert shown(ran) == shown(nbformat.read(path, 4))


def test_they_are_stored_run_and_without_errors():
    assert len(NOTEBOOKS) == 7
    for path in NOTEBOOKS:
        cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
        assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
        assert not any("ename" in o or o.get("name") == "stderr" for cell in cells for o in cell["outputs"])
