"""Gemma 3 runs as text where its images cannot work."""

import warnings
from pathlib import Path

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.tensors import open_weights
from tpullm.kernels.contract import serves
from tpullm.models.gemma3 import Gemma3
from tpullm.models.gemma3_vision import PROJECTION, Gemma3Vision, tower_obstacle
from tpullm.runtime.build import Blueprint


def must_drop_tower(model_config: ModelConfig, blueprint: Blueprint, weights: Path | None) -> bool:
    """Warns with the reason. `weights` is None for dummy ones."""
    if type(blueprint.shapes) not in (Gemma3, Gemma3Vision) or "vision_config" not in model_config:
        return False
    if not isinstance(blueprint.shapes, Gemma3Vision):
        reason = tower_obstacle(model_config, blueprint.mesh.size)
    elif not serves(blueprint.backend, "bidirectional"):
        reason = f"{type(blueprint.backend).__name__} does not list 'bidirectional' among its extensions"
    elif weights and not any(name.endswith(PROJECTION) for name in open_weights(weights).names):
        reason = "the checkpoint has no tower"
    else:
        return False
    warnings.warn(
        f"This model will read text only, because {reason}. "
        "hf_overrides={'vision_config': None} asks for that.",
        stacklevel=2,
    )
    return True
