"""The model families, by config.json's `model_type`."""

from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.tensors import Tensors
from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import Loader
from tpullm.models.gpt2 import GPT2
from tpullm.models.llama import Llama

Family = Callable[[ModelConfig, Loader], Decoder]

FAMILIES: dict[str, Family] = {
    "gpt2": GPT2,
    "llama": Llama,
}


def build_model(
    config: ModelConfig, tensors: Tensors, mesh: Mesh, dtype: np.dtype, quantization: str | None, fp8_cache: bool
) -> Decoder:
    family = FAMILIES[config.choice("model_type", sorted(FAMILIES))]
    return family(config, Loader(tensors, mesh, dtype, quantization))
