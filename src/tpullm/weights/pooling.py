"""How a checkpoint turns a text into one vector or into scores."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tpullm.base.files import is_present, read_json, read_text
from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig
from tpullm.weights.embedding_layers import Dense, Vector, VectorLayerNorm, normalized
from tpullm.weights.embedding_text import TextSettings
from tpullm.weights.layout import MODULES_FILE, POOLING_FILE, PROMPTS_FILE

# Each mode, and the flag that once stood for it. Several modes are joined in this order.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")


@dataclass(frozen=True)
class Classifier:
    """The settings of a `...ForSequenceClassification` model."""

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
    """The modules of a sentence-transformers folder. The defaults are those of any other model."""

    modes: tuple[str, ...] = ("lasttoken",)
    """Their vectors are joined end to end."""
    include_prompt: bool = True
    """Whether an instruction's tokens are pooled with the text's."""
    layers: tuple[Callable[[Vector], Vector], ...] = ()
    """The modules after the pooling, less a last Normalize."""
    normalize: bool = True
    truncate_dim: int | None = None
    text: TextSettings = field(default_factory=TextSettings)
    obstacle: str | None = None
    """A fault in those files refuses `embed` alone, since the model may still generate."""
    classifier: Classifier | None = None

    @classmethod
    def read(
        cls, folder: Path | None, tokenizer_folder: Path | None, config: ModelConfig, hidden_size: int
    ) -> "Pooling":
        pooling = cls()
        if folder and _is_embedding_folder(folder):
            try:
                pooling = cls._of_modules(folder, tokenizer_folder or folder, hidden_size)
            except CheckpointError as error:
                pooling = cls(obstacle=str(error))
        return replace(pooling, classifier=Classifier.of(config))

    @classmethod
    def _of_modules(cls, folder: Path, tokenizer_folder: Path, hidden_size: int) -> "Pooling":
        overall = ModelConfig.read_optional(folder / PROMPTS_FILE)
        overall.require("model_type", "SentenceTransformer")
        pooling_folder, later = _modules(folder)
        settings = ModelConfig(
            read_json(pooling_folder / "config.json"), f"{pooling_folder.name}/config.json"
        )
        modes = _modes(settings)
        layers = _layers(later, len(modes) * hidden_size)
        ends_normalized = layers[-1:] == [normalized]
        # A vector's length counts for every similarity but the cosine.
        is_cosine = overall.values.get("similarity_fn_name", "cosine") == "cosine"
        return cls(
            modes,
            settings.flag("include_prompt", True),
            tuple(layers[:-1] if ends_normalized else layers),
            ends_normalized or is_cosine,
            overall.integer("truncate_dim") if "truncate_dim" in overall else None,
            TextSettings.read(folder, tokenizer_folder),
        )


def may_lack_head(folder: Path, config: ModelConfig) -> bool:
    """Classifiers and embedding models are often saved without their LM head."""
    return Classifier.of(config) is not None or _is_embedding_folder(folder)


def _is_embedding_folder(folder: Path) -> bool:
    return is_present(folder / MODULES_FILE) or is_present(folder / POOLING_FILE)


def _modules(folder: Path) -> tuple[Path, list[tuple[str, Path]]]:
    """Return the pooling's folder, and the kind and the folder of each module after it."""
    path, usual = folder / MODULES_FILE, (folder / POOLING_FILE).parent
    if not is_present(path):
        return usual, []
    try:
        listed = [
            (str(module["type"]), str(module.get("path", ""))) for module in json.loads(read_text(path))
        ]
    except (json.JSONDecodeError, TypeError, KeyError, AttributeError):
        raise CheckpointError(f"{path} is not a list of sentence-transformers' modules") from None
    modules: list[tuple[str, Path]] = []
    for type_name, subfolder in listed:
        kind = type_name.rpartition(".")[2]
        if not type_name.startswith("sentence_transformers.") or kind not in _KINDS:
            raise CheckpointError(f"{path} has a {kind} module ({type_name}), which tpullm does not run")
        if subfolder and (kind == "Transformer" or not re.fullmatch(f"[0-9]_{kind}", subfolder)):
            raise CheckpointError(f"{path} puts its {kind} in {subfolder!r}, where tpullm does not look")
        if kind not in ("Transformer", "Dropout"):
            modules.append((kind, folder / (subfolder or f"{len(modules) + 1}_{kind}")))
    kinds = [kind for kind, _ in modules]
    if kinds[:1] != ["Pooling"] or "Pooling" in kinds[1:]:
        raise CheckpointError(f"{path} must have one Pooling module, right after the Transformer")
    return modules[0][1], modules[1:]


def _modes(settings: ModelConfig) -> tuple[str, ...]:
    """Older versions of sentence-transformers write a flag for each mode, and newer ones a name or list."""
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if settings.flag(flag, False)]
    setting = settings.values.get("pooling_mode") or flagged or "mean"
    modes = setting if isinstance(setting, list) else [setting]
    if any(mode not in list(_MODE_FLAGS) for mode in modes):
        raise CheckpointError(f"{settings.name('pooling_mode')} is {setting!r}, not among {[*_MODE_FLAGS]}")
    return tuple(map(str, modes))


def _layers(modules: list[tuple[str, Path]], width: int) -> list[Callable[[Vector], Vector]]:
    """Read the modules that run on a pooled vector of this width."""
    layers: list[Callable[[Vector], Vector]] = []
    for kind, folder in modules:
        values = ModelConfig.read_optional(folder / "config.json").values
        settings = ModelConfig(values, f"{folder.name}/config.json")
        for key in ("module_input_name", "module_output_name"):
            settings.require(key, "sentence_embedding")
        if kind == "Dense":
            layers.append(dense := Dense.read(folder, settings, width))
            width = len(dense.weight)
        else:
            layers.append(VectorLayerNorm.read(folder, width) if kind == "LayerNorm" else normalized)
    return layers
