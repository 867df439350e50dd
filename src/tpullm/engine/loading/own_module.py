"""For `Engine.from_module`: fresh weights, and a family that has no config."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from tpullm.base.arguments import config_check
from tpullm.config import FILE_OPTIONS, EngineConfig
from tpullm.errors import ConfigError
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import Tensors
from tpullm.weights.weight_map import RecordingTensors, dotted

MODEL_TYPE = "Engine.from_module"
"""What the config.json of its saves says."""

_SPREAD = 0.02


class FreshTensors(Tensors):
    """Weights to train from. Each depends on the seed and its own name alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._read: set[str] = set()
        self.initialized: dict[str, np.ndarray] = {}
        """Those that a plain Flax module gave values itself."""

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        if name in self._read:
            raise ConfigError(
                f"two weights are named {name!r}; give each part a loader of its own, as loader / 'name'"
            )
        self._read.add(name)
        if name in self.initialized:
            return self.initialized.pop(name)
        if len(shape) < 2:  # a norm's gain, or a bias
            return np.full(shape, name.endswith("weight"), np.float32)
        rng = np.random.default_rng([self._seed, *name.encode()])
        return _SPREAD * rng.standard_normal(shape, np.float32)


@dataclass(frozen=True)
class OwnFamily:
    """A model is built more than once: for its shapes, and for each replica's devices."""

    build: Callable[[Loader], object]

    @classmethod
    def of(cls, decoder: object, config: EngineConfig) -> "OwnFamily":
        if isinstance(decoder, nnx.Module):
            raise ConfigError(
                f"from_module takes the class {type(decoder).__name__}, or a function of a Loader, and not a "
                "built module: the engine builds it for its own devices, dtype and quantization"
            )
        if not callable(decoder):
            raise config_check.refuse(
                "decoder", decoder, "a class or a function that makes a Decoder of a Loader"
            )
        for name in FILE_OPTIONS:
            if getattr(config, name) != getattr(EngineConfig, name):
                raise ConfigError(f"{name} is for a checkpoint with a config.json, so from_module refuses it")
        return cls(decoder)

    def __call__(self, config: ModelConfig, loader: Loader) -> Decoder:
        model = self.build(loader)
        if isinstance(model, VisionDecoder):
            raise ConfigError("from_module serves text models; a VisionDecoder needs tpullm.register_model")
        if not isinstance(model, Decoder):
            raise ConfigError(f"from_module needs a tpullm.layers.Decoder, and got a {type(model).__name__}")
        if not model.layers:
            raise ConfigError("from_module needs a Decoder with a layer or more")
        config_check.integer("the Decoder's max_length", model.max_length, 2, 2**31 - 1)
        for path, node in jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable)):
            _adopt(loader, dotted(path), node)
        return model


def _adopt(loader: Loader, name: str, param: object) -> None:
    """Put a plain Flax parameter through the loader, so that it is on every device and is saved."""
    if not isinstance(param, nnx.Param):
        raise ConfigError(f"{name} is a {type(param).__name__}, and arrays may be held only in an nnx.Param")
    value = param.get_value()
    if value is None or isinstance(value, jax.ShapeDtypeStruct):
        return
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        return
    if not jnp.issubdtype(dtype := jnp.result_type(value), jnp.floating):
        raise ConfigError(f"{name} holds {dtype}, and a parameter must hold floats")
    if isinstance(loader.tensors, RecordingTensors) and isinstance(loader.tensors.source, FreshTensors):
        loader.tensors.source.initialized[name] = np.asarray(value)
    tensor = loader.read(name, *np.shape(value))
    if tensor.ndim:
        param.set_value(loader.place([tensor], (None,) * tensor.ndim, 0, dtype).get_value())
    else:
        param.set_value(loader.scalar(tensor, dtype).get_value())
