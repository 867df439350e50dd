"""Compiles or else lowers an engine's programs for a TPU, and costs typical steps."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpullm.batch.inputs import Ragged
from tpullm.bench import cost_model
from tpullm.bench.cost_model import CHIPS, Chip, CostModel
from tpullm.errors import ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import device_of
from tpullm.executor.paged import paging_for
from tpullm.executor.programs import Program
from tpullm.executor.sizes import bytes_in, modules_in, weight_costs
from tpullm.kernels.pallas import PallasAttention, copies
from tpullm.kernels.pallas.copies import Load
from tpullm.layers.decoder import Decoder
from tpullm.layers.moe import MixtureOfExperts
from tpullm.tools.compile.hlo import read_hlo
from tpullm.tools.compile.programs import AbstractEngine, main_programs, sampler_programs, scratch_bytes
from tpullm.tools.compile.reports import Collective, CompileReport, StepCost
from tpullm.tools.compile.traffic import traffic_of

_CHIPS = {chip.device_kind: chip for chip in CHIPS.values()}
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COPIES = ("copy", "transpose", "fusion")

_DECODE_ROWS, _CONTEXT = (16, 64, 256), 2048


def tpu_report(tpu: str, setup: ModelSetup, image_tokens: int) -> CompileReport:
    """`image_tokens` are the most that one picture may have. An abstract mesh needs no compiler."""
    mesh = setup.mesh
    kind, compiled = device_of(mesh).device_kind, isinstance(mesh, Mesh)
    if kind not in _CHIPS:
        raise ConfigError(f"the memory of {kind} is not known; these are: {', '.join(_CHIPS)}")
    engine = AbstractEngine(setup, int(_CHIPS[kind].memory), image_tokens)
    executor = engine.executor
    cache_bytes = bytes_in(executor.pools.types()[0])
    scratch, collectives, pool_copies = {}, [], 0
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        for program in main_programs(executor, mesh):
            result_sizes, scratch[program.name] = _compiled(program) if compiled else _lowered(program)
            for operation in _COLLECTIVES:
                if sizes := result_sizes.get(operation):
                    collectives.append(Collective(program.name, operation, len(sizes), max(sizes)))
            pool_copies += sum(result_sizes.get(operation, []).count(cache_bytes) for operation in _COPIES)
        steps = _step_costs(engine, _CHIPS[kind])
    return CompileReport(
        **vars(engine.fit(scratch)),
        tpu=tpu,
        collectives=collectives,
        pool_copies=pool_copies if compiled else None,
        steps=steps,
    )


def _compiled(program: Program) -> tuple[dict[str, list[int]], int]:
    """Compile a program, and return the bytes of each operation's largest results, and its scratch."""
    compiled = program.function.lower(*program.arguments).compile()
    sizes: dict[str, list[int]] = {}
    for computation in read_hlo(compiled.as_text() or "").values():
        for instruction in computation.values():
            largest = max((array.num_bytes for array in instruction.results), default=0)
            sizes.setdefault(instruction.operation.removesuffix("-start"), []).append(largest)
    return sizes, scratch_bytes(compiled)


def _lowered(program: Program) -> tuple[dict[str, list[int]], int]:
    """Lower a program, and return the sizes of its collectives and an estimate of its scratch."""
    jax.export.export(program.function, platforms=["tpu"])(*program.arguments)
    _, scratch, collectives = traffic_of(program, Load())
    return {op: [size for kind, size in collectives if kind == op] for op, _ in collectives}, scratch


class _Step(NamedTuple):
    kind: str
    rows: int
    new: int
    """Tokens in each row, which are the last of its `context`."""
    context: int


def _step_costs(engine: AbstractEngine, chip: Chip) -> list[StepCost]:
    """Cost some typical steps. The copies of recurrent layers and of other backends have no formula."""
    setup, limits, pool_tokens = engine.setup, engine.limits, engine.pool_tokens
    if setup.layout.states or not isinstance(setup.backend.attention, PallasAttention):
        return []
    budget, longest = limits.max_num_batched_tokens, min(limits.max_model_len, _CONTEXT, pool_tokens)
    counts = sorted({min(rows, limits.max_num_seqs, budget, pool_tokens) for rows in _DECODE_ROWS})
    steps = [_Step("decode", rows, 1, min(longest, pool_tokens // rows)) for rows in counts]
    steps.append(_Step("prefill", 1, min(budget, longest), longest))
    return [_cost(step, engine, chip) for step in steps]


def _cost(step: _Step, engine: AbstractEngine, chip: Chip) -> StepCost:
    setup, executor, limits = engine.setup, engine.executor, engine.limits
    model, mesh, attention = setup.shapes, setup.mesh, setup.backend.attention
    tokens, adapters = step.rows * step.new, min(limits.max_loras, 1)
    size = next(size for size in executor.token_sizes if size >= tokens)
    width = next(width for width in executor.sampler.sizes if width >= step.rows)
    forward = executor.forward_program(size)
    sampler = sampler_programs(executor, mesh, forward, width)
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
    assert isinstance(attention, PallasAttention)
    for spec in engine.attention_specs:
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
