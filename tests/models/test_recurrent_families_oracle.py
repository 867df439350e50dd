"""The options and the published spellings of the families with Mamba-2, convolutions or Kimi's delta rule."""

import math

import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.models import folders, tiny
from tpullm import CheckpointError, Engine
from tpullm.testing.parity import check_parity

pytestmark = [pytest.mark.oracle, pytest.mark.thorough]

PROMPT = list(range(3, 22))
SMALL = {"skip_tokenizer_init": True, "num_blocks": 16, "max_num_batched_tokens": 8, "max_num_seqs": 2}
BIASED_MAMBA = {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 3, "mamba_d_conv": 2}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("granitemoehybrid", BIASED_MAMBA | {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}),
        ("nemotron_h", {"moe_latent_size": None, "use_bias": True, "mlp_bias": True, "n_groups": 1}),
        ("nemotron_h", {"hybrid_override_pattern": "-*E*", "mlp_bias": True, "n_group": 3, "topk_group": 2}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.7, "tie_word_embeddings": False, "norm_eps": 0.01}),
        ("qwen3_next", {"norm_topk_prob": True, "decoder_sparse_step": 3}),
        ("kimi_linear", {"q_lora_rank": 20, "mlp_layer_types": ["sparse", "dense", "sparse"]}),
    ],
)
def test_other_options(tmp_path, family, keys):
    check_parity(tiny.save(tmp_path, family, keys))


KIMI_LISTS = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 4, "head_dim": 10}
PUBLISHED = {
    "granitemoehybrid": (
        ["time_step_limit"],
        {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"},
    ),
    "nemotron_h": (
        ["layers_block_type", "head_dim"],
        {"hybrid_override_pattern": "M*EM-", "attention_head_dim": 12, "time_step_limit": [0.0, math.inf]},
    ),
    "lfm2": (
        ["layer_types", "intermediate_size", "rope_parameters"],
        {"full_attn_idxs": [1], "block_ff_dim": 44, "rope_theta": 1e6},
    ),
    "kimi_linear": (
        ["layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "num_local_experts"],
        {"linear_attn_config": KIMI_LISTS, "num_experts": 6, "num_experts_per_token": 2, "head_dim": 72},
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_spellings(tmp_path, family):
    no_limit = {"time_step_limit": [0.0, math.inf]} if family == "nemotron_h" else {}
    new, (drop, keys) = tiny.save(tmp_path / "new", family, no_limit), PUBLISHED[family]
    config, tensors = folders.read(new)
    if family == "kimi_linear":  # transformers saves a dense MLP under the name of the experts
        tensors = {name.replace("0.block_sparse_moe.", "0.mlp."): tensor for name, tensor in tensors.items()}
    config = {key: value for key, value in config.items() if key not in drop} | keys
    check_parity(folders.write(tmp_path / "old", config, tensors), reference=new)
    check_parity(new)


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h", "kimi_linear", "qwen3_next"])
def test_tensors_as_transformers_holds_them(tmp_path, family):
    check_parity(tiny.save(tmp_path, family, save_options={"save_original_format": False}))


def test_granite_multiplies_prompt_embeds_as_it_does_its_own(tmp_path):
    _, tensors = folders.read(tiny.save(tmp_path, "granite"))
    engine, params = Engine(tmp_path, **SMALL), greedy(4, logprobs=0, ignore_eos=True)
    by_id, given = engine.generate(
        [PROMPT, {"prompt_embeds": tensors["model.embed_tokens.weight"][PROMPT]}], params
    )
    assert given.outputs[0].cumulative_logprob == pytest.approx(by_id.outputs[0].cumulative_logprob, abs=1e-5)


def test_nemotrons_mtp_head_is_its_attention_and_then_its_experts(tmp_path):
    """The head is a copy of the model's own two layers that ignores the features, and so does the model."""
    config, tensors = folders.read(
        tiny.save(tmp_path / "saved", "nemotron_h", {"hybrid_override_pattern": "*E"})
    )
    table = tensors["backbone.embeddings.weight"]
    table /= np.sqrt(np.square(table).mean(axis=1, keepdims=True))
    tensors["backbone.layers.0.mixer.k_proj.weight"] *= 0  # the head lacks the first token
    tensors["backbone.layers.0.mixer.o_proj.weight"] *= 1e-3
    head = {name.replace("backbone", "mtp"): x for name, x in tensors.items() if "backbone.layers" in name}
    head |= {f"mtp.layers.0.{name}.weight": np.ones(36, "f4") for name in ("enorm", "hnorm")}
    head["mtp.layers.0.eh_proj.weight"] = np.eye(36, 72, dtype="f4")
    head["mtp.layers.1.final_layernorm.weight"] = tensors["backbone.norm_f.weight"]
    folder = folders.write(tmp_path / "with head", config | {"num_nextn_predict_layers": 1}, tensors | head)
    engine = Engine(folder, speculative_config={"method": "mtp", "adaptive": False}, **SMALL)
    params = greedy(12, ignore_eos=True)
    assert tokens(engine, PROMPT, params) == tokens(Engine(folder, **SMALL), PROMPT, params)
    assert engine.stats().draft_acceptance_rate == 1


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"mamba_n_groups": 5}, "12 heads cannot share 5 groups"),
        ("granitemoehybrid", {"time_step_limit": [0.1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*X"}, "got 'M\\*X'"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("lfm2", {"conv_L_cache": 1}, "at least 2 tokens wide"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"linear_attn_config": KIMI_LISTS | {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ("kimi_linear", {"linear_attn_config": KIMI_LISTS | {"kda_layers": [1]}}, "must have 3 in either"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(tmp_path, family, keys, message):
    with pytest.raises(CheckpointError, match=message):
        Engine(tiny.save(tmp_path, family), hf_overrides=keys, **SMALL)
