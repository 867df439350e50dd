"""The real executor, built on shapes alone and compiled or else lowered."""

import math
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from tpullm.bench.chips import CHIPS
from tpullm.config import EngineConfig
from tpullm.errors import ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import device_of
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.programs import Program
from tpullm.executor.sizes import bytes_in
from tpullm.kernels.pallas.copies import Load
from tpullm.tools.compile.fit import Collective, CompileReport
from tpullm.tools.compile.steps import loop_program, sampler_programs, step_costs
from tpullm.tools.compile.traffic import traffic_of
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors

_CHIPS = {chip.device_kind: chip for chip in CHIPS.values()}
_INSTRUCTION = re.compile(r" = (.*?) ([a-z-]+?)(-start)?\(")
_ARRAY = re.compile(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


def report(
    tpu: str,
    mesh: Mesh,
    model_config: ModelConfig,
    config: EngineConfig,
    image_tokens: int,
) -> CompileReport:
    """`image_tokens` are the most that one picture may have. An abstract mesh needs no compiler."""
    kind, compiled = device_of(mesh).device_kind, isinstance(mesh, Mesh)
    if kind not in _CHIPS:
        raise ConfigError(f"the memory of {kind} is not known; these are: {', '.join(_CHIPS)}")
    setup, memory = ModelSetup(model_config, config, mesh), int(_CHIPS[kind].memory)
    limits = setup.fit_pool(memory).with_room_to_encode(image_tokens)
    executor = setup.executor(setup.model(NoTensors(), packed=True), limits, setup.shapes.vocab_size)
    sizes_of_pools = [len(blocks) for blocks in limits.pools]
    per_request = limits.peak_blocks_by_pool(limits.max_model_len)
    tokens = min(n * limits.max_model_len // one for n, one in zip(sizes_of_pools, per_request, strict=True))

    cache_bytes = bytes_in(executor.pools.types()[0])
    programs, collectives, scratch, copies = [], [], 0, 0
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        for program in main_programs(executor, mesh):
            name, (sizes, needed) = program.name, _compiled(program) if compiled else _lowered(program)
            programs.append(name)
            collectives += [
                Collective(name, op, len(sizes[op]), max(sizes[op])) for op in _COLLECTIVES if op in sizes
            ]
            scratch = max(scratch, needed)
            copies += sum(
                size == cache_bytes for op in ("copy", "transpose", "fusion") for size in sizes.get(op, ())
            )
        steps = step_costs(setup, executor, limits, tokens, _CHIPS[kind])
    return CompileReport(
        tpu,
        mesh.size,
        memory,
        setup.weight_bytes,
        scratch,
        int(np.dot(sizes_of_pools, setup.page_bytes)) + limits.num_states * setup.layout.slot_bytes,
        limits.num_blocks,
        tokens,
        programs,
        collectives,
        copies if compiled else None,
        compiled,
        setup.backend.name,
        steps,
    )


def main_programs(executor: JaxExecutor, mesh: Mesh) -> Iterator[Program]:
    """Yield the smallest and largest steps, the head, the sampling, a loop of steps and a vision tower."""
    for size in sorted({executor.token_sizes[0], executor.token_sizes[-1]}):
        yield (forward := executor.forward_program(size))
    yield from sampler_programs(executor, mesh, forward, executor.sampler.sizes[-1]).values()
    if executor.max_steps > 1:
        yield loop_program(executor, mesh, forward)
    if executor.encoder:
        yield from executor.encoder.largest_programs()


def _compiled(program: Program) -> tuple[dict[str, list[int]], int]:
    """Compile a program, and return the sizes of its operations' results and its scratch."""
    compiled = program.function.lower(*program.arguments).compile()
    use = compiled.memory_analysis()
    assert use is not None
    scratch = use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return _result_sizes(compiled.as_text() or ""), scratch


def _lowered(program: Program) -> tuple[dict[str, list[int]], int]:
    """Lower a program, and return the sizes of its collectives and an estimate of its scratch."""
    jax.export.export(program.function, platforms=["tpu"])(*program.arguments)
    _, scratch, collectives = traffic_of(program, Load())
    return {op: [size for kind, size in collectives if kind == op] for op, _ in collectives}, scratch


def _result_sizes(hlo: str) -> dict[str, list[int]]:
    """Return the bytes of each instruction's largest result, by operation."""
    sizes: dict[str, list[int]] = {}
    for results, operation, _ in _INSTRUCTION.findall(hlo):
        arrays = [
            int(bits) * math.prod(map(int, filter(None, dims.split(",")))) // 8
            for bits, dims in _ARRAY.findall(results)
        ]
        sizes.setdefault(operation, []).append(max(arrays, default=0))
    return sizes
