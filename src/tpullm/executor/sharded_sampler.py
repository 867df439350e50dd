"""A sampler that leaves the logits split between devices, as the LM head computed them."""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Wrapped
from jaxtyping import Array, Float

from tpullm.executor.sampler import Sampler
from tpullm.kernels.backend import Backend
from tpullm.kernels.xla.sampling_ops import Logits
from tpullm.kernels.xla.sharded_sampling import ShardedSamplingOps
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.embedding import TokenTable
from tpullm.layers.sharding import TENSOR
from tpullm.layers.sites import replaced

SPLIT = PartitionSpec(None, TENSOR)


def samples_on_shards(model: Decoder, backend: Backend) -> bool:
    """Tell whether the logits can stay split. A family's own `logits` may need whole rows."""
    is_plain = type(model.ends).logits is Ends.logits
    return model.ends.embedding.num_shards > 1 and is_plain and backend.samples_on_shards


class ShardedSampler(Sampler):
    """Only a row with a processor or a transform is gathered."""

    logits_spec = SPLIT
    _ops: ShardedSamplingOps

    @cached_property
    def _gather_rows(self) -> Wrapped:
        return self._program(self._ops.gather_rows)

    @cached_property
    def _scatter_rows(self) -> Wrapped:
        return self._program(self._ops.scatter_rows, SPLIT)

    def _on_whole_rows(self, change: Callable[[Logits], Logits], logits: Logits, rows: list[int]) -> Logits:
        wanted = np.isin(np.arange(len(logits)), rows)
        return self._scatter_rows(logits, change(self._gather_rows(logits, wanted)), wanted)

    def _on_each_device(
        self, function: Callable, in_specs: tuple[PartitionSpec, ...], out_spec: PartitionSpec
    ) -> Callable:
        mesh = self._compiler.mesh
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False)

    def _logits(self, ends: Ends, hidden: Float[Array, "logits_rows hidden"]) -> Logits:
        table = "embedding" if ends.head is None else "head"
        return replaced(ends, [table], TokenTable.left_in_shards).logits(hidden)
