"""Each family's way from pictures and a prompt to what the model reads."""

import importlib
from collections.abc import Mapping
from pathlib import Path

from tpullm.batch.media import ImageProcessor
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.config import ModelConfig

# Named rather than imported, so that a text model does not wait for Pillow.
_MODULES = {"idefics3": "smolvlm", "smolvlm": "smolvlm", "llama4": "llama4", "gemma3": "gemma3"}
_MODULES |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl")


def load_image_processor(
    folder: Path, model_config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping[str, object] | None
) -> ImageProcessor | None:
    """None for a text model. `options` are the user's `mm_processor_kwargs`."""
    name = _MODULES.get(str(model_config.values.get("model_type")))
    if name is None or (name in ("llama4", "gemma3") and "vision_config" not in model_config):
        return None
    return importlib.import_module(f"{__name__}.{name}").Processor(folder, model_config, tokenizer, options)
