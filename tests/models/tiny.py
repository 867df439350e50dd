"""Tiny random checkpoints of odd shapes, saved by transformers."""

import pytest

_SHAPE = {
    "vocab_size": 131,
    "hidden_size": 36,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GPT_OSS_YARN = YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.25}
LINEAR = {"rope_type": "linear", "factor": 4.0}
_PLAIN_HEADS = {key: _SHAPE[key] for key in _SHAPE.keys() - {"num_key_value_heads", "head_dim"}}
_THETA = {"rope_theta": 300.0}
_HYBRID = _SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5} | _THETA,
}

FAMILIES = {
    "gpt2": {"vocab_size": 131, "n_embd": 36, "n_head": 6, "n_layer": 2, "n_positions": 64, "n_inner": 44},
    "llama": _SHAPE | {"rope_parameters": LLAMA3 | _THETA, "attention_bias": True, "mlp_bias": True},
    "mistral": _SHAPE | {"sliding_window": 7, "num_key_value_heads": 1},
    "qwen2": _SHAPE | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _SHAPE | {"rope_parameters": YARN | _THETA, "tie_word_embeddings": True},
    "qwen3_moe": _SHAPE
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "norm_topk_prob": True,
    },
    "gemma3_text": _SHAPE
    | {
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 9,
        "final_logit_softcapping": 5.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": LINEAR | _THETA,
        },
    },
    "gpt_oss": _SHAPE
    | {
        "sliding_window": 7,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": GPT_OSS_YARN | _THETA,
    },
    "llama4_text": _SHAPE
    | {
        "attention_chunk_size": 11,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 52,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "floor_scale": 5,
        "attn_scale": 0.4,
        "rope_parameters": LLAMA3 | _THETA | {"high_freq_factor": 1.0},
    },
    "deepseek_v3": _PLAIN_HEADS
    | {
        "num_key_value_heads": 6,
        "q_lora_rank": 20,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 20,
        "rope_parameters": YARN | _THETA | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "mixtral": _SHAPE | {"num_local_experts": 6, "num_experts_per_tok": 2},
    "smollm3": _SHAPE | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    "gpt_neox": _PLAIN_HEADS | {"hidden_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 300},
    "olmo2": _SHAPE | {"num_key_value_heads": 1},
    "olmo3": _SHAPE
    | {
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": YARN | _THETA,
        },
    },
    "phi": _SHAPE,
    "phi3": _SHAPE | {"sliding_window": 7, "partial_rotary_factor": 0.5},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID
    | {
        "linear_num_value_heads": 2,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "shared_expert_intermediate_size": 28,
    },
    "gemma4_text": _SHAPE
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "sliding_window": 7,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 131,
        "final_logit_softcapping": 5.0,
    },
}
_GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
FAMILIES |= {
    "gemma2": _SHAPE
    | {
        "sliding_window": 7,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma4_unified_text": _SHAPE
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 7,
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 5.0,
    },
    "glm4_moe": _SHAPE
    | _GROUPED
    | {
        "moe_intermediate_size": 20,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "glm4_moe_lite": FAMILIES["deepseek_v3"]
    | {"n_group": 1, "topk_group": 1, "rope_parameters": {"rope_type": "default"} | _THETA},
    "minimax_m2": _SHAPE | {"rotary_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2},
    "ministral3": _SHAPE
    | {
        "rope_parameters": YARN | _THETA | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    },
    "olmoe": _PLAIN_HEADS
    | {"num_key_value_heads": 2, "num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.5},
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
_FEW_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
FAMILIES |= {
    "granite": _SHAPE | _MULTIPLIERS | {"tie_word_embeddings": True},
    "granitemoehybrid": _SHAPE
    | _MULTIPLIERS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_local_experts": 6,
        "shared_intermediate_size": 28,
        "mamba_n_heads": 12,
        "mamba_d_state": 10,
        "mamba_chunk_size": 8,
    },
    "nemotron_h": {key: _SHAPE[key] for key in _SHAPE.keys() - {"num_hidden_layers"}}
    | _FEW_EXPERTS
    | {
        "hybrid_override_pattern": "M*EM-",
        "n_groups": 2,
        "mamba_num_heads": 12,
        "mamba_head_dim": 5,
        "ssm_state_size": 7,
        "chunk_size": 8,
        "time_step_limit": [0.5, 1.5],
        "n_routed_experts": 6,
        "moe_shared_expert_intermediate_size": 28,
        "moe_latent_size": 16,
        "routed_scaling_factor": 1.5,
    },
    "lfm2": _SHAPE
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
    "qwen3_next": _HYBRID
    | _FEW_EXPERTS
    | {
        "num_experts": 6,
        "shared_expert_intermediate_size": 28,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "kimi_linear": _PLAIN_HEADS
    | _FEW_EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_key_value_heads": 6,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "linear_num_heads": 4,
        "linear_head_dim": 10,
        "num_local_experts": 6,
    },
}
GEMMA4_MOE = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
SELDOM = ("mixtral", "smollm3", "gpt_neox", "olmo2", "olmo3", "phi", "phi3", "qwen3_5_moe_text")
SELDOM += ("deepseek_v3",)
SELDOM += ("gemma2", "gemma4_unified_text", "glm4_moe", "glm4_moe_lite", "minimax_m2", "ministral3", "olmoe")
SELDOM += ("granite", "granitemoehybrid", "nemotron_h", "lfm2", "qwen3_next", "kimi_linear")
"""CI compares each of these with transformers once. Their other checks wait for --thorough."""


def families():
    return [pytest.param(name, marks=[pytest.mark.thorough] * (name in SELDOM)) for name in FAMILIES]


def randomized(model):
    """transformers starts norms at one, biases at zero and attention near uniform, which hides errors."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("sinks"):
                tensor.copy_(2 + noise)
            elif name.endswith("A_log"):  # a memory that decays fast would hide a lost state
                tensor.copy_(noise - 3)
            elif tensor.ndim == 1 and name.endswith(("weight", "scale")):
                tensor.copy_(1 + 0.3 * noise)
            else:
                tensor.copy_(0.22 * noise)
        for name, tensor in model.named_buffers():
            if name.endswith("layer_scalar"):
                tensor.copy_(0.5 + torch.rand(1, generator=generator))
            if name.endswith("e_score_correction_bias"):
                tensor.copy_(0.3 * torch.randn(tensor.shape, generator=generator))
    return model


def save(folder, model_type, keys=None, save_options=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **FAMILIES.get(model_type, _SHAPE) | (keys or {}))
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder, **save_options or {})
    return folder
