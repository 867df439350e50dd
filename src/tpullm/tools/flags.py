"""The flags that every command shares."""

import argparse
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENGINE_OPTIONS = {
    "dtype": str,
    "load_format": str,
    "quantization": str,
    "kv_cache_dtype": str,
    "kernels": str,
    "max_model_len": int,
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
    "block_size": int,
    "num_blocks": int,
    "tensor_parallel_size": int,
    "data_parallel_size": int,
    "num_scheduler_steps": int,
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
