"""The KV pools and recurrent states on the devices, and the context through which a layer reaches them.

A model's layers are sorted into cache groups, and the groups into pools. A block's *page* has a slice of each
cache of its pool, and the n-th layer of a group uses the n-th cache. Groups with pages of one shape share a
pool, so that what a window frees can serve any of them. Recurrent layers are in no group: a *slot* has a
state of each.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Int32

from tpullm.batch.inputs import Batch, Ragged, padded
from tpullm.batch.plan import BlockCopy, Transfer
from tpullm.config import CacheGroup, Limits
from tpullm.errors import CheckpointError, ConfigError
from tpullm.executor.devices import device_of, on_own_mesh
from tpullm.executor.memory import NEW_POOL, explaining_memory
from tpullm.executor.transfers import Page, PageMover, Striping
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging, block_axis
from tpullm.kernels.indexing import Index, IndexedSpec, Selection
from tpullm.kernels.states import Mixed, Projected, Rates, RecurrentParams, RecurrentSpec, state_table
from tpullm.kernels.xla.indexed import IndexedAttention
from tpullm.layers.context import CacheSpec, Context, KeysValues, LayerEmbedding, SharedKV, Values
from tpullm.layers.rope import Heads, Positional, Rotation
from tpullm.layers.sharding import BY_HEAD, TENSOR

Metadata = tuple[Int[Array, "..."], ...]
LayerCache = Any
"""A layer's pages, or its `RecurrentState`."""
DeviceCaches = list[LayerCache]
_MOST_GROUPS = 8
"""Each group costs every sample a block table, and every step its arrays."""
_COPIES_AT_ONCE = 8
"""Copies are padded to this number, so that one program serves."""
_TRANSFERS_AT_ONCE = 8


def paging_for(limits: Limits, dtype: np.dtype, num_blocks: int) -> Paging:
    return Paging(num_blocks, limits.block_size, dtype, limits.max_rows, limits.max_blocks_per_row)


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[tuple[int | None, int | None], ...]
    """Each layer's group and cache. A recurrent layer has no group, and one with no mixer has neither."""
    caches: tuple[tuple[int, AttentionSpec], ...]
    """Each cache's pool, and a layer that has its shape."""
    states: tuple[RecurrentSpec, ...]
    """The recurrent layers' caches, which are counted after those."""

    @classmethod
    def of(
        cls, declared: Sequence[CacheSpec], max_model_len: int, free_windows: bool, drafted: bool = False
    ) -> "CacheLayout":
        """Lay out the layers. If a drafter uses the first group, that keeps all and has a pool to itself."""
        specs = {layer: spec for layer, spec in enumerate(declared) if isinstance(spec, AttentionSpec)}
        if not specs:
            raise CheckpointError("the model has no layer of attention, and tpullm needs at least one")
        kinds: dict[CacheGroup, list[int]] = {}
        for layer, spec in specs.items():
            kind = CacheGroup(spec.window, None if spec.window else spec.chunk)
            frees = free_windows and kind.lookback and kind.lookback < max_model_len
            kinds.setdefault(kind if frees else CacheGroup(), []).append(layer)
        members = sorted(kinds.items(), key=lambda item: item[0].lookback or 0)
        depth = min(map(len, kinds.values()))
        cut = [
            (kind, layers[i : i + depth]) for kind, layers in members for i in range(0, len(layers), depth)
        ]
        # An indexed layer's pages are its own, since a selection's slots must serve the layers after it.
        shapes = {
            (spec.num_kv_heads, spec.head_dim, isinstance(spec, IndexedSpec)) for spec in specs.values()
        }
        shares_one_pool = len(shapes) == 1 and len(cut) <= _MOST_GROUPS and not drafted
        pools = [cut] if shares_one_pool else [[member] for member in members]
        if drafted and CacheGroup() not in kinds:
            pools.insert(0, [(CacheGroup(), [])])

        groups: list[CacheGroup] = []
        places: dict[int, tuple[int | None, int | None]] = {}
        caches: list[tuple[int, AttentionSpec]] = []
        for pool, sharing in enumerate(pools):
            for kind, layers in sharing:
                places |= {layer: (len(groups), len(caches) + i) for i, layer in enumerate(layers)}
                groups.append(replace(kind, pool=pool))
            caches += [(pool, specs[layer]) for layer in sharing[0][1]]
        states: list[RecurrentSpec] = []
        for layer, declaration in enumerate(declared):
            if isinstance(declaration, SharedKV):
                places[layer] = places[max(i for i in specs if i < layer and specs[i] == declaration.spec)]
            elif isinstance(declaration, RecurrentSpec):
                places[layer] = None, len(caches) + len(states)
                states.append(declaration)
        by_layer = tuple(places.get(layer, (None, None)) for layer in range(len(declared)))
        return cls(tuple(groups), by_layer, tuple(caches), tuple(states))

    @property
    def slot_bytes(self) -> int:
        arrays = jax.tree.leaves([spec.state_types(1) for spec in self.states])
        return sum(array.size * array.dtype.itemsize for array in arrays)

    def page_bytes(self, of_cache: Callable[[AttentionSpec], int]) -> list[int]:
        """Return the bytes of one block in each pool."""
        sizes = [0] * (self.groups[-1].pool + 1)
        for pool, spec in self.caches:
            sizes[pool] += of_cache(spec)
        return sizes


class Pools:
    """Describes the caches and makes them. A PoolKeeper holds them."""

    def __init__(
        self, layout: CacheLayout, backend: Backend, limits: Limits, dtype: np.dtype, mesh: Mesh
    ) -> None:
        self.layout, self.backend = layout, backend
        self.limits, self.mesh = limits, mesh
        # A user's subclass may read or change what a built-in `prepare` returns, so it gets plain arrays.
        is_built_in = type(backend.attention).__module__.startswith("tpullm.kernels.")
        sends_less = is_built_in and device_of(mesh).platform != "cpu"  # a CPU reads the host's own memory
        pagings = (paging_for(limits, dtype, len(blocks)) for blocks in limits.pools)
        self.pagings = [replace(paging, pads_tables_on_device=sends_less) for paging in pagings]
        self._page_spec = PartitionSpec(*[None] * backend.attention.head_axis, TENSOR)
        self._program = cache(self._new_program)
        self.mover = cache(self._new_mover)

    def types(self) -> DeviceCaches:
        """Return the shape, dtype and sharding of each cache over the whole mesh."""

        def spread(spec: PartitionSpec, local: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = list(local.shape)
            shape[len(spec) - 1] *= self.mesh.size
            return jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(self.mesh, spec))

        attention = self.backend.attention
        pages = [attention.cache_type(spec, self.pagings[pool]) for pool, spec in self.layout.caches]
        states = [spec.state_types(self.limits.num_states) for spec in self.layout.states]
        states = jax.tree.map(partial(spread, BY_HEAD), states)
        return [spread(self._page_spec, page) for page in pages] + states

    def new_caches(self) -> DeviceCaches:
        new_pages = partial(self._program, self.backend.empty_pages, self._page_spec)
        new_state = partial(self._program, self.backend.empty_state, BY_HEAD)
        pages = [new_pages(spec=spec, paging=self.pagings[pool])() for pool, spec in self.layout.caches]
        return pages + [new_state(spec=spec, slots=self.limits.num_states)() for spec in self.layout.states]

    def copy_blocks(self, caches: DeviceCaches, copies: Sequence[BlockCopy]) -> None:
        """Replace each of `caches` with one in which the copies of its pool are made."""
        for index, (pool, spec) in enumerate(self.layout.caches):
            blocks, paging = self.limits.pools[pool], self.pagings[pool]
            program = self._program(self.backend.copy_blocks, self._page_spec, 2, spec=spec, paging=paging)
            pairs = np.array([copy for copy in copies if copy.target in blocks], np.int32) - blocks.start
            for first in range(0, len(pairs), _COPIES_AT_ONCE):
                some = padded(pairs[first : first + _COPIES_AT_ONCE], _COPIES_AT_ONCE, fill=len(blocks))
                caches[index] = program(caches[index], *some.T)

    def caches_of(self, pool: int | None) -> list[int]:
        """List the indices of a pool's caches. None stands for the recurrent states."""
        owners = [*(owner for owner, _ in self.layout.caches), *[None] * len(self.layout.states)]
        return [index for index, owner in enumerate(owners) if owner == pool]

    def _new_mover(self, pool: int | None) -> PageMover:
        if pool is None:
            arrays = jax.tree.leaves([spec.state_types(1) for spec in self.layout.states])
            return PageMover([Striping(0, 1)] * len(arrays), BY_HEAD, self.mesh, width=1)
        attention, paging, stripings = self.backend.attention, self.pagings[pool], []
        for spec in (self.layout.caches[index][1] for index in self.caches_of(pool)):
            axis = block_axis(attention, spec, paging)
            assert axis is not None, "there is no tier unless Limits.copies_blocks"
            length = attention.cache_type(spec, paging).shape[axis]
            stripings.append(Striping(axis, length // paging.num_blocks))
        return PageMover(stripings, self._page_spec, self.mesh, _TRANSFERS_AT_ONCE)

    def spec_of(self, pool: int | None) -> PartitionSpec:
        """Return how a cache of this pool is split between devices. None stands for a recurrent state."""
        return BY_HEAD if pool is None else self._page_spec

    def state_table(self, batch: Batch, size: int) -> Int32[np.ndarray, "rows 5"]:
        states = np.zeros((0, 3), np.int32) if batch.states is None else batch.states
        return state_table(batch.groups[0], states, min(self.limits.max_rows, size))

    def prepare(
        self, groups: Sequence[Ragged], group: int, size: int, spec: AttentionSpec
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        """Make attention's metadata. Block ids run through all the pools, and attention sees one from 0."""
        pool = self.layout.groups[group].pool
        ragged = groups[group].from_block(self.limits.pools[pool].start, self.limits.block_size)
        if ragged.ahead is not None and not spec.bidirectional:  # a DFlash head has layers of both kinds
            ragged = replace(ragged, ahead=None)
        return self.backend.attention.prepare(ragged, size, spec, self.pagings[pool])

    def _new_program(
        self, operation: Callable, split: PartitionSpec, num_indices: int = 0, **static: object
    ) -> Callable[..., LayerCache]:
        """Compile an operation that returns a cache. One that takes indices takes a cache too, donated."""
        in_specs = (split, *[PartitionSpec()] * num_indices) if num_indices else ()
        on_each_device = jax.shard_map(
            partial(operation, **static), mesh=self.mesh, in_specs=in_specs, out_specs=split, check_vma=False
        )
        donated = (0,) if in_specs else ()
        return jax.jit(on_each_device, out_shardings=NamedSharding(self.mesh, split), donate_argnums=donated)


class PoolKeeper:
    """Holds the caches between steps. Call `reset_pool` before the first."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._caches: DeviceCaches = []
        self._in_doubt = False
        """Whether the caches were donated to a program that may yet fail, and so lose them."""

    @on_own_mesh
    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        self._in_doubt = True
        self.pools.copy_blocks(self._caches, copies)

    def page_bytes(self, pool: int | None) -> int:
        pools = self.pools
        if pools.mesh.is_multi_process:
            raise ConfigError("kv_offload_bytes works on one host, and this engine spans several")
        if not (indices := pools.caches_of(pool)):
            return 0
        types, count = (
            pools.types(),
            pools.limits.num_states if pool is None else len(pools.limits.pools[pool]),
        )
        arrays = jax.tree.leaves([types[index] for index in indices])
        return sum(array.size * array.dtype.itemsize for array in arrays) // count

    @on_own_mesh
    def read_pages(self, transfers: Sequence[Transfer]) -> list[Page]:
        pages: dict[int, Page] = {}
        for pool, blocks in self._by_pool(transfers):
            arrays = jax.tree.leaves([self._caches[index] for index in self.pools.caches_of(pool)])
            pages.update(zip(blocks, self.pools.mover(pool).read(arrays, [*blocks.values()]), strict=True))
        return [pages.get(index, []) for index in range(len(transfers))]

    @on_own_mesh
    def write_pages(self, transfers: Sequence[Transfer], pages: Sequence[Page]) -> None:
        for pool, blocks in self._by_pool(transfers):
            self._in_doubt, indices = True, self.pools.caches_of(pool)
            arrays, tree = jax.tree.flatten([self._caches[index] for index in indices])
            arrays = self.pools.mover(pool).write(arrays, [*blocks.values()], [pages[i] for i in blocks])
            for index, written in zip(indices, jax.tree.unflatten(tree, arrays), strict=True):
                self._caches[index] = written

    def _by_pool(self, transfers: Sequence[Transfer]) -> list[tuple[int | None, dict[int, int]]]:
        """For each pool that it has caches in, map the indices of transfers to blocks counted from 0."""
        found: list[tuple[int | None, dict[int, int]]] = []
        for pool, ids in [*enumerate(self.pools.limits.pools), (None, range(self.pools.limits.num_states))]:
            ours = (i for i, t in enumerate(transfers) if t.is_state == (pool is None) and t.block in ids)
            found.append((pool, {index: transfers[index].block - ids.start for index in ours}))
        return [(pool, blocks) for pool, blocks in found if blocks and self.pools.caches_of(pool)]

    def warmup_copies(self) -> None:
        """Compile what a fork may need, by copying a block of each pool onto itself."""
        if self.pools.limits.copies_blocks:
            self.copy_blocks([BlockCopy(blocks.start, blocks.start) for blocks in self.pools.limits.pools])

    def pool_lost(self) -> bool:
        if self._in_doubt:
            try:
                jax.block_until_ready(self._caches)
            except (RuntimeError, ValueError):  # donated to a call that never returned, or that failed
                return True
            self._in_doubt = False
        return not self._caches

    @on_own_mesh
    @explaining_memory(NEW_POOL)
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
    """One layer's context, inside a program. `attend` and `recur` replace `cache` with the updated one."""

    pools: Pools
    paging: Paging
    cache: LayerCache
    metadata: Metadata
    rotations: Mapping[Positional, Rotation]
    per_layer_embedding: LayerEmbedding | None = None
    shared_kv: KeysValues | None = None
    selection: Selection | None = None

    def rotation(self, rope: Positional) -> Rotation:
        return self.rotations[rope]

    def attend(
        self, cache_spec: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams
    ) -> Values:
        attend = self.pools.backend.attention.attend
        out, self.cache = attend(self.cache, q, k, v, self.metadata, params, cache_spec, self.paging)
        self.shared_kv = k, v
        return out

    def attend_indexed(
        self,
        cache_spec: IndexedSpec,
        q: Heads,
        k: Heads,
        v: Values,
        params: AttentionParams,
        index: Index | None = None,
    ) -> Values:
        attention, source = self.pools.backend.attention, index or self.selection
        assert isinstance(attention, IndexedAttention) and source is not None
        out, self.cache, self.selection = attention.attend_indexed(
            self.cache, q, k, source, self.metadata, params, cache_spec, self.paging
        )
        return out

    def recur(
        self, cache_spec: RecurrentSpec, projected: Projected, rates: Rates | None, params: RecurrentParams
    ) -> Mixed:
        (table,) = self.metadata
        out, self.cache = self.pools.backend.recur(self.cache, projected, rates, table, params, cache_spec)
        return out
