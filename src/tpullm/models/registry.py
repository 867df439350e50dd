"""The model families, by config.json's `model_type`."""

import difflib
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from tpullm.base.arguments import config_check
from tpullm.errors import CheckpointError, ConfigError
from tpullm.kernels.backend import XLA, Backend
from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import Loader
from tpullm.models.deepseek import DeepseekV3, KimiK25
from tpullm.models.deepseek_v32 import DeepseekV32
from tpullm.models.gemma2 import Gemma2
from tpullm.models.gemma3 import Gemma3, load_gemma3
from tpullm.models.gemma4 import Gemma4, Gemma4Unified
from tpullm.models.glm4_moe import Glm4MoE, Glm4MoELite
from tpullm.models.glm_moe_dsa import GlmMoeDsa
from tpullm.models.gpt2 import GPT2
from tpullm.models.gpt_neox import GPTNeoX
from tpullm.models.gpt_oss import GptOss
from tpullm.models.granite import Granite
from tpullm.models.granite_hybrid import GraniteHybrid
from tpullm.models.kimi_linear import KimiLinear
from tpullm.models.lfm2 import Lfm2
from tpullm.models.llama import Llama
from tpullm.models.llama4 import Llama4, Llama4Vision
from tpullm.models.minimax_m2 import MiniMaxM2
from tpullm.models.ministral3 import Ministral3, load_mistral3
from tpullm.models.mistral import Mistral
from tpullm.models.mixtral import Mixtral
from tpullm.models.nemotron_h import NemotronH
from tpullm.models.olmo import Olmo2, Olmo3
from tpullm.models.olmoe import OlmoE
from tpullm.models.phi import Phi, Phi3
from tpullm.models.qwen2 import Qwen2
from tpullm.models.qwen2_5_vl import Qwen25VL, Qwen25VLText
from tpullm.models.qwen3 import Qwen3
from tpullm.models.qwen3_5 import Qwen35, Qwen35Vision
from tpullm.models.qwen3_moe import Qwen3MoE
from tpullm.models.qwen3_next import Qwen3Next
from tpullm.models.qwen3_vl import Qwen3VL, Qwen3VLMoE, Qwen3VLMoEText, Qwen3VLText
from tpullm.models.smollm3 import SmolLM3
from tpullm.models.smolvlm import SmolVLM, SmolVLMText
from tpullm.weights.config import ModelConfig
from tpullm.weights.pooling import Classifier
from tpullm.weights.schemes import Scheme
from tpullm.weights.tensors import Tensors
from tpullm.weights.unread_keys import check_unread_keys

Family = Callable[[ModelConfig, Loader], Decoder]


def _by_tower(with_tower: Family, text_only: Family) -> Family:
    """A config that describes no vision tower gives the text model."""
    return lambda config, loader: (with_tower if "vision_config" in config else text_only)(config, loader)


FAMILIES: dict[str, Family] = {
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "gemma2": Gemma2,
    "gemma3": load_gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "glm4_moe": Glm4MoE,
    "glm4_moe_lite": Glm4MoELite,
    "glm_moe_dsa": GlmMoeDsa,
    "gpt2": GPT2,
    "gpt_neox": GPTNeoX,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "idefics3": _by_tower(SmolVLM, SmolVLMText),
    "kimi_k2": DeepseekV3,
    "kimi_k25": KimiK25,
    "kimi_linear": KimiLinear,
    "lfm2": Lfm2,
    "llama": Llama,
    "llama4": _by_tower(Llama4Vision, Llama4),
    "llama4_text": Llama4,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mistral3": load_mistral3,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "olmoe": OlmoE,
    "phi": Phi,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_5_vl": _by_tower(Qwen25VL, Qwen25VLText),
    "qwen2_5_vl_text": Qwen25VLText,
    "qwen3": Qwen3,
    "qwen3_5": _by_tower(Qwen35Vision, Qwen35),
    "qwen3_5_moe": _by_tower(Qwen35Vision, Qwen35),
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3MoE,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": _by_tower(Qwen3VL, Qwen3VLText),
    "qwen3_vl_moe": _by_tower(Qwen3VLMoE, Qwen3VLMoEText),
    "smollm3": SmolLM3,
    "smolvlm": _by_tower(SmolVLM, SmolVLMText),
}


def register(model_type: str, cls: type) -> None:
    """Add a family, or replace the one that has this `model_type`."""
    if not isinstance(model_type, str) or not model_type:
        raise config_check.refuse("model_type", model_type, "the string that config.json has under that key")
    family: Family = cls
    if not isinstance(cls, type) or not issubclass(cls, Decoder) or cls.__init__ is Decoder.__init__:
        raise config_check.refuse("cls", cls, "a subclass of Decoder with __init__(self, config, loader)")
    FAMILIES[model_type] = family


def build_model(
    config: ModelConfig,
    tensors: Tensors,
    mesh: Mesh,
    dtype: np.dtype,
    quantization: str | None,
    fp8_cache: bool,
    backend: Backend = XLA,
    family: Family | None = None,
) -> Decoder:
    build = family or _family_of(config)
    scheme = Scheme.of(config)
    if scheme and quantization:
        raise ConfigError(
            f"quantization={quantization!r} is for unquantized checkpoints, and this one is already "
            f"quantized with {scheme.method}; leave the option out"
        )
    loader = Loader(tensors, mesh, dtype, quantization, scheme, fp8_cache, backend=backend)
    model = build(config, loader)
    if classifier := Classifier.of(config):
        model.ends.score = loader.param("score.weight", classifier.num_labels, model.hidden_size)
    model.check_parts()
    if family is None:  # a draft head checks its own file, and a user's module has none
        check_unread_keys(config, model.max_length)
    return model


def _family_of(config: ModelConfig) -> Family:
    """Look up the config's family. What has its `model_type` but is no causal language model is refused."""
    architectures = str(config.values.get("architectures")).lower()
    for method in ("eagle3", "dflash"):
        if method in architectures:
            raise CheckpointError(
                f"this is a draft head, not a whole model; open the model that it was trained for, with "
                f'speculative_config={{"method": "{method}", "model": ...}}'
            )
    if (model_type := config.values.get("model_type")) not in list(FAMILIES):
        raise _unknown_type_error(config, model_type)
    # Gemma 4's "vision" leaves text causal.
    for key, causal in (("is_causal", (True,)), ("use_bidirectional_attention", (False, "vision"))):
        if key in config and config.values[key] not in causal:
            raise CheckpointError(
                f"{config.name(key)} is {config.values[key]!r}, so each token sees those after it, and "
                "tpullm runs only causal models; run this one with transformers or sentence-transformers"
            )
    return FAMILIES[str(model_type)]


def _unknown_type_error(config: ModelConfig, model_type: object) -> CheckpointError:
    # A variant is usually named after its family, as lfm2_moe is after lfm2.
    stems = [known for known in FAMILIES if str(model_type).startswith(f"{known}_")]
    nearest = difflib.get_close_matches(str(model_type), stems or FAMILIES, 1, cutoff=0 if stems else 0.6)
    hint = f" The nearest name is {nearest[0]!r}, whose arithmetic may differ." if nearest else ""
    return CheckpointError(
        f"{config.name('model_type')} is {model_type!r}, and tpullm knows {', '.join(sorted(FAMILIES))}."
        f"{hint} To add a family, write a subclass of Decoder and call "
        f'tpullm.register_model({model_type!r}, cls); see "A model family" in docs/extending.md.'
    )
