"""Every family against transformers."""

import re

import pytest

from tests import tiny_vision
from tests.models import folders, formats, tiny
from tpullm import Engine, RequestError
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
    "gemma2": (["layer_types"], {"rope_theta": 10000.0, "hidden_act": "gelu_pytorch_tanh"}),
    "glm4_moe": ([], {"rope_theta": 10000.0}),
    "glm4_moe_lite": (["mlp_layer_types", "rope_interleave"], {"partial_rotary_factor": 1.0}),
    "minimax_m2": ([], {"rope_theta": 5e6, "use_mtp": True, "num_mtp_modules": 3}),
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


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name in tiny.SELDOM and name != "gpt_neox"))
        for name in OLD_SPELLINGS
    ],
)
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
        *(
            pytest.param(family, keys, marks=pytest.mark.thorough)
            for family, keys in [
                ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
                ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "first_k_dense_replace": 0}),
                ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
                ("olmoe", {"clip_qkv": None, "norm_topk_prob": True}),
            ]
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


_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPED = [
    ("gemma4_unified", "gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2}),
    ("kimi_k25", "deepseek_v3", _TOWER),
    ("mistral3", "ministral3", _TOWER),
    ("mistral3", "mistral", _TOWER),
]


def save_wrapped(folder, family, text_type, vision, **save_options):
    """Return the folder of a whole vision model, and that of its text model alone."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = tiny.FAMILIES[text_type] | {"model_type": text_type}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    whole = tiny.randomized(AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained(folder / "whole", **save_options)
    alone = AutoModelForCausalLM.from_config(config.text_config)
    alone.model.load_state_dict(whole.model.language_model.state_dict())
    alone.lm_head.load_state_dict(whole.lm_head.state_dict())
    alone.save_pretrained(folder / "alone")
    return folder / "whole", folder / "alone"


@pytest.mark.thorough
@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(("family", "text_type", "vision"), WRAPPED)
def test_a_vision_model_that_runs_text_only(tmp_path, family, text_type, vision, original_names):
    whole, alone = save_wrapped(tmp_path, family, text_type, vision, save_original_format=original_names)
    assert any("vision" in name for name in folders.read(whole)[1])
    check_parity(whole, reference=alone)
    engine = Engine(whole, skip_tokenizer_init=True, num_blocks=8)
    with pytest.raises(RequestError, match="text only"):
        engine.add_request({"prompt_token_ids": [3], "multi_modal_data": {"image": tiny_vision.noise(9, 9)}})


_INT4, _to_int4 = formats.packed()
_UNPACKED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
_BLOCKS = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": list(formats.BLOCK)}
_BLOCKS |= {"modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]}
QUANTIZED = {
    "kimi_k25": ("deepseek_v3", _INT4 | {"ignore": _UNPACKED}, _to_int4, r"\.experts\."),
    "mistral3": ("ministral3", *formats.ALL_FORMATS["fp8-tensor-inv"], r"_proj\."),
    "minimax_m2": ("minimax_m2", _BLOCKS, formats.fp8_block, r"(_proj|\.w\d)\."),
}
"""The text model's type, the scheme, its encoder and the matrices that it is applied to, as published."""


@pytest.mark.thorough
@pytest.mark.parametrize("family", QUANTIZED)
def test_published_quantized_layouts(tmp_path, family):
    text_type, scheme, encode, pattern = QUANTIZED[family]
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32}
    config, meant = folders.read(tiny.save(tmp_path / "saved", text_type, sizes))
    stored, prefix = {}, "" if family == text_type else "language_model."
    for name, tensor in dict(meant).items():
        parts = {name.rpartition(".")[2]: tensor}
        if re.search(pattern, name):
            parts, meant[name] = encode(tensor)
        stored |= {f"{prefix}{name.rpartition('.')[0]}.{part}": value for part, value in parts.items()}
    published = config | {"quantization_config": scheme}
    if prefix:
        published = {"model_type": family, "text_config": published}
    folder = folders.write(tmp_path / "published", published, stored)
    (folder / "consolidated.safetensors").write_bytes(b"Mistral's own layout, which is not read")
    reference = folders.write(tmp_path / "meant", config, {k: v.astype("f4") for k, v in meant.items()})
    check_parity(folder, reference=reference, tensor_parallel_size=2)
