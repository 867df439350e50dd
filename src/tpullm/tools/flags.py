"""The flags that every command shares."""

import argparse
from typing import Any

from tpullm.config import DTYPE_OPTIONS, LIMIT_OPTIONS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT_OPTIONS = (*DTYPE_OPTIONS, "load_format", "kernels")
_INTEGER_OPTIONS = (*LIMIT_OPTIONS, "tensor_parallel_size", "data_parallel_size", "num_scheduler_steps")
_ENGINE_OPTIONS = {
    **dict.fromkeys(_TEXT_OPTIONS, str),
    **dict.fromkeys(_INTEGER_OPTIONS, int),
    "gpu_memory_utilization": float,
}


def new_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=description)
    group = parser.add_argument_group("engine options, as in Engine(...)")
    for option, kind in _ENGINE_OPTIONS.items():
        group.add_argument(flag(option), type=kind)
    return parser


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return flags_set(args, *_ENGINE_OPTIONS)


def flags_set(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
