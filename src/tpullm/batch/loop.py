"""What every executor needs to run a batch's `Loop`: its later passes, and its results put in order."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int, Int32

from tpullm.batch.inputs import Batch
from tpullm.batch.sampling import Loop, SamplerOutput, Scores


def origins(batch: Batch) -> Int[np.ndarray, "results"]:
    """Return, for each of a step's results, the logits row that it comes from or follows in the loop."""
    counts = np.ones(len(batch.logits_indices), int)
    if batch.loop:
        counts[batch.loop.logits_rows] = batch.loop.num_steps
    return np.arange(len(counts)).repeat(counts)


def later_pass(batch: Batch, loop: Loop, step: int) -> Batch:
    """Lay out the pass that gives a loop's rows their token number `step`, from 0, with blank token ids."""
    return batch.continued(batch.logits_indices[loop.logits_rows[loop.num_steps > step]], step)


def with_loop(
    batch: Batch,
    others: SamplerOutput | None,
    token_ids: Int32[np.ndarray, "looped steps"],
    finite: Bool[np.ndarray, "looped steps"],
    scores: Scores[np.ndarray] | None,
) -> SamplerOutput:
    """Merge a loop's results into `others`, which has one for each logits row. It is None if all looped."""
    assert batch.loop
    source = origins(batch)
    starts = source.searchsorted(np.arange(len(batch.logits_indices)))
    steps = np.arange(token_ids.shape[1])
    real = steps < batch.loop.num_steps[:, None]
    places = (starts[batch.loop.logits_rows, None] + steps)[real]

    def merged(looped: np.ndarray, by_row: np.ndarray | None = None) -> np.ndarray:
        results = (
            np.zeros((len(source), *looped.shape[2:]), looped.dtype) if by_row is None else by_row[source]
        )
        results[places] = looped[real]
        return results

    if others is None:
        scores = scores and Scores(*map(merged, scores))
        return SamplerOutput(batch.logits_indices, merged(token_ids), merged(finite), scores)
    return replace(
        others,
        token_ids=merged(token_ids, others.token_ids),
        finite=merged(finite, others.finite),
        scores=scores and others.scores and Scores(*map(merged, scores, others.scores)),
        errors={int(starts[row]): message for row, message in others.errors.items()},
        entropies=None if others.entropies is None else others.entropies[source],
        permitted=None if others.permitted is None else others.permitted[source],
    )
