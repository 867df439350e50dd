import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from tests.helpers import greedy, tokens
from tests.models import folders, tiny
from tests.tiny_models import dense_logprobs
from tests.tiny_vision import PLACEHOLDERS, SELDOM, save
from tests.training.trees import assert_same
from tpullm import CheckpointError, ConfigError, Engine, SamplingParams, load_extra
from tpullm.weights import saving

SAMPLE = Path(__file__).with_name("checkpoint-v1")
SMALL = {"num_blocks": 8, "max_num_batched_tokens": 4}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return Engine(tiny_llama, **SMALL)


@pytest.mark.slow
def test_trained_weights_and_the_random_stream_open_on_another_mesh(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 100_000)
    engine = Engine(tiny_llama, tensor_parallel_size=4, seed=5, **SMALL)
    engine.update_weights(jax.tree.map(lambda x: 2 * x, engine.params))
    engine.generate("a", SamplingParams())
    engine.save_checkpoint(path := tmp_path / "a café")
    again = Engine(path, **SMALL)
    assert (
        again.generate("the", SamplingParams())[0].outputs
        == engine.generate("the", SamplingParams())[0].outputs
    )
    again.export_safetensors(tmp_path / "export")
    doubled = {name: 2 * tensor for name, tensor in load_file(tiny_llama / "model.safetensors").items()}
    assert len(list(tmp_path.glob("export/*.safetensors"))) > 1
    assert_same(folders.read(tmp_path / "export")[1], doubled)


def test_extra_comes_back_plain_or_like_a_given_tree(engine, tmp_path):
    state = optax.adam(1).init({"w": jnp.ones(3, jnp.bfloat16)})
    extra = {
        "state": state,
        "key": jax.random.key(3),
        "plain": [1, 0.5, "é", None, (True,)],
        "no": np.zeros(0),
    }
    engine.save_checkpoint(tmp_path, extra=extra)
    assert load_extra(tmp_path)["plain"] == extra["plain"]
    back = load_extra(tmp_path, like=extra)
    assert back["key"] == extra["key"] and back["state"][0].mu["w"].dtype == jnp.bfloat16
    assert_same(back["state"], state)
    with pytest.raises(CheckpointError, match="only the checkpoint has extra\\['key'\\]"):
        load_extra(tmp_path, like={"state": state})
    with pytest.raises(ConfigError, match=r"extra\['f'\] is a function"):
        engine.save_checkpoint(tmp_path, extra={"f": lambda: 0})
    assert load_extra(tmp_path)["plain"] == extra["plain"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run[1]", "a\\b*"])
def test_a_folder_may_have_any_name(engine, tmp_path, name):
    engine.save_checkpoint(tmp_path / name, extra=np.arange(3))
    assert_same(Engine(tmp_path / name, **SMALL).params, engine.params)
    assert load_extra(tmp_path / name).tolist() == [0, 1, 2] and list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("lost", ["weights-0", "extra"])
def test_a_save_that_does_not_read_back_replaces_nothing(engine, tmp_path, monkeypatch, lost):
    def write_and_lose(self, save, write=saving.Extra.write):
        write(self, save)
        (save / lost / "manifest.ocdbt").unlink()

    before = sorted(shutil.copytree(SAMPLE, path := tmp_path / "run").rglob("*"))
    monkeypatch.setattr(saving.Extra, "write", write_and_lose)
    with pytest.raises(CheckpointError, match="does not read back"):
        engine.save_checkpoint(path, extra=np.arange(3))
    assert sorted(path.rglob("*")) == before and load_extra(path).keys() == load_extra(SAMPLE).keys()


KILLED = """
import os, signal, sys, tpullm
from tpullm.weights.extra import Extra
Extra.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
tpullm.Engine(sys.argv[1], load_format="dummy", num_blocks=8).save_checkpoint(sys.argv[2], extra="new")
"""


@pytest.mark.slow
def test_a_kill_in_mid_save_leaves_the_previous_checkpoint_whole(engine, tiny_llama, tmp_path):
    engine.save_checkpoint(tmp_path, extra="old")
    assert subprocess.run([sys.executable, "-c", KILLED, tiny_llama, tmp_path], check=False).returncode == -9
    assert len(list(tmp_path.glob("*/weights-0"))) == 2 and load_extra(tmp_path) == "old"
    opened = Engine(tmp_path, **SMALL)
    assert_same(opened.params, engine.params)
    opened.save_checkpoint(tmp_path, extra="next")
    assert len(list(tmp_path.iterdir())) == 2 and load_extra(tmp_path) == "next"


def test_what_cannot_be_saved_is_refused_and_nothing_is_overwritten(engine, tiny_llama, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for write in (engine.save_checkpoint, engine.export_safetensors):
        for path, message in (
            (tmp_path, "holds 'notes.txt'"),
            (notes, "not a folder"),
            (tiny_llama, "holds"),
        ):
            with pytest.raises(CheckpointError, match=message):
                write(path)
        with pytest.raises(ConfigError, match="local or mounted"):
            write("gs://bucket/run")
    with pytest.raises(ConfigError, match="a quantized model cannot be saved"):
        Engine(tiny_llama, quantization="int8", **SMALL).save_checkpoint(tmp_path / "new")
    with pytest.raises(CheckpointError, match="not a folder that save_checkpoint or save_state wrote"):
        load_extra(tiny_llama)
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def test_the_stored_sample_of_version_1_opens_whole(tmp_path):
    engine = Engine(SAMPLE, skip_tokenizer_init=True, **SMALL)
    assert engine.core.resume == type(engine.core.resume)(seed=7, num_arrivals=1, weight_version=1)
    assert_same(load_extra(SAMPLE), {"step": 3, "moments": [np.arange(3, dtype=np.float32)]})
    engine.export_safetensors(tmp_path)
    assert_same(
        folders.read(tmp_path)[1]["lm_head.weight"], np.arange(32, dtype=np.float32).reshape(8, 4) % 5
    )
    assert tokens(engine, [2, 3], greedy(1)) == [dense_logprobs(tmp_path, [2, 3])[-1].argmax()]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 :] = bytes(byte ^ 1 for byte in data[len(data) // 2 :])
    path.write_bytes(data)


def newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))


@pytest.mark.parametrize(
    ("pattern", "spoil", "message"),
    [
        ("tpullm-checkpoint.json", newer, "version 2.*Upgrade tpullm"),
        ("tpullm-checkpoint.json", Path.unlink, "copied in part"),
        ("*/config.json", newer, "config.json is damaged or was edited"),
        ("*/weights-0", shutil.rmtree, "missing or damaged"),
        ("*/weights-0/**/d/*", flip, "damaged"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path, pattern, spoil, message):
    for path in list(shutil.copytree(SAMPLE, tmp_path / "copy").glob(pattern)):
        spoil(path)
    with pytest.raises(CheckpointError, match=message):
        Engine(tmp_path / "copy", skip_tokenizer_init=True)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    [*tiny.families(), *PLACEHOLDERS, *(pytest.param(name, marks=pytest.mark.thorough) for name in SELDOM)],
)
def test_transformers_loads_every_familys_export(tmp_path, family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_vision = family in PLACEHOLDERS | SELDOM
    (save if is_vision else tiny.save)(tmp_path / "before", family)
    options = {"skip_tokenizer_init": True, **SMALL}
    Engine(tmp_path / "before", tensor_parallel_size=2, **options).save_checkpoint(tmp_path / "saved")
    Engine(tmp_path / "saved", **options).export_safetensors(tmp_path / "after")
    load = (AutoModelForImageTextToText if is_vision else AutoModelForCausalLM).from_pretrained
    assert_same(*(dict(load(tmp_path / name).state_dict()) for name in ("before", "after")))
