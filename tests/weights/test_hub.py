import errno
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from tests.weights.mock_hub import serving
from tpullm import Engine
from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import TOKENIZER_FILES, files_in
from tpullm.weights.safetensors import SafetensorsFolder

NAME = "owner/model"
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SMALL = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
SHARDS = {"a[1].safetensors", "b.safetensors"}
STRAYS = {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "tokenizer.model", "run.py"}


def holding(*names):
    return dict.fromkeys(names, json.dumps({"weight_map": {shard: shard for shard in SHARDS}}).encode())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache", monkeypatch) as server:
        server.files = holding(*SMALL, INDEX, *SHARDS, *STRAYS)
        yield server


def names(folder):
    return {path.name for path in folder.iterdir()}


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
    (tmp_path / "model.safetensors").touch()
    for model, revision, message in [
        ("./gone", None, "not a folder"),
        (Path(NAME), None, "not a folder"),
        ("a/b/c", None, "not a folder"),
        ("", None, "Give a folder"),
        ("model.safetensors", None, "is a file. Give the folder"),
        ("model.gguf", None, "does not read GGUF"),
        ("owner/model-GGUF:Q4_K_M", None, "does not read GGUF"),
        ("owner/model-GGUF/model.gguf", None, "does not read GGUF"),
        ("https://huggingface.co/owner/model/tree/main", None, "Give the Hub id, 'owner/model'"),
        (tmp_path, "main", "only to Hub ids"),
        (NAME, "../x", "not valid"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            locate(model, revision)


def test_only_what_is_needed_is_fetched(hub):
    assert names(locate(NAME, weights=False)) == SMALL
    assert names(locate(NAME)) == {*SMALL, INDEX, *SHARDS}


@pytest.mark.parametrize("others", [(), (INDEX,), (INDEX, *SHARDS)])
def test_a_single_file_and_a_sentencepiece_tokenizer(hub, others):
    hub.files = holding("config.json", SINGLE, *STRAYS, *others)
    assert names(locate(NAME)) - {INDEX} == {"config.json", SINGLE, "tokenizer.model"}


@pytest.mark.parametrize(
    ("extra", "is_indexed"),
    [("model_mtp.safetensors", True), ("model_mtp.safetensors", False), ("model_visual.safetensors", True)],
)
def test_weights_beside_the_single_file_are_fetched_and_read(hub, extra, is_indexed):
    weight_map = {"body": SINGLE, "extra": extra}
    hub.files = holding("config.json") | {file: save({name: np.ones(1)}) for name, file in weight_map.items()}
    if is_indexed:
        hub.files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
    assert SafetensorsFolder(locate(NAME)).names == {"body", "extra"}


def test_the_modules_of_an_embedding_model_are_fetched(hub):
    wanted = {"sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"}
    hub.files |= holding(*wanted, "2_Dense/pytorch_model.bin")
    fetched = set(files_in(locate(NAME)))
    assert fetched >= wanted and "2_Dense/pytorch_model.bin" not in fetched


def test_a_cached_branch_costs_one_request_and_a_cached_commit_none(hub):
    main, other = locate(NAME), locate(NAME, "v2")
    hub.asked.clear()
    assert main != other
    assert [locate(NAME), locate(NAME, "v2"), locate(NAME, "b" * 40)] == [main, other, other]
    assert hub.asked == [f"/{NAME}/resolve/{revision}/config.json" for revision in ("main", "v2")]


@pytest.mark.parametrize("dropped", [(), ("config.json",)])
def test_a_branch_that_has_moved_is_followed(hub, dropped):
    old = locate(NAME)
    hub.push(
        {name: data for name, data in hub.files.items() if name not in dropped} | {"tokenizer.json": b"1"}
    )
    with hub.offline():
        assert locate(NAME) == old
    new = locate(NAME, files=TOKENIZER_FILES)
    assert (new / "tokenizer.json").read_bytes() == b"1" != (old / "tokenizer.json").read_bytes()
    with hub.offline():
        assert locate(NAME, files=TOKENIZER_FILES) == new


@pytest.mark.parametrize("failure", [(503, None), (429, None), (401, "GatedRepo"), (401, "RepoNotFound")])
def test_the_cache_serves_when_the_hub_does_not(hub, failure):
    folder = locate(NAME)
    hub.failing = {"/": failure}
    assert locate(NAME) == folder


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [None, NAME])
def test_a_push_during_a_load_changes_nothing_that_it_reads(hub, tiny_llama, monkeypatch, tokenizer):
    hub.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    read = ModelConfig.read

    def read_and_push(*arguments):
        hub.push(dict.fromkeys(hub.files, b"damaged"))
        return read(*arguments)

    monkeypatch.setattr(ModelConfig, "read", read_and_push)
    assert Engine(NAME, tokenizer=tokenizer, max_model_len=16).tokenizer.encode("hello")


def test_a_mirror_that_lists_a_newer_commit_gives_the_one_that_it_holds(hub):
    hub.unheld = ["model.safetensors", "tokenizer_config.json"]
    folder = locate(NAME)
    assert (folder.name, names(folder)) == (hub.commits["main"], {*SMALL, INDEX, *SHARDS})
    assert locate(NAME) == folder
    with hub.offline():
        assert locate(NAME) == folder


def test_a_partial_copy_of_a_branch_that_has_moved_is_not_mixed_with_the_new_commit(hub):
    locate(NAME, weights=False)
    commit = hub.push(hub.files)
    folder = locate(NAME)
    assert (folder.name, names(folder)) == (commit, {*SMALL, INDEX, *SHARDS})
    with hub.offline():
        assert locate(NAME) == folder


@pytest.mark.parametrize("name", ["b.safetensors", INDEX, "chat_template.jinja", "generation_config.json"])
def test_a_partial_copy_is_never_taken_for_complete(hub, name):
    (locate(NAME) / name).unlink()
    with hub.offline(), pytest.raises(CheckpointError, match=r"not completely cached.*HF_HUB_OFFLINE"):
        locate(NAME)
    assert name in names(locate(NAME))


@pytest.mark.parametrize(
    ("older", "newer", "key"),
    [
        ("special_tokens_map.json", "tokenizer_config.json", "added_tokens_decoder"),
        ("added_tokens.json", "tokenizer_config.json", "added_tokens_decoder"),
        ("preprocessor_config.json", "processor_config.json", "image_processor"),
    ],
)
def test_an_older_file_is_needed_only_if_the_newer_one_leaves_it_to_be_read(hub, older, newer, key):
    hub.files |= {older: b"{}", newer: b"{}"}
    folder = locate(NAME)
    (folder / older).unlink()
    with hub.offline():
        with pytest.raises(CheckpointError, match="not completely cached"):
            locate(NAME)
        (folder / newer).write_text(json.dumps({key: {}}))
        assert locate(NAME) == folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unread", "options"),
    [
        (["preprocessor_config.json", "chat_template.json"], {}),
        (["tokenizer.json", "chat_template.jinja"], {"skip_tokenizer_init": True}),
    ],
)
def test_an_engine_starts_offline_without_the_files_that_it_never_reads(hub, tiny_llama, unread, options):
    hub.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    hub.files |= holding("preprocessor_config.json", "chat_template.json", "chat_template.jinja")
    folder = locate(NAME)
    for name in unread:
        (folder / name).unlink()
    with hub.offline():
        assert Engine(NAME, max_model_len=16, **options).max_model_len == 16


@pytest.mark.slow
def test_a_tokenizers_repository_needs_no_model(hub, tiny_llama):
    hub.files = {path.name: path.read_bytes() for path in tiny_llama.glob("tokenizer*")}
    assert Engine(tiny_llama, tokenizer=NAME, max_model_len=16).tokenizer.encode("hello")


def test_an_interrupted_download_resumes(hub):
    hub.failing = {"/b.safetensors": (503, None)}
    with pytest.raises(CheckpointError, match="503"):
        locate(NAME)
    hub.failing = {}
    assert names(locate(NAME)) >= SHARDS


def test_another_programs_copy_serves_offline_with_a_warning(hub):
    for name in (*SMALL, INDEX, *SHARDS):
        folder = Path(huggingface_hub.hf_hub_download(NAME, name)).parent
    shutil.rmtree(folder.parents[1] / "trees", ignore_errors=True)
    with hub.offline():
        with pytest.warns(UserWarning, match="without checking"):
            assert locate(NAME) == folder
        (folder / "b.safetensors").unlink()
        with pytest.raises(CheckpointError, match="not completely cached"):
            locate(NAME)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((403, "GatedRepo"), "gated.*HF_TOKEN"),
        ((404, "RepoNotFound"), "spelling"),
        ((404, "RevisionNotFound"), "no revision 'v2'"),
        ((403, None), "(?s:403.*HF_TOKEN)"),
        ((429, None), "(?s:429.*Wait)"),
        ((503, None), "cannot be reached"),
    ],
)
@pytest.mark.parametrize("route", ["/revision/", "/tree/", "/resolve/"])
def test_failures_name_cause_and_remedy(hub, failure, message, route):
    hub.failing = {route: failure}
    with pytest.raises(CheckpointError, match=f"{NAME}.*{message}") as caught:
        locate(NAME, "v2")
    assert ("Check the network" in str(caught.value)) == (failure[0] == 503)


def test_a_full_disk_is_named(hub, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=full))
    with pytest.raises(CheckpointError, match=f"{NAME}.*No space.*HF_HOME"):
        locate(NAME)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([*SMALL, "pytorch_model.bin"], "pickle"),
        ([*SMALL, INDEX, "a[1].safetensors"], "names b.safetensors"),
        (["tokenizer.json", INDEX, *SHARDS], "no config.json"),
        (["model.Q4.gguf"], "GGUF"),
        (["config.json", "Q4/model.gguf"], "GGUF"),
        (["tokenizer.json", "adapter_config.json", "adapter_model.safetensors"], "PEFT.*add_lora"),
    ],
)
def test_unusable_repositories_are_refused_before_any_weights_are_fetched(hub, files, message):
    hub.files = holding(*files)
    with pytest.raises(CheckpointError, match=message):
        locate(NAME)
    assert not [path for path in hub.asked if path.endswith((".safetensors", ".bin", ".gguf"))]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["Q4_K_M/model-00001-of-00002.GGUF"], "does not read GGUF"),
        (["adapter_config.json", "adapter_model.bin", "tokenizer.json"], "PEFT.*add_lora"),
        (["params.json", "consolidated.safetensors"], "Mistral's own layout"),
        (["model_index.json", "unet/config.json"], "diffusers"),
        (["onnx/model.onnx"], "ONNX"),
        (["_CHECKPOINT_METADATA"], "Orbax"),
        (["training_args.bin", "checkpoint-500/config.json"], "subfolder checkpoint-500"),
        (["refs/main", "snapshots/abc/config.json"], "Hub id, or its folder snapshots/abc"),
        (["tokenizer.json"], "tokenizer="),
        ([], "no config.json. Give a model in transformers' format"),
    ],
)
def test_a_folder_of_something_else_is_told_what_it_is(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=message):
        Engine(tmp_path)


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
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", Mock(side_effect=AssertionError))
    assert locate("openai-community/gpt2", weights=False) == folder
    assert huggingface_hub.scan_cache_dir(tmp_path).warnings == []
