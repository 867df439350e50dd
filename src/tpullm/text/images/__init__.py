"""Pictures in prompts."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

from tpullm.batch.media import ImageProcessor
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.config import ModelConfig

# Named rather than imported, so that a text model does not wait for Pillow.
_PROCESSORS = {
    "gemma3": "Gemma3Processor",
    "llama4": "Llama4Processor",
    "qwen2_5_vl": "Qwen25VLProcessor",
    **dict.fromkeys(["idefics3", "smolvlm"], "SmolVLMProcessor"),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], "Qwen3VLProcessor"),
}


def load_image_processor(
    folder: Path, model_config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping[str, object] | None
) -> ImageProcessor | None:
    """Return a model's processor, or None for a text model. `options` are `mm_processor_kwargs`."""
    family = str(model_config.values.get("model_type"))
    if family not in _PROCESSORS or (family in ("llama4", "gemma3") and "vision_config" not in model_config):
        return None
    processor = pkgutil.resolve_name(f"{__name__}.families:{_PROCESSORS[family]}")
    return processor(folder, model_config, tokenizer, options)
