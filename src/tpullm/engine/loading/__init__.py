"""The one place that joins the host and the device."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tpullm.base.arguments import config_check
from tpullm.base.forking import refuse_inherited_jax
from tpullm.base.resources import trim_heap
from tpullm.config import EngineConfig
from tpullm.engine.model import DeviceMemory, LoadedModel, ModelSource


@dataclass(frozen=True)
class OwnModule:
    """The model source behind `Engine.from_module`."""

    decoder: object
    checkpoint: object

    def load(self, config: EngineConfig) -> LoadedModel:
        if not isinstance(self.checkpoint, (str, os.PathLike, type(None))):
            raise config_check.refuse("checkpoint", self.checkpoint, "a folder that such an engine saved")
        from tpullm.engine.loading.checkpoint import load_module

        return _with_jax(partial(load_module, self.decoder, self.checkpoint, config))


def open_model(model: object, config: EngineConfig) -> LoadedModel:
    if isinstance(model, ModelSource):
        return model.load(config)
    if not isinstance(model, (str, os.PathLike)):
        raise config_check.refuse("model", model, "a hub id or a folder")
    from tpullm.engine.loading.checkpoint import load_model  # this imports JAX

    return _with_jax(partial(load_model, model, config))


def _with_jax(load: Callable[[], LoadedModel]) -> LoadedModel:
    refuse_inherited_jax("a new engine")
    model = replace(load(), device_memory=DeviceMemory())
    trim_heap()  # loading leaves much behind, and so may an earlier engine
    return model
