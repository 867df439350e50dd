import errno
import fnmatch
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from tpullm.checkpoints.hub import locate
from tpullm.errors import CheckpointError

NAME = "owner/model"
INDEX = "model.safetensors.index.json"
SMALL = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
SHARDS = {"a[1].safetensors", "b.safetensors"}
STRAYS = {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "tokenizer.model", "run.py"}


class FakeHub:
    """One repository, fetched into a cache laid out as huggingface_hub does."""

    def __init__(self):
        self.files = {*SMALL, INDEX, *SHARDS, *STRAYS}
        self.commits = {"main": "a" * 40, "v2": "b" * 40, "b" * 40: "b" * 40}
        self.error = None
        self.breaks_at = None

    def model_info(self, repo_id, *, revision, timeout):
        if self.error:
            raise self.error
        siblings = [SimpleNamespace(rfilename=name) for name in self.files]
        return SimpleNamespace(sha=self.commits[revision], siblings=siblings)

    def snapshot_download(self, repo_id, *, revision, allow_patterns, cache_dir):
        folder = cache_dir / "models--owner--model" / "snapshots" / revision
        folder.mkdir(parents=True, exist_ok=True)
        for name in sorted(self.files):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                if name == self.breaks_at:
                    raise ConnectionResetError("reset")
                (folder / name).write_text(json.dumps({"weight_map": {shard: shard for shard in SHARDS}}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    monkeypatch.chdir(tmp_path)
    return fake


def names(folder):
    return {path.name for path in folder.iterdir()}


def http_error(kind, status):
    return kind("refused", response=Mock(status_code=status, headers={}))


def test_local_folders(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "my modèle"
    folder.mkdir()
    (tmp_path / "owner").mkdir()
    (tmp_path / NAME).symlink_to(folder)
    for name in (folder, "~/my modèle", "my modèle/", Path("~/my modèle"), NAME):
        assert locate(name).is_absolute() and locate(name).samefile(folder)


def test_bad_local_paths(hub, tmp_path):
    (tmp_path / "model.gguf").touch()
    for model, revision, message in [
        ("./gone", None, "not a folder"),
        (Path(NAME), None, "not a folder"),
        ("a/b/c", None, "not a folder"),
        ("", None, "Give a folder"),
        ("model.gguf", None, "is a file"),
        (tmp_path, "main", "only to Hub ids"),
        (NAME, "../x", "not valid"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            locate(model, revision)


def test_only_what_is_needed_is_fetched(hub):
    assert names(locate(NAME, weights=False)) == SMALL
    assert names(locate(NAME)) == {*SMALL, INDEX, *SHARDS}


def test_a_single_file_and_a_sentencepiece_tokenizer(hub):
    hub.files = {"config.json", "model.safetensors", *STRAYS}
    assert names(locate(NAME)) == {"config.json", "model.safetensors", "tokenizer.model"}


def test_a_complete_copy_never_asks_the_hub(hub):
    main, other = locate(NAME), locate(NAME, "v2")
    hub.error = http_error(errors.GatedRepoError, 403)
    assert main != other
    assert [locate(NAME), locate(NAME, "v2"), locate(NAME, "b" * 40)] == [main, other, other]


@pytest.mark.parametrize("name", ["b.safetensors", INDEX, "chat_template.jinja", "generation_config.json"])
def test_a_partial_copy_is_never_taken_for_complete(hub, name):
    (locate(NAME) / name).unlink()
    hub.error = errors.OfflineModeIsEnabled("offline")
    with pytest.raises(CheckpointError, match=r"not completely cached.*HF_HUB_OFFLINE"):
        locate(NAME)
    hub.error = None
    assert name in names(locate(NAME))


def test_an_interrupted_download_resumes(hub):
    hub.breaks_at = "b.safetensors"
    with pytest.raises(CheckpointError, match="reset"):
        locate(NAME)
    hub.breaks_at = None
    assert names(locate(NAME)) >= SHARDS


def test_another_programs_copy_serves_offline_with_a_warning(hub):
    folder = locate(NAME)
    shutil.rmtree(folder.parents[1] / "tpullm-listings")
    hub.error = ConnectionError("no route")
    with pytest.warns(UserWarning, match="without checking"):
        assert locate(NAME) == folder
    (folder / "b.safetensors").unlink()
    with pytest.raises(CheckpointError, match="no route"):
        locate(NAME)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.GatedRepoError, 403), "gated.*HF_TOKEN"),
        (http_error(errors.RepositoryNotFoundError, 404), "spelling"),
        (http_error(errors.RevisionNotFoundError, 404), "no revision 'v2'"),
        (http_error(errors.HfHubHTTPError, 401), "refused"),
        (http_error(errors.HfHubHTTPError, 503), "cannot be reached"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space.*HF_HOME"),
    ],
)
@pytest.mark.parametrize("call", ["model_info", "snapshot_download"])
def test_failures_name_cause_and_remedy(hub, monkeypatch, error, message, call):
    monkeypatch.setattr(huggingface_hub, call, Mock(side_effect=error))
    with pytest.raises(CheckpointError, match=f"{NAME}.*{message}"):
        locate(NAME, "v2")


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ({INDEX, *SHARDS, "consolidated.safetensors"}, "pickle"),
        ({"b.safetensors"}, "names b.safetensors"),
        ({"config.json"}, "no config.json"),
    ],
)
def test_unusable_repositories_are_refused_before_any_weights_are_fetched(hub, tmp_path, absent, message):
    hub.files -= absent
    with pytest.raises(CheckpointError, match=message):
        locate(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.hub
def test_a_real_download_into_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = locate("openai-community/gpt2", weights=False)
    assert names(folder) == {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    monkeypatch.setattr(huggingface_hub, "model_info", Mock(side_effect=AssertionError))
    assert locate("openai-community/gpt2", weights=False) == folder
    assert huggingface_hub.scan_cache_dir(tmp_path).warnings == []
