"""Adds to a step's batch what its requests bring besides tokens: pictures, adapters, steering and hooks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Int32

from tpullm.batch.executor import Executor
from tpullm.batch.inputs import NO_ADAPTER, ActivationEdit, Batch, Insert, Steer
from tpullm.batch.media import Features
from tpullm.batch.plan import Row
from tpullm.batch.results import check_features
from tpullm.batch.sampling import SamplingMetadata
from tpullm.batch.sites import RESID_POST, layer_and_kind
from tpullm.engine.looping import loop_for
from tpullm.sched.planner import Decision
from tpullm.sched.request import RequestSpec


def batch_for(decision: Decision, sampling: SamplingMetadata, block_size: int) -> Batch:
    rows, samples = decision.plan.rows, decision.samples
    batch = Batch.of(rows, block_size)
    if decision.loops:
        batch = replace(batch, loop=loop_for(rows, samples, sampling, block_size))
    if all(sample.request.spec.tokens_only for sample in samples):
        return batch
    specs = [sample.request.spec for sample in samples]
    places = list(zip(rows, specs, batch.groups[0].query_starts.tolist(), strict=False))
    adapters = list(dict.fromkeys(spec.adapter for spec in specs if spec.adapter))
    indices = [adapters.index(spec.adapter) if spec.adapter else NO_ADAPTER for spec in specs]
    owed = {
        site
        for row, s in zip(rows, samples, strict=True)
        if s.captures.end < row.end
        for site in s.captures.sites
    }
    depths = tuple(spec.hooks.depth for spec in specs)
    if (ahead := _ahead(places, len(batch.token_ids))).any():
        batch = replace(batch, groups=tuple(replace(ragged, ahead=ahead) for ragged in batch.groups))
    return replace(
        batch,
        rope_positions=(
            np.concatenate([spec.rope_positions(row.start, row.end) for row, spec, _ in places], axis=1)
            if any(spec.positions is not None for spec in specs)
            else None
        ),
        inserts=tuple(
            Insert(
                range(at + max(span.start, row.start) - row.start, at + min(span.end, row.end) - row.start),
                span.input.key,
                max(0, row.start - span.start),
            )
            for row, spec, at in places
            for span in spec.spans_in(row.start, row.end)
        ),
        steering=tuple(
            Steer(range(at, at + row.num_tokens), layer, vector)
            for row, spec, at in places
            for layer, vector in spec.steering.items()
        ),
        taps=tuple(sorted(layer for layer, kind in map(layer_and_kind, owed) if kind == RESID_POST)),
        captures=tuple(sorted(site for site in owed if not site.endswith(RESID_POST))),
        edits=tuple(
            ActivationEdit(range(at, at + row.num_tokens), site, function)
            for row, spec, at in places
            for site, function in spec.hooks.edits.items()
        ),
        depths=depths if any(depths) else (),
        adapters=tuple(adapters),
        adapter_indices=np.array(indices, np.int32).repeat([row.num_tokens for row in rows]),
    )


def _ahead(places: Sequence[tuple[Row, RequestSpec, int]], num_tokens: int) -> Int32[np.ndarray, "tokens"]:
    ahead = np.zeros(num_tokens, np.int32)
    for row, spec, at in places:
        for span in spec.spans_in(row.start, row.end):
            if span.bidirectional:
                count, stop = span.end - max(span.start, row.start), at + span.end - row.start
                ahead[stop - count : stop] = np.arange(count)[::-1]
    return ahead


def with_features(
    batch: Batch, decision: Decision, cached: Mapping[bytes, Features], executor: Executor, hidden_size: int
) -> Batch:
    """Runs the plan's encoder work."""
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
