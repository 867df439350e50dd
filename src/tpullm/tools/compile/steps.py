"""What a step moves, beside the least that it could, and the time that this implies."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import GREEDY, Loop, SamplingMetadata
from tpullm.bench.chips import Chip, bytes_sent
from tpullm.bench.cost_model import CostModel
from tpullm.config import Limits
from tpullm.executor.build import ModelSetup
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.loop import DenseAdjustments
from tpullm.executor.paged import paging_for
from tpullm.executor.programs import Packed, Program, described
from tpullm.executor.sampler_inputs import padded_settings
from tpullm.executor.sizes import bytes_in, modules_in, weight_costs
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.pallas import PallasAttention, copies
from tpullm.kernels.pallas.copies import Load
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder
from tpullm.layers.moe import MixtureOfExperts
from tpullm.tools.compile.fit import StepCost
from tpullm.tools.compile.traffic import traffic_of

_DECODE_ROWS, _CONTEXT = (16, 64, 256), 2048


class _Step(NamedTuple):
    name: str
    rows: int
    new: int
    """Tokens in each row, which are the last of its `context`."""
    context: int


def sampler_programs(executor: JaxExecutor, mesh: Mesh, forward: Program, size: int) -> dict[str, Program]:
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


def loop_program(executor: JaxExecutor, mesh: Mesh, forward: Program) -> Program:
    """Return the smallest program of `num_scheduler_steps`."""
    loop = executor.loop
    size, width = loop.sizes(1)
    logits, token_ids, _ = sampler_programs(executor, mesh, forward, width)["score"].arguments
    inputs = loop.inputs(executor.idle_batch, Loop.without_stops([1]), SamplingMetadata.of([GREEDY]), ())
    arguments = executor.arguments.weights, executor.pools.types(), token_ids, DenseAdjustments(*[logits] * 3)
    return Program(f"loop[{size}]", loop.program, (*arguments, *described(inputs, mesh)))


def step_costs(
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
    sampler = sampler_programs(executor, mesh, forward, width)
    parts = [traffic_of(forward, _load(model, tokens, adapters))]
    parts += [traffic_of(sampler[name], _load(model, step.rows, adapters)) for name in ("head", "sample")]

    start = step.context - step.new
    costs = CostModel.of(setup).pass_costs([(start, step.new)] * step.rows, tokens, step.rows)
    flops, least = sum(flops for flops, _ in costs), sum(num_bytes for _, num_bytes in costs)
    least += bytes_in(executor.arguments.deltas) / max(limits.max_loras, 1)
    moved = sum(part.moved for part in parts)
    paging = paging_for(limits, setup.kv_dtype, limits.num_blocks)
    tables = np.zeros((step.rows, paging.max_blocks_per_row), np.int32)
    ragged = Ragged.of([start] * step.rows, [step.new] * step.rows, tables, paging.block_size)
    for layer in model.layers:
        spec = layer.cache.spec if isinstance(layer.cache, SharedKV) else layer.cache
        assert isinstance(spec, AttentionSpec) and isinstance(attention, PallasAttention)
        moved += copies.attention(attention, ragged, size, spec, paging)

    collectives = [entry for part in parts for entry in part.collectives]
    sent = sum(bytes_sent(operation, num_bytes, mesh.size) for operation, num_bytes in collectives)
    seconds = chip.compute_seconds(flops, moved) + sent / chip.link_bandwidth
    scratch = max(part.scratch for part in parts)
    return StepCost(
        step.name,
        tokens,
        step.context,
        round(moved),
        round(least),
        scratch,
        len(collectives),
        round(sent),
        seconds,
    )


def _load(model: Decoder, tokens: int, adapters: int) -> Load:
    for mixture in modules_in(model.layers[-1], MixtureOfExperts) or modules_in(model, MixtureOfExperts):
        router, shards = mixture.router, mixture.num_shards
        experts_read = weight_costs(mixture)[-1].share_read(tokens) * router.count
        return Load(experts_read / shards, tokens * router.top_k / shards, adapters)
    return Load(adapters=adapters)
