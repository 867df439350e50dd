"""How a checkpoint turns a text into one vector or into scores, as sentence-transformers would."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float64

from tpullm.base.files import is_present, read_json, read_text
from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig
from tpullm.weights.layout import MODULES_FILE, POOLING_FILE, PROMPTS_FILE, TRANSFORMER_FILE
from tpullm.weights.tensors import StoredTensors

Vector = Float64[np.ndarray, "_"]
VectorLayer = Callable[[Vector], Vector]

# The keys of each part of sentence_bert_config.json that are obeyed, or that change no result.
_KNOWN_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "module_output_name", "modality_config"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
    *("processing_kwargs", "unpad_inputs"),
)
_KNOWN_MODEL_KEYS = ("attn_implementation", "device_map", "dtype", "torch_dtype", "trust_remote_code")
_KNOWN_CONFIG_KEYS = ("trust_remote_code", "use_cache")
_KNOWN_TOKENIZER_KEYS = (
    *("add_bos_token", "add_eos_token", "model_max_length", "truncation_side"),
    *("padding_side", "trust_remote_code", "use_fast"),
)
_CHAT_KEYS_REFUSED = ("max_length", "padding", "restore_suffix", "truncation")


@dataclass(frozen=True)
class TextSettings:
    """The way from a text to its tokens."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    """Instructions to put before a text, by name."""
    default_prompt_name: str | None = None
    max_length: int | None = None
    """A longer text is cut to this many tokens."""
    truncation_side: str = "right"
    lower_case: bool = False
    add_bos_token: bool | None = None
    """None leaves it to the tokenizer, as it does for `add_eos_token`."""
    add_eos_token: bool | None = None
    expects_eos: bool = False
    """Whether tokenizer_config.json asks for an EOS, which tokenizer.json may fail to add."""
    message_format: str | None = None
    """If a text goes through the chat template as a user's message, whether that is flat or structured."""
    template_options: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, tokenizer_folder: Path) -> "TextSettings":
        settings = ModelConfig.read_optional(folder / TRANSFORMER_FILE)
        _check_transformer(settings)
        arguments = _arguments(settings, "tokenizer_args", "processor_kwargs", _KNOWN_TOKENIZER_KEYS)
        tokenizer_config = ModelConfig.read_optional(tokenizer_folder / "tokenizer_config.json")
        text_options, template_options = _processing_options(settings)
        # The last that is set counts.
        max_length = None
        for source, key in (
            (tokenizer_config, "model_max_length"),
            (settings, "max_seq_length"),
            (arguments, "model_max_length"),
            (text_options, "max_length"),
        ):
            max_length = int(source.number(key)) if key in source else max_length
        tokenizer_settings = tokenizer_config.overriding(arguments.values)
        prompts, default_prompt_name = _prompts(ModelConfig.read_optional(folder / PROMPTS_FILE))
        add_bos_token, add_eos_token = _special_tokens(arguments, tokenizer_folder)
        return cls(
            prompts=prompts,
            default_prompt_name=default_prompt_name,
            max_length=max_length,
            truncation_side=tokenizer_settings.choice("truncation_side", ["left", "right"], "right"),
            lower_case=settings.flag("do_lower_case", False),
            add_bos_token=add_bos_token,
            add_eos_token=add_eos_token,
            expects_eos=tokenizer_config.flag("add_eos_token", False),
            message_format=_message_format(settings),
            template_options=dict(template_options.values),
        )


def _check_transformer(settings: ModelConfig) -> None:
    _refuse_unknown(settings, _KNOWN_KEYS)
    settings.require("transformer_task", "feature-extraction")
    settings.require("module_output_name", "token_embeddings")
    for name in ("text", "message"):
        modality = settings.section("modality_config").section(name)
        modality.require("method", "forward")
        modality.require("method_output_name", "last_hidden_state")
    _arguments(settings, "model_args", "model_kwargs", _KNOWN_MODEL_KEYS)
    _arguments(settings, "config_args", "config_kwargs", _KNOWN_CONFIG_KEYS)


def _arguments(settings: ModelConfig, old_key: str, new_key: str, known: Collection[str]) -> ModelConfig:
    arguments = settings.section(old_key if old_key in settings else new_key)
    _refuse_unknown(arguments, known)
    return arguments


def _processing_options(settings: ModelConfig) -> tuple[ModelConfig, ModelConfig]:
    """Return the options of the tokenizer's call and of the chat template's. Others are for pictures."""
    options = settings.section("processing_kwargs")
    text, template = options.section("text"), options.section("chat_template")
    _refuse_unknown(options.section("common"), ["return_tensors"])
    _refuse_unknown(text, ["max_length", "padding", "truncation"])
    text.require("truncation", True, "longest_first")
    for key in _CHAT_KEYS_REFUSED:
        template.require(key)
    return text, template


def _prompts(settings: ModelConfig) -> tuple[dict[str, str], str | None]:
    prompts = settings.section("prompts").values
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise CheckpointError(f"each of {settings.name('prompts')} must be a string")
    key = "default_prompt_name"
    default = settings.choice(key, list(prompts)) if key in settings else None
    return {name: str(prompt) for name, prompt in prompts.items()}, default


def _special_tokens(arguments: ModelConfig, tokenizer_folder: Path) -> tuple[bool | None, bool | None]:
    """Given either flag, transformers discards what tokenizer.json would put around a text."""
    keys = ("add_bos_token", "add_eos_token")
    bos, eos = (arguments.flag(key, False) if key in arguments else None for key in keys)
    if (bos, eos) != (None, None) and is_present(tokenizer_folder / "tokenizer.json"):
        return bool(bos), bool(eos)
    return bos, eos


def _message_format(settings: ModelConfig) -> str | None:
    modalities = settings.section("modality_config")
    if "message" not in modalities:
        return None
    return modalities.section("message").choice("format", ["flat", "structured"])


def _refuse_unknown(settings: ModelConfig, known: Collection[str]) -> None:
    if unknown := sorted(settings.values.keys() - set(known)):
        raise CheckpointError(f"tpullm does not apply {settings.name(unknown[0])}")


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
        names = names if isinstance(names, list) else []
        if not any(str(name).endswith("ForSequenceClassification") for name in names):
            return None
        config.skip("id2label")  # its keys are numbers of labels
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
    layers: tuple[VectorLayer, ...] = ()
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
        path = pooling_folder / "config.json"
        settings = ModelConfig(read_json(path), f"{pooling_folder.name}/config.json")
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
        listed = [(str(entry["type"]), str(entry.get("path", ""))) for entry in json.loads(read_text(path))]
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


def _layers(modules: list[tuple[str, Path]], width: int) -> list[VectorLayer]:
    """Read the modules that run on a pooled vector of this width."""
    layers: list[VectorLayer] = []
    for kind, folder in modules:
        values = ModelConfig.read_optional(folder / "config.json").values
        settings = ModelConfig(values, f"{folder.name}/config.json")
        for key in ("module_input_name", "module_output_name"):
            settings.require(key, "sentence_embedding")
        if kind == "Dense":
            layers.append(_dense(folder, settings, width))
            width = settings.integer("out_features")
        else:
            layers.append(_layer_norm(folder, width) if kind == "LayerNorm" else normalized)
    return layers


# The modules that run on a pooled vector. The host applies them.

_ACTIVATIONS: dict[str, VectorLayer] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.ReLU": lambda x: np.maximum(x, 0),
    "torch.nn.modules.activation.Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "torch.nn.modules.activation.Tanh": np.tanh,
}


def _dense(folder: Path, settings: ModelConfig, width: int) -> VectorLayer:
    settings.require("in_features", width)
    tensors, size = StoredTensors(folder), settings.integer("out_features")
    weight = tensors.read("linear.weight", (size, width)).astype(np.float64)
    bias, residual = np.zeros(size), None
    if settings.flag("bias", True):
        bias = tensors.read("linear.bias", (size,)).astype(np.float64)
    if settings.flag("use_residual", False):
        stored = np.eye(size) if size == width else tensors.read("residual.weight", (size, width))
        residual = stored.astype(np.float64)
    name = settings.choice("activation_function", list(_ACTIVATIONS), "torch.nn.modules.activation.Tanh")

    def dense(x: Vector) -> Vector:
        y = _ACTIVATIONS[name](weight @ x + bias)
        return y if residual is None else y + residual @ x

    return dense


def _layer_norm(folder: Path, width: int) -> VectorLayer:
    tensors = StoredTensors(folder)
    weight, bias = (tensors.read(f"norm.{name}", (width,)).astype(np.float64) for name in ("weight", "bias"))
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weight + bias


def normalized(x: Vector) -> Vector:
    return x / max(np.linalg.norm(x), 1e-12)
