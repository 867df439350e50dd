import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tpullm.errors import CheckpointError
from tpullm.weights.safetensors import SafetensorsFolder

DTYPES = [
    *("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint32", "uint8", "bool"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


def write_index(folder, shards):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": np.ones(3, np.float32), "b": np.zeros(2, np.int8)}, tmp_path / "one.safetensors")
    save_file({"b": np.arange(500, dtype=np.int32), "unlisted": np.ones(1)}, tmp_path / "two.safetensors")
    write_index(tmp_path, {"a": "one.safetensors", "b": "two.safetensors"})
    return tmp_path


def test_reads_what_the_safetensors_library_wrote(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        f"{np.dtype(dtype)}{shape}": np.asarray(rng.uniform(0, 100, shape)).astype(dtype)
        for dtype in DTYPES
        for shape in [(), (0, 3), (7,), (61, 3, 25)]
    }
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    weights = SafetensorsFolder(tmp_path)
    assert weights.names == frozenset(tensors)
    for name, expected in tensors.items():
        array = weights.read(name)
        assert (array.dtype, array.shape, array.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
        assert not array.flags.writeable


def test_the_index_is_obeyed_and_strays_are_ignored(sharded):
    (sharded / "model.safetensors").write_bytes(b"stale")
    (sharded / "consolidated.safetensors").write_bytes(b"stray")
    with pytest.warns(UserWarning, match="shards .* are loaded, since .*model.safetensors is cut off"):
        weights = SafetensorsFolder(sharded)
    assert weights.names == {"a", "b"} and weights.read("b").tolist() == list(range(500))
    with pytest.raises(CheckpointError, match="no tensor named 'unlisted'"):
        weights.read("unlisted")


def test_of_two_whole_sets_the_single_file_is_chosen_with_a_warning(sharded):
    save_file({"a": np.full(3, 7.0)}, sharded / "model.safetensors")
    with pytest.warns(UserWarning, match="two whole sets"):
        assert SafetensorsFolder(sharded).read("a").tolist() == [7, 7, 7]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ({"a": "deleted.safetensors"}, {"a", "c"}),
        ({"renamed": "model.safetensors"}, {"a", "c"}),
        ({}, {"a", "c"}),
        ({"a": "model.safetensors"}, {"a", "c"}),
        ({"a": "model.safetensors", "b": "two.safetensors"}, {"a", "b", "c"}),
    ],
)
def test_an_index_never_hides_the_single_file(sharded, shards, expected):
    save_file({"a": np.full(3, 7.0), "c": np.ones(1)}, sharded / "model.safetensors")
    write_index(sharded, shards)
    weights = SafetensorsFolder(sharded)
    assert weights.names == expected and weights.read("a").tolist() == [7, 7, 7]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of memory maps")
def test_dropping_a_tensor_unmaps_it(sharded):
    weights = SafetensorsFolder(sharded)
    array = weights.read("b")
    assert str(sharded) in Path("/proc/self/maps").read_text()
    del array
    assert str(sharded) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:20], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data + b"\0", "describes"),
        (lambda data: bytes(len(data)), "not JSON"),
        (lambda data: b"<!DOCTYPE html><html>", "DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b"[500]", b"[501]"), "does not fit"),
        (lambda data: data.replace(b"[500]", b"[-50]"), "valid dtype, shape"),
        (lambda data: data.replace(b"[8,2008]", b"[4,2004]"), "starts at byte"),
        (lambda data: data.replace(b"I32", b"C64"), "C64"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, message):
    shard = sharded / "two.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(CheckpointError, match=f"two.safetensors.*{message}"):
        SafetensorsFolder(sharded)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"a": "three.safetensors"}, "three.safetensors is missing"),
        ({"a": "two.safetensors"}, "'a' in two.safetensors, which does not hold it"),
        ({"a": "../one.safetensors"}, "not a file inside"),
        ({"a": "/one.safetensors"}, "not a file inside"),
        ({"a": None}, "not a file inside"),
        ({}, "weight_map"),
    ],
)
def test_a_wrong_index_is_named(sharded, shards, message):
    write_index(sharded, shards)
    with pytest.raises(CheckpointError, match=message):
        SafetensorsFolder(sharded)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pytorch_model.bin.*pickle"),
        ("model.Q4.gguf", "GGUF"),
        ("model-00001-of-00002.safetensors", "Add the index"),
        ("README.md", "Download the model's weights"),
    ],
)
def test_a_folder_without_usable_weights(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=message):
        SafetensorsFolder(tmp_path)
