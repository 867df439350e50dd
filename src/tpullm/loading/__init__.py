"""The one place that joins the host and the device."""

import os
from dataclasses import dataclass

from tpullm.base.arguments import config_check
from tpullm.config import EngineConfig
from tpullm.core.model import LoadedModel, ModelSource


@dataclass(frozen=True)
class OwnModule:
    """What `Engine.from_module` was given."""

    decoder: object
    checkpoint: object

    def load(self, config: EngineConfig) -> LoadedModel:
        if not isinstance(self.checkpoint, (str, os.PathLike, type(None))):
            raise config_check.refuse("checkpoint", self.checkpoint, "a folder that such an engine saved")
        from tpullm.loading.checkpoint import load_module

        return load_module(self.decoder, self.checkpoint, config)


def open_model(model: object, config: EngineConfig) -> LoadedModel:
    if isinstance(model, ModelSource):
        return model.load(config)
    if not isinstance(model, (str, os.PathLike)):
        raise config_check.refuse("model", model, "a hub id or a folder")
    from tpullm.loading.checkpoint import load_model  # this imports JAX, which the simulator does without

    return load_model(model, config)
