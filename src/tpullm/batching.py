"""Adds to a step's batch what its requests bring besides tokens: pictures, adapters, steering and taps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tpullm.executor import NO_ADAPTER, Batch, Executor, Insert, Steer
from tpullm.media import Features
from tpullm.results import check_features
from tpullm.sched.planner import Decision


def batch_for(decision: Decision, block_size: int) -> Batch:
    rows, samples = decision.plan.rows, decision.samples
    batch = Batch.of(rows, block_size)
    if all(sample.request.order.tokens_only for sample in samples):
        return batch
    orders = [sample.request.order for sample in samples]
    places = list(zip(rows, orders, batch.groups[0].query_starts.tolist(), strict=False))
    adapters = list(dict.fromkeys(order.adapter for order in orders if order.adapter))
    indices = [adapters.index(order.adapter) if order.adapter else NO_ADAPTER for order in orders]
    return replace(
        batch,
        rope_positions=(
            np.concatenate([order.rope_positions(row.start, row.end) for row, order, _ in places], axis=1)
            if any(order.positions is not None for order in orders)
            else None
        ),
        inserts=tuple(
            Insert(
                range(at + max(span.start, row.start) - row.start, at + min(span.end, row.end) - row.start),
                span.input.key,
                max(0, row.start - span.start),
            )
            for row, order, at in places
            for span in order.spans_in(row.start, row.end)
        ),
        steering=tuple(
            Steer(range(at, at + row.num_tokens), layer, vector)
            for row, order, at in places
            for layer, vector in order.steering.items()
        ),
        taps=tuple(
            sorted(
                {
                    layer
                    for row, sample in zip(rows, samples, strict=True)
                    if sample.first_untapped < row.end
                    for layer in sample.rules.params.hidden_states or ()
                }
            )
        ),
        adapters=tuple(adapters),
        adapter_indices=np.array(indices, np.int32).repeat([row.num_tokens for row in rows]),
    )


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
