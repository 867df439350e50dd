"""The kinds of cache, and which of them an engine needs. The recurrent state has a module of its own."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from operator import add, le

from tpullm.batch.media import Features, Span
from tpullm.batch.plan import NO_BLOCK, BlockCopy, BlockTable, Row, blocks_in, blocks_lost, first_blocks
from tpullm.config import Limits
from tpullm.sched.blocks import BlockPool
from tpullm.sched.cache_kind import CacheKind, Drafts, Lookahead, SeveralSteps, TentativePlan
from tpullm.sched.compressed import CompressedCache
from tpullm.sched.host_tier import HostTier
from tpullm.sched.recurrent import RecurrentCache
from tpullm.sched.request import Sample


class FullCache(CacheKind):
    """The KV of one cache group, whose table is a sample's `tables[index]`."""

    def __init__(self, index: int, limits: Limits, pool: BlockPool) -> None:
        self._index, self._group = index, limits.groups[index]
        self._block_size, self._pool = limits.block_size, pool

    def lookup(self, tentative: TentativePlan, hashes: Sequence[bytes]) -> int:
        return len(self._cached_table(tentative, hashes))

    def attach(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        table = self._cached_table(tentative, sample.block_hashes[: row.start // self._block_size])
        return row._replace(tables=(*row.tables[: self._index], BlockTable(table)))

    def _cached_table(self, tentative: TentativePlan, hashes: Sequence[bytes]) -> list[int]:
        """Find the blocks that the token after `hashes` would see, up to the first that is not cached."""
        first = self._group.first_block(len(hashes) * self._block_size, self._block_size)
        return [NO_BLOCK] * first + tentative.blocks.cached_run(self._index, hashes[first:])


class WindowCache(FullCache):
    """The KV of a group with a sliding window or a chunk. It frees what no token will see again."""

    follows_every_token = True

    def advance(self, sample: Sample, row: Row) -> None:
        old_first = self._group.first_block(row.start, self._block_size)
        new_first = self._group.first_block(sample.num_computed, self._block_size)
        if old_first < new_first:
            tables = list(sample.tables)
            table = tables[self._index]
            self._pool.release([block for block in table[old_first:new_first] if block != NO_BLOCK])
            tables[self._index] = table.without(range(old_first, new_first))
            sample.tables = tuple(tables)


class EvictingCache(CacheKind):
    """Drops the blocks that a policy names from every group, so that a text may be longer than the pool.

    No attention layer sees a dropped block. Tokens keep their positions, in which windows and chunks are
    measured, and a recurrent state keeps what it has taken in.
    """

    def trim(self, tentative: TentativePlan) -> None:
        for sample in tentative.ranking.running:
            row = self.attach(tentative, sample, sample.row(sample.num_computed))
            if row.tables is not sample.tables:
                tentative.blocks.release(blocks_lost(sample.tables, row.tables))
                tentative.trimmed[sample] = row

    def attach(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        # A waiting sample with no hit has nothing to drop, and the policy is not asked about it.
        if (row.start or sample.tables) and (indices := tentative.ranking.dropped(sample, row)):
            tables = tuple(table.without(indices) for table in row.tables)
            row = row._replace(tables=tables, dropped=tuple(sorted([*row.dropped, *indices])))
        if row.start == tentative.farthest(row):  # a fork can be this far before it has run
            tentative.out_of_kv.append(sample)
        return row

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        return min(end, tentative.farthest(row))


class InheritedCache(CacheKind):
    """Starts a fork exactly where its parent stood, if caching is off or the parent has dropped blocks.

    The fork shares its parent's full blocks and recurrent state, and gets a copy of a partly filled block.
    While it waits it only has a claim on them, so it keeps nobody from running. If one is overwritten
    meanwhile, or the whole pool is too small for the copy, it starts as a preempted sample does.
    """

    follows_every_token = True

    def __init__(self, limits: Limits, caching: bool, pool: BlockPool, slots: BlockPool) -> None:
        self._limits, self._caching, self._pool, self._slots = limits, caching, pool, slots
        self._origins: dict[Sample, Row] = {}
        """For each fork that has yet to finish a step, an empty row of its parent's."""
        self.sources: dict[Sample, list[int]] = {}
        """The blocks that each admitted fork holds until a step has copied them."""

    def attach(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        if (origin := self._origins.get(sample)) is None:
            return row
        is_intact = all(tentative.over(pool).keeps(blocks, sample) for pool, blocks in self._claims(origin))
        can_ever_fit = all(map(le, self._blocks_needed(sample, origin), map(len, self._limits.pools)))
        if not (is_intact and can_ever_fit):
            return row
        tables = first_blocks(origin.tables, origin.start // self._limits.block_size)
        return row._replace(start=origin.start, tables=tables, state=origin.state, dropped=origin.dropped)

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        if sample in self._origins and self._partial_blocks(sample, row):
            return min(end, self._end_of_copying_row(sample, row))
        return end

    def admits(self, tentative: TentativePlan, sample: Sample) -> bool:
        origin = self._origins.get(sample)
        if origin is None or tentative.hits[sample].num_tokens != origin.start:
            return True
        return tentative.blocks.has_room(self._blocks_needed(sample, origin), blocks_in(origin.tables))

    def allocate(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        if sample in self._origins and (sources := self._partial_blocks(sample, row)):
            if sample not in self.sources:  # or else a step that failed left it holding them
                tentative.blocks.hold(sources)
            row = tentative.grow(row, row.end)  # only now, or it might be given the blocks that it copies
            targets = [table[row.start // self._limits.block_size] for table in row.tables]
            tentative.copies += map(BlockCopy, sources, targets)
        return row

    def enqueue(self, sample: Sample, parent: Sample | None) -> None:
        if parent and (origin := self._standing_of(parent)):
            self._origins[sample] = origin
            for pool, blocks in self._claims(origin):
                pool.claim(blocks, sample)

    def reserve(self, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        if not self._origins:
            return
        for sample, row in zip(samples, rows, strict=True):
            if sample in self._origins and sample not in self.sources:
                self.sources[sample] = self._partial_blocks(sample, row)
                self._pool.hold(self.sources[sample])

    def advance(self, sample: Sample, row: Row) -> None:
        if sample in self._origins:
            self.release(sample)

    def release(self, sample: Sample) -> None:
        if origin := self._origins.pop(sample, None):
            for pool, blocks in self._claims(origin):
                pool.unclaim(blocks, sample)
            self._pool.release(self.sources.pop(sample, ()))

    def _standing_of(self, parent: Sample) -> Row | None:
        """Describe what a fork can take from the parent, unless the prefix cache has all there is."""
        if origin := self._origins.get(parent):  # its own blocks may not have been written yet
            is_intact = all(pool.keeps(blocks, parent) for pool, blocks in self._claims(origin))
            return origin if is_intact else None
        if not parent.num_computed or (self._caching and not parent.dropped):
            return None
        row = parent.row(parent.num_computed)
        tables = first_blocks(row.tables, self._limits.blocks_for(row.start))
        return row._replace(tables=tables, state=row.state and row.state._replace(target=NO_BLOCK))

    def _claims(self, origin: Row) -> list[tuple[BlockPool, Sequence[int]]]:
        slots = [origin.state.source] if origin.state else []
        return [(self._pool, blocks_in(origin.tables)), (self._slots, slots)]

    def _end_of_copying_row(self, sample: Sample, row: Row) -> int:
        """A text that may outgrow the pool stops at the edge of the copy, to leave room for its source."""
        limits = self._limits
        edge = limits.blocks_for(row.start) * limits.block_size
        return edge if limits.drops_blocks else sample.num_tokens

    def _blocks_needed(self, sample: Sample, origin: Row) -> list[int]:
        """Count the blocks of each pool that the fork's first row holds, with those that it copies."""
        limits = self._limits
        length = self._end_of_copying_row(sample, origin) - len(origin.dropped) * limits.block_size
        for_sources = limits.peak_blocks_by_pool(origin.start % limits.block_size)
        return list(map(add, limits.peak_blocks_by_pool(length), for_sources))

    def _partial_blocks(self, sample: Sample, row: Row) -> list[int]:
        """List the blocks to copy. A row that starts from the prefix cache starts at a block's edge."""
        is_partial = row.start % self._limits.block_size
        return [table[-1] for table in self._origins[sample].tables] if is_partial else []


class EncoderCache(CacheKind):
    """The features that the encoder has made, filed by content.

    An entry is pinned while a running sample has yet to pass it. Of the rest, the newest are kept. Any one
    input fits the encoder's budget, so a step's first row can always run.
    """

    def __init__(self, limits: Limits, running: Iterable[Sample]) -> None:
        self._limits, self._running = limits, running
        self.features: OrderedDict[bytes, Features] = OrderedDict()
        self._num_tokens = 0

    def furthest_end(self, tentative: TentativePlan, sample: Sample, row: Row, end: int) -> int:
        """Stop before an image that cannot be cut, or whose encoding would pass the budget."""
        if not sample.request.spec.spans:
            return end
        for span in sample.request.spec.spans_in(end - 1, end):
            if span.bidirectional and end < span.end:
                end = max(row.start, span.start)
        budget = self._limits.encoder_budget - sum(job.num_tokens for job in tentative.encodes.values())
        for span in self._missing(tentative, sample, row.start, end):
            budget -= span.input.num_tokens
            if budget < 0:
                return max(row.start, span.start)
        return end

    def allocate(self, tentative: TentativePlan, sample: Sample, row: Row) -> Row:
        if sample.request.spec.spans:
            for span in self._missing(tentative, sample, row.start, row.end):
                tentative.encodes[span.input.key] = span.input
        return row

    def keep(self, used: Mapping[bytes, Features]) -> None:
        self.forget(used)
        self.features.update(used)
        self._num_tokens += sum(features.shape[1] for features in used.values())

    def forget(self, keys: Iterable[bytes]) -> None:
        self._num_tokens -= sum(self.features.pop(key).shape[1] for key in keys if key in self.features)

    def shrink(self, num_tokens: int) -> None:
        """Forget the oldest entries that are not pinned, until they have no more than `num_tokens`."""
        if self._num_tokens <= num_tokens:
            return
        pinned = set[bytes]()
        for sample in self._running:
            spans = sample.request.spec.spans_in(sample.num_computed, sample.num_tokens)
            pinned.update(span.input.key for span in spans)
        for key in [key for key in reversed(self.features) if key not in pinned]:
            num_tokens -= self.features[key].shape[1]
            if num_tokens < 0:
                self.forget([key])

    def _missing(self, tentative: TentativePlan, sample: Sample, start: int, end: int) -> Iterable[Span]:
        missing: dict[bytes, Span] = {}
        for span in sample.request.spec.spans_in(start, end):
            if span.input.key not in self.features and span.input.key not in tentative.encodes:
                missing.setdefault(span.input.key, span)
        return missing.values()


class AdapterCache(CacheKind):
    """The device has room for `max_loras` adapters, so a sample waits while so many others run."""

    def admits(self, tentative: TentativePlan, sample: Sample) -> bool:
        if sample.request.spec.adapter is None:
            return True
        together = [sample, *tentative.ranking.running, *tentative.rows]
        return len({other.request.spec.adapter for other in together} - {None}) <= tentative.limits.max_loras


class Caches:
    """The kinds of cache that an engine needs, in the order in which they are asked. All begin empty."""

    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        caching: bool,
        max_drafts: int,
        max_steps: int,
        running: Iterable[Sample],
    ) -> None:
        self.limits, self.pool, self.caching = limits, pool, caching
        self.groups = [
            (WindowCache if group.lookback else FullCache)(index, limits, pool)
            for index, group in enumerate(limits.groups)
        ]
        self.states = RecurrentCache(limits, caching)
        self.inherited = InheritedCache(limits, caching, pool, self.states.slots)
        self.encoded = EncoderCache(limits, running)
        self.compressed = CompressedCache(limits.block_size, pool)
        self.tier = HostTier(limits, pool, self.states.slots)

        # The tier gives a hit its slot before the state holds it. A fork's inheritance replaces a hit, and a
        # policy drops blocks from either. The encoder's limit is last, since no other may then cut an image.
        self.kinds: list[CacheKind] = [*self.groups]
        if limits.offload_bytes:
            self.kinds.append(self.tier)
        if limits.num_states:
            self.kinds.append(self.states)
        if limits.drops_blocks or not caching:
            self.kinds.append(self.inherited)
        if limits.drops_blocks:
            self.kinds.append(EvictingCache())
        if limits.max_loras:
            self.kinds.append(AdapterCache())
        self.kinds += [self.compressed, self.encoded]
        self.per_token = [kind for kind in self.kinds if kind.follows_every_token]

        # At a block's edge a policy may drop blocks, and a state is kept as a snapshot. Drafts enter a state
        # only a step later, with the token that follows them.
        margins = [0] if limits.drops_blocks else []
        if limits.num_states and caching:
            margins.append(1 if max_drafts else 0)
        self.lookahead = Lookahead()
        if max_drafts:
            self.lookahead = Drafts(max_drafts, margins)
        elif max_steps > 1:
            self.lookahead = SeveralSteps(max_steps - 1, margins)

    def held_blocks(self, tentative: TentativePlan, sample: Sample) -> Sequence[int]:
        """List the blocks that a sample holds in the tentative plan, with any that it has yet to copy."""
        tables = tentative.trimmed.get(sample, sample).tables
        return (*blocks_in(tables), *self.inherited.sources.get(sample, ()))

    def distrust(self, sample: Sample) -> None:
        """Forget what a sample has read, which may be what gave it NaN."""
        self.pool.forget(blocks_in(sample.tables))
        self.states.slots.forget(sample.state or ())
        self.tier.forget(sample.block_hashes)
        self.encoded.forget([span.input.key for span in sample.request.spec.spans])

    def reset(self) -> None:
        """Forget all that is kept only for later requests."""
        for pool in (self.pool, self.states.slots):
            pool.forget(list(pool.key_of))
        self.tier.clear()
        self.encoded.shrink(0)
