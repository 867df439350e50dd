"""What becomes of the keys of config.json that a family does not read."""

import json
import warnings

import pytest

from tests.models import tiny
from tests.models.dense_heads import write_eagle3
from tests.models.test_loading import build, config_of, engine
from tpullm import CheckpointError, register_model
from tpullm.layers.rope import MRope, Rope
from tpullm.models import registry
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig

pytestmark = pytest.mark.filterwarnings("error:.*does not read")


def folder_with(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"sliding_window": 7}),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"residual_multiplier": 0.22}),
        ("llama", {"alibi": True}),
        ("olmo2", {"clip_qkv": 8.0}),
        ("qwen2", {"final_logit_softcapping": 30.0}),
        ("gemma4_text", {"attn_logit_softcapping": 50.0}),
        ("gpt2", {"rope_scaling": tiny.LINEAR}),
        ("kimi_linear", {"attn_res_block_size": 12}),
        ("kimi_linear", {"mla_use_output_gate": True}),
    ],
)
def test_a_key_that_changes_other_models_is_refused(family, keys):
    [key] = keys
    with pytest.raises(CheckpointError, match=rf"^{key} in config.json .*hf_overrides=\{{'{key}': None\}}"):
        build(config_of(family, **keys))


def test_a_key_in_a_section_is_refused():
    with pytest.raises(CheckpointError, match=r"rope_scaling\.extrapolation_factor .*give rope_scaling with"):
        build(config_of("qwen2", rope_scaling=tiny.YARN | {"extrapolation_factor": 0.5}))


@pytest.mark.parametrize(
    "keys",
    [
        {"residual_multiplier": 1.0, "alibi": False, "clip_qkv": None, "layer_types": ["full_attention"] * 2},
        {"sliding_window": 7, "use_sliding_window": False},
        {"sliding_window": 64},  # no text is longer
        {"unsloth_fixed": True, "_name_or_path": "x", "attention_dropout": 0.1, "top_p": 0.9},
    ],
)
def test_keys_with_no_effect_pass_in_silence(keys):
    build(config_of("llama", **keys))


def test_unknown_keys_get_one_warning_and_an_override_removes_them(tmp_path):
    sections = {"sliding_attention": {"rope_theta": 50.0, "drift": 2}, "full_attention": {"factor": 4.0}}
    text = tiny.FAMILIES["gemma3_text"] | {"rope_parameters": sections, "wobble": 3}
    folder = folder_with(tmp_path, {"model_type": "gemma3", "text_config": text, "tilt": 1})
    with pytest.warns(UserWarning) as caught:
        engine(folder, load_format="dummy", hf_overrides={"tilt": None})
    names = "rope_parameters.sliding_attention.drift, rope_parameters.full_attention.factor, wobble."
    assert [names in str(warning.message) for warning in caught] == [True]


def test_an_override_removes_a_refused_key(tmp_path):
    folder = folder_with(tmp_path, config_of("llama", logit_scale=0.5))
    engine(folder, load_format="dummy", hf_overrides={"logit_scale": None})


def test_a_registered_family_reads_its_keys_in_any_way(monkeypatch):
    class Own(Llama):
        idle_keys = "colour"

        def __init__(self, config, loader):
            super().__init__(config, loader)
            assert "alibi" in config and config.values.get("clip_qkv") and config.values["logit_scale"]
            config.section("extra").number("read")

    monkeypatch.setattr(registry, "FAMILIES", {})
    register_model("own", Own)
    keys = {"alibi": True, "clip_qkv": 8, "logit_scale": 2, "colour": "red", "extra": {"read": 1, "lost": 2}}
    config = config_of("llama", **keys) | {"model_type": "own"}
    with pytest.warns(UserWarning, match=r"does not read: extra\.lost\. "):
        build(config)
    with pytest.raises(CheckpointError, match="embedding_multiplier"):
        build(config | {"embedding_multiplier": 12})


def test_a_draft_heads_keys_are_checked(tiny_llama, tmp_path):
    speculation = {"method": "eagle3", "model": write_eagle3(tmp_path, attn_logit_softcapping=50.0)}
    with pytest.raises(CheckpointError, match="attn_logit_softcapping"):
        engine(tiny_llama, speculative_config=speculation | {"num_speculative_tokens": 1})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_cut_to_its_first_layer_leaves_no_key_over(family):
    first = {"n_layer": 1} if family == "gpt2" else {"num_hidden_layers": 1}
    first |= {"hybrid_override_pattern": "M"} if family == "nemotron_h" else {}
    first |= {"num_kv_shared_layers": 0} if family == "gemma4_text" else {}
    with warnings.catch_warnings(action="error"):
        build(config_of(family, **first))


def test_yarns_attn_factor_multiplies_its_gain():
    """DeepSeek-R1-0528-Qwen3-8B has the one that cancels it."""
    scaling = tiny.YARN | {"attn_factor": 0.8782488562869419}
    config = ModelConfig({"max_position_embeddings": 64, "rope_scaling": scaling})
    assert Rope.of(config, 12).gain == pytest.approx(1)


@pytest.mark.parametrize("stored", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("given", ["rope_scaling", "rope_parameters"])
def test_an_override_of_ropes_scaling_keeps_its_sections(tmp_path, stored, given):
    folder = folder_with(tmp_path, {"max_position_embeddings": 64, stored: {"mrope_section": [1, 3, 2]}})
    rope = MRope.sectioned(ModelConfig.read(folder, {given: tiny.YARN}), 12, 300, (2, 2, 2))
    assert rope.axes == (0, 1, 1, 1, 2, 2) and rope.rope.gain > 1
