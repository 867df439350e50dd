"""What becomes of the keys of config.json that building a model did not read.

A key with no effect on inference is passed over. One that is known to change some model's arithmetic is
refused, unless its value turns that change off. Any other gives a warning.
"""

import re
import warnings
from collections.abc import Mapping

from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig, UnreadKey

# Regular expressions for the keys that have no effect in any family. A family skips its own.
_NO_EFFECT = (
    # Where the file came from, and how other programs run it.
    r"_.*|.*version|(text_)?model_type|architectures|auto_map|(model_)?name(_or_path)?|base_model.*",
    r"unsloth.*|tpullm_.*|transformers\.js_config|custom_pipelines|task_specific_params|finetuning_task",
    r"(torch_)?dtype|use_bfloat16|bf16|fp16|torchscript|tf_legacy_loss|return_dict.*|use_cache|cache_impl.*",
    r"(attn|experts)_implementation|use_flash_att.*|flash_attn|pretraining_tp|ep_size",
    r"output_(attentions|hidden_states|scores|router_logits|past)|(num_)?logits_to_keep|is_llama_config",
    r"is_decoder|tie_encoder_decoder|language_model_only|keys_to_ignore_at_inference|chunk_size_feed_forward",
    # Training.
    r".*(dropout|pdrop).*|.*initializer.*|init_(method|std)|.*loss.*|.*jitter.*|seq_aux|ignore_index",
    r"gradient_checkpointing|layerdrop|drop_path_rate|neftune_noise_alpha",
    # Tokens, labels and the defaults of generation, which are read elsewhere or not at all.
    r".*_token_(ids?|index)|tokenizer_(class|padding_side)|prefix|id2label|label2id|num_labels|problem_type",
    r"(max|min)_(length|new_tokens)|do_sample|early_stopping|num_beams|num_beam_groups|temperature|top_[kp]",
    r"typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|num_return_sequences|remove_invalid_values",
    r"(begin_)?suppress_tokens|model_max_length|max_sequence_length|seq_length",
    r"sentence_transformers|sbert_ce_default_activation_function|is_matryoshka|matryoshka_dimensions",
    # These only decide which tensors there are, and every tensor is checked as it is loaded.
    r"((attention|mlp|qkv|lm_head)_)?bias|.*intermediate_size.*|num_(local_)?experts|head_dim|num_key_value_heads",
    # These only say where a sliding_window applies.
    r"use_sliding_window|max_window_layers|sliding_window_pattern",
    # Parts that are loaded apart from the model, or left out.
    r"(vision|audio|video)_config|num_nextn_predict_layers|(use_|num_)?mtp(_.*)?",
)
_HAS_NO_EFFECT = re.compile("|".join(_NO_EFFECT)).fullmatch

_SWITCHES = """
    add_cross_attention alibi use_alibi is_encoder_decoder parallel_attn use_parallel_residual postnorm
    apply_residual_connection_post_layernorm qk_layernorm qk_norm use_qk_norm use_dynamic_ntk use_logn_attn
    scale_embedding scale_attn_by_inverse_layer_idx attn_temperature_tuning attn_output_gate attention_k_eq_v
    mla_use_output_gate mla_use_nope latent_moe_use_norm rope_interleave rope_interleaved norm_head use_mup
    add_swa_attention_sink_bias add_full_attention_sink_bias attention_sink_bias qk_layer_norms use_resampler
    use_mrope is_mx
"""
_AMOUNTS = """
    attn_logit_softcapping final_logit_softcapping attention_logit_cap logits_soft_cap
    router_logit_softcapping clip_qkv swiglu_limit attention_chunk_size query_pre_attn_scalar
    attention_multiplier num_kv_shared_layers attn_res_block_size routed_expert_hidden_size scale_depth
    dim_model_base rotary_dim index_topk llama_4_scaling_beta
"""
_FACTORS = """
    embedding_multiplier residual_multiplier logits_scaling logit_scale lm_head_multiplier key_multiplier
    attention_in_multiplier attention_out_multiplier attn_output_multiplier output_multiplier_scale scale_emb
    embedding_multiplier_scale input_embedding_scale attention_value_scale routed_scaling_factor rope_ratio
    interpolate_factor full_attn_mod partial_rotary_factor rotary_pct rope_pct attn_factor
    extrapolation_factor short_mscale long_mscale
"""
_SETTINGS = """
    rope_scaling dual_chunk_attention_config sparse_attention_config per_layer_config pruned_heads
    no_rope_layers llama_4_scaling
"""
# The keys that change some model's arithmetic, each with the values that leave it as it is.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), (False,)),
    **dict.fromkeys(_AMOUNTS.split(), (0,)),
    **dict.fromkeys(_FACTORS.split(), (1,)),
    **dict.fromkeys(_SETTINGS.split(), ({}, [])),
    "scoring_func": ("softmax",),
    "position_embedding_type": ("rope", "rotary"),
}


def check_unread_keys(config: ModelConfig, max_length: int) -> None:
    """Call this once a model of `max_length` positions is built. No key is warned of twice."""
    unknown = []
    for unread in config.unread():
        if _HAS_NO_EFFECT(unread.key):
            continue
        is_neutral = _is_neutral(unread, config, max_length)
        if is_neutral is False:
            raise _refusal(unread, config.origin)
        if is_neutral is None and unread.name not in config.values.reads.warned:
            unknown.append(unread.name)
    if unknown:
        config.values.reads.warned.update(unknown)
        warnings.warn(
            f"{config.origin} has keys that this model does not read: {', '.join(unknown)}. If any of them "
            "changes the arithmetic, the results are wrong. Remove a key with hf_overrides={key: None}.",
            stacklevel=2,
        )


def _is_neutral(unread: UnreadKey, config: ModelConfig, max_length: int) -> bool | None:
    """Tell whether a key's value leaves the arithmetic as it is. None is for a key that is not known."""
    match unread.key, unread.value:
        case "sliding_window", window:
            is_off = config.values.get("use_sliding_window") is False
            return is_off or (isinstance(window, int) and not 0 < window < max_length)
        case "layer_types", kinds:
            return isinstance(kinds, list) and all(kind in ("full_attention", "attention") for kind in kinds)
        case key, value:
            return value in _NEUTRAL[key] if key in _NEUTRAL else None


def _refusal(unread: UnreadKey, origin: str) -> CheckpointError:
    remedy = f"pass hf_overrides={{{unread.key!r}: None}}"
    if unread.sections:
        remedy = f"give {unread.sections[0]} without it in hf_overrides"
    return CheckpointError(
        f"{unread.name} in {origin} is {unread.value!r}, which changes the arithmetic, and this family does "
        f"not apply it; if the model was trained without it, {remedy}"
    )
