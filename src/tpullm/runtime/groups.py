"""Sorts a model's layers into cache groups that draw on one pool of blocks.

Every group has at most as many layers as there are caches, and its n-th layer uses the n-th cache. So a
block is the same memory whichever group holds it, and what a window frees can serve any other group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tpullm.config import CacheGroup
from tpullm.kernels.contract import AttentionSpec


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[tuple[int, int], ...]
    """Each layer's group and cache."""
    caches: tuple[AttentionSpec, ...]
    """For each cache, a layer that has its shape."""

    @classmethod
    def of(cls, specs: Sequence[AttentionSpec], max_model_len: int, free_windows: bool) -> "CacheLayout":
        interchangeable = len({(spec.num_kv_heads, spec.head_dim) for spec in specs}) == 1
        kinds: dict[CacheGroup, list[int]] = {}
        for layer, spec in enumerate(specs):
            kind = CacheGroup(spec.window, None if spec.window else spec.chunk)
            frees = free_windows and interchangeable and kind.reach and kind.reach < max_model_len
            kinds.setdefault(kind if frees else CacheGroup(), []).append(layer)
        depth = min(map(len, kinds.values()))
        members = [
            (kind, kinds[kind][at : at + depth])
            for kind in sorted(kinds, key=lambda kind: kind.reach or 0)
            for at in range(0, len(kinds[kind]), depth)
        ]
        places = {
            layer: (g, cache) for g, (_, layers) in enumerate(members) for cache, layer in enumerate(layers)
        }
        return cls(
            tuple(kind for kind, _ in members),
            tuple(places[layer] for layer in range(len(specs))),
            tuple(specs[layer] for layer in members[0][1]),
        )
