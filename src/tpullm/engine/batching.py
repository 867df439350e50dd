"""Adds to a step's batch what its requests bring besides tokens: pictures, adapters and interventions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from tpullm.batch.executor import Executor
from tpullm.batch.inputs import NO_ADAPTER, Batch, Insert
from tpullm.batch.interventions import ActivationEdit, Interventions
from tpullm.batch.media import Features, Span
from tpullm.batch.plan import Row
from tpullm.batch.results import check_features
from tpullm.engine.sampling import loop_for
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec, Sample


class _PlacedRow(NamedTuple):
    row: Row
    spec: RequestSpec
    offset: int
    """The index of its first token in the batch."""

    @property
    def spans(self) -> Sequence[Span]:
        return self.spec.spans_in(self.row.start, self.row.end)

    def tokens(self, start: int, end: int) -> range:
        """Return the indices in the batch of its tokens between these positions."""
        shift = self.offset - self.row.start
        return range(max(start, self.row.start) + shift, min(end, self.row.end) + shift)


def batch_for(decision: Decision, block_size: int) -> Batch:
    rows, samples = decision.plan.rows, decision.samples
    batch = Batch.of(rows, block_size)
    if decision.plan.has_several_steps:
        batch = replace(batch, loop=loop_for(rows, samples))
    if all(sample.request.spec.tokens_only for sample in samples):
        return batch
    specs = [sample.request.spec for sample in samples]
    placed = list(map(_PlacedRow, rows, specs, batch.groups[0].query_starts.tolist()))
    if (ahead := _ahead(placed, len(batch.token_ids))).any():
        batch = replace(batch, groups=tuple(replace(ragged, ahead=ahead) for ragged in batch.groups))
    if any(spec.positions is not None for spec in specs):
        positions = [spec.rope_positions(row.start, row.end) for row, spec, _ in placed]
        batch = replace(batch, rope_positions=np.concatenate(positions, axis=1))
    adapters = list(dict.fromkeys(spec.adapter for spec in specs if spec.adapter))
    indices = [adapters.index(spec.adapter) if spec.adapter else NO_ADAPTER for spec in specs]
    return replace(
        batch,
        inserts=tuple(
            Insert(row.tokens(span.start, span.end), span.input.key, max(0, row.row.start - span.start))
            for row in placed
            for span in row.spans
        ),
        adapters=tuple(adapters),
        adapter_indices=np.array(indices, np.int32).repeat([row.num_tokens for row in rows]),
        interventions=_interventions(placed, samples),
    )


def _interventions(placed: Sequence[_PlacedRow], samples: Sequence[Sample]) -> Interventions:
    captures, edits = set[str](), []
    for (row, spec, offset), sample in zip(placed, samples, strict=True):
        if sample.captures.end < row.end:
            captures.update(sample.captures.sites)
        tokens = range(offset, offset + row.num_tokens)
        edits += [ActivationEdit(tokens, site, function) for site, function in spec.hooks.edits]
    depths = tuple(row.spec.hooks.depth for row in placed)
    return Interventions(tuple(sorted(captures)), tuple(edits), depths if any(depths) else ())


def _ahead(placed: Sequence[_PlacedRow], num_tokens: int) -> Int32[np.ndarray, "tokens"]:
    """Count the later tokens that each token sees, which are those of its bidirectional span."""
    ahead = np.zeros(num_tokens, np.int32)
    for row in placed:
        for span in row.spans:
            if span.bidirectional:
                tokens = row.tokens(span.start, span.end)
                ahead[tokens] = np.arange(len(tokens))[::-1]
    return ahead


def with_features(
    batch: Batch, decision: Decision, cached: Mapping[bytes, Features], executor: Executor, hidden_size: int
) -> Batch:
    """Run the plan's encoder work, and give the batch the features that it inserts."""
    if not batch.inserts:
        return batch
    fresh = {
        job.key: check_features(
            executor.encode(job.data) if job.is_picture else job.data[None], job, hidden_size
        )
        for job in decision.plan.encodes
    }
    return replace(
        batch, features={key: fresh[key] if key in fresh else cached[key] for _, key, _ in batch.inserts}
    )
