"""Checkpoints for the harness, of any family and without PyTorch.

They have so few tokens that stop strings match, EOS comes often and a random head's drafts are accepted.
"""

import json
from unittest import mock

import numpy as np

from tests import tiny_vision
from tests.models import folders, tiny, tiny_indexed
from tpullm import Engine
from tpullm.weights.tensors import RandomTensors

LETTERS = "abcdefghijkl"
EOS, IMAGE = 7, len(LETTERS)
_VOCABULARY = {"vocab_size": len(LETTERS) + 3, "eos_token_id": EOS}  # the last two are padding
_LLAMA = tiny.FAMILIES["llama"] | _VOCABULARY
_VISION = tiny_vision.CONFIGS["qwen3_vl"]
_HEAD = {key: _LLAMA[key] for key in _LLAMA.keys() - {"rope_parameters", "attention_bias", "mlp_bias"}}
_HEAD |= {"num_hidden_layers": 1}

CONFIGS = {
    "llama": _LLAMA,
    "qwen3_vl": _VISION
    | {
        "text_config": _VISION["text_config"] | _VOCABULARY | {"num_hidden_layers": 2},
        "vision_config": _VISION["vision_config"] | {"depth": 1, "deepstack_visual_indexes": [0]},
        "image_token_id": IMAGE,
    },
    "gpt_oss": tiny.FAMILIES["gpt_oss"] | _VOCABULARY,
    "qwen3_5_text": tiny.FAMILIES["qwen3_5_text"] | _VOCABULARY,
    "granitemoehybrid": tiny.FAMILIES["granitemoehybrid"] | _VOCABULARY,
    "nemotron_h": tiny.FAMILIES["nemotron_h"] | _VOCABULARY,
    "lfm2": tiny.FAMILIES["lfm2"] | _VOCABULARY,
    "kimi_linear": tiny.FAMILIES["kimi_linear"] | _VOCABULARY,
    "deepseek_v3": tiny.FAMILIES["deepseek_v3"] | _VOCABULARY,
    # With so few heads, many of the indexer's scores are tied at 0.
    "glm_moe_dsa": tiny_indexed.FAMILIES["glm_moe_dsa"]
    | _VOCABULARY
    | {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "full", "shared"],
        "index_topk": 2,
        "index_n_heads": 2,
    },
    "gemma4_text": tiny.FAMILIES["gemma4_text"]
    | _VOCABULARY
    | {"vocab_size_per_layer_input": len(LETTERS) + 3},
}
HEADS = {
    "eagle3": _HEAD | {"model_type": "llama", "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}},
    "dflash": _HEAD | {"block_size": 4, "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 11}},
}
WITH_MTP = ("qwen3_5_text", "nemotron_h", "deepseek_v3", "glm_moe_dsa")
PLAIN = {
    "block_size": 3,
    "num_blocks": 16,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 8,
    "max_loras": 0,
    "logprobs_mode": "raw_logprobs",
    "kernels": "auto",
    "data_parallel_size": 1,
    "tensor_parallel_size": 1,
    "quantization": None,
    "num_scheduler_steps": 1,
    "drafts": None,
}
"""With these fixed, `check_engine` draws nothing that compiles."""


def write_checkpoint(parent, family):
    """Returns the model's folder, and the `speculative_config` of each of its draft heads."""
    folder = parent / family
    folders.write(folder, {"model_type": family, **CONFIGS[family]}, {})
    _write_tokenizer(folder)
    if family == "qwen3_vl":  # a picture is then 2 to 4 tokens
        (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 72, "max_pixels": 144}))
    heads = [{"method": "mtp"}] if family in WITH_MTP else []
    tensors = {}
    for own in _tensors_read(folder, heads[0] if heads else None):
        tensors |= own
    for method, config in HEADS.items() if family in ("llama", "qwen3_vl") else ():
        heads.append(
            {"method": method, "model": str(folders.write(parent / f"{family}-{method}", config, {}))}
        )
        folders.write(parent / f"{family}-{method}", config, _tensors_read(folder, heads[-1])[1])
    return str(folders.write(folder, {"model_type": family, **CONFIGS[family]}, tensors)), heads


def _tensors_read(folder, head):
    """For the model and then for the head, lively values for the tensors that loading it asks for."""
    found, rng = {}, np.random.default_rng(0)

    def read(source, name, shape, dtype=None):
        is_gain = len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
        mean = -3 if name.endswith("A_log") else is_gain  # a memory that decays fast would hide a lost state
        return found.setdefault(source, {}).setdefault(name, rng.normal(mean, 0.25, shape).astype("f4"))

    speculation = head and {**head, "num_speculative_tokens": 3}
    with mock.patch.object(RandomTensors, "read", read):
        Engine(folder, load_format="dummy", kernels="xla", max_model_len=40, speculative_config=speculation)
    return list(found.values())


def _write_tokenizer(folder):
    vocab = {letter: id_ for id_, letter in enumerate(LETTERS)} | {"<image>": IMAGE}
    vocab["</s>"] = vocab.pop(LETTERS[EOS])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in ("</s>", "<image>")],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
