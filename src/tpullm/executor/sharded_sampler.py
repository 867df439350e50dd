"""A selector that leaves the logits split between devices, as the head computed them."""

from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Wrapped
from jaxtyping import Array, Float

from tpullm.batch.sampling import Processing, SamplingMetadata
from tpullm.config import EngineConfig
from tpullm.executor.function_runner import FunctionRunner
from tpullm.executor.programs import WHOLE, Compiler, Flat
from tpullm.executor.sampler import Sampler
from tpullm.kernels.backend import Backend
from tpullm.kernels.cpu.native import NativeBackend
from tpullm.kernels.xla.sampling_ops import Logits
from tpullm.kernels.xla.sharded_sampling import ShardedChoice
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.embedding import TokenTable
from tpullm.layers.sharding import TENSOR
from tpullm.layers.sites import replaced

SPLIT = PartitionSpec(None, TENSOR)


def chooses_on_shards(model: Decoder, kernels: Backend) -> bool:
    """The native sampler needs whole rows, and so may a family's own `logits`."""
    is_plain = type(model.ends).logits is Ends.logits
    return model.ends.embedding.num_shards > 1 and is_plain and not isinstance(kernels, NativeBackend)


class ShardedSampler(Sampler):
    """Only a row with a processor or a transform is gathered."""

    logits_spec = SPLIT

    def __init__(
        self,
        top: Flat,
        kernels: Backend,
        compiler: Compiler,
        sizes: Sequence[int],
        num_tokens: int,
        config: EngineConfig,
        runner: FunctionRunner,
    ) -> None:
        ends, _ = jax.tree.unflatten(top.structure, top.leaves)
        shards = ShardedChoice(vocab_size=ends.embedding.vocab_size)
        super().__init__(top, shards, compiler, sizes, num_tokens, config, runner)

        def program(function: Callable, result: PartitionSpec, *specs: PartitionSpec) -> Wrapped:
            mesh = compiler.mesh
            return compiler.jit(
                jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=result, check_vma=False)
            )

        self.mask = program(shards.mask, SPLIT, SPLIT, WHOLE)
        self.edit = program(lambda logits, edits: shards.edit(logits, *edits.unpack()), SPLIT, SPLIT, WHOLE)
        self.best = program(self._best, WHOLE, SPLIT, WHOLE)
        self.sample_logits = program(self._sample, WHOLE, SPLIT, WHOLE, WHOLE)
        self.score = program(self._score, WHOLE, SPLIT, WHOLE, WHOLE)
        self.as_sampled = program(self._as_sampled, SPLIT, SPLIT, SPLIT, WHOLE, WHOLE, WHOLE)
        self.entropy = program(shards.entropy, WHOLE, SPLIT)
        self.permitted = program(shards.permitted, WHOLE, SPLIT)
        self.gathered = program(shards.gathered, WHOLE, SPLIT, WHOLE)
        self.with_rows = program(shards.with_rows, SPLIT, SPLIT, WHOLE, WHOLE)

    def _logits(self, ends: Ends, x: Float[Array, "draws hidden"]) -> Logits:
        return replaced(
            ends, ["embedding" if ends.head is None else "head"], TokenTable.left_in_shards
        ).logits(x)

    def _processed(
        self, logits: Logits, processing: Sequence[Processing], turn: range, errors: dict[int, str]
    ) -> Logits:
        process, draws = super()._processed, [job.draw for job in processing]
        return self._on_whole_rows(
            lambda whole: process(whole, processing, turn, errors), logits, draws, turn
        )

    def _transformed(
        self, logits: Logits, sampling: SamplingMetadata, turn: range, errors: dict[int, str]
    ) -> Logits:
        transform, draws = super()._transformed, sampling.transforms
        return self._on_whole_rows(
            lambda whole: transform(whole, sampling, turn, errors), logits, draws, turn
        )

    def _on_whole_rows(
        self, change: Callable[[Logits], Logits], logits: Logits, draws: Iterable[int], turn: range
    ) -> Logits:
        if not (rows := [draw - turn.start for draw in draws if draw in turn]):
            return logits
        wanted = np.isin(np.arange(len(logits)), rows)
        return self.with_rows(logits, change(self.gathered(logits, wanted)), wanted)
