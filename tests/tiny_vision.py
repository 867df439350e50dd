"""Tiny vision models of odd widths, and pictures for them."""

import json

import numpy as np
from PIL import Image

from tests.models import tiny
from tests.tiny_tokenizers import write_byte_level_tokenizer

_LLAMA_4_MARKERS = ("patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
_MARKERS = [f"<|{name}|>" for name in (*_LLAMA_4_MARKERS, "image_pad")] + [
    "<image>",
    "<fake_token_around_image>",
]
PLACEHOLDERS = {"idefics3": "<image>", "qwen3_vl": "<|image_pad|>", "llama4": "<|image|>"}
SELDOM = {"gemma3": "<|image_start|>", "qwen2_5_vl": "<|image_pad|>", "qwen3_vl_moe": "<|image_pad|>"}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)
_FIRST_MARKER = 340
IDS = {marker: _FIRST_MARKER + index for index, marker in enumerate(_MARKERS)}

_TEXT = {"vocab_size": 353, "max_position_embeddings": 32_768}
_ALL_SPELT = _TEXT | {"vocab_size": _FIRST_MARKER + len(IDS)}
_LLAMA = tiny.FAMILIES["llama"] | _TEXT | {"attention_bias": False, "mlp_bias": False}
_TILES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 3}
CONFIGS = {
    "idefics3": {
        "text_config": _LLAMA | {"model_type": "llama"},
        "vision_config": _TILES | {"image_size": 18, "intermediate_size": 20},
        "scale_factor": 3,
        "image_token_id": IDS["<image>"],
    },
    "qwen3_vl": {
        "text_config": _LLAMA
        | {
            "num_hidden_layers": 3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [3, 2, 1]},
        },
        "vision_config": {
            "depth": 3,
            "hidden_size": 24,
            "intermediate_size": 20,
            "num_heads": 2,
            "patch_size": 3,
            "out_hidden_size": 36,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0, 1],
        },
        "image_token_id": IDS["<|image_pad|>"],
    },
    "llama4": {
        "text_config": tiny.FAMILIES["llama4_text"] | _TEXT,
        "vision_config": _TILES
        | {"image_size": 18, "intermediate_size": 96}
        | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 28),
        "image_token_index": IDS["<|patch|>"],
    },
    "gemma3": {
        "text_config": tiny.FAMILIES["gemma3_text"] | _ALL_SPELT | {"final_logit_softcapping": None},
        "vision_config": _TILES | {"image_size": 18, "intermediate_size": 20, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "image_token_index": IDS["<|patch|>"],
        "boi_token_index": IDS["<|image_start|>"],
        "eoi_token_index": IDS["<|image_end|>"],
    },
}
CONFIGS["qwen2_5_vl"] = {
    "text_config": {
        **_TEXT,
        "hidden_size": 48,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [1, 3, 2]},
    },
    "vision_config": {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 22,  # four devices cannot share it, as eight cannot share the published 3420
        "num_heads": 4,
        "patch_size": 3,
        "out_hidden_size": 48,
        "window_size": 20,  # three tokens, and two pixels that do not count
        "fullatt_block_indexes": [1],
    },
    "image_token_id": IDS["<|image_pad|>"],
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "mlp_only_layers": [1]}
CONFIGS["qwen3_vl_moe"] = CONFIGS["qwen3_vl"] | {
    "text_config": CONFIGS["qwen3_vl"]["text_config"] | _EXPERTS | _ALL_SPELT
}
CONFIGS["qwen3_5_moe"] = CONFIGS["qwen3_vl"] | {
    "text_config": tiny.FAMILIES["qwen3_5_moe_text"]
    | _TEXT
    | {"rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]}},
    "vision_config": CONFIGS["qwen3_vl"]["vision_config"] | {"deepstack_visual_indexes": []},
}
PLACEHOLDERS["qwen3_5_moe"] = PLACEHOLDERS["qwen3_vl"]


def write_config(folder, family, text=None, vision=None):
    """All that `load_format="dummy"` needs."""
    config = {"model_type": family, **CONFIGS[family]}
    config["text_config"] = config["text_config"] | (text or {})
    config["vision_config"] = config["vision_config"] | (vision or {})
    _write_tokenizer(folder, family)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save(folder, family):
    """Has transformers write random weights, and returns its model."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
    model = tiny.randomized(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(folder)
    _write_tokenizer(folder, family)
    return model


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def _write_tokenizer(folder, family):
    write_byte_level_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab, special = tokenizer["model"]["vocab"], tokenizer["added_tokens"][0]
    assert len(vocab) <= _FIRST_MARKER
    vocab |= {f"unused{id_}": id_ for id_ in range(len(vocab), _FIRST_MARKER)} | IDS
    tokenizer["added_tokens"] += [special | {"id": id_, "content": marker} for marker, id_ in IDS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(
        _TEMPLATE.replace("PLACEHOLDER", (PLACEHOLDERS | SELDOM)[family])
    )
