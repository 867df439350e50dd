"""A small trainer on the engine's own model. See docs/trainer.md."""

from tpullm.training.examples import Example
from tpullm.training.losses import Batch, PerToken, Scored
from tpullm.training.trainer import LossResult, Trainer

__all__ = ["Batch", "Example", "LossResult", "PerToken", "Scored", "Trainer"]
