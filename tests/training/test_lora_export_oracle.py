"""Exported adapters in PEFT, and merged models in transformers, against the engine."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import tiny_vision
from tests.models import folders, tiny
from tests.training.adapters import held, on_every_target, on_every_target_of_peft, prompt_logprobs
from tests.training.test_lora_targets_oracle import PROMPT, adapt, base, save
from tpullm import ConfigError, Engine

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
thorough = pytest.mark.thorough

OPTIONS = {"max_loras": 1, "max_lora_rank": 4, "max_num_batched_tokens": 16, "max_num_seqs": 1}
OPTIONS |= {"num_blocks": 32, "max_model_len": 32, "skip_tokenizer_init": True, "language_model_only": True}
FAMILIES = [*tiny.FAMILIES, "gemma4_moe", *tiny_vision.CONFIGS]


def logprobs_of(model):
    import torch

    with torch.no_grad():
        rows = model(input_ids=torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return rows[range(len(rows)), PROMPT[1:]].numpy()


def in_peft(model, folder):
    import peft

    model = peft.PeftModel.from_pretrained(model, folder)
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    written = load_file(folder / "adapter_model.safetensors")
    assert loaded.keys() == written.keys()
    for name, tensor in written.items():
        np.testing.assert_array_equal(loaded[name], tensor, err_msg=name)
    return model


def assert_both_exports_agree(engine, folder, out):
    expected = prompt_logprobs(engine, PROMPT, "mine")
    assert abs(expected - logprobs_of(base(folder))).max() > 0.05
    engine.export_lora("mine", out / "adapter")
    np.testing.assert_allclose(logprobs_of(in_peft(base(folder), out / "adapter")), expected, atol=2e-4)
    engine.add_lora("back", out / "adapter")
    assert held(engine, "back").key == held(engine, "mine").key
    engine.export_safetensors(out / "merged", lora="mine")
    np.testing.assert_allclose(logprobs_of(base(out / "merged")), expected, atol=2e-4)
    return expected


def test_gpt2_with_its_published_names_its_transposed_matrices_and_its_tied_table(tmp_path):
    config, tensors = folders.read(save(tmp_path / "saved", "gpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    engine = Engine(folder := folders.write(tmp_path / "base", config, bare), **OPTIONS)
    engine.add_lora("mine", on_every_target(engine))
    assert_both_exports_agree(engine, folder, tmp_path)


@thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_every_target_of_every_family(tmp_path, family):
    (folder := tmp_path / "base").mkdir()
    engine = Engine(save(folder, family), tensor_parallel_size=2, **OPTIONS)
    engine.add_lora("mine", on_every_target_of_peft(engine))
    expected = assert_both_exports_agree(engine, folder, tmp_path)
    merged = Engine(tmp_path / "merged", **OPTIONS)
    np.testing.assert_allclose(prompt_logprobs(merged, PROMPT), expected, atol=2e-4)


@thorough
@pytest.mark.parametrize(
    ("family", "keys", "labels"),
    [
        ("qwen3_moe", {}, ["0.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"]),
        ("qwen3_moe", {}, ["1.mlp.gate_proj", "1.mlp.down_proj", "2.mlp.gate"]),
        ("deepseek_v3", {}, ["0.mlp.up_proj", "1.mlp.shared_experts.down_proj"]),
        ("gpt_oss", {"intermediate_size": 36}, ["1.mlp.experts.down_proj"]),
    ],
)
def test_peft_adapts_no_more_than_the_adapter_does(tmp_path, family, keys, labels):
    engine = Engine(folder := save(tmp_path / "base", family, **keys), **OPTIONS)
    lora = on_every_target(engine)
    engine.add_lora("mine", {f"layers.{label}": lora[f"layers.{label}"] for label in labels})
    assert_both_exports_agree(engine, folder, tmp_path)


@thorough
def test_an_adapter_from_peft_keeps_its_scales(tmp_path):
    engine = Engine(folder := save(tmp_path / "base", "qwen3"), **OPTIONS)
    fields = {"use_rslora": True, "rank_pattern": {"k_proj": 1}, "alpha_pattern": {"up_proj": 1}}
    original = adapt(base(folder), tmp_path / "original", fields | {"target_modules": "all-linear"})
    engine.add_lora("mine", tmp_path / "original")
    expected = assert_both_exports_agree(engine, folder, tmp_path)
    np.testing.assert_allclose(logprobs_of(original), expected, atol=2e-4)


@thorough
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_model_with_no_head_has_the_names_of_its_own_class(tmp_path, kind):
    import transformers

    opener = getattr(transformers, kind).from_pretrained
    opener(save(tmp_path / "whole", "llama")).save_pretrained(folder := tmp_path / "base")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    lora = on_every_target(Engine(tmp_path / "whole", **OPTIONS))
    engine = Engine(folder, **OPTIONS)
    engine.add_lora("headed", lora)
    with pytest.raises(ConfigError, match="'lm_head', which this model's class in transformers lacks"):
        engine.export_lora("headed", tmp_path / "no")
    with pytest.raises(ConfigError, match="this model has no LM head"):
        engine.export_safetensors(tmp_path / "no", lora="headed")
    del lora["lm_head"]
    engine.add_lora("mine", lora)
    engine.export_lora("mine", tmp_path / "adapter")
    engine.export_safetensors(tmp_path / "merged", lora="mine")
    expected = in_peft(opener(folder), tmp_path / "adapter").merge_and_unload().state_dict()
    config, tensors = folders.read(tmp_path / "merged")
    assert tensors.keys() == expected.keys() and config == json.loads((folder / "config.json").read_text())
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-6, err_msg=name)


@thorough
def test_an_adapter_whose_part_for_the_tower_was_left_out_is_refused(tmp_path):
    engine = Engine(folder := save(tmp_path / "base", "idefics3"), **OPTIONS)
    adapt(base(folder), tmp_path / "original", {"target_modules": ["q_proj"]})
    engine.add_lora("mine", tmp_path / "original")
    with pytest.raises(ConfigError, match="also changes the vision tower"):
        engine.export_lora("mine", tmp_path / "no")
    with pytest.raises(ConfigError, match="also changes the vision tower"):
        engine.export_safetensors(tmp_path / "no", lora="mine")


@thorough
def test_nemotrons_out_proj_merges_and_is_refused_for_peft(tmp_path):
    engine = Engine(save(tmp_path / "base", "nemotron_h"), **OPTIONS)
    engine.add_lora("mine", on_every_target(engine))
    with pytest.raises(ConfigError, match="PEFT adapts no out_proj"):
        engine.export_lora("mine", tmp_path / "no")
    engine.export_safetensors(tmp_path / "merged", lora="mine")
    expected = prompt_logprobs(engine, PROMPT, "mine")
    np.testing.assert_allclose(logprobs_of(base(tmp_path / "merged")), expected, atol=2e-4)
