"""Tiny random checkpoints of odd shapes, saved by transformers."""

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
_THETA = {"rope_theta": 300.0}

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
}


def randomized(model):
    """transformers starts norms at one, biases at zero and attention near uniform, which hides errors."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("sinks"):
                tensor.copy_(2 + noise)
            elif tensor.ndim == 1 and name.endswith("weight"):
                tensor.copy_(1 + 0.3 * noise)
            else:
                tensor.copy_(0.22 * noise)
    return model


def save(folder, model_type, keys=None, save_options=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **FAMILIES.get(model_type, _SHAPE) | (keys or {}))
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder, **save_options or {})
    return folder
