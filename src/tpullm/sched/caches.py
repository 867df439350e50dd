"""Chooses the kinds of cache that an engine needs. This is the only place that knows them all."""

from collections.abc import Iterable

from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, Sketch
from tpullm.sched.encoder_cache import EncoderCache
from tpullm.sched.inheritance import InheritedCache
from tpullm.sched.kv_caches import EvictingCache, FullCache, WindowCache
from tpullm.sched.lookahead import DraftCache, Lookahead, SeveralSteps
from tpullm.sched.recurrent import RecurrentCache
from tpullm.sched.request import Sample


class AdapterCache(CacheKind):
    """The device has room for `max_loras` adapters, so a sample waits while so many others run."""

    def admits(self, sketch: Sketch, sample: Sample) -> bool:
        if sample.request.spec.adapter is None:
            return True
        together = [sample, *sketch.ranking.running, *sketch.rows]
        return len({other.request.spec.adapter for other in together} - {None}) <= sketch.limits.max_loras


class Caches:
    """An empty pool, and the kinds of cache in the order in which they are asked."""

    def __init__(
        self, limits: Limits, caching: bool, max_drafts: int, max_steps: int, running: Iterable[Sample]
    ) -> None:
        self.pool = pool = BlockPool(limits.num_blocks, limits.pools)
        self.groups = [
            (WindowCache if group.reach else FullCache)(index, limits, pool)
            for index, group in enumerate(limits.groups)
        ]
        self.states = RecurrentCache(limits, caching) if limits.num_states else None
        self.inherited = InheritedCache(limits, caching, pool, self.states.slots if self.states else None)
        self.encoded = EncoderCache(limits, running)

        # A fork's inheritance replaces a hit, and a policy drops blocks from either. The encoder's reach is
        # last, since no other may then cut an image.
        self.kinds: list[CacheKind] = [*self.groups]
        if self.states:
            self.kinds.append(self.states)
        if limits.drops_blocks or not caching:
            self.kinds.append(self.inherited)
        if limits.drops_blocks:
            self.kinds.append(EvictingCache())
        if limits.max_loras:
            self.kinds.append(AdapterCache())
        self.kinds.append(self.encoded)
        self.per_token = [kind for kind in self.kinds if kind.follows_every_token]

        # At a block's edge a policy may drop blocks, and a state is kept as a snapshot. Drafts enter a state
        # only a step later, with the token that follows them.
        margins = [0] if limits.drops_blocks else []
        if self.states and caching:
            margins.append(1 if max_drafts else 0)
        self.lookahead = Lookahead()
        if max_drafts:
            self.lookahead = DraftCache(max_drafts, margins)
        elif max_steps > 1:
            self.lookahead = SeveralSteps(max_steps - 1, margins)
