"""The tensors that `update_weights` is given by name, spelt as in the checkpoint or as in transformers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tpullm.base.arguments import config_check, is_array
from tpullm.errors import CheckpointError, ConfigError

HEAD = "lm_head.weight"

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model|transformer|gpt_neox)\.)*")
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    "embed_out.": "lm_head.",
    "vision_tower.vision_model.": "vision_tower.",
}
_EXPERT = re.compile(r"(.*\bexperts\.)(?:(gate_up_proj|down_proj)|\d+\..*)")


def is_by_name(params: object) -> bool:
    return isinstance(params, Mapping) and any("." in str(key) for key in params)


def bare_name(name: str) -> str:
    """Return what is left of a name without the parts that classes and versions of transformers change."""
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return _WRAPPERS.sub("", name)


class GivenTensors:
    """Looks tensors up by the checkpoint's names, and keeps track of those that nothing has taken."""

    def __init__(self, tensors: Mapping[str, Any], stored: Collection[str]) -> None:
        self._stored = stored
        self._tensors = {str(name): value for name, value in tensors.items()}
        self._respelt = {bare_name(name): name for name in self._tensors if name not in stored}
        self._taken: set[str] = set()
        self._fused: dict[str, bool] = {}
        for found in filter(None, map(_EXPERT.fullmatch, map(bare_name, self._tensors))):
            experts, is_fused = found[1], bool(found[2])
            if self._fused.setdefault(experts, is_fused) != is_fused:
                raise ConfigError(f"{experts[:-1]} is given both fused and expert by expert; give one form")

    @property
    def untaken(self) -> set[str]:
        return self._tensors.keys() - self._taken

    @property
    def heads(self) -> list[str]:
        return [name for name in self._tensors if bare_name(name) == HEAD]

    def find(self, name: str) -> str | None:
        """Return the name under which the checkpoint's tensor was given, if it was."""
        return name if name in self._tensors else self._respelt.get(bare_name(name))

    def has(self, name: str) -> bool:
        """Answer as the checkpoint would, except that experts are in the form in which they were given."""
        found = _EXPERT.fullmatch(bare_name(name))
        if found and found[2] and found[1] in self._fused:
            return self._fused[found[1]]
        return name in self._stored

    def take(self, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, str]:
        """Return a given tensor on the host, and the name of the type that it came in."""
        value = self._tensors[name]
        if not is_array(value):
            raise config_check.refuse(repr(name), value, "a NumPy, JAX or PyTorch array")
        if tuple(value.shape) != shape and not (shape == () and tuple(value.shape) == (1,)):
            raise CheckpointError(
                f"{name!r} has shape {tuple(value.shape)}, and the checkpoint's has shape {shape}"
            )
        dtype = str(value.dtype).removeprefix("torch.")
        if type(value).__module__.startswith("torch"):  # NumPy cannot read its narrow floats, or its GPUs
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value
        self._taken.add(name)
        return np.asarray(value).reshape(shape), dtype

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype | None = None) -> np.ndarray:
        """Return finite floats, or quantized values if they have a `dtype`."""
        value, given_dtype = self.take(name, shape)
        if dtype is None and is_float(given_dtype):
            return config_check.floats(repr(name), value, *map(str, shape))
        if dtype is None or given_dtype != dtype.name:
            raise CheckpointError(f"{name!r} holds {given_dtype}, and must hold {dtype or 'floats'}")
        return value.astype(dtype, copy=False)


def is_float(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16", "float32", "float64")
