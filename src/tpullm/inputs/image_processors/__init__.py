"""Each family's way from pictures and a prompt to what the model reads."""

from collections.abc import Callable, Mapping
from pathlib import Path

from tpullm.checkpoints.config import ModelConfig
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.media import ImageProcessor

_FAMILIES: dict[str, Callable[..., ImageProcessor]] = {}


def load_image_processor(
    folder: Path, model_config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping[str, object] | None
) -> ImageProcessor | None:
    """None for a text model. `options` are the user's `mm_processor_kwargs`."""
    family = _FAMILIES.get(str(model_config.values.get("model_type")))
    return family and family(folder, model_config, tokenizer, options)
