"""config.json's `quantization_config`: which matrices are quantized, and how."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tpullm.checkpoints.config import ModelConfig
from tpullm.errors import CheckpointError


@dataclass(frozen=True)
class Scheme:
    method: str
    values: Literal["fp8", "int8", "awq", "mxfp4"]
    scale_name: str
    block: tuple[int | None, int | None]
    """How many outputs and inputs share a scale. None is all of them."""
    ignored: tuple[str, ...] = ()
    """Patterns for the names of modules that stay unquantized."""
    targets: tuple[str, ...] = (".*",)
    int8_activations: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> "Scheme | None":
        if "quantization_config" not in config:
            return None
        settings = config.section("quantization_config")
        return _METHODS[settings.choice("quant_method", list(_METHODS))](settings)

    def covers(self, module: str) -> bool:
        targeted = any(re.match(pattern, module) for pattern in self.targets)
        return targeted and not any(re.match(pattern, module) for pattern in self.ignored)


def _compressed_tensors(settings: ModelConfig) -> Scheme:
    settings.require("format", "float-quantized", "int-quantized", "naive-quantized", "dense")
    settings.require("transform_config", {})
    settings.section("sparsity_config").require("format", "dense")
    _require_8_bits(settings.section("kv_cache_scheme"), "float")
    groups = settings.section("config_groups")
    if not groups.values:  # only the KV cache has scales
        return Scheme("compressed-tensors", "fp8", "weight_scale", (None, None), targets=())
    if len(groups.values) > 1:
        raise CheckpointError(f"{groups.origin} has {len(groups.values)} groups, and only one is supported")
    group = groups.section(next(iter(groups.values)))
    group.require("output_activations")
    weights, activations = group.section("weights"), group.section("input_activations")
    is_int = weights.choice("type", ["float", "int"], "int") == "int"
    _require_8_bits(weights, "int" if is_int else "float")
    _require_8_bits(activations, "int" if is_int else "float")
    weights.require("symmetric", True)
    block: tuple[int | None, int | None]
    match weights.choice("strategy", ["tensor", "channel"] if is_int else ["tensor", "channel", "block"]):
        case "block":
            block = _block(weights, "block_structure")
        case strategy:
            block = (1 if strategy == "channel" else None, None)
    return Scheme(
        "compressed-tensors",
        "int8" if is_int else "fp8",
        "weight_scale",
        block,
        tuple(map(_module_pattern, settings.texts("ignore"))),
        tuple(map(_module_pattern, group.texts("targets"))),
        int8_activations=is_int and "input_activations" in group,
    )


def _fp8(settings: ModelConfig) -> Scheme:
    settings.require("fmt", "e4m3")
    if "weight_block_size" not in settings:
        return Scheme("fp8", "fp8", "weight_scale", (None, None), _unconverted(settings))
    return Scheme(
        "fp8", "fp8", "weight_scale_inv", _block(settings, "weight_block_size"), _unconverted(settings)
    )


def _awq(settings: ModelConfig) -> Scheme:
    settings.require("bits", 4)
    settings.require("zero_point", True)
    for spelling in ("version", "format"):
        settings.require(spelling, "gemm", "GEMM")
    group = None if settings.values.get("group_size") == -1 else settings.integer("group_size", 128)
    return Scheme("awq", "awq", "scales", (1, group), _unconverted(settings))


def _mxfp4(settings: ModelConfig) -> Scheme:
    """Only gpt-oss's experts are stored so, and that family asks for them itself."""
    return Scheme("mxfp4", "mxfp4", "scales", (1, 32), targets=())


def _require_8_bits(settings: ModelConfig, kind: str) -> None:
    settings.require("num_bits", 8)
    settings.require("type", kind)


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    sizes = settings.integers(key)
    if len(sizes) != 2 or 0 in sizes:
        raise CheckpointError(f"{settings.name(key)} must be two positive sizes, got {list(sizes)}")
    return sizes[0], sizes[1]


def _module_pattern(entry: str) -> str:
    """compressed-tensors names a module by its class, by its name, or by a regex after "re:"."""
    if not entry.startswith("re:"):
        return ".*" if entry == "Linear" else re.escape(entry) + "$"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error as error:
        raise CheckpointError(f"{entry!r} in quantization_config is not a regex: {error}") from None


def _unconverted(settings: ModelConfig) -> tuple[str, ...]:
    """These lists hold any run of a name's dotted parts, with * for a wildcard."""
    entries = settings.texts("modules_to_not_convert") + settings.texts("ignored_layers")
    return tuple(r"(.*\.)?" + re.escape(entry).replace(r"\*", ".*") + r"(\.|$)" for entry in entries)


_METHODS: dict[str, Callable[[ModelConfig], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
