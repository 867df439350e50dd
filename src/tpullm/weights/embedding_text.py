"""What a sentence-transformers folder says about the way from a text to its tokens."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tpullm.base.files import is_present
from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig
from tpullm.weights.layout import PROMPTS_FILE, TRANSFORMER_FILE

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
    default = (
        settings.choice("default_prompt_name", list(prompts)) if "default_prompt_name" in settings else None
    )
    return {name: str(prompt) for name, prompt in prompts.items()}, default


def _special_tokens(arguments: ModelConfig, tokenizer_folder: Path) -> tuple[bool | None, bool | None]:
    """Given either flag, transformers discards what tokenizer.json would put around a text."""
    bos, eos = (
        arguments.flag(key, False) if key in arguments else None for key in ("add_bos_token", "add_eos_token")
    )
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
