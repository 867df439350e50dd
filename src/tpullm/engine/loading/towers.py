"""Gemma 3 and Qwen3.5 run as text where their images cannot work."""

import warnings
from pathlib import Path

from tpullm.executor.build import ModelSetup
from tpullm.models.gemma3 import Gemma3
from tpullm.models.gemma3_vision import PROJECTION, Gemma3Vision, tower_obstacle
from tpullm.models.qwen3_5 import Qwen35Vision
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import open_weights

# A part of a tensor's name that shows that the checkpoint has the family's tower.
_TOWER_TENSORS: dict[type, str] = {Gemma3: PROJECTION, Gemma3Vision: PROJECTION, Qwen35Vision: "visual."}


def must_drop_tower(model_config: ModelConfig, setup: ModelSetup, weights: Path | None) -> bool:
    """Warns with the reason. `weights` is None for dummy ones."""
    shapes = setup.shapes
    if type(shapes) not in _TOWER_TENSORS or "vision_config" not in model_config:
        return False
    if type(shapes) is Gemma3:
        reason = tower_obstacle(model_config, setup.mesh.size)
    elif type(shapes) is Gemma3Vision and not setup.backend.serves("bidirectional"):
        reason = (
            f"{type(setup.backend.attention).__name__} does not list 'bidirectional' among its extensions"
        )
    elif weights and not any(_TOWER_TENSORS[type(shapes)] in name for name in open_weights(weights).names):
        reason = "the checkpoint has no tower"
    else:
        return False
    warnings.warn(
        f"This model will read text only, because {reason}. language_model_only=True asks for that.",
        stacklevel=2,
    )
    return True
