"""The model families, by config.json's `model_type`."""

from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from tpullm.arguments import config_check
from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.schemes import Scheme
from tpullm.checkpoints.tensors import Tensors
from tpullm.errors import CheckpointError, ConfigError
from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import Loader
from tpullm.models.gemma3 import Gemma3
from tpullm.models.gpt2 import GPT2
from tpullm.models.gpt_oss import GptOss
from tpullm.models.llama import Llama
from tpullm.models.llama4 import Llama4
from tpullm.models.llama4_vision import load_llama4
from tpullm.models.mistral import Mistral
from tpullm.models.qwen2 import Qwen2
from tpullm.models.qwen3 import Qwen3
from tpullm.models.qwen3_moe import Qwen3MoE
from tpullm.models.qwen3_vl import Qwen3VL
from tpullm.models.smolvlm import SmolVLM

Family = Callable[[ModelConfig, Loader], Decoder]

FAMILIES: dict[str, Family] = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "gpt_oss": GptOss,
    "idefics3": SmolVLM,
    "llama": Llama,
    "llama4": load_llama4,
    "llama4_text": Llama4,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "qwen3_vl": Qwen3VL,
    "smolvlm": SmolVLM,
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
) -> Decoder:
    model_type = config.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{config.name('model_type')} is {model_type!r}, and tpullm knows {', '.join(sorted(FAMILIES))}; "
            "tpullm.register_model adds a family"
        )
    scheme = Scheme.of(config)
    if scheme and quantization:
        raise ConfigError(
            f"quantization={quantization!r} is for unquantized checkpoints, and this one is already "
            f"quantized with {scheme.method}; leave the option out"
        )
    model = FAMILIES[model_type](config, Loader(tensors, mesh, dtype, quantization, scheme, fp8_cache))
    model.check_parts()
    return model
