"""An output goes on from where it stopped, and only with the same input, model and settings."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.tools.batch_files.files import PLAIN, results, text_of
from tests.weights.mock_hub import serving
from tpullm import Engine
from tpullm.tools.batch_files import input_file
from tpullm.tools.batch_files import run as run_batch
from tpullm.tools.batch_files.output_file import OutputFile, model_fingerprint

HERE = Path(__file__).parent


def keep_two_results(batch):
    kept = b"".join(batch.output.read_bytes().splitlines(keepends=True)[:2])
    batch.output.write_bytes(kept)
    return kept


def train(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["b"][1, 2] += 1
    save_file(tensors, folder / "model.safetensors")


def test_it_goes_on_from_wherever_the_output_was_cut(toy, batch):
    batch(PLAIN)
    whole, data = results(batch.output), batch.output.read_bytes()
    edge = data.index(b"\n")
    for cut in [
        data[:1],
        data[:40],
        data[:edge],
        data[: edge + 1],
        data[: edge + 9],
        data[:-9] + bytes(9),
        data,
    ]:
        batch.output.write_bytes(cut)
        assert batch(None, "--max-num-seqs", "2") == 0 and results(batch.output) == whole


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda batch: batch(PLAIN[1:]), "another input"),
        (lambda batch: batch(None, "--seed", "1"), "made without --seed"),
        (lambda batch: batch(None, "--max-tokens", "9"), "made with --max-tokens 60"),
        (lambda batch: batch(None, "--max-model-len", "9"), "made without --max-model-len"),
        (lambda batch: batch.output.write_text("my notes") and batch(), "not a result"),
        (lambda batch: shutil.copy(batch.source, batch.output) and batch(), "not a result"),
        (lambda batch: batch([json.dumps(PLAIN, indent=1)]), "one JSON value"),
    ],
)
def test_another_output_is_refused_and_left_alone(toy, batch, capsys, change, cause):
    batch(PLAIN)
    before = batch.output.read_bytes()
    assert change(batch) == 1 and cause in capsys.readouterr().err
    assert batch.output.read_bytes() in (before, b"my notes", text_of(PLAIN).encode())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (train, "other weights"),
        (lambda folder: (folder / "config.json").write_text('{"rope_theta": 1}'), "another config.json"),
        (lambda folder: (folder / "generation_config.json").write_text("{}"), "generation_config.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"), "chat template"),
    ],
)
def test_a_folder_that_was_saved_over_is_refused(toy, batch, default_model, capsys, change, cause):
    batch(PLAIN)
    change(default_model)
    assert batch() == 1 and cause in capsys.readouterr().err  # Every line has its result.
    kept = keep_two_results(batch) + b'{"id": "ba'
    batch.output.write_bytes(kept)
    assert batch() == 1 and batch.output.read_bytes() == kept and len(toy) == 1


def test_a_copy_in_other_shards_resumes_at_another_speed(toy, batch, default_model, tmp_path):
    batch(PLAIN)
    choices = [record["response"]["body"]["choices"] for record in results(batch.output)]
    keep_two_results(batch)
    copy = shutil.copytree(default_model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(default_model / "model.safetensors")
    for name, tensor in tensors.items():
        save_file({name: tensor}, copy / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    (copy / "chat_template.jinja").write_bytes(b"{{ messages }}\r\n")
    (copy / "README.md").write_text("A copy.")
    (copy / "chat_template.json").write_text("{}")  # It is never read beside chat_template.jinja.
    assert batch(None, "--model", str(copy), "--block-size", "4", "--seed", "0", "--dtype", "auto") == 0
    assert [record["response"]["body"]["choices"] for record in results(batch.output)] == choices


def test_a_branch_that_moved_names_the_commit_that_resumes(
    toy, batch, default_model, tmp_path, monkeypatch, capsys
):
    def files():
        return {path.name: path.read_bytes() for path in default_model.iterdir()}

    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.files, commit = files(), hub.commits["main"]
        batch(PLAIN, "--model", "owner/name")
        whole = results(batch.output)
        keep_two_results(batch)
        train(default_model)
        hub.push(files())
        assert batch(None, "--model", "owner/name") == 1 and f"--revision {commit}" in capsys.readouterr().err
        assert batch(None, "--model", "owner/name", "--revision", commit) == 0
    assert results(batch.output) == whole


def test_weights_that_are_saved_while_they_load_answer_nothing(toy, batch, monkeypatch, capsys):
    load = run_batch.Engine
    monkeypatch.setattr(
        run_batch, "Engine", lambda folder, **options: train(folder) or load(folder, **options)
    )
    assert batch(PLAIN) == 1 and "changed while it was being loaded" in capsys.readouterr().err
    assert not results(batch.output)


@pytest.mark.slow
def test_a_checkpoint_is_known_by_its_weights_and_not_by_its_save(tiny_llama, tmp_path):
    def fingerprint(engine):
        engine.save_checkpoint(tmp_path)
        return model_fingerprint(run_batch.open_snapshot(tmp_path).folder, with_weights=True)

    with Engine(tiny_llama) as engine:
        first = fingerprint(engine)
        assert fingerprint(engine) == first
        engine.update_weights(
            {"model.norm.weight": load_file(tiny_llama / "model.safetensors")["model.norm.weight"] + 1}
        )
        assert fingerprint(engine)["weights"] != first["weights"]


_LONG = [{"prompt": "a", "max_tokens": 2, "filler": f"{index:9000}"} for index in range(8)]


@pytest.mark.parametrize(
    ("changed", "num_results"),
    [
        ([*_LONG[:6], _LONG[6] | {"prompt": "b"}, _LONG[7]], 6),
        ([_LONG[0] | {"prompt": "b"}, *_LONG[1:]], 8),
        ([*_LONG, _LONG[0]], 8),
        (_LONG[:5], 5),
    ],
    ids=["ahead", "behind", "appended", "cut"],
)
def test_an_input_that_changes_stops_the_run(toy, batch, monkeypatch, capsys, changed, num_results):
    monkeypatch.setattr(input_file, "CHUNK_SIZE", 1)
    batch(_LONG)
    whole, write = results(batch.output), OutputFile.write
    batch.output.unlink()

    def change_and_write(*arguments):
        batch.source.write_text(text_of(changed))
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", change_and_write)
        assert batch(None, "--max-num-seqs", "1") == 1 and "changed during the run" in capsys.readouterr().err
    assert results(batch.output) == whole[:num_results]
    assert batch(_LONG) == 0 and results(batch.output) == whole


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_output_is_resumed_and_then_tied_to_the_weights(toy, batch, default_model, capsys, version):
    stored = (HERE / f"output-v{version}.jsonl").read_bytes()
    batch.output.write_bytes(stored)
    assert batch(PLAIN, "--temperature", "0") == 1
    assert batch() == 0 and batch.output.read_bytes().startswith(stored)
    assert ("but not its weights" in capsys.readouterr().err) == (version == 1)
    assert [record["tpullm"]["line"] for record in results(batch.output)] == [1, 2, 3, 4, 5, 6]
    train(default_model)
    assert batch() == 1 and "other weights" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_and_kill_lose_and_double_nothing(batch, tiny_llama, capsys):
    flags = [
        "--model",
        str(tiny_llama),
        "--max-num-seqs",
        "1",
        "--max-num-batched-tokens",
        "1",
        "--max-tokens",
        "60",
    ]
    batch([{"prompt": [3 + i], "ignore_eos": True} for i in range(40)], *flags)
    whole, output = results(batch.output), batch.output
    output.write_bytes(b"")
    # A job in the background inherits a SIGINT that is ignored.
    script = (
        "import signal, tpullm.tools.cli as c; signal.signal(2, signal.default_int_handler); exit(c.main())"
    )
    command = [sys.executable, "-c", script, "run-batch", "-i", batch.source, "-o", output, *flags]
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        size = output.stat().st_size
        with subprocess.Popen(command) as child:
            while output.stat().st_size == size and child.poll() is None:
                time.sleep(0.005)
            child.send_signal(signal.SIGSTOP)
            assert batch(None, *flags) == 1 and "another run" in capsys.readouterr().err
            child.send_signal(stop)
            child.send_signal(signal.SIGCONT)
        assert child.returncode == status and output.read_bytes().count(b"\n") < 40
    assert batch(None, *flags) == 0 and results(output) == whole
