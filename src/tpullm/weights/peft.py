"""Reads a LoRA adapter from a folder that PEFT saved, and lays one out as PEFT would save it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tpullm.base.files import RESTORE, is_present, read_bytes, read_json
from tpullm.errors import CheckpointError, ConfigError
from tpullm.weights.config import ModelConfig
from tpullm.weights.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tpullm.weights.names import EMBEDDING, ModuleNames

Pair = dict[str, np.ndarray]
"""One target's "A" and "B"."""

MERGE = "Merge the adapter into the model with PEFT's merge_and_unload()."
_PICKLE = "adapter_model.bin"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLE = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?(\.weight|\.bias)")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_APPLIED = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")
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


@dataclass(frozen=True)
class SavedAdapter:
    pairs: dict[str, Pair]
    """They are float32, with the scale multiplied into B. Fused experts' have an axis of experts first."""
    tables: dict[str, np.ndarray]
    """Whole tensors of the model, which PEFT saves when it adapts the embedding or the head."""


def read_peft(folder: Path) -> SavedAdapter:
    config, path = _read_config(folder), folder / ADAPTER_WEIGHTS
    by_module: dict[str, Pair] = {}
    tables = {}
    for name, tensor in _read_tensors(folder).items():
        if match := _FACTOR.fullmatch(name):
            with np.errstate(over="ignore"):
                by_module.setdefault(match[1], {})[match[2] or match[3]] = np.array(tensor, np.float32)
        elif match := _TABLE.fullmatch(name):
            tables[match[1] + match[2]] = tensor
        else:
            raise CheckpointError(f"{path} holds {name!r}, but only lora_A and lora_B are applied. {MERGE}")
    if not by_module:
        raise CheckpointError(f"{path} holds no lora_A or lora_B. Save the adapter again.")
    pairs = {}
    for module, pair in by_module.items():
        if len(pair) < 2:
            raise CheckpointError(f"{path} has only lora_{min(pair)} for {module!r}. {RESTORE}")
        target = _target(config, module, by_module)
        pairs[target.removesuffix(".weight")] = _scaled(config, target, pair)
    return SavedAdapter(pairs, tables)


def _target(config: ModelConfig, module: str, modules: Collection[str]) -> str:
    """Return the module, or its parameter that `target_parameters` chose, which tensor names leave out."""
    owner, listed = module.removesuffix(".base_layer"), config.texts("target_parameters")
    of_experts = owner.endswith(".experts")
    names = [f"{owner}.{parameter}" for parameter in (_STACKS if of_experts else ["weight"])]
    chosen = [name for name in names if any(f".{name}".endswith(f".{end}") for end in listed)]
    if not (of_experts or chosen):
        return module
    # Each parameter's wrapper holds the one before it as its base_layer.
    wrappers = [name for name in (f"{owner}.base_layer", owner) if name in modules]
    if len(chosen) != len(wrappers):
        raise CheckpointError(
            f"the adapter has {len(wrappers)} of the parameters of {owner!r}, "
            f"but {config.name('target_parameters')} names {len(chosen)}. {RESTORE}"
        )
    return chosen[wrappers.index(module)]


def _scaled(config: ModelConfig, target: str, pair: Pair) -> Pair:
    a, b, rank = pair["A"], pair["B"], _setting(config, "rank_pattern", target, config.integer("r", 8))
    stacked = bool(re.search(rf"\.experts\.(?:{'|'.join(_STACKS)})$", target))
    if not rank or rank % 1 or not a.size or not a.ndim or (len(a) % rank if stacked else len(a) != rank):
        raise CheckpointError(
            f"lora_A of {target!r} has shape {a.shape}, but {config.origin} says rank {rank:g}"
        )
    if stacked and a.ndim == 2 and b.shape[1:] == a.shape[:1]:
        # A has each expert's ranks together, and B each rank's experts.
        count = len(a) // int(rank)
        a, b = a.reshape(count, int(rank), -1), b.reshape(len(b), int(rank), count).transpose(2, 0, 1)
    alpha = _setting(config, "alpha_pattern", target, config.number("lora_alpha", 8))
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        b *= alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)
    return {"A": a, "B": b}


def _read_config(folder: Path) -> ModelConfig:
    if not is_present(folder / ADAPTER_CONFIG):
        raise CheckpointError(
            f"{folder} is not a folder with an {ADAPTER_CONFIG}. Give one that PEFT's save_pretrained() "
            "wrote; `hf download` fetches one from the Hub and prints its path."
        )
    config = ModelConfig(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
    for key, value in config.values.items():
        if key in _CHOICES:
            config.require(key, *_CHOICES[key])
        elif value and key not in _APPLIED + _WITHOUT_EFFECT:  # so that PEFT's future options are refused too
            raise CheckpointError(f"{config.name(key)} is set, and tpullm does not support it. {MERGE}")
    return config


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    path = folder / ADAPTER_WEIGHTS
    if not is_present(path) and is_present(folder / _PICKLE):
        raise CheckpointError(
            f"{folder} has only {_PICKLE}. That is a pickle, which can run code when read, so tpullm never "
            "opens it. Save the adapter again with safe_serialization=True."
        )
    read_bytes(path, 64)  # this names a missing file or a Git LFS pointer
    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            for name in names:
                if (code := file.get_slice(name).get_dtype()) not in _FLOATS:
                    raise CheckpointError(f"{path} stores {name!r} as {code}, not as {' or '.join(_FLOATS)}")
            return {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}). {RESTORE}") from None


def _setting(config: ModelConfig, key: str, target: str, default: float) -> float:
    """Return the value under the first regular expression in `key` that matches the end of `target`."""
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


def _adapted_module(names: ModuleNames, label: str) -> str:
    """Return the name by which PEFT knows a target, or refuse one that it cannot adapt."""
    if (module := names.module(label)) is None:
        raise ConfigError(f"the adapter targets {label!r}, which this model's class in transformers lacks")
    if (kind := label.rpartition(".")[2]) in names.unadapted:
        raise ConfigError(
            f"the adapter targets {label!r}, and PEFT adapts no {kind} of this model; leave it out of "
            "init_lora's targets, or merge this adapter, with export_safetensors(path, lora=...)"
        )
    return module


def as_peft(
    pairs: Mapping[str, Pair], parameters: Collection[str], model_config: ModelConfig
) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """Return an adapter's config and tensors. `parameters` are the routers and experts among `pairs`.

    Those are no linear modules in transformers, so PEFT reaches them through `target_parameters`.
    """
    names = ModuleNames.of(model_config)
    tensors, module_ranks, parameter_ranks = {}, {}, {}
    for label, pair in pairs.items():
        module = _adapted_module(names, label)
        a, b = pair["A"], pair["B"]
        if a.ndim == 3:
            parameter_ranks[module] = b.shape[-1]
            if names.swaps_experts:
                a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
            # The wrapper of down_proj holds that of the other stack.
            owner, _, stack = label.rpartition(".")
            is_inner = stack != "down_proj" and f"{owner}.down_proj" in pairs
            module = module.rpartition(".")[0] + ".base_layer" * is_inner
        elif label in parameters:
            parameter_ranks[f"{module}.weight"] = len(a)
        else:
            module_ranks[module] = len(a)
        for key, factor in (("A", a), ("B", b)):
            ending = f"lora_embedding_{key}" if label == EMBEDDING else f"lora_{key}.weight"
            tensors[f"base_model.model.{module}.{ending}"] = np.ascontiguousarray(factor)
    ranks = module_ranks | parameter_ranks
    ((usual, _),) = Counter(ranks.values()).most_common(1)
    unusual = {name: rank for name, rank in ranks.items() if rank != usual}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if names.head else None,
        # Each alpha equals its rank, so the scale is 1 and the factors are written as they are.
        **{"r": usual, "lora_alpha": usual, "rank_pattern": unusual, "alpha_pattern": unusual},
        # Whole names, since an ending could also match other layers or a vision tower.
        "target_modules": list(module_ranks),
        "fan_in_fan_out": names.transposed,
    }
    # An older PEFT warns of a key that it does not know.
    return config | ({"target_parameters": list(parameter_ranks)} if parameter_ranks else {}), tensors
