"""What a step moves, beside the least that it could, and the time that this implies."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpullm.batch.ragged import Ragged
from tpullm.bench.chips import Chip, bytes_sent
from tpullm.bench.cost_model import CostModel
from tpullm.config import Limits
from tpullm.executor.build import ModelSetup
from tpullm.executor.executor import JaxExecutor, every_kind_of_selection
from tpullm.executor.loop import idle_loop
from tpullm.executor.paged import paging_for
from tpullm.executor.programs import Program, described
from tpullm.executor.sampler import SampledTokens, sampling_settings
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


def forward_program(executor: JaxExecutor, mesh: Mesh, size: int) -> Program:
    return executor.forward_program(size)


def choice_programs(executor: JaxExecutor, mesh: Mesh, forward: Program, size: int) -> Iterator[Program]:
    """The head, the mask, the sampling and the scoring."""
    sampler = executor.sampler
    [turn, *_], _, _ = forward.results(mesh)
    yield (head := Program(f"head[{size}]", sampler.head[size], (executor.arguments.top, turn)))
    logits, tokens = head.results(mesh)
    logits = jax.ShapeDtypeStruct(
        logits.shape, logits.dtype, sharding=NamedSharding(mesh, sampler.logits_spec)
    )
    sampling = next(every_kind_of_selection(size, logits.shape[1]))
    for name, function, rest in (
        ("mask", sampler.mask, [np.zeros((size, -(-logits.shape[1] // 32)), np.uint32)]),
        ("sample", sampler.sample_logits, [tokens, sampling_settings(sampling, range(size), size)]),
        ("score", sampler.score, [tokens, tokens]),
    ):
        yield Program(f"{name}[{size}]", function, (logits, *described(rest, mesh)))


def loop_program(executor: JaxExecutor, mesh: Mesh, forward: Program) -> Program:
    """The smallest of `num_scheduler_steps`."""
    looper = executor.looper()
    size, width = looper.sizes(1)
    head, _, _, score = choice_programs(executor, mesh, forward, width)
    first, logits = SampledTokens(head.results(mesh)[1], score.results(mesh)), score.arguments[0]
    inputs = described(looper.inputs(idle_loop(executor.idle_batch, 1), range(1), ()), mesh)
    weights = executor.arguments.weights, executor.arguments.top, executor.pools.types()
    return Program(f"loop[{size}]", looper.program, (*weights, first, logits, logits, *inputs))


def step_costs(
    setup: ModelSetup, executor: JaxExecutor, limits: Limits, pool_tokens: int, chip: Chip
) -> list[StepCost]:
    """None for recurrent layers or another back end, whose copies have no formula."""
    if setup.layout.states or not isinstance(setup.backend, PallasAttention):
        return []
    budget, longest = limits.max_num_batched_tokens, min(limits.max_model_len, _CONTEXT, pool_tokens)
    counts = sorted({min(rows, limits.max_num_seqs, budget, pool_tokens) for rows in _DECODE_ROWS})
    steps = [_Step("decode", rows, 1, min(longest, pool_tokens // rows)) for rows in counts]
    steps.append(_Step("prefill", 1, min(budget, longest), longest))
    return [_cost(step, setup, executor, limits, chip) for step in steps]


def _cost(step: _Step, setup: ModelSetup, executor: JaxExecutor, limits: Limits, chip: Chip) -> StepCost:
    model, mesh, tokens, adapters = (
        setup.shapes,
        setup.mesh,
        step.rows * step.new,
        min(limits.max_loras, 1),
    )
    size = next(size for size in executor.token_sizes if size >= tokens)
    forward = forward_program(executor, mesh, size)
    draws = next(size for size in executor.sampler.sizes if size >= step.rows)
    head, _, sample, _ = choice_programs(executor, mesh, forward, draws)
    parts = [traffic_of(forward, _load(model, tokens, adapters))]
    parts += [traffic_of(program, _load(model, step.rows, adapters)) for program in (head, sample)]

    rows = [(step.context - step.new, step.new)] * step.rows
    flops, least = map(sum, zip(*CostModel.of(setup).pass_costs(rows, tokens, step.rows), strict=True))
    least += bytes_in(executor.arguments.deltas) / max(limits.max_loras, 1)
    moved = sum(part.moved for part in parts)
    paging = paging_for(limits, setup.kv_dtype, limits.num_blocks)
    tables = np.zeros((step.rows, paging.max_blocks_per_row), np.int32)
    ragged = Ragged.of(
        [step.context - step.new] * step.rows, [step.new] * step.rows, tables, paging.block_size
    )
    for layer in model.layers:
        spec = layer.cache.spec if isinstance(layer.cache, SharedKV) else layer.cache
        assert isinstance(spec, AttentionSpec) and isinstance(setup.backend, PallasAttention)
        moved += copies.attention(setup.backend, ragged, size, spec, paging)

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
        return Load(
            weight_costs(mixture)[-1].share_read(tokens) * router.count / shards,
            tokens * router.top_k / shards,
            adapters,
        )
    return Load(adapters=adapters)
