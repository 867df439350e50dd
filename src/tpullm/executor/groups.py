"""Sorts a model's layers into cache groups, and the groups into pools.

A block's *page* has a slice of each cache of its pool, and the n-th layer of a group uses the n-th cache.
Groups with pages of one shape share a pool, so that what a window frees can serve any of them.
Recurrent layers are in no group: a *slot* has a state of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tpullm.config import CacheGroup, Limits
from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.operands import DeltaSpec
from tpullm.layers.context import Cache, SharedKV

_MOST_GROUPS = 8
"""Each group costs every sample a block table, and every step its arrays."""


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[tuple[int | None, int], ...]
    """Each layer's group and cache."""
    caches: tuple[tuple[int, AttentionSpec], ...]
    """Each cache's pool, and a layer that has its shape."""
    states: tuple[DeltaSpec, ...]
    """The recurrent layers' caches, which are counted after those."""

    @classmethod
    def of(
        cls, declared: Sequence[Cache], max_model_len: int, free_windows: bool, drafted: bool = False
    ) -> "CacheLayout":
        """Lay out the layers. If a drafter uses the first group, that keeps all and has a pool to itself."""
        specs = {layer: spec for layer, spec in enumerate(declared) if isinstance(spec, AttentionSpec)}
        if not specs:
            raise CheckpointError("the model has no layer of attention, and tpullm needs at least one")
        kinds: dict[CacheGroup, list[int]] = {}
        for layer, spec in specs.items():
            kind = CacheGroup(spec.window, None if spec.window else spec.chunk)
            frees = free_windows and kind.reach and kind.reach < max_model_len
            kinds.setdefault(kind if frees else CacheGroup(), []).append(layer)
        members = sorted(kinds.items(), key=lambda item: item[0].reach or 0)
        depth = min(map(len, kinds.values()))
        cut = [
            (kind, layers[i : i + depth]) for kind, layers in members for i in range(0, len(layers), depth)
        ]
        has_one_page_shape = len({(spec.num_kv_heads, spec.head_dim) for spec in specs.values()}) == 1
        shares_one_pool = has_one_page_shape and len(cut) <= _MOST_GROUPS and not drafted
        pools = [cut] if shares_one_pool else [[member] for member in members]
        if drafted and CacheGroup() not in kinds:
            pools.insert(0, [(CacheGroup(), [])])

        groups: list[CacheGroup] = []
        places: dict[int, tuple[int | None, int]] = {}
        caches: list[tuple[int, AttentionSpec]] = []
        for pool, sharing in enumerate(pools):
            for kind, layers in sharing:
                places |= {layer: (len(groups), len(caches) + i) for i, layer in enumerate(layers)}
                groups.append(replace(kind, pool=pool))
            caches += [(pool, specs[layer]) for layer in sharing[0][1]]
        states: list[DeltaSpec] = []
        for layer, cache in enumerate(declared):
            if isinstance(cache, SharedKV):
                places[layer] = places[max(i for i in specs if i < layer and specs[i] == cache.spec)]
            elif isinstance(cache, DeltaSpec):
                places[layer] = None, len(caches) + len(states)
                states.append(cache)
        by_layer = tuple(places[layer] for layer in range(len(declared)))
        return cls(tuple(groups), by_layer, tuple(caches), tuple(states))

    @property
    def slot_bytes(self) -> int:
        return sum(kind.size * kind.dtype.itemsize for spec in self.states for kind in spec.state_types(1))

    def page_bytes(self, of_cache: Callable[[AttentionSpec], int]) -> list[int]:
        """Return the bytes of one block in each pool."""
        sizes = [0] * (self.groups[-1].pool + 1)
        for pool, spec in self.caches:
            sizes[pool] += of_cache(spec)
        return sizes


def pool_sizes_in(room: int, page_bytes: Sequence[int], limits: Limits) -> list[int]:
    """Divide `room` bytes into blocks for each pool.

    Short samples need as many blocks in a window's pool as in the first, and long ones far fewer. So a later
    pool gets no more blocks than the first, and no more than an equal part of the bytes.
    """
    even, part = room // sum(page_bytes), room // len(page_bytes)
    for_one = limits.peak_blocks_by_pool(limits.max_model_len)
    later = [
        min(even, max(part // size, one), limits.max_num_seqs * one)
        for size, one in zip(page_bytes[1:], for_one[1:], strict=True)
    ]
    left = room - sum(count * size for count, size in zip(later, page_bytes[1:], strict=True))
    return [left // page_bytes[0], *later]


def with_states_in(room: int, slot_bytes: int, limits: Limits, least_seqs: int, extra_room: int) -> Limits:
    """Give recurrent states half of `room` and all of `extra_room`. Each running sample needs two slots."""
    if not slot_bytes:
        return limits
    num_slots = (room // 2 + extra_room) // slot_bytes
    seqs = min(max(least_seqs, num_slots // 2 - 1), limits.max_num_seqs)
    num_states = min(max(2 * seqs + 2, num_slots), limits.num_states)
    return replace(limits, max_num_seqs=seqs, num_states=num_states, ranks_snapshots=True)
