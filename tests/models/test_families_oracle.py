"""Every family against transformers."""

import pytest

from tests.models import folders, tiny
from tpullm import Engine
from tpullm.testing.parity import check_parity

pytestmark = pytest.mark.oracle


OPTIONS = {
    "native": {},
    "xla": {"kernels": "xla"},
    "pallas": {"kernels": "pallas"},
    "two-devices": {"tensor_parallel_size": 2},
}
# CI runs these, and every family on two devices. test_recorded_oracle.py has one device, on the newest JAX.
ALSO_IN_CI = [("gpt_oss", "pallas"), ("gpt2", "xla"), ("llama", "native")]


def cases():
    for family in tiny.FAMILIES:
        for name in OPTIONS:
            in_ci = name == "two-devices" or (family, name) in ALSO_IN_CI
            yield pytest.param(family, name, marks=[] if in_ci else [pytest.mark.thorough])


@pytest.mark.parametrize(("family", "name"), list(cases()))
def test_family(tmp_path, family, name):
    check_parity(tiny.save(tmp_path, family), **OPTIONS[name])


@pytest.mark.parametrize(
    ("family", "error", "position"),
    [("mistral", {"sliding_window": 8}, 8), ("llama4_text", {"attention_chunk_size": 12}, 12)],
)
def test_a_window_off_by_one_fails(tmp_path, family, error, position):
    with pytest.raises(AssertionError, match=f"first differ at position {position}:"):
        check_parity(tiny.save(tmp_path, family), hf_overrides=error)


OLD = {"rope_theta": 300.0, "torch_dtype": "float32"}
OLD_SPELLINGS = {
    "llama": ([], {"rope_scaling": tiny.LLAMA3}),
    "qwen2": (["layer_types"], {"rope_scaling": None, "rope_theta": 10000.0}),
    "qwen3": (
        ["layer_types"],
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    ),
    "qwen3_moe": (["num_local_experts"], {"num_experts": 6, "rope_theta": 10000.0}),
    "gemma3_text": (
        ["layer_types"],
        {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_scaling": tiny.LINEAR},
    ),
    "gpt_neox": ([], {"rope_theta": None, "rotary_pct": 0.5, "rotary_emb_base": 300}),
    "gpt_oss": (["layer_types", "swiglu_alpha"], {"rope_scaling": tiny.GPT_OSS_YARN}),
    "llama4_text": (
        ["layer_types", "moe_layers"],
        {
            "no_rope_layers": [],
            "attn_temperature_tuning": 4,
            "rope_scaling": tiny.LLAMA3 | {"high_freq_factor": 1.0},
        },
    ),
}


@pytest.mark.parametrize("family", OLD_SPELLINGS)
def test_published_spellings(tmp_path, family):
    new, (drop, keys) = tiny.save(tmp_path / "new", family), OLD_SPELLINGS[family]
    old = folders.respelled(new, tmp_path / "old", ["rope_parameters", "dtype", *drop], **OLD | keys)
    check_parity(old, reference=new)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {"sliding_window": None, "head_dim": None}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3}),
        ("llama4_text", {"use_qk_norm": False, "attn_temperature_tuning": False, "num_experts_per_tok": 1}),
        pytest.param(
            "gpt_neox", {"use_parallel_residual": False, "attention_bias": False}, marks=pytest.mark.thorough
        ),
    ],
)
def test_other_options(tmp_path, family, keys):
    check_parity(tiny.save(tmp_path, family, keys))


@pytest.mark.parametrize("lengths", [(14, 9), (29, 25)], ids=["short", "long"])
def test_longrope_takes_the_factors_for_the_engines_length(tmp_path, lengths):
    factors = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
    keys = {"hidden_size": 72, "original_max_position_embeddings": 20, "rope_scaling": factors}
    tiny.save(tmp_path, "phi3", keys)
    check_parity(tmp_path, prompt_lengths=lengths)
    assert Engine(tmp_path, skip_tokenizer_init=True).max_model_len == 20


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": tiny.YARN | {"rope_theta": 300.0}},
        pytest.param({"rope_theta": 300.0, "rope_scaling": tiny.YARN}, marks=pytest.mark.thorough),
    ],
    ids=["saved again", "published"],
)
def test_olmo3_with_one_set_of_rope_settings(tmp_path, keys):
    by_type = {"sliding_attention": {"rope_type": "default"}, "full_attention": tiny.YARN}
    by_type = {kind: settings | {"rope_theta": 300.0} for kind, settings in by_type.items()}
    new = tiny.save(tmp_path / "new", "olmo3", {"rope_parameters": by_type})
    check_parity(folders.respelled(new, tmp_path / "old", ["rope_parameters"], **keys), reference=new)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_head(tmp_path, head):
    config, tensors = folders.read(tiny.save(tmp_path / "saved", "llama"))
    if head == "absent":
        del tensors["lm_head.weight"]
    elif head == "equal":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    check_parity(folders.write(tmp_path / "tied", config | {"tie_word_embeddings": True}, tensors))


def test_sharded_files(tmp_path):
    tiny.save(tmp_path, "llama", save_options={"max_shard_size": "30KB"})
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check_parity(tmp_path)


def test_qwen3_moe_with_fused_experts(tmp_path):
    tiny.save(tmp_path, "qwen3_moe", save_options={"save_original_format": False})
    assert "model.layers.0.mlp.experts.gate_up_proj" in folders.read(tmp_path)[1]
    check_parity(tmp_path)


def test_llama4_with_a_module_for_each_expert(tmp_path):
    fused = tiny.save(tmp_path / "fused", "llama4_text")
    config, tensors = folders.read(fused)
    at = "model.layers.1.feed_forward.experts."
    for i, (both, down) in enumerate(
        zip(tensors.pop(at + "gate_up_proj"), tensors.pop(at + "down_proj"), strict=True)
    ):
        for name, matrix in {"gate": both[:, :44], "up": both[:, 44:], "down": down}.items():
            tensors[f"{at}{i}.{name}_proj.weight"] = matrix.T
    check_parity(folders.write(tmp_path / "separate", config, tensors), reference=fused)


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_text_part_of_a_multimodal_checkpoint(tmp_path, family):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    if family == "llama4":
        vision |= {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    # transformers' multimodal Gemma 3 applies no soft cap, and no published one has any.
    text = tiny.FAMILIES[f"{family}_text"] | {"final_logit_softcapping": None}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    tiny.randomized(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    assert any("vision" in name for name in folders.read(tmp_path)[1])
    check_parity(tmp_path)
