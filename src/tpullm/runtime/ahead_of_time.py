"""The process behind `compile_for_tpu`: the real executor, built on shapes alone and compiled."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import TypeVar

import jax
import numpy as np
from jax.stages import Compiled

from tpullm.arguments import config_check
from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.hub import locate
from tpullm.config import EngineConfig
from tpullm.errors import ConfigError, TpullmError
from tpullm.inputs.image_processors import load_image_processor
from tpullm.runtime.build import Blueprint
from tpullm.runtime.executor import JaxExecutor, every_kind_of_selection
from tpullm.runtime.programs import Compiler
from tpullm.runtime.selector import Turn, sampling_settings
from tpullm.runtime.topology import described_devices
from tpullm.tpu_fit import GIB, Collective, CompileReport

# What the compiler lets a program use of a device's HBM, in GiB. A 7x chip is two devices.
_MEMORY = {"TPU v5 lite": 15.75, "TPU v5": 95, "TPU v6 lite": 31.25, "TPU7x": 94.75}
_OPTIONS = [f.name for f in fields(EngineConfig) if f.name != "speculation"]
Tree = TypeVar("Tree")
_INSTRUCTION = re.compile(r" = (.*?) ([a-z-]+?)(-start)?\(")
_ARRAY = re.compile(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


def report(model: str, tpu: str, options: Mapping[str, object]) -> CompileReport:
    devices = described_devices(tpu)
    if devices[0].device_kind not in _MEMORY:
        raise ConfigError(
            f"the memory of {devices[0].device_kind} is not known; these are: {', '.join(_MEMORY)}"
        )
    config_check.names("compile_for_tpu", options, _OPTIONS, {})
    config = EngineConfig(**{"tensor_parallel_size": len(devices), **options})  # type: ignore[arg-type]
    if config.tensor_parallel_size > len(devices):
        raise ConfigError(
            f"tensor_parallel_size={config.tensor_parallel_size}, but {tpu} has {len(devices)} devices"
        )
    folder = locate(model, config.revision, weights=False)
    model_config = ModelConfig.read(folder, config.hf_overrides)
    blueprint = Blueprint(model_config, config, devices[: config.tensor_parallel_size])
    memory = int(_MEMORY[devices[0].device_kind] * GIB)
    limits = blueprint.fit_pool(memory)
    if images := load_image_processor(folder, model_config, None, config.mm_processor_kwargs):
        limits = limits.with_room_to_encode(images.max_tokens)
    executor = blueprint.executor(blueprint.shapes, limits, blueprint.shapes.vocab_size)

    cache = executor.model_pass.cache_types()[0]
    cache_bytes = math.prod(cache.sharding.shard_shape(cache.shape)) * cache.dtype.itemsize
    programs, collectives, scratch, copies = [], [], 0, 0
    with jax.sharding.use_abstract_mesh(blueprint.mesh.abstract_mesh):
        for name, program in _programs(executor, Compiler(blueprint.mesh, blueprint.platform)):
            sizes = _result_sizes(program.as_text() or "")
            programs.append(name)
            collectives += [
                Collective(name, op, len(sizes[op]), max(sizes[op])) for op in _COLLECTIVES if op in sizes
            ]
            use = program.memory_analysis()
            assert use is not None
            scratch = max(
                scratch, use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
            )
            copies += sum(
                size == cache_bytes for op in ("copy", "transpose", "fusion") for size in sizes.get(op, ())
            )
    per_request = limits.peak_blocks(limits.max_model_len)
    return CompileReport(
        tpu,
        blueprint.mesh.size,
        memory,
        blueprint.weight_bytes,
        scratch,
        limits.num_blocks * blueprint.block_bytes,
        limits.num_blocks,
        limits.num_blocks * limits.max_model_len // per_request,
        programs,
        collectives,
        copies,
    )


def _programs(executor: JaxExecutor, compiler: Compiler) -> Iterator[tuple[str, Compiled]]:
    def described(tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=compiler.replicated), tree
        )

    forward, selector = executor.model_pass, executor.selector
    for size in sorted({executor.token_sizes[0], executor.token_sizes[-1]}):
        step = forward.whole.lower(
            executor.arguments.weights,
            forward.cache_types(),
            described(forward.pack(executor.idle_batch, range(0), size, ())),
        )
        yield f"forward[{size}]", step.compile()
    size = selector.sizes[-1]
    hidden, slots = step.out_info[0][0]
    head = selector.head[size].lower(executor.arguments.top, described(Turn(hidden, slots, hidden)))
    yield f"head[{size}]", head.compile()
    logits, tokens = described(head.out_info)
    selection = next(every_kind_of_selection(size, logits.shape[1]))
    for name, program, arguments in (
        ("mask", selector.mask, [np.zeros((size, -(-logits.shape[1] // 32)), np.uint32)]),
        ("sample", selector.sample, [tokens, sampling_settings(selection, range(size), size)]),
        ("score", selector.score, [tokens, tokens]),
    ):
        yield f"{name}[{size}]", program.lower(logits, *map(described, arguments)).compile()
    if executor.encoder:
        yield from executor.encoder.compile_largest()


def _result_sizes(hlo: str) -> dict[str, list[int]]:
    """By operation, the bytes of each instruction's largest result."""
    sizes: dict[str, list[int]] = {}
    for results, operation, _ in _INSTRUCTION.findall(hlo):
        arrays = [
            int(bits) * math.prod(map(int, filter(None, dims.split(",")))) // 8
            for bits, dims in _ARRAY.findall(results)
        ]
        sizes.setdefault(operation, []).append(max(arrays, default=0))
    return sizes


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(report(*json.loads(sys.argv[1])))))
    except TpullmError as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}))
