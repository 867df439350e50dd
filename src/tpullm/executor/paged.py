"""The KV pools and recurrent states on the devices, and the context through which a layer reaches them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Int32

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import Ragged
from tpullm.config import Limits
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.groups import CacheLayout
from tpullm.kernels.contract import AttentionBackend, AttentionParams, AttentionSpec, MakesCaches, Paging
from tpullm.kernels.recurrent import DeltaParams, DeltaSpec, Outputs, Projected, Rates, Recurrence, table_for
from tpullm.layers.context import Context, KeysValues, OwnEmbedding, Values
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.layers.sharding import BY_HEAD, TENSOR

Metadata = tuple[Int[Array, "..."], ...]
LayerCache = Any
"""A layer's pages, or its `States`."""


def paging_for(limits: Limits, dtype: np.dtype, num_blocks: int) -> Paging:
    return Paging(num_blocks, limits.block_size, dtype, limits.max_rows, limits.max_blocks_per_row)


class Pools:
    """It makes the caches and describes them. A PoolKeeper holds them."""

    def __init__(
        self,
        layout: CacheLayout,
        backend: AttentionBackend,
        recurrence: Recurrence,
        limits: Limits,
        dtype: np.dtype,
        mesh: Mesh,
    ) -> None:
        self.layout, self.backend, self.recurrence = layout, backend, recurrence
        self._limits, self._mesh = limits, mesh
        self.pagings = [paging_for(limits, dtype, len(blocks)) for blocks in limits.pools]
        self.sharding = NamedSharding(mesh, PartitionSpec(*[None] * backend.head_axis, TENSOR))
        self._maker = cache(self._new_maker)

    def types(self) -> list[LayerCache]:
        """Over the whole mesh."""

        def spread(spec: PartitionSpec, local: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = list(local.shape)
            shape[len(spec) - 1] *= self._mesh.size
            return jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(self._mesh, spec))

        pages = [self.backend.cache_type(spec, self.pagings[pool]) for pool, spec in self.layout.caches]
        states = [spec.state_types(self._limits.num_states) for spec in self.layout.states]
        return jax.tree.map(partial(spread, self.sharding.spec), pages) + jax.tree.map(
            partial(spread, BY_HEAD), states
        )

    def new_caches(self) -> list[LayerCache]:
        kv = self.layout.caches
        if isinstance(self.backend, MakesCaches):
            make = partial(self._maker, self.sharding.spec, self.backend.empty_cache)
            pages = [make(spec, self.pagings[pool])() for pool, spec in kv]
        else:
            pages = jax.tree.map(
                lambda t: jnp.zeros(t.shape, t.dtype, device=t.sharding), self.types()[: len(kv)]
            )
        make = partial(self._maker, BY_HEAD, self.recurrence.empty_states)
        return pages + [make(spec, self._limits.num_states)() for spec in self.layout.states]

    def spec_of(self, pool: int | None) -> PartitionSpec:
        """How a cache of that pool is split, or a recurrent state."""
        return BY_HEAD if pool is None else self.sharding.spec

    def state_table(self, batch: Batch, size: int) -> Int32[np.ndarray, "rows 5"]:
        states = np.zeros((0, 3), np.int32) if batch.states is None else batch.states
        return table_for(batch.groups[0], states, min(self._limits.max_rows, size))

    def prepare(
        self, groups: Sequence[Ragged], group: int, size: int, spec: AttentionSpec
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        """The scheduler numbers blocks through all the pools, and a back end sees one pool from 0."""
        pool = self.layout.groups[group].pool
        ragged = groups[group].from_block(self._limits.pools[pool].start, self._limits.block_size)
        return self.backend.prepare(ragged, size, spec, self.pagings[pool])

    def _new_maker(self, spec: PartitionSpec, make: Callable, *arguments: object) -> Callable[[], LayerCache]:
        spread = jax.shard_map(
            partial(make, *arguments), mesh=self._mesh, in_specs=(), out_specs=spec, check_vma=False
        )
        return jax.jit(spread, out_shardings=NamedSharding(self._mesh, spec))


class PoolKeeper:
    """It holds the caches between steps. Call `reset_pool` before the first."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._caches: list[LayerCache] = []
        self._in_doubt = False
        """They were donated to a program that has not been seen to end."""

    def pool_lost(self) -> bool:
        if self._in_doubt:
            try:
                jax.block_until_ready(self._caches)
            except (RuntimeError, ValueError):  # donated to a call that never returned, or that failed
                return True
            self._in_doubt = False
        return not self._caches

    @on_own_mesh
    def reset_pool(self) -> None:
        self._caches, self._in_doubt = [], False
        self._caches = self.pools.new_caches()

    def release_pool(self) -> None:
        caches, self._caches = self._caches, []
        for array in jax.tree.leaves(caches):
            if not array.is_deleted():
                array.delete()


@dataclass
class PagedContext(Context):
    """One layer's, inside a program. `held` is its cache, which `attend` or `recur` replaces."""

    pools: Pools
    paging: Paging
    held: LayerCache
    metadata: Metadata
    rotations: Mapping[Positional, Rotation]
    own_embedding: OwnEmbedding | None
    keys_values: KeysValues | None

    def rotation(self, rope: Positional) -> Rotation:
        return self.rotations[rope]

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams) -> Values:
        out, self.held = self.pools.backend.attend(
            self.held, q, k, v, self.metadata, params, cache, self.paging
        )
        self.keys_values = k, v
        return out

    def recur(self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams) -> Outputs:
        (table,) = self.metadata
        out, self.held = self.pools.recurrence.run(self.held, projected, rates, table, params, cache)
        return out
