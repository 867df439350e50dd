"""The spellings that checkpoints, versions of transformers and PEFT have for one module."""

import re

EMBEDDING, HEAD = "embed_tokens", "lm_head"

# A vision tower has layers too, and is no wrapper.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model|transformer|gpt_neox)\.)*")
_RENAMED = (
    (re.compile(r"^(wte|embed_in)\b"), EMBEDDING),
    (re.compile(r"^embed_out\b"), HEAD),
    (re.compile(r"^h(?=\.\d)"), "layers"),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"^vision_tower\.vision_model\."), "vision_tower."),
)


def canonical_name(name: str) -> str:
    """Return the one spelling that all names of a tensor or a module come to, such as "layers.0.mlp.gate"."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _RENAMED:
        name = pattern.sub(replacement, name)
    return name
