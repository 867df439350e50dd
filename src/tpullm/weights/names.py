"""The spellings that checkpoints, versions of transformers and PEFT have for one module."""

import re
from dataclasses import dataclass, replace

from tpullm.weights.config import ModelConfig

EMBEDDING, HEAD = "embed_tokens", "lm_head"

# A vision tower has layers too, and is no wrapper.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model|transformer|gpt_neox|backbone)\.)*")
_RENAMED = (
    (re.compile(r"^(wte|embed_in|embeddings)\b"), EMBEDDING),
    (re.compile(r"^embed_out\b"), HEAD),
    (re.compile(r"^(h|blocks)(?=\.\d)"), "layers"),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"\.mlp\.input_linear\.weight$"), ".mlp.experts.gate_up_proj"),
    (re.compile(r"\.mlp\.output_linear\.weight$"), ".mlp.experts.down_proj"),
    (re.compile(r"\.router\.layer\b"), ".router"),
    (re.compile(r"\.forget_gate\."), "."),
    (re.compile(r"^vision_tower\.vision_model\."), "vision_tower."),
)
_JOINED = {".self_attn.conv1d.weight": [f".self_attn.{kind}_conv1d.weight" for kind in "qkv"]}
"""By their endings, the tensors that transformers makes by joining a checkpoint's along the first axis."""


def canonical_name(name: str) -> str:
    """Return the one spelling that all names of a tensor or a module come to, such as "layers.0.mlp.gate"."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _RENAMED:
        name = pattern.sub(replacement, name)
    return name


def joined_from(name: str) -> list[str]:
    """Return the names of a tensor's equal parts, if checkpoints may hold them apart, as Kimi Linear's do."""
    ending = next(filter(name.endswith, _JOINED), "")
    return [name.removesuffix(ending) + part for part in _JOINED.get(ending, ())]


@dataclass(frozen=True)
class ModuleNames:
    """Where a class of transformers holds the text model. Its checkpoints may spell that otherwise."""

    body: str = "model."
    layers: str = "layers"
    embedding: str = EMBEDDING
    head: str | None = HEAD
    respelt: tuple[str, str] | None = None
    """A piece of some canonical names, and what the class has in its place."""
    unadapted: tuple[str, ...] = ()
    """PEFT refuses to adapt the modules of these names."""
    transposed: bool = False
    """Its projections hold their weights as (in, out)."""
    swaps_experts: bool = False
    """PEFT takes the outputs of the experts for their inputs."""

    @classmethod
    def of(cls, config: ModelConfig) -> "ModuleNames":
        """Return the names in the class that the config's `architectures` has, or else in the usual one."""
        architecture = next(iter(config.texts("architectures")), "")
        model_type = str(config.values.get("model_type"))
        names = _TEXT_MODELS.get(model_type, cls())
        if not architecture.endswith("ForCausalLM"):
            names = _VISION_MODELS.get(model_type, names)
        if architecture.endswith("Model") and "Head" not in architecture:  # the body alone, as MistralModel
            return replace(names, body=names.body.partition(".")[2], head=None)
        return replace(names, head=None) if architecture.endswith("Classification") else names

    def module(self, name: str) -> str | None:
        """Return the class's spelling of a module's name, or None for a head that it lacks."""
        first, dot, rest = canonical_name(name).partition(".")
        rest = rest.replace(*self.respelt) if self.respelt else rest
        if first == HEAD:
            return self.head
        return self.body + {EMBEDDING: self.embedding, "layers": self.layers}.get(first, first) + dot + rest


_TEXT_MODELS = {
    "gpt2": ModuleNames("transformer.", "h", "wte", transposed=True),
    "gpt_neox": ModuleNames("gpt_neox.", embedding="embed_in"),
    "granitemoehybrid": ModuleNames(respelt=(".mlp.", ".block_sparse_moe.")),
    "kimi_linear": ModuleNames(respelt=(".self_attn.f_", ".self_attn.forget_gate.f_")),
    **dict.fromkeys(("llama4", "llama4_text"), ModuleNames(swaps_experts=True)),
    "nemotron_h": ModuleNames(embedding="embeddings", unadapted=("out_proj",)),
}
_VISION_MODELS = {
    "llama4": ModuleNames("language_model.model.", head="language_model.lm_head", swaps_experts=True),
    **dict.fromkeys(("gemma4_unified", "kimi_k25", "mistral3"), ModuleNames("model.language_model.")),
    **dict.fromkeys(("idefics3", "smolvlm"), ModuleNames("model.text_model.")),
    **dict.fromkeys(
        ("gemma3", "gemma4", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
        ModuleNames("model.language_model."),
    ),
}
