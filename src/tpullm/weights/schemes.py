"""config.json's `quantization_config`: which matrices are quantized, and how."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig
from tpullm.weights.layout import MODELOPT_FILE

Matcher = Callable[[str], object]
"""Whether a module's name is among those that a config means."""

_FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "dense", "pack-quantized"]
# Configs hold the names that transformers gave modules, which wrap a text model otherwise than files do.
_WRAPPED = re.compile(r"^((model|language_model|text_model)\.)*")
_WRAPPERS = ("model.", "model.language_model.", "language_model.model.", "model.text_model.")
# These say how the weights were found, which kernels another program should use, or what the tensors show.
_RECIPE_KEYS = """
    activation_scheme scale_fmt dequantize weight_per_tensor act_per_tensor modules_to_not_convert producer
    quantization_status global_compression_ratio group_size sym lm_head meta true_sequential static_groups
    damp_percent damp_auto_increment mse act_group_aware model_file_base_name tokenizer dataset batch_size
    block_name_to_quantize cache_block_outputs model_seqlen module_name_preceding_first_block max_input_length
    modules_in_block_to_quantize backend use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse
    fuse_max_seq_len modules_to_fuse format method pack_impl provider iters lr minmax_lr nsamples seqlen amp
    data_type scale_dtype low_gpu_mem_usage enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning
    gradient_accumulate_steps to_quant_block_names quant_block_list train_bs
"""
_ARGUMENT_KEYS = """
    dynamic observer observer_kwargs scale_dtype zp_dtype strategy symmetric group_size block_structure
    actorder
"""


@dataclass(frozen=True)
class Storage:
    """How one matrix is laid out in a checkpoint."""

    layout: Literal["fp8", "int8", "awq", "gptq", "gptq_v2", "packed"]
    scale_name: str
    block: tuple[int | None, int | None] = (None, None)
    """How many outputs and inputs share a scale. None is all of them."""
    bits: int = 8
    has_zeros: bool = False
    reordered: bool = False
    """A group's inputs are not neighbours."""
    int8_activations: bool = False


class Rule(NamedTuple):
    matches: Matcher
    storage: Storage | None


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: Sequence[Rule] = ()
    """The first that matches a module is the config's word on it."""

    @classmethod
    def of(cls, config: ModelConfig) -> "Scheme | None":
        if "quantization_config" not in config:
            return None
        settings = config.section("quantization_config")
        settings.skip(*_RECIPE_KEYS.split())
        method = settings.choice("quant_method", list(_METHODS))
        return cls(method, _METHODS[method](settings))

    @property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(rule.storage for rule in self.rules if rule.storage))

    def storage_of(self, module: str) -> Storage | None:
        within = _WRAPPED.sub("", module)
        names = {module, *(wrapper + within for wrapper in _WRAPPERS)}
        return next((rule.storage for rule in self.rules if any(map(rule.matches, names))), None)


def _compressed_tensors(settings: ModelConfig) -> list[Rule]:
    """As in that library, a module's name goes before a regex, and that before its class."""
    settings.require("format", *_FORMATS, "mixed-precision")
    settings.require("transform_config", {})
    settings.section("sparsity_config").require("format", "dense")
    settings.skip("sparsity_config")  # the rest describes zeros that are stored like any other weight
    _require_8_bits(settings.section("kv_cache_scheme"), "float")
    groups = settings.section("config_groups")
    targets: dict[str, Storage] = {}
    for group in map(groups.section, groups.values):
        targets |= dict.fromkeys(group.texts("targets"), _config_group(group, settings))
    rules = [Rule(_listed(settings.texts("ignore")), None)]
    for storage in dict.fromkeys(targets.values()):
        names = {name for name in targets if targets[name] == storage}
        rules.append(Rule(names.__contains__, storage))
    rules += [Rule(_listed([entry]), targets[entry]) for entry in sorted(targets) if entry.startswith("re:")]
    return [*rules, Rule(_anything, targets.get("Linear"))]


def _config_group(group: ModelConfig, settings: ModelConfig) -> Storage:
    group.require("output_activations")
    weights, activations = group.section("weights"), group.section("input_activations")
    weights.skip(*_ARGUMENT_KEYS.split())
    if (group if "format" in group else settings).choice("format", _FORMATS, "dense") == "pack-quantized":
        group.require("input_activations")
        return _packed(weights)
    is_int = weights.choice("type", ["float", "int"], "int") == "int"
    _require_8_bits(weights, "int" if is_int else "float")
    _require_8_bits(activations, "int" if is_int else "float")
    weights.require("symmetric", True)
    strategy = weights.choice("strategy", ["tensor", "channel"] if is_int else ["tensor", "channel", "block"])
    rows = 1 if strategy == "channel" else None
    block = _block(weights, "block_structure") if strategy == "block" else (rows, None)
    rounded = is_int and "input_activations" in group
    return Storage("int8" if is_int else "fp8", "weight_scale", block, int8_activations=rounded)


def _packed(weights: ModelConfig) -> Storage:
    weights.require("type", "int")
    weights.require("num_bits", 4, 8)
    weights.require("actorder", "weight", "static", "group", "dynamic", True, False)
    is_grouped = weights.choice("strategy", ["channel", "group"]) == "group"
    block = (1, weights.integer("group_size") if is_grouped else None)
    bits, has_zeros = weights.integer("num_bits", 8), not weights.flag("symmetric", True)
    reordered = weights.values.get("actorder") in ("group", "dynamic", True)
    return Storage("packed", "weight_scale", block, bits, has_zeros, reordered)


def _gptq(settings: ModelConfig) -> list[Rule]:
    """`dynamic` has other settings for the modules that a regex matches, or leaves them out after "-:"."""
    rules, dynamic = [], settings.section("dynamic")
    settings.skip("dynamic")
    for entry in dynamic.values:
        storage = None
        if not entry.startswith("-:"):
            changes = dynamic.section(entry)
            storage = _gptq_storage(ModelConfig(settings.values | changes.values, changes.origin))
        rules.append(Rule(_regex(re.sub("^[-+]:", "", entry)), storage))
    return [*rules, Rule(_anything, _gptq_storage(settings))]


def _gptq_storage(settings: ModelConfig) -> Storage:
    settings.require("bits", 4, 8)
    settings.require("pack_dtype", "int32")
    settings.require("is_marlin_format", False)
    settings.require("rotation")
    settings.require("activation")
    spelling = "checkpoint_format" if "checkpoint_format" in settings else "format"
    is_second = settings.choice(spelling, ["gptq", "gptq_v2"], "gptq") == "gptq_v2"
    block, bits = (1, _group_size(settings)), settings.integer("bits")
    reordered = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    storage = Storage("gptq", "scales", block, bits, has_zeros=True, reordered=reordered)
    return replace(storage, layout="gptq_v2") if is_second else storage


def _awq(settings: ModelConfig) -> list[Rule]:
    settings.require("bits", 4)
    settings.require("zero_point", True)
    for spelling in ("version", "format"):
        settings.require(spelling, "gemm", "GEMM")
    storage = Storage("awq", "scales", (1, _group_size(settings)), 4, has_zeros=True)
    return [_unconverted(settings), Rule(_anything, storage)]


def _fp8(settings: ModelConfig) -> list[Rule]:
    """transformers and vLLM name the same scale differently."""
    settings.require("fmt", "e4m3", "float8_e4m3fn")
    storage = Storage("fp8", "weight_scale_inv")
    if "weight_block_size" in settings:
        storage = replace(storage, block=_block(settings, "weight_block_size"))
    other = replace(storage, scale_name="weight_scale")
    return [_unconverted(settings), Rule(_anything, storage), Rule(_anything, other)]


def _modelopt(settings: ModelConfig) -> list[Rule]:
    settings.skip("config_groups")  # it repeats quant_algo
    if "quantization" in settings:
        values = settings.section("quantization").values
        settings = ModelConfig(values, MODELOPT_FILE, values.reads)
    settings.skip("group_size", "exclude_modules", "ignore")
    settings.require("quant_algo", "FP8")
    settings.require("kv_cache_quant_algo", "FP8")
    _require_8_bits(settings.section("kv_cache_scheme"), "float")
    if "quant_algo" not in settings:  # only the KV cache has scales
        return []
    return [_unconverted(settings), Rule(_anything, Storage("fp8", "weight_scale"))]


def _require_8_bits(settings: ModelConfig, kind: str) -> None:
    settings.skip(*_ARGUMENT_KEYS.split())
    settings.require("num_bits", 8)
    settings.require("type", kind)


def _group_size(settings: ModelConfig) -> int | None:
    return None if settings.values.get("group_size") == -1 else settings.integer("group_size", 128)


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    sizes = settings.integers(key)
    if len(sizes) != 2 or 0 in sizes:
        raise CheckpointError(f"{settings.name(key)} must be two positive sizes, got {list(sizes)}")
    return sizes[0], sizes[1]


def _anything(module: str) -> bool:
    return True


def _regex(pattern: str) -> Matcher:
    try:
        return re.compile(pattern).match
    except re.error as error:
        raise CheckpointError(f"{pattern!r} in quantization_config is not a regex: {error}") from None


def _listed(entries: Collection[str]) -> Matcher:
    """compressed-tensors names a module outright, or by a regex after "re:"."""
    names, patterns = set(entries), [_regex(entry[3:]) for entry in entries if entry.startswith("re:")]
    return lambda module: module in names or any(matches(module) for matches in patterns)


def _unconverted(settings: ModelConfig) -> Rule:
    """These lists hold any run of a name's dotted parts, with * for a wildcard."""
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    entries = [re.escape(entry).replace(r"\*", ".*") for key in keys for entry in settings.texts(key)]
    return Rule(re.compile(rf"(^|\.)({'|'.join(entries) or '(?!)'})(\.|$)").search, None)


_METHODS: dict[str, Callable[[ModelConfig], list[Rule]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [],  # Only gpt-oss's experts are stored so, and that family asks for them itself.
}
