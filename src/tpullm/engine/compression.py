"""The part of a step that compresses KV: it asks for queries, asks each method, and moves the entries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from tpullm.batch.compression import Kept, KVEntries, KVHistory, Slots
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import Event, Row
from tpullm.batch.results import CheckedOutput
from tpullm.engine.model import LoadedModel
from tpullm.errors import RequestError
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec, Sample
from tpullm.sched.scheduler import Scheduler


def check_compression(model: LoadedModel, spec: RequestSpec) -> None:
    """Refuse a request whose `kv_compression` could not work."""
    limits = model.limits
    obstacles = {
        "sliding windows or chunked attention": limits.groups[1:] or limits.groups[0].lookback,
        "a policy that has drop_blocks": limits.drops_blocks,
        "deterministic=True": model.fixed_programs,
        "a draft model or a draft head": model.draft or model.head,
        "an image whose tokens all see each other": any(span.bidirectional for span in spec.spans),
        "a request that stops before the last layer": spec.interventions.depth,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise RequestError(f"kv_compression cannot be used with {obstacle}")
    if reason := getattr(model.executor, "kv_obstacle", "its executor cannot read KV"):
        raise RequestError(f"kv_compression cannot be used with this engine: {reason}")


class CompressedRow(NamedTuple):
    sample: Sample
    row: Row
    history: KVHistory
    point: int
    """Where it is next compressed."""
    tokens: slice
    """The row's place in the batch."""
    last_result: int


class Compressor:
    """One replica's. A step asks for its `rows`, and calls the rest only if it has any."""

    def __init__(self, scheduler: Scheduler, model: LoadedModel) -> None:
        self._scheduler, self._entries = scheduler, cast(KVEntries, model.executor)

    def rows(self, decision: Decision) -> list[CompressedRow]:
        """Find the rows of the samples that have a method."""
        histories = self._scheduler.caches.compressed.histories
        if not histories:
            return []
        rows, num_tokens, num_results = [], 0, 0
        for row, sample in zip(decision.plan.rows, decision.samples, strict=True):
            tokens = slice(num_tokens, num_tokens + row.num_tokens)
            num_tokens, num_results = tokens.stop, num_results + row.num_logits + row.num_steps - 1
            if sample in histories:
                method, points = sample.rules.params.kv_compression, sample.request.spec.compression_points
                assert method and points
                history = histories[sample] = histories[sample] or KVHistory(method, self._entries.kv_layers)
                point = points.after(row.start)
                rows.append(CompressedRow(sample, row, history, point, tokens, num_results - 1))
        return rows

    def with_queries(self, batch: Batch, rows: Sequence[CompressedRow]) -> Batch:
        """Make the batch capture the queries that attention's scores are worked out from."""
        for _, row, history, point, _, _ in rows:
            if history.needs_queries(row.end, point):
                return replace(batch, interventions=batch.interventions.with_captures(history.sites))
        return batch

    def choose(self, rows: Sequence[CompressedRow], results: CheckedOutput) -> Mapping[Sample, Kept]:
        """Ask the methods that are due. One that fails puts an error among its sample's results."""
        chosen = {}
        for sample, row, history, point, tokens, last_result in rows:
            if sample.finish:  # a callback aborted it in mid-step
                continue
            if history.needs_queries(row.end, point):
                history.observe(results.captured, tokens, row.start)
            if row.end == point and last_result not in results.errors:
                try:
                    chosen[sample] = history.choose(self._entries, self._live_slots(row), point)
                except ValueError as error:
                    results.errors[last_result] = str(error)
        return chosen

    def compress(self, chosen: Mapping[Sample, Kept]) -> Iterator[Event]:
        """Carry out the choices of the samples that go on, once their step has been committed."""
        cache = self._scheduler.caches.compressed
        for sample, kept in chosen.items():
            if history := cache.histories.get(sample):
                history.apply(self._entries, kept, self._live_slots(sample.row(kept.end)))
                freed = cache.drop_all_but(sample, history.method.budget)
                yield Event("dropped", sample.request.id, "compressed", sample.index, freed)

    def _live_slots(self, row: Row) -> Slots:
        block_size = self._scheduler.limits.block_size
        indices, offsets = np.divmod(np.arange(row.kept_from or 0, row.end), block_size)
        return row.tables[0].array[indices] * block_size + offsets
