"""A step's results: how an executor puts them in order, and how the engine checks them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeGuard

import numpy as np
from jaxtyping import Bool, Float32, Int, Int32, Shaped, UInt32

from tpullm.batch.inputs import Batch
from tpullm.batch.media import EncoderInput, Features
from tpullm.batch.plan import StepPlan
from tpullm.batch.sampling import NO_TOKEN, SamplerOutput, SamplingMetadata, Scores
from tpullm.config import ModelVocabulary
from tpullm.errors import ExecutorError


def origins(batch: Batch) -> Int[np.ndarray, "results"]:
    """Return, for each of a step's results, the logits row that it comes from or follows in the loop."""
    counts = np.ones(len(batch.logits_indices), int)
    if batch.loop:
        counts[batch.loop.logits_rows] = batch.loop.num_steps
    return np.arange(len(counts)).repeat(counts)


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
        shape = (len(source), *looped.shape[2:])
        results = np.zeros(shape, looped.dtype) if by_row is None else by_row[source]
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


@dataclass(frozen=True)
class CheckedOutput:
    """A `SamplerOutput` that fits its step. Lists go by result, and one in `errors` has no token."""

    token_ids: list[int]
    errors: dict[int, str]
    corrupt: list[int]
    """The results whose rows' KV cannot be trusted."""
    scored_ids: list[list[int]]
    logprobs: list[list[float]]
    ranks: list[int]
    captured: Mapping[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    entropies: Float32[np.ndarray, "results"] | None = None
    permitted: UInt32[np.ndarray, "results words"] | None = None

    @classmethod
    def of(
        cls,
        output: object,
        plan: StepPlan,
        batch: Batch,
        sampling: SamplingMetadata,
        vocabulary: ModelVocabulary,
    ) -> "CheckedOutput":
        """Raise ExecutorError for an output that does not fit the step. A bad value fails its row alone."""
        if not isinstance(output, SamplerOutput):
            raise ExecutorError(f"collect() returned {type(output).__name__}, not SamplerOutput")
        known = sampling.known_tokens[origins(batch)] if batch.loop else sampling.known_tokens
        for expected in _expected_arrays(output, batch, sampling, len(known), vocabulary.size):
            _check_array(*expected, plan)
        _check_contents(output, plan, batch)
        tokens, scores, num_tokens = output.token_ids.tolist(), output.scores, vocabulary.num_tokens
        errors = {
            index: "the executor returned no token (-1): masks, bias and processors may permit none"
            if token == NO_TOKEN
            else f"the executor returned token {token}, outside 0 to {num_tokens - 1}"
            for index, token in enumerate(tokens)
            if not 0 <= token < num_tokens and known[index] == NO_TOKEN
        }
        if scores:
            in_range = (scores.token_ids >= 0) & (scores.token_ids < vocabulary.size)
            sound = in_range & ~np.isnan(scores.logprobs)
            sound[:, 0] &= scores.token_ids[:, 0] == np.where(known == NO_TOKEN, output.token_ids, known)
            for index in np.flatnonzero(~sound.all(axis=1)).tolist():
                errors.setdefault(index, "the executor returned logprobs for the wrong tokens, or NaN")
        corrupt = [index for index, is_finite in enumerate(output.finite.tolist()) if not is_finite]
        errors.update(dict.fromkeys(corrupt, "the model's logits held NaN or an infinity"))
        errors.update(output.errors)
        ids, logprobs, ranks = [array.tolist() for array in scores] if scores else ([], [], [])
        extras = output.captured, output.entropies, output.permitted
        return cls(tokens, errors, corrupt, ids, logprobs, ranks, *extras)


def check_features(features: object, job: EncoderInput, hidden_size: int) -> Features:
    shape = (job.num_tokens, hidden_size)
    if _is_array(features, np.float32, 3) and features.shape[1:] == shape and features.size:
        return features
    wanted = f"float32[levels, {job.num_tokens}, {hidden_size}]"
    raise ExecutorError(f"encode() must return a NumPy array of {wanted}, got {_kind(features)}")


def _expected_arrays(
    output: SamplerOutput, batch: Batch, sampling: SamplingMetadata, count: int, vocab_size: int
) -> Iterator[tuple[str, object, type, tuple[int, ...]]]:
    """Yield the name and value of each array in an output of `count` results, with its due type and shape."""
    scores, num_logprobs = output.scores, sampling.num_logprobs
    if not (scores is None if num_logprobs is None else isinstance(scores, Scores)):
        kind = type(scores).__name__
        raise ExecutorError(f"collect() returned scores of {kind} for num_logprobs={num_logprobs}")
    yield "logits_indices", output.logits_indices, np.int32, batch.logits_indices.shape
    yield "token_ids", output.token_ids, np.int32, (count,)
    yield "finite", output.finite, np.bool_, (count,)
    if sampling.wants_entropies:
        yield "entropies", output.entropies, np.float32, (count,)
    if sampling.wants_permitted:
        yield "permitted", output.permitted, np.uint32, (count, -(-vocab_size // 32))
    if scores and num_logprobs is not None:
        yield "scores.token_ids", scores.token_ids, np.int32, (count, 1 + num_logprobs)
        yield "scores.logprobs", scores.logprobs, np.float32, (count, 1 + num_logprobs)
        yield "scores.ranks", scores.ranks, np.int32, (count,)


def _check_array(name: str, array: object, dtype: type, shape: tuple[int, ...], plan: StepPlan) -> None:
    if not _is_array(array, dtype, len(shape)):
        wanted = f"{np.dtype(dtype)}{list(shape)}"
        raise ExecutorError(f"{name} must be a NumPy array of {wanted}, got {_kind(array)}")
    if array.shape != shape:
        fault = f"{name} has shape {array.shape} for a step of shape {shape}"
        if len(array) < shape[0]:
            raise ExecutorError(f"{fault}, none for {_owner(plan, plan.row_of(len(array)))}")
        raise ExecutorError(f"{fault}, ending with {_owner(plan, len(plan.rows) - 1)}")


def _check_contents(output: SamplerOutput, plan: StepPlan, batch: Batch) -> None:
    if output.logits_indices.tolist() != batch.logits_indices.tolist():
        misplaced = np.flatnonzero(output.logits_indices != batch.logits_indices)
        first = int(origins(batch).searchsorted(misplaced[0]))
        raise ExecutorError(f"the results are out of order, first at {_owner(plan, plan.row_of(first))}")
    count = len(output.token_ids)
    if not isinstance(output.errors, Mapping) or not all(
        type(index) is int and 0 <= index < count and isinstance(text, str)
        for index, text in output.errors.items()
    ):
        raise ExecutorError(f"errors must map results below {count} to messages, got {output.errors!r}")
    for site in batch.interventions.captures:
        values = output.captured.get(site)
        if not isinstance(values, np.ndarray) or values.shape[:1] != batch.token_ids.shape:
            raise ExecutorError(f"captured[{site!r}] must have a row for each token, got {_kind(values)}")


def _is_array(value: object, dtype: type, ndim: int) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype == dtype and value.ndim == ndim


def _kind(array: object) -> str:
    return f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__


def _owner(plan: StepPlan, index: int) -> str:
    return f"row {index} (request {plan.rows[index].request_id!r})"
