"""A processor's settings: the user's `mm_processor_kwargs`, over the checkpoint's own."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from tpullm.base.arguments import Checks, config_check
from tpullm.base.files import is_present, read_json
from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig

_OPTION = "mm_processor_kwargs"


class ImageSettings:
    def __init__(self, folder: Path, options: Mapping[str, object] | None, known: Sequence[str]) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise config_check.refuse(_OPTION, options, "a dict")
        self._options = dict(options or {})
        config_check.names(_OPTION, self._options, known, {})
        self.stored = _read(folder)
        # The towers normalize on the device, as every published checkpoint of these families does.
        for key in ("image_mean", "image_std"):
            self.stored.require(key, [0.5] * 3, 0.5)
        for key in ("do_resize", "do_rescale", "do_normalize"):
            self.stored.require(key, True)
        if not math.isclose(self.stored.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
            self.stored.require("rescale_factor", 1 / 255)

    def allow_sizes(self, *known: str) -> None:
        """Refuse a `size` of the user's that has other keys than these."""
        size = self._options.get("size", {})
        if not isinstance(size, Mapping):
            raise config_check.refuse(f"{_OPTION}['size']", size, f"a dict with {' or '.join(known)}")
        config_check.names(f"{_OPTION}['size']", size, known, {})

    def is_given(self, *spellings: str) -> bool:
        return any(_lookup(self._options, spelling) is not None for spelling in spellings)

    def integer(self, *spellings: str, default: int, high: float = math.inf) -> int:
        """Return the first of these settings that is set. "size.longest_edge" looks inside a dict."""
        check, name, value = self._find(spellings, default)
        return check.integer(name, value, 1, high)

    def number(self, key: str, default: float) -> float:
        check, name, value = self._find([key], default)
        return check.number(name, value, 0)

    def flag(self, key: str, default: bool) -> bool:
        check, name, value = self._find([key], default)
        return check.flag(name, value)

    def filter(self, default: Image.Resampling) -> Image.Resampling:
        self.stored.require("resample", *map(int, Image.Resampling))
        return Image.Resampling(self.stored.integer("resample", default, low=0))

    def _find(self, spellings: Sequence[str], default: object) -> tuple[Checks, str, object]:
        for spelling in spellings:
            if (value := _lookup(self._options, spelling)) is not None:
                return config_check, f"{spelling} in {_OPTION}", value
        for spelling in spellings:
            if (value := _lookup(self.stored.values, spelling)) is not None:
                return Checks(CheckpointError), self.stored.name(spelling), value
        return Checks(CheckpointError), f"the default {spellings[0]}", default


def _lookup(values: object, spelling: str) -> object:
    for key in spelling.split("."):
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _read(folder: Path) -> ModelConfig:
    """Read the checkpoint's settings, which newer versions of transformers nest in processor_config.json."""
    if is_present(path := folder / "processor_config.json"):
        whole = ModelConfig(read_json(path), path.name)
        if "image_processor" in whole:
            return whole.section("image_processor")
    path = folder / "preprocessor_config.json"
    return ModelConfig(read_json(path) if is_present(path) else {}, path.name)
