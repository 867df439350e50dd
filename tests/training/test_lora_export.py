"""`export_lora`, and `export_safetensors` with an adapter merged."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models import folders, tiny
from tests.training.adapters import held, on_every_target, random_lora
from tpullm import CheckpointError, ConfigError, Engine, RequestError, layers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
OPTIONS = {"max_loras": 1, "max_lora_rank": 4, "num_blocks": 8, "skip_tokenizer_init": True}
Q, EMBEDDING, HEAD = "model.layers.0.self_attn.q_proj", "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def engine(tiny_llama):
    engine = Engine(tiny_llama, dtype="bfloat16", tensor_parallel_size=2, **OPTIONS)
    engine.add_lora("mine", on_every_target(engine))
    return engine


def test_an_adapter_is_exported_bit_for_bit(engine, tiny_llama, tmp_path):
    engine.export_lora("mine", tmp_path)
    config, weights = sorted(tmp_path.iterdir())
    assert (config.name, weights.name) == ("adapter_config.json", "adapter_model.safetensors")
    assert config.stat().st_mode == weights.stat().st_mode
    assert json.loads(config.read_text())["base_model_name_or_path"] == str(tiny_llama)
    written = load_file(weights)[f"base_model.model.{Q}.lora_B.weight"]
    given = on_every_target(engine)[Q.removeprefix("model.")]["B"]
    np.testing.assert_array_equal(written, given, strict=True)
    engine.add_lora("back", tmp_path)
    assert held(engine, "back").key == held(engine, "mine").key


def test_a_merge_rounds_once_and_leaves_the_engine_as_it_was(engine, tiny_llama, tmp_path):
    engine.export_safetensors(tmp_path / "before")
    engine.add_lora("projections", lora := random_lora(tiny_llama, 2, 0))
    engine.export_safetensors(tmp_path / "merged", lora="projections")
    engine.export_safetensors(tmp_path / "after")
    config, before = folders.read(tmp_path / "before")
    expected = dict(before)
    for module, pair in lora.items():
        weight = before[f"{module}.weight"]
        expected[f"{module}.weight"] = (weight.astype("f4") + pair["B"] @ pair["A"]).astype(weight.dtype)
    for name, tensors in (("merged", expected), ("after", before)):
        jax.tree.map(np.testing.assert_array_equal, folders.read(tmp_path / name), (config, tensors))


@pytest.mark.parametrize(
    ("stored_as", "target"), [(EMBEDDING, "lm_head"), (HEAD, "embed_tokens"), (EMBEDDING, "q_proj")]
)
def test_a_tied_table_is_untied_if_it_is_adapted(tiny_llama, tmp_path, stored_as, target):
    config, tensors = folders.read(tiny_llama)
    table = tensors.pop(EMBEDDING)
    tensors.pop(HEAD, None)
    folders.write(tmp_path / "tied", config | {"tie_word_embeddings": True}, tensors | {stored_as: table})
    engine = Engine(tmp_path / "tied", **OPTIONS)
    lora = {label: pair for label, pair in on_every_target(engine).items() if label.endswith(target)}
    engine.add_lora("mine", lora)
    engine.export_safetensors(tmp_path / "merged", lora="mine")
    config, written = folders.read(tmp_path / "merged")
    assert config["tie_word_embeddings"] == (HEAD not in written) == (target == "q_proj")
    added = {label: pair["B"] @ pair["A"] for label, pair in lora.items()}
    np.testing.assert_allclose(
        written[EMBEDDING], table + np.transpose(added.get("embed_tokens", 0)), atol=1e-6
    )
    np.testing.assert_allclose(written.get(HEAD, table), table + added.get("lm_head", 0), atol=1e-6)


def test_bad_names_and_paths_are_refused_and_nothing_is_overwritten(engine, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for export in (engine.export_lora, lambda name, path: engine.export_safetensors(path, lora=name)):
        for name, path, error, message in (
            ("yours", tmp_path / "new", RequestError, "a name given to add_lora.*'mine'.*'yours'"),
            ("mine", tmp_path, CheckpointError, "holds 'notes.txt'"),
            ("mine", notes, CheckpointError, "not a folder"),
            ("mine", notes / "below", CheckpointError, "cannot be written"),
            ("mine", "gs://bucket/run", ConfigError, "local or mounted"),
        ):
            with pytest.raises(error, match=message):
                export(name, path)
    with pytest.raises(ConfigError, match="an adapter's name"):
        engine.export_lora(None, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def test_an_adapters_config_appears_last(engine, tmp_path, monkeypatch):
    moved, rename = [], Path.rename
    monkeypatch.setattr(Path, "rename", lambda path, to: (moved.append(to.name), rename(path, to)))
    engine.export_lora("mine", tmp_path)
    assert moved == ["adapter_model.safetensors", "adapter_config.json"]


def test_a_merge_that_overflows_leaves_no_files(tiny_llama, tmp_path):
    engine = Engine(tiny_llama, dtype="float16", kernels="xla", **OPTIONS)
    engine.add_lora("huge", jax.tree.map(lambda x: 1e4 * x, random_lora(tiny_llama, 2, 0, ("o_proj",))))
    with pytest.raises(ConfigError, match="o_proj.weight' holds a number too large for float16"):
        engine.export_safetensors(tmp_path, lora="huge")
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_exports_its_adapter_and_refuses_to_merge_it(engine, tiny_llama, tmp_path):
    quantized = Engine(tiny_llama, quantization="int8", **OPTIONS)
    quantized.add_lora("mine", on_every_target(engine))
    with pytest.raises(ConfigError, match="cannot be merged, because this model is quantized"):
        quantized.export_safetensors(tmp_path, lora="mine")
    quantized.export_lora("mine", tmp_path)
    engine.add_lora("back", tmp_path)
    assert held(engine, "back").key == held(engine, "mine").key


def test_square_experts_can_only_be_merged(tmp_path):
    config = tiny.FAMILIES["mixtral"] | {"model_type": "mixtral", "intermediate_size": 36}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = Engine(tmp_path, load_format="dummy", **OPTIONS)
    engine.add_lora("mine", lora := on_every_target(engine))
    with pytest.raises(ConfigError, match="experts.down_proj' is square"):
        engine.export_lora("mine", tmp_path / "adapter")
    engine.export_safetensors(tmp_path / "plain")
    engine.export_safetensors(tmp_path / "merged", lora="mine")
    plain, merged = (folders.read(tmp_path / name)[1] for name in ("plain", "merged"))
    pair = lora["layers.0.block_sparse_moe.experts.down_proj"]
    for expert, added in enumerate(pair["B"] @ pair["A"]):
        name = f"model.layers.0.block_sparse_moe.experts.{expert}.w2.weight"
        np.testing.assert_allclose(merged[name], plain[name] + added, atol=1e-6)


def test_a_matrix_that_a_modules_code_uses_twice_cannot_be_merged_into(tmp_path):
    def looped(loader):
        tables = layers.load_tables(loader / "embed_tokens", loader / "lm_head", 11, 32, tied=True)
        ends = layers.Ends(tables, layers.RMSNorm(loader / "norm", 32, 1e-6))
        return layers.Decoder(ends, [EXAMPLE["layer"](loader / "layers" / 0)] * 2, max_length=16)

    engine = Engine.from_module(looped, max_loras=1, num_blocks=8)
    for target, message in (("o_proj", "shares its matrix"), ("lm_head", "code always ties them")):
        engine.add_lora("mine", engine.model.init_lora(2, targets=[target]))
        with pytest.raises(ConfigError, match=message):
            engine.export_safetensors(tmp_path, lora="mine")
