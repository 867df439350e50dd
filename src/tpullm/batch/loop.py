"""What every executor needs to run a batch's `Loop`: its later passes, and its results put in order."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Int, Int32

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import LogitAdjustments, Loop, Masks, SamplerOutput, SamplingMetadata, Scores

ByDraw = TypeVar("ByDraw", Masks, LogitAdjustments)


def origins(batch: Batch) -> Int[np.ndarray, "results"]:
    """For each entry of a step's results, the draw of `batch` that it is or follows."""
    counts = np.ones(len(batch.logits_indices), int)
    if batch.loop:
        counts[batch.loop.draws] = batch.loop.num_steps
    return np.arange(len(counts)).repeat(counts)


def selection_at(sampling: SamplingMetadata, draws: Int[np.ndarray, "looped"]) -> SamplingMetadata:
    """For these draws alone, which need nothing of the host."""
    places = np.full(len(sampling.given), -1, np.int32)
    places[draws] = np.arange(len(draws))

    def moved(part: ByDraw | None) -> ByDraw | None:
        if part is None or not (kept := places[part.draws] >= 0).any():
            return None
        return type(part)(places[part.draws[kept]], *(getattr(part, n)[kept] for n in part.__slots__[1:]))

    s = sampling
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters, s.given)
    return replace(
        SamplingMetadata(*(column[draws] for column in columns)),  # type: ignore[arg-type]
        num_logprobs=s.num_logprobs,
        masks=moved(s.masks),
        bias=moved(s.bias),
        penalties=moved(s.penalties),
    )


def later_pass(batch: Batch, loop: Loop, step: int, part: slice = slice(None)) -> Batch:
    """The pass that gives the rows in `part` their token number `step`, from 0. Its token ids are blank."""
    rows = loop.rows[part][loop.num_steps[part] > step]
    layout, count = batch.groups[0], len(rows)
    positions, ones = layout.seq_lens[rows] + np.int32(step - 1), np.ones(count, np.int32)
    offsets, indices = loop.rope_offsets, batch.adapter_indices
    return Batch(
        np.zeros(count, np.int32),
        tuple(Ragged.of(positions, ones, own.block_tables[rows], loop.block_size) for own in batch.groups),
        np.arange(count, dtype=np.int32),
        rope_positions=None if offsets is None else np.tile(positions + offsets[part][:count], (3, 1)),
        adapters=batch.adapters,
        adapter_indices=None if indices is None else indices[layout.query_starts[rows]],
    )


def with_loop(
    batch: Batch,
    first: SamplerOutput | None,
    token_ids: Int32[np.ndarray, "looped steps"],
    finite: Bool[np.ndarray, "looped steps"],
    scores: Scores | None,
) -> SamplerOutput:
    """A step's results, from the loop's and those of the batch's own draws, if the loop lacks any of them."""
    assert batch.loop
    source = origins(batch)
    starts = source.searchsorted(np.arange(len(batch.logits_indices)))
    steps = np.arange(token_ids.shape[1])
    real = steps < batch.loop.num_steps[:, None]
    places = (starts[batch.loop.draws, None] + steps)[real]

    def merged(own: np.ndarray | None, looped: np.ndarray) -> np.ndarray:
        out = np.zeros((len(source), *looped.shape[2:]), looped.dtype) if own is None else own[source]
        out[places] = looped[real]
        return out

    if scores:
        before = first.scores if first else None
        scores = Scores(*(merged(getattr(before, n, None), getattr(scores, n)) for n in Scores.__slots__))
    if first is None:
        return SamplerOutput(batch.logits_indices, merged(None, token_ids), merged(None, finite), scores)
    return replace(
        first,
        token_ids=merged(first.token_ids, token_ids),
        finite=merged(first.finite, finite),
        scores=scores,
        errors={int(starts[draw]): text for draw, text in first.errors.items()},
        entropies=None if first.entropies is None else first.entropies[source],
        permitted=None if first.permitted is None else first.permitted[source],
    )
