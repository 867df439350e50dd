"""What `engine.config` shows: an engine's options, once the model and the device have settled them."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tpullm.base.display import Displayed, Panel, Table, clipped
from tpullm.config import LIMIT_OPTIONS
from tpullm.engine.core import Core


class ResolvedConfig(Mapping[str, Any], Displayed):
    """The arguments of `Engine` and the model's `commit`, as read-only attributes and as a mapping."""

    __slots__ = ("_hf_config", "_options")

    def __init__(self, arguments: dict[str, object], core: Core, max_logprobs: int) -> None:
        model, origin = core.model, core.model.provenance
        options = {"model": origin.name, "commit": origin.commit, **plain_copy(arguments)}
        options |= {name: getattr(model.limits, name) for name in LIMIT_OPTIONS}
        self._options: dict[str, Any] = options | {
            "dtype": origin.dtype,
            "kv_cache_dtype": "fp8" if arguments["kv_cache_dtype"] == "fp8" else origin.dtype,
            "kernels": model.kernels,
            "devices": [device for replica in model.replicas for device in replica.provenance.devices],
            "max_logprobs": max_logprobs,
            "seed": core.resume.seed,
        }
        self._hf_config = origin.hf_config

    @property
    def hf_config(self) -> dict[str, Any]:
        """A copy of config.json's values, after `hf_overrides`. Those of a `text_config` are at the top."""
        return copy.deepcopy(dict(self._hf_config))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._options:
            return self._options[name]
        raise AttributeError(
            f"{name!r} is not an option of Engine; config.json's values are in engine.config.hf_config"
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__slots__:
            raise AttributeError(f"engine.config is read-only; build another Engine to change {name}")
        super().__setattr__(name, value)

    def __getitem__(self, name: str) -> Any:
        return self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return f"ResolvedConfig({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def _panel(self) -> Panel:
        rows = [(name, clipped(str(value), 80)) for name, value in self.items() if value is not None]
        facts = [self._hf_config.get("model_type"), self.dtype, f"up to {self.max_model_len:,} tokens"]
        options = Table("Options", ["", ""], rows)
        return Panel("Config", [str(fact) for fact in facts if fact], [options])


def plain_copy(value: Any) -> Any:
    """Copy the dicts and lists in an argument, and spell its paths. A user's own objects are shared."""
    if isinstance(value, dict):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain_copy, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
