import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.text.chat.families import speaker
from tests.tools.batch_files.files import text_of
from tpullm.tools.batch_files import run as run_batch
from tpullm.tools.cli import main
from tpullm.tools.flags import DEFAULT_MODEL


@pytest.fixture
def default_model(tmp_path, monkeypatch):
    """Stands in for the default model's files. They never change, since a stored output names them."""
    folder = tmp_path / "default-model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("{{ messages }}\n")
    save_file({"a": np.arange(4, dtype="<f4"), "b": np.ones((2, 3), "<f4")}, folder / "model.safetensors")
    open_snapshot = run_batch.open_snapshot
    monkeypatch.setattr(
        run_batch,
        "open_snapshot",
        lambda name, revision: open_snapshot(folder if name == DEFAULT_MODEL else name, revision),
    )
    return folder


@pytest.fixture
def toy(default_model, monkeypatch):
    """Has a toy answer for any model, and lists the folders that were loaded."""
    loaded = []

    def load(folder, **options):
        loaded.append(folder)
        return speaker("hermes", **options)

    monkeypatch.setattr(run_batch, "Engine", load)
    return loaded


@pytest.fixture
def batch(tmp_path):
    """Runs the command, and returns its status."""

    def run(lines=None, *flags):
        if lines is not None:
            run.source.write_bytes(lines if isinstance(lines, bytes) else text_of(lines).encode())
        return main(["run-batch", "-i", str(run.source), "-o", str(run.output), "--max-tokens", "60", *flags])

    run.source, run.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return run
