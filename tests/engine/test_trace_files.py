"""Recording and exporting cost nobody a file, whatever the disk does."""

import resource
import shutil
from contextlib import contextmanager

import pytest

from tests.helpers import finals, greedy, run
from tpullm import ConfigError, TraceError, viz
from tpullm.engine import trace as trace_file
from tpullm.testing import load_trace, replay, toy_engine


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def recorded(path, prompt=(1, 2)):
    engine = toy_engine(record=path, num_blocks=8)
    engine.generate([list(prompt)], greedy(3))
    return engine


@pytest.mark.parametrize("room", [0, 30, 400])
@pytest.mark.parametrize("then", ["step", "close", "drop"])
def test_a_full_disk_warns_once_and_the_file_catches_up(tmp_path, monkeypatch, room, then):
    engine, lines = recorded(path := tmp_path / "run.jsonl"), []
    monkeypatch.setattr(
        trace_file, "encode", lambda r, encode=trace_file.encode: lines.append(r) or encode(r)
    )
    with disk_full_at(path.stat().st_size + room), pytest.warns(RuntimeWarning, match="catches up") as warned:
        engine.add_request([3], greedy(40), request_id="a")
        steps = run(engine)
    assert len(warned) == 1 and len(finals(steps)["a"].outputs[0].token_ids) == 40
    assert len(lines) < 50, "the backlog is encoded again at every step"
    assert load_trace(path).num_steps == 3
    if then != "drop":
        getattr(engine, then)()
    whole = engine.trace
    del engine
    assert load_trace(path).records == whole.records and load_trace(path).cut_off == (then != "close")


@pytest.mark.filterwarnings("ignore:The trace cannot be written")
def test_a_file_that_was_emptied_or_deleted_is_written_again(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    engine = recorded(path := folder / "run.jsonl")
    for lose in (lambda: path.write_bytes(b""), path.unlink, lambda: shutil.rmtree(folder)):
        lose()
        engine.generate([4], greedy())
        folder.mkdir(exist_ok=True)
        engine.step()
        assert load_trace(path).records == engine.trace.records


def test_a_trace_opens_up_to_a_hole(tmp_path):
    recorded(path := tmp_path / "run.jsonl").close()
    data = path.read_bytes()
    at = data.index(b'"step":3')
    path.write_bytes(data[:at] + bytes(200) + data[at + 200 :])
    assert load_trace(path).cut_off and replay(path).state().num_steps == 2


def test_earlier_traces_are_kept_beside_the_new_one_and_go_on_growing(tmp_path):
    (path := tmp_path / "run.jsonl").touch()
    engines = [recorded(path, [token]) for token in range(3)]
    engines[0].generate([9], greedy())
    names = ["run.1.jsonl", "run.2.jsonl", "run.jsonl"]
    assert sorted(file.name for file in tmp_path.iterdir()) == names
    assert [load_trace(tmp_path / name).records for name in names] == [e.trace.records for e in engines]


def test_a_trace_saved_again_on_windows_is_kept_too(tmp_path):
    recorded(path := tmp_path / "run.jsonl").close()
    path.write_bytes(earlier := path.read_text().replace("\n", "\r\n").encode("utf-16"))
    recorded(path)
    assert (tmp_path / "run.1.jsonl").read_bytes() == earlier


def test_a_file_that_is_no_trace_is_refused_before_the_model_loads(tmp_path):
    (notes := tmp_path / "notes.jsonl").write_text('{"prompt": "mine"}\n')
    for path, message in ((notes, "not a tpullm"), (tmp_path, "not a tpullm"), (notes / "a", "no folder")):
        with pytest.raises(ConfigError, match=message):
            toy_engine(record=path, dtype="float32")  # which the toy refuses as it loads
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == '{"prompt": "mine"}\n'


def test_a_trace_is_not_saved_over_its_own_file(tmp_path):
    engine = recorded(path := tmp_path / "run.jsonl")
    (link := tmp_path / "link").symlink_to(path)
    for trace in (engine.trace, load_trace(path)):
        with pytest.raises(TraceError, match="comes from"):
            trace.save(link)


@pytest.mark.parametrize("export", [viz.save_perfetto, lambda engine, path: engine.trace.save(path)])
def test_an_export_replaces_a_file_only_when_it_is_whole(tmp_path, export):
    (path := tmp_path / "old").write_text("mine")
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    engine = recorded(True)
    with pytest.raises((OSError, ConfigError), match="too large"), disk_full_at(100):
        export(engine, link)
    assert path.read_text() == "mine" and len(list(tmp_path.iterdir())) == 2
    export(engine, link)
    assert link.is_symlink() and path.read_text().startswith("{") and path.stat().st_mode & 0o777 == 0o600
