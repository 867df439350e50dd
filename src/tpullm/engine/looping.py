"""Describes the rows that take several tokens in one step, so that an executor can go on without the host."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int32

from tpullm.batch.loop import selection_at
from tpullm.batch.plan import Row
from tpullm.batch.sampling import NUM_STOP_IDS, LogitAdjustments, Loop, SamplingMetadata
from tpullm.engine.sampling import joined_edits, token_counts
from tpullm.sched.request import Sample


def loop_for(
    rows: Sequence[Row], samples: Sequence[Sample], sampling: SamplingMetadata, block_size: int
) -> Loop:
    steps = np.array([row.num_steps for row in rows], np.int32)
    looped = np.argsort(-steps, kind="stable")[: (steps > 1).sum()].astype(np.int32)
    draws = np.cumsum([row.num_logits for row in rows], dtype=np.int32)[looped] - 1
    own = [samples[index] for index in looped.tolist()]
    stop_ids = np.frombuffer(b"".join([sample.rules.packed_stop_ids for sample in own]), np.int32)
    penalties = np.tile(np.array([1, 0, 0], np.float32), (len(own), 1))
    penalized = [(index, sample) for index, sample in enumerate(own) if sample.rules.penalized]
    for index, sample in penalized:
        penalties[index] = sample.rules.penalties
    return Loop(
        looped,
        draws,
        steps[looped],
        selection_at(sampling, draws),
        stop_ids.reshape(-1, NUM_STOP_IDS),
        penalties,
        _seen(penalized),
        _rope_offsets(own),
        block_size,
    )


def _seen(penalized: Sequence[tuple[int, Sample]]) -> LogitAdjustments | None:
    parts = []
    for index, sample in penalized:
        token_ids, counts = token_counts(sample, sample.output_ids)
        parts.append(np.broadcast_arrays(index, token_ids, 1, counts + 0.5))
    return joined_edits(parts)


def _rope_offsets(samples: Sequence[Sample]) -> Int32[np.ndarray, "looped"] | None:
    offsets = [sample.request.spec.rope_offset for sample in samples]
    return np.array(offsets, np.int32) if any(offsets) else None
