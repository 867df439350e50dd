"""An executor's answer, checked once and turned into built-in values."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float32, Shaped, UInt32

from tpullm.batch.inputs import Batch
from tpullm.batch.loop import origins
from tpullm.batch.media import EncoderInput, Features
from tpullm.batch.plan import StepPlan
from tpullm.batch.sampling import NO_TOKEN, SamplerOutput, SamplingMetadata, Scores
from tpullm.config import ModelVocabulary
from tpullm.errors import ExecutorError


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
        _check_layout(output, plan, batch, sampling, len(known), vocabulary.size)
        _check_captures(output, batch)
        tokens, scores, chosen = output.token_ids, output.scores, known == NO_TOKEN
        invalid = chosen & ((tokens < 0) | (tokens >= vocabulary.num_tokens))
        errors = {
            index: "the executor returned no token (-1): masks, bias and processors may permit none"
            if tokens[index] == NO_TOKEN
            else f"the executor returned token {tokens[index]}, outside 0 to {vocabulary.num_tokens - 1}"
            for index in np.flatnonzero(invalid).tolist()
        }
        if scores:
            sound = (
                (scores.token_ids >= 0) & (scores.token_ids < vocabulary.size) & ~np.isnan(scores.logprobs)
            )
            sound[:, 0] &= scores.token_ids[:, 0] == np.where(chosen, tokens, known)
            for index in np.flatnonzero(~sound.all(axis=1)).tolist():
                errors.setdefault(index, "the executor returned logprobs for the wrong tokens, or NaN")
        corrupt = np.flatnonzero(~output.finite).tolist()
        errors.update(dict.fromkeys(corrupt, "the model's logits held NaN or an infinity"))
        errors.update(output.errors)
        ids, logprobs, ranks = [array.tolist() for array in scores] if scores else ([], [], [])
        extras = output.captured, output.entropies, output.permitted
        return cls(tokens.tolist(), errors, corrupt, ids, logprobs, ranks, *extras)


def check_features(features: object, job: EncoderInput, hidden_size: int) -> Features:
    shape = (job.num_tokens, hidden_size)
    if (
        isinstance(features, np.ndarray)
        and features.dtype == np.float32
        and features.shape[1:] == shape
        and features.size
    ):
        return features
    wanted = f"float32[levels, {job.num_tokens}, {hidden_size}]"
    raise ExecutorError(f"encode() must return a NumPy array of {wanted}, got {_kind(features)}")


def _check_captures(output: SamplerOutput, batch: Batch) -> None:
    for site in batch.interventions.captures:
        values = output.captured.get(site)
        if not isinstance(values, np.ndarray) or values.shape[:1] != batch.token_ids.shape:
            raise ExecutorError(f"captured[{site!r}] must have a row for each token, got {_kind(values)}")


def _kind(array: object) -> str:
    return f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__


def _check_layout(
    output: SamplerOutput,
    plan: StepPlan,
    batch: Batch,
    sampling: SamplingMetadata,
    count: int,
    vocab_size: int,
) -> None:
    scores, num_logprobs = output.scores, sampling.num_logprobs
    arrays: list[tuple[str, object, type, tuple[int, ...]]] = [
        ("logits_indices", output.logits_indices, np.int32, batch.logits_indices.shape),
        ("token_ids", output.token_ids, np.int32, (count,)),
        ("finite", output.finite, np.bool_, (count,)),
    ]
    if sampling.wants_entropies:
        arrays.append(("entropies", output.entropies, np.float32, (count,)))
    if sampling.wants_permitted:
        arrays.append(("permitted", output.permitted, np.uint32, (count, -(-vocab_size // 32))))
    if num_logprobs is not None and isinstance(scores, Scores):
        arrays += [
            ("scores.token_ids", scores.token_ids, np.int32, (count, 1 + num_logprobs)),
            ("scores.logprobs", scores.logprobs, np.float32, (count, 1 + num_logprobs)),
            ("scores.ranks", scores.ranks, np.int32, (count,)),
        ]
    elif num_logprobs is not None or scores is not None:
        raise ExecutorError(
            f"collect() returned scores of {type(scores).__name__} for num_logprobs={num_logprobs}"
        )

    for name, array, dtype, shape in arrays:
        if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != len(shape):
            raise ExecutorError(
                f"{name} must be a NumPy array of {np.dtype(dtype)}{list(shape)}, got {_kind(array)}"
            )
        if array.shape != shape:
            place = (
                f"none for {_owner(plan, len(array))}"
                if len(array) < shape[0]
                else f"ending with {_owner(plan, count - 1)}"
            )
            raise ExecutorError(f"{name} has shape {array.shape} for a step of shape {shape}, {place}")
    for logits_row in np.flatnonzero(output.logits_indices != batch.logits_indices)[:1]:
        first = int(origins(batch).searchsorted(logits_row))
        raise ExecutorError(f"the results are out of order, first at {_owner(plan, first)}")
    if not isinstance(output.errors, Mapping) or not all(
        type(index) is int and 0 <= index < count and isinstance(text, str)
        for index, text in output.errors.items()
    ):
        raise ExecutorError(f"errors must map results below {count} to messages, got {output.errors!r}")


def _owner(plan: StepPlan, result: int) -> str:
    index = plan.row_of(result)
    return f"row {index} (request {plan.rows[index].request_id!r})"
