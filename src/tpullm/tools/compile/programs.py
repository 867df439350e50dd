"""The real executor, built on shapes alone, and the programs of it that a report compiles."""

from collections.abc import Iterator, Mapping

import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled

from tpullm.batch.sampling import GREEDY, Loop, SamplingMetadata
from tpullm.executor.build import ModelSetup
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.loop import DenseAdjustments
from tpullm.executor.programs import Packed, Program, described
from tpullm.executor.sampler import padded_settings
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import SharedKV
from tpullm.tools.compile.reports import Fit
from tpullm.weights.tensors import NoTensors


class AbstractEngine:
    def __init__(self, setup: ModelSetup, memory: int, image_tokens: int) -> None:
        """`image_tokens` are the most that one picture may have."""
        self.setup, self.memory = setup, memory
        self.limits = limits = setup.fit_pool(memory).with_room_to_encode(image_tokens)
        self.executor = setup.executor(setup.model(NoTensors(), packed=True), limits, setup.shapes.vocab_size)
        self._pool_sizes, length = np.array([len(blocks) for blocks in limits.pools]), limits.max_model_len
        self.pool_tokens = int(min(self._pool_sizes * length // limits.peak_blocks_by_pool(length)))

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """That of each layer that attends."""
        caches = (layer.cache_spec for layer in self.setup.shapes.layers)
        specs = (cache.spec if isinstance(cache, SharedKV) else cache for cache in caches)
        return [spec for spec in specs if isinstance(spec, AttentionSpec)]

    def fit(self, scratch_by_program: Mapping[str, int]) -> Fit:
        setup, limits = self.setup, self.limits
        return Fit(
            num_devices=setup.mesh.size,
            memory_bytes=self.memory,
            weight_bytes=setup.weight_bytes,
            scratch_bytes=max(scratch_by_program.values()),
            pool_bytes=int(self._pool_sizes @ setup.page_bytes) + limits.num_states * setup.layout.slot_bytes,
            num_blocks=limits.num_blocks,
            pool_tokens=self.pool_tokens,
            programs=list(scratch_by_program),
            kernels=setup.backend.name,
        )


def scratch_bytes(compiled: Compiled) -> int:
    use = compiled.memory_analysis()
    assert use is not None
    return use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def main_programs(executor: JaxExecutor, mesh: Mesh) -> Iterator[Program]:
    """Yield the smallest and largest steps, the head, the sampling, a loop of steps and a vision tower."""
    for size in sorted({executor.token_sizes[0], executor.token_sizes[-1]}):
        yield (forward := executor.forward_program(size))
    yield from sampler_programs(executor, mesh, forward, executor.sampler.sizes[-1]).values()
    if executor.max_steps > 1:
        yield _loop_program(executor, mesh, forward)
    if executor.encoder:
        yield from executor.encoder.largest_programs()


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


def _loop_program(executor: JaxExecutor, mesh: Mesh, forward: Program) -> Program:
    """Return the smallest program of `num_scheduler_steps`."""
    loop = executor.loop
    size, width = loop.sizes(1)
    logits, token_ids, _ = sampler_programs(executor, mesh, forward, width)["score"].arguments
    inputs = loop.inputs(executor.idle_batch, Loop.without_stops([1]), SamplingMetadata.of([GREEDY]), ())
    arguments = executor.arguments.weights, executor.pools.types(), token_ids, DenseAdjustments(*[logits] * 3)
    return Program(f"loop[{size}]", loop.program, (*arguments, *described(inputs, mesh)))
