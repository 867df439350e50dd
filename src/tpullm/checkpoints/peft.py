"""Read a LoRA adapter from a folder that PEFT saved."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tpullm.checkpoints.config import ModelConfig
from tpullm.errors import CheckpointError
from tpullm.files import RESTORE, is_present, read_bytes, read_json

_CONFIG, _WEIGHTS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_APPLIED = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# These describe the training, or choose targets, which the tensors' names tell as well.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def read_peft(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """Each target's "A" and "B" in float32, with the adapter's scale multiplied into B."""
    config = _read_config(folder)
    pairs: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in _read_tensors(folder).items():
        if not (found := _TENSOR.fullmatch(name)):
            raise CheckpointError(
                f"{folder / _WEIGHTS} holds {name!r}, but only the lora_A and lora_B of linear layers can be "
                "applied. Merge the adapter into the model with PEFT's merge_and_unload()."
            )
        pairs.setdefault(found[1], {})[found[2]] = tensor
    if not pairs:
        raise CheckpointError(f"{folder / _WEIGHTS} holds no tensors. Save the adapter again.")
    for target, pair in pairs.items():
        if len(pair) < 2:
            raise CheckpointError(f"{folder / _WEIGHTS} has only lora_{min(pair)} for {target!r}. {RESTORE}")
        rank = _setting(config, "rank_pattern", target, config.integer("r", 8))
        if not rank or pair["A"].shape[:1] != (rank,):
            raise CheckpointError(
                f"lora_A of {target!r} has shape {pair['A'].shape}, but {config.origin} says rank {rank:g}"
            )
        alpha = _setting(config, "alpha_pattern", target, config.number("lora_alpha", 8))
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
            pair["B"] *= alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)
    return pairs


def _read_config(folder: Path) -> ModelConfig:
    if not is_present(folder / _CONFIG):
        raise CheckpointError(
            f"{folder} is not a folder with an {_CONFIG}. Give one that PEFT's save_pretrained() wrote; "
            "`hf download` fetches one from the Hub and prints its path."
        )
    config = ModelConfig(read_json(folder / _CONFIG), str(folder / _CONFIG))
    for key, value in config.values.items():
        if key in _CHOICES:
            config.require(key, *_CHOICES[key])
        elif value and key not in _APPLIED + _WITHOUT_EFFECT:  # so that PEFT's future options are refused too
            raise CheckpointError(
                f"{config.name(key)} is set, and tpullm does not support it. "
                "Merge the adapter into the model with PEFT's merge_and_unload()."
            )
    return config


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    path = folder / _WEIGHTS
    if not is_present(path) and is_present(folder / _PICKLE):
        raise CheckpointError(
            f"{folder} has only {_PICKLE}. That is a pickle, which can run code when read, so tpullm never "
            "opens it. Save the adapter again with safe_serialization=True."
        )
    read_bytes(path, 64)  # this names a missing file or a Git LFS pointer
    try:
        with safe_open(path, "np") as file, np.errstate(over="ignore"):
            names = file.keys()
            for name in names:
                if (code := file.get_slice(name).get_dtype()) not in _FLOATS:
                    raise CheckpointError(f"{path} stores {name!r} as {code}, not as {' or '.join(_FLOATS)}")
            return {name: np.array(file.get_tensor(name), np.float32) for name in names}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}). {RESTORE}") from None


def _setting(config: ModelConfig, key: str, target: str, default: float) -> float:
    """The value under the first regular expression in `key` that matches the end of `target`."""
    patterns = config.section(key)
    for pattern in patterns.values:
        # Matching takes time exponential in these, and the file may be anyone's.
        if len(re.findall(r"[*+?{(]", pattern)) > 4 or re.search(r"\)[*+{]", pattern):
            raise CheckpointError(f"{patterns.name(repr(pattern))} repeats too much; list the modules' names")
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", target):
                return patterns.number(pattern)
        except (re.error, OverflowError) as error:
            raise CheckpointError(f"{patterns.name(repr(pattern))} is not a valid pattern: {error}") from None
    return default
