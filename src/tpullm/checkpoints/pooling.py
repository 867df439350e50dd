"""How a checkpoint turns a text into one vector or into scores."""

import json
from dataclasses import dataclass
from pathlib import Path

from tpullm.base.files import is_present, read_json, read_text
from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.layout import MODULES_FILE, POOLING_FILE
from tpullm.errors import CheckpointError

_MODES = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


@dataclass(frozen=True)
class Classifier:
    """Of a `...ForSequenceClassification` model."""

    num_labels: int
    problem_type: str
    pad_token_id: int | None

    @classmethod
    def of(cls, config: ModelConfig) -> "Classifier | None":
        names = config.values.get("architectures")
        if not isinstance(names, list) or not any(
            str(n).endswith("ForSequenceClassification") for n in names
        ):
            return None
        count = len(config.section("id2label").values) or config.integer("num_labels", 2)
        kinds = ["single_label_classification", "multi_label_classification", "regression"]
        pad = config.integer("pad_token_id", low=-1) if "pad_token_id" in config else None
        return cls(count, config.choice("problem_type", kinds, kinds[count == 1]), pad)


@dataclass(frozen=True)
class Pooling:
    """A fault here refuses `embed` alone, since the model may still generate."""

    mode: str = "last"
    """"last", "mean", or what the checkpoint calls one that tpullm lacks."""
    obstacle: str | None = None
    classifier: Classifier | None = None

    @classmethod
    def read(cls, folder: Path | None, config: ModelConfig) -> "Pooling":
        classifier = Classifier.of(config)
        try:
            config.require("is_causal", True)
            if folder is None or not is_present(folder / POOLING_FILE):
                return cls(classifier=classifier)
            _check_modules(folder / MODULES_FILE)
            return cls(_mode(read_json(folder / POOLING_FILE)), None, classifier)
        except CheckpointError as error:
            return cls(obstacle=str(error), classifier=classifier)


def may_lack_head(folder: Path, config: ModelConfig) -> bool:
    """Such a model is often saved without its LM head."""
    return Classifier.of(config) is not None or is_present(folder / POOLING_FILE)


def _mode(settings: dict[str, object]) -> str:
    """sentence-transformers once wrote a flag for each mode, and now writes a name or a list of them."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True]
    modes = settings.get("pooling_mode") or [mode for mode in flagged if mode != "include_prompt"]
    name = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    return _MODES.get(name, name)


def _check_modules(path: Path) -> None:
    if not is_present(path):
        return
    try:
        kinds = [module["type"].rpartition(".")[2] for module in json.loads(read_text(path))]
    except (json.JSONDecodeError, TypeError, KeyError, AttributeError):
        raise CheckpointError(f"{path} is not a list of sentence-transformers' modules") from None
    if others := [kind for kind in kinds if kind not in _PLAIN_MODULES]:
        raise CheckpointError(f"{path} has a {others[0]} module, which tpullm does not run")
