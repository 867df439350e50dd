"""The process behind `compile_for_tpu`. It takes its job as JSON, and prints the report or an error.

It builds the real executor on shapes alone, compiles or else lowers its programs, and costs typical steps.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpullm.base.arguments import config_check
from tpullm.batch.inputs import Ragged
from tpullm.batch.sampling import GREEDY, Loop, SamplingMetadata
from tpullm.bench import cost_model
from tpullm.bench.cost_model import CHIPS, Chip, CostModel
from tpullm.config import EngineConfig, Limits
from tpullm.errors import ConfigError, TpullmError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import device_of, mesh_of
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.loop import DenseAdjustments
from tpullm.executor.paged import paging_for
from tpullm.executor.programs import Packed, Program, described
from tpullm.executor.sampler import padded_settings
from tpullm.executor.sizes import bytes_in, modules_in, weight_costs
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.pallas import PallasAttention, copies
from tpullm.kernels.pallas.copies import Load
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder
from tpullm.layers.moe import MixtureOfExperts
from tpullm.text.images import load_image_processor
from tpullm.tools.compile.fit import Collective, CompileReport, StepCost
from tpullm.tools.compile.topology import described_devices, wants_compiler
from tpullm.tools.compile.traffic import traffic_of
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES, IMAGE_FILES
from tpullm.weights.tensors import NoTensors

_REFUSED_OPTIONS = ("speculation", "devices", "data_parallel_size")
_OPTIONS = [option.name for option in fields(EngineConfig) if option.name not in _REFUSED_OPTIONS]

_CHIPS = {chip.device_kind: chip for chip in CHIPS.values()}
_INSTRUCTION = re.compile(r" = (.*?) ([a-z-]+?)(-start)?\(")
_ARRAY = re.compile(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COPIES = ("copy", "transpose", "fusion")

_DECODE_ROWS, _CONTEXT = (16, 64, 256), 2048


def run(model: str, tpu: str, options: Mapping[str, object]) -> CompileReport:
    devices = described_devices(tpu) if wants_compiler() else None
    count = len(devices) if devices else cost_model.read_topology(tpu)[1]
    config_check.names("compile_for_tpu", options, _OPTIONS, {})
    config = cost_model.slice_config(tpu, count, options)
    folder = locate(model, config.revision, weights=False, files=CONFIG_FILES + IMAGE_FILES)
    model_config = ModelConfig.read(folder, config.hf_overrides, config.language_model_only)
    images = None
    if "vision_config" in model_config:
        images = load_image_processor(folder, model_config, None, config.mm_processor_kwargs)
    size = config.tensor_parallel_size
    if devices:
        mesh = mesh_of(devices[:size])
    else:
        mesh = cost_model.abstract_mesh(cost_model.read_topology(tpu)[0], size)
    return _report(tpu, ModelSetup(model_config, config, mesh), images.max_tokens if images else 0)


def _report(tpu: str, setup: ModelSetup, image_tokens: int) -> CompileReport:
    """`image_tokens` are the most that one picture may have. An abstract mesh needs no compiler."""
    mesh = setup.mesh
    kind, compiled = device_of(mesh).device_kind, isinstance(mesh, Mesh)
    if kind not in _CHIPS:
        raise ConfigError(f"the memory of {kind} is not known; these are: {', '.join(_CHIPS)}")
    chip = _CHIPS[kind]
    limits = setup.fit_pool(int(chip.memory)).with_room_to_encode(image_tokens)
    executor = setup.executor(setup.model(NoTensors(), packed=True), limits, setup.shapes.vocab_size)
    pool_sizes, length = np.array([len(blocks) for blocks in limits.pools]), limits.max_model_len
    pool_tokens = int(min(pool_sizes * length // limits.peak_blocks_by_pool(length)))

    cache_bytes = bytes_in(executor.pools.types()[0])
    programs, collectives, scratch, pool_copies = [], [], 0, 0
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        for program in main_programs(executor, mesh):
            result_sizes, program_scratch = _compiled(program) if compiled else _lowered(program)
            programs.append(program.name)
            scratch = max(scratch, program_scratch)
            for operation in _COLLECTIVES:
                if sizes := result_sizes.get(operation):
                    collectives.append(Collective(program.name, operation, len(sizes), max(sizes)))
            pool_copies += sum(result_sizes.get(operation, []).count(cache_bytes) for operation in _COPIES)
        steps = _step_costs(setup, executor, limits, pool_tokens, chip)
    return CompileReport(
        tpu=tpu,
        num_devices=mesh.size,
        memory_bytes=int(chip.memory),
        weight_bytes=setup.weight_bytes,
        scratch_bytes=scratch,
        pool_bytes=int(pool_sizes @ setup.page_bytes) + limits.num_states * setup.layout.slot_bytes,
        num_blocks=limits.num_blocks,
        pool_tokens=pool_tokens,
        programs=programs,
        collectives=collectives,
        pool_copies=pool_copies if compiled else None,
        kernels=setup.backend.name,
        steps=steps,
    )


def main_programs(executor: JaxExecutor, mesh: Mesh) -> Iterator[Program]:
    """Yield the smallest and largest steps, the head, the sampling, a loop of steps and a vision tower."""
    for size in sorted({executor.token_sizes[0], executor.token_sizes[-1]}):
        yield (forward := executor.forward_program(size))
    yield from _sampler_programs(executor, mesh, forward, executor.sampler.sizes[-1]).values()
    if executor.max_steps > 1:
        yield _loop_program(executor, mesh, forward)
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


class _Step(NamedTuple):
    kind: str
    rows: int
    new: int
    """Tokens in each row, which are the last of its `context`."""
    context: int


def _sampler_programs(executor: JaxExecutor, mesh: Mesh, forward: Program, size: int) -> dict[str, Program]:
    """Return the programs of the LM head, a mask, sampling and scoring."""
    sampler, chunk = executor.sampler, forward.results(mesh).chunks[0]
    head = Program(f"head[{size}]", sampler.lm_head[size], (executor.arguments.weights.ends, chunk))
    logits, token_ids = head.results(mesh)
    logits = logits.update(sharding=NamedSharding(mesh, sampler.logits_spec))
    masks = described(np.zeros((size, -(-logits.shape[1] // 32)), np.uint32), mesh)
    settings = described(Packed.of(padded_settings(SamplingMetadata.of([]), size)), mesh)
    return {
        "head": head,
        "mask": Program(f"mask[{size}]", sampler.mask, (logits, masks)),
        "sample": Program(f"sample[{size}]", sampler.sample, (logits, token_ids, settings)),
        "score": Program(f"score[{size}]", sampler.score, (logits, token_ids, token_ids)),
    }


def _loop_program(executor: JaxExecutor, mesh: Mesh, forward: Program) -> Program:
    """Return the smallest program of `num_scheduler_steps`."""
    loop = executor.loop
    size, width = loop.sizes(1)
    logits, token_ids, _ = _sampler_programs(executor, mesh, forward, width)["score"].arguments
    inputs = loop.inputs(executor.idle_batch, Loop.without_stops([1]), SamplingMetadata.of([GREEDY]), ())
    arguments = executor.arguments.weights, executor.pools.types(), token_ids, DenseAdjustments(*[logits] * 3)
    return Program(f"loop[{size}]", loop.program, (*arguments, *described(inputs, mesh)))


def _step_costs(
    setup: ModelSetup, executor: JaxExecutor, limits: Limits, pool_tokens: int, chip: Chip
) -> list[StepCost]:
    """Cost some typical steps. The copies of recurrent layers and of other backends have no formula."""
    if setup.layout.states or not isinstance(setup.backend.attention, PallasAttention):
        return []
    budget, longest = limits.max_num_batched_tokens, min(limits.max_model_len, _CONTEXT, pool_tokens)
    counts = sorted({min(rows, limits.max_num_seqs, budget, pool_tokens) for rows in _DECODE_ROWS})
    steps = [_Step("decode", rows, 1, min(longest, pool_tokens // rows)) for rows in counts]
    steps.append(_Step("prefill", 1, min(budget, longest), longest))
    return [_cost(step, setup, executor, limits, chip) for step in steps]


def _cost(step: _Step, setup: ModelSetup, executor: JaxExecutor, limits: Limits, chip: Chip) -> StepCost:
    model, mesh, attention = setup.shapes, setup.mesh, setup.backend.attention
    tokens, adapters = step.rows * step.new, min(limits.max_loras, 1)
    size = next(size for size in executor.token_sizes if size >= tokens)
    width = next(width for width in executor.sampler.sizes if width >= step.rows)
    forward = executor.forward_program(size)
    sampler = _sampler_programs(executor, mesh, forward, width)
    parts = [traffic_of(forward, _load(model, tokens, adapters))]
    parts += [traffic_of(sampler[name], _load(model, step.rows, adapters)) for name in ("head", "sample")]

    start = step.context - step.new
    costs = CostModel.of(setup).pass_costs([(start, step.new)] * step.rows, tokens, step.rows)
    adapter_bytes = bytes_in(executor.arguments.deltas) / max(limits.max_loras, 1)
    least = round(sum(cost.num_bytes for cost in costs) + adapter_bytes)
    moved = sum(part.moved for part in parts)
    paging = paging_for(limits, setup.kv_dtype, limits.num_blocks)
    tables = np.zeros((step.rows, paging.max_blocks_per_row), np.int32)
    ragged = Ragged.of([start] * step.rows, [step.new] * step.rows, tables, paging.block_size)
    for layer in model.layers:
        spec = layer.cache_spec.spec if isinstance(layer.cache_spec, SharedKV) else layer.cache_spec
        assert isinstance(spec, AttentionSpec) and isinstance(attention, PallasAttention)
        moved += copies.attention(attention, ragged, size, spec, paging)

    collectives = [entry for part in parts for entry in part.collectives]
    sent = sum(cost_model.bytes_sent(operation, num_bytes, mesh.size) for operation, num_bytes in collectives)
    seconds = chip.compute_seconds(sum(cost.flops for cost in costs), moved) + sent / chip.link_bandwidth
    scratch = max(part.scratch for part in parts)
    return StepCost(
        step.kind, tokens, step.context, round(moved), least, scratch, len(collectives), round(sent), seconds
    )


def _load(model: Decoder, tokens: int, adapters: int) -> Load:
    for mixture in modules_in(model.layers[-1], MixtureOfExperts) or modules_in(model, MixtureOfExperts):
        router, shards = mixture.router, mixture.num_shards
        experts_read = weight_costs(mixture)[-1].share_read(tokens) * router.count
        return Load(experts_read / shards, tokens * router.top_k / shards, adapters)
    return Load(adapters=adapters)


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(run(*json.loads(sys.argv[1])))))
    except TpullmError as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}))
