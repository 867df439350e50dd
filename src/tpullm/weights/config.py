"""config.json and generation_config.json, read with their types checked."""

import difflib
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tpullm.base.arguments import Checks
from tpullm.base.files import is_present, read_json
from tpullm.errors import CheckpointError
from tpullm.weights.layout import MODELOPT_FILE, files_in, no_config_error

_check = Checks(CheckpointError)
# These describe the whole checkpoint, whatever its text_config says.
_OUTER_FIRST = ("model_type", "architectures", "eos_token_id", "quantization_config", "dtype", "torch_dtype")
TEXT_MODEL_TYPE = "text_model_type"
"""Under this key, a lifted config has the `model_type` of its `text_config`."""
_LAYER_TYPES = ("full_attention", "sliding_attention")
# These describe the weights, so an override that changes RoPE's scaling leaves them.
_SECTION_ONLY_KEYS = ("mrope_section", "llama_4_scaling_beta")
_KEPT_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", *_SECTION_ONLY_KEYS)


@dataclass
class Reads:
    """What has been done with the keys of a file or a section. Configs that are derived from one share it."""

    asked: set[object] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    sections: dict[str, "Reads"] = field(default_factory=dict)


class UnreadKey(NamedTuple):
    sections: tuple[str, ...]
    key: str
    value: object

    @property
    def name(self) -> str:
        return ".".join((*self.sections, self.key))


class _Values(dict[str, object]):
    """A dict that notes which keys are asked for."""

    reads: Reads

    @property
    def asked(self) -> set[object]:
        return self.reads.asked

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> object:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401


class ModelConfig:
    """A JSON file of settings. A null counts as absent, and a getter with no default raises for that.

    A multimodal model's `text_config` is lifted to the top level.
    """

    def __init__(
        self, values: Mapping[str, object], origin: str = "config.json", reads: Reads | None = None
    ) -> None:
        self._with_nulls = _lifted(values)
        self.values = _Values({key: value for key, value in self._with_nulls.items() if value is not None})
        self.values.reads = reads or Reads()
        self.origin = origin

    @classmethod
    def read(
        cls, folder: Path, overrides: Mapping[str, object] | None = None, language_model_only: bool = False
    ) -> "ModelConfig":
        if not is_present(folder / "config.json"):
            raise no_config_error(str(folder), files_in(folder))
        values, path = dict(_lifted(read_json(folder / "config.json"))), folder / MODELOPT_FILE
        if is_present(path) and "quant_method" not in cls(values).section("quantization_config"):
            values["quantization_config"] = read_json(path) | {"quant_method": "modelopt"}
        config = cls(_changed(values, overrides or {}))
        config.values.reads.warned.update(config.values.keys() - values.keys())  # by `warn_of_unused`
        if config.flag("language_model_only", False) or language_model_only:
            return config.overriding({"vision_config": None})
        return config

    @classmethod
    def read_optional(cls, path: Path) -> "ModelConfig":
        """Read one of the smaller files of settings. One that is absent has none."""
        return cls(read_json(path, missing_ok=True), path.name)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, defaults: Mapping[str, object]) -> "ModelConfig":
        """A default fills a key that is left out. An explicit null stays: it turns a feature off."""
        return ModelConfig({**defaults, **self._with_nulls}, self.origin, self.values.reads)

    def overriding(self, values: Mapping[str, object]) -> "ModelConfig":
        return ModelConfig({**self._with_nulls, **values}, self.origin, self.values.reads)

    def with_aliases(self, aliases: Mapping[str, str]) -> "ModelConfig":
        """Give each key the value of its alias, where the config has that."""
        return self.overriding({key: self.values[alias] for key, alias in aliases.items() if alias in self})

    def integer(self, key: str, default: int | None = None, *, low: int = 1) -> int:
        return _check.integer(self.name(key), self._get(key, default), low)

    def integers(self, key: str) -> tuple[int, ...]:
        items = _check.items(self.name(key), self._get(key, []), "a list of integers")
        return tuple(_check.integer(f"each of {self.name(key)}", item, 0) for item in items)

    def numbers(self, key: str) -> tuple[float, ...]:
        items = _check.items(self.name(key), self._get(key, None), "a list of numbers")
        return tuple(_check.number(f"each of {self.name(key)}", item, 0) for item in items)

    def texts(self, key: str) -> tuple[str, ...]:
        return _check.texts(self.name(key), self._get(key, []))

    def require(self, key: str, *supported: object) -> None:
        """Refuse an option that is set to anything else."""
        if key in self and self.values[key] not in supported:
            wanted = " or ".join(map(repr, supported)) or "null"
            raise _check.refuse(self.name(key), self.values[key], f"{wanted} for tpullm to run this model")

    def number(self, key: str, default: float | None = None) -> float:
        return _check.number(self.name(key), self._get(key, default), 0)

    def flag(self, key: str, default: bool) -> bool:
        return _check.flag(self.name(key), self._get(key, default))

    def choice(self, key: str, choices: list[str], default: str | None = None) -> str:
        value = self._get(key, default)
        _check.choice(self.name(key), value, choices)
        return str(value)

    def layer_type(self, key: str, index: int, known: Collection[str]) -> str:
        """Return what the list under `key` has for a layer."""
        types = self.texts(key)
        if index >= len(types) or types[index] not in known:
            got = repr(types[index]) if index < len(types) else "nothing"
            raise CheckpointError(f"{self.name(key)} has {got} for layer {index}, not one of {tuple(known)}")
        return types[index]

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self._get(key, [])
        return _check.token_ids(self.name(key), value if isinstance(value, list) else [value])

    def section(self, key: str) -> "ModelConfig":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            raise _check.refuse(self.name(key), value, "an object")
        if isinstance(value, _Values):  # a section that was moved here from another place
            return ModelConfig(value, self.name(key), value.reads)
        return ModelConfig(value, self.name(key), self.values.reads.sections.setdefault(key, Reads()))

    def skip(self, *keys: str) -> None:
        """Let keys stay unread, as having no effect. Others that stay unread are refused or warned of."""
        self.values.reads.skipped.update(keys)

    def unread(self, sections: tuple[str, ...] = ()) -> Iterator[UnreadKey]:
        """List the keys that were neither read nor skipped, here and in the sections that were opened."""
        reads = self.values.reads
        for key, value in self.values.items():
            if key in reads.skipped:
                continue
            if key not in reads.asked:
                yield UnreadKey(sections, str(key), value)
            elif key in reads.sections and isinstance(value, Mapping):
                yield from self.section(key).unread((*sections, key))

    def name(self, key: str) -> str:
        return f"{key} in {self.origin}"

    def _get(self, key: str, default: object) -> object:
        if key not in self.values and default is None:
            raise CheckpointError(f"{self.origin} lacks {key!r}; add it there or in hf_overrides")
        return self.values.get(key, default)


def is_by_layer_type(rope_parameters: ModelConfig) -> bool:
    return bool([kind for kind in _LAYER_TYPES if kind in rope_parameters])  # both count as read


def warn_of_unused(config: ModelConfig, stored: ModelConfig, overrides: Mapping[str, object]) -> None:
    """Warn of overrides that building the model did not read and that the file lacks, as likely slips."""
    known = sorted(map(str, config.values.asked | stored._with_nulls.keys()))
    for key in _lifted(overrides):
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            guess = f"; did you mean {close[0]!r}?" if close else ""
            warnings.warn(f"hf_overrides has {key!r}, which this model does not read{guess}", stacklevel=2)


def overridden(stored: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    """Return a config.json that reads as `stored` does with `overrides`, and keeps its nesting."""
    text, before = stored.get("text_config"), _lifted(stored)
    after = _changed(before, overrides)
    changes = {key: value for key, value in after.items() if key not in before or value is not before[key]}
    if not isinstance(text, Mapping):
        return {**stored, **changes}
    outer = {key: value for key, value in changes.items() if key in stored or key in _OUTER_FIRST}
    inner = {key: value for key, value in changes.items() if key in text or key not in outer}
    if changes.get("model_type"):  # the text model has a type of its own
        inner.pop("model_type", None)
    return {**stored, **outer, "text_config": {**text, **inner}}


def _changed(before: Mapping[str, object], overrides: Mapping[str, object]) -> Mapping[str, object]:
    """RoPE has two spellings, and an override counts whichever one the file has."""
    after, lifted = dict(_lifted({**before, **overrides})), _lifted(overrides)
    old, new = before.get("rope_parameters"), lifted.get("rope_parameters")
    if new and "rope_scaling" in before and "rope_scaling" not in lifted:
        after["rope_scaling"] = None
    if isinstance(old, Mapping) and (new is not None or "rope_parameters" not in lifted):
        after["rope_parameters"] = _changed_rope(old, new, lifted.get("rope_theta"))
    given = "rope_scaling" if lifted.get("rope_scaling") else "rope_parameters"
    stored, settings = before.get("rope_scaling") or old, after.get(given)
    if lifted.get(given) and isinstance(stored, Mapping) and isinstance(settings, Mapping):
        after[given] = {**{key: stored[key] for key in _SECTION_ONLY_KEYS if key in stored}, **settings}
    return after


def _changed_rope(old: Mapping[str, Any], new: object, theta: object) -> object:
    """Apply overrides of `rope_parameters` and `rope_theta`, either of which may be None."""
    if new is None and theta is None:
        return old
    if not isinstance(new, Mapping | None):
        return new  # it is refused by name when it is read
    if not any(isinstance(old.get(kind), Mapping) for kind in _LAYER_TYPES):
        if new and any(kind in new for kind in _LAYER_TYPES):
            return new
        kept = old if new is None else {key: old[key] for key in _KEPT_ROPE_KEYS if key in old}
        return {**kept, **({} if theta is None else {"rope_theta": theta}), **(new or {})}
    if new is not None and not any(kind in new for kind in _LAYER_TYPES):
        new = {"full_attention": new}
    full, sliding = (old.get(kind) or {} for kind in _LAYER_TYPES)
    # A base that the two types of layer share changes for both.
    sliding_theta = theta if sliding.get("rope_theta") == full.get("rope_theta") else None
    return {
        "full_attention": _changed_rope(full, (new or {}).get("full_attention"), theta),
        "sliding_attention": _changed_rope(sliding, (new or {}).get("sliding_attention"), sliding_theta),
    }


def _lifted(values: Mapping[str, object]) -> Mapping[str, object]:
    text = values.get("text_config")
    if not isinstance(text, Mapping):
        return values
    outer = {key: value for key, value in values.items() if key != "text_config"}
    first = {key: outer[key] for key in _OUTER_FIRST if outer.get(key) is not None}
    # transformers ties by the outer key, and saves the text model's default beside it.
    if outer.get("tie_word_embeddings") is True:
        first["tie_word_embeddings"] = True
    if "model_type" in text:
        outer[TEXT_MODEL_TYPE] = text["model_type"]
    return {**outer, **text, **first}
