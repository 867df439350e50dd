"""An executor's answer, checked once and turned into built-in values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeGuard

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
    """Lists have one entry a draw. A draw in `errors` has no token."""

    token_ids: list[int]
    errors: dict[int, str]
    corrupt: list[int]
    """The draws whose row's KV cannot be trusted."""
    scored_ids: list[list[int]]
    logprobs: list[list[float]]
    ranks: list[int]
    captured: dict[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    entropies: Float32[np.ndarray, "draws"] | None = None
    permitted: UInt32[np.ndarray, "draws words"] | None = None

    @classmethod
    def of(
        cls,
        sampler_output: object,
        plan: StepPlan,
        batch: Batch,
        sampling: SamplingMetadata,
        vocabulary: ModelVocabulary,
    ) -> "CheckedOutput":
        """Raises ExecutorError for a result that does not fit the step. A bad value fails its draw alone."""
        if not isinstance(sampler_output, SamplerOutput):
            raise ExecutorError(f"sample() returned {type(sampler_output).__name__}, not SamplerOutput")
        given = sampling.given[origins(batch)] if batch.loop else sampling.given
        _check_layout(sampler_output, plan, batch, sampling, len(given), vocabulary.size)
        tokens, scores = sampler_output.token_ids, sampler_output.scores
        chosen = given == NO_TOKEN
        invalid = chosen & ((tokens < 0) | (tokens >= vocabulary.num_tokens))
        errors = {
            draw: "the executor returned no token (-1): masks, bias and processors may permit none"
            if tokens[draw] == NO_TOKEN
            else f"the executor returned token {tokens[draw]}, outside 0 to {vocabulary.num_tokens - 1}"
            for draw in np.flatnonzero(invalid).tolist()
        }
        if scores:
            sound = (
                (scores.token_ids >= 0) & (scores.token_ids < vocabulary.size) & ~np.isnan(scores.logprobs)
            )
            sound[:, 0] &= scores.token_ids[:, 0] == np.where(chosen, tokens, given)
            for draw in np.flatnonzero(~sound.all(axis=1)).tolist():
                errors.setdefault(draw, "the executor returned logprobs for the wrong tokens, or NaN")
        corrupt = np.flatnonzero(~sampler_output.finite).tolist()
        errors.update(dict.fromkeys(corrupt, "the model's logits held NaN or an infinity"))
        errors.update(sampler_output.errors)
        columns = (scores.token_ids, scores.logprobs, scores.ranks) if scores else ((), (), ())
        ids, logprobs, ranks = (np.asarray(column).tolist() for column in columns)
        notes = (_captured(sampler_output, batch), sampler_output.entropies, sampler_output.permitted)
        return cls(tokens.tolist(), errors, corrupt, ids, logprobs, ranks, *notes)


def check_features(features: object, job: EncoderInput, hidden_size: int) -> Features:
    if not _is_float32(features, job.num_tokens) or not len(features) or features.shape[2] != hidden_size:
        wanted = f"float32[levels, {job.num_tokens}, {hidden_size}]"
        raise ExecutorError(f"encode() must return a NumPy array of {wanted}, got {_kind(features)}")
    return features


def _captured(sampler_output: SamplerOutput, batch: Batch) -> dict[str, Shaped[np.ndarray, "tokens ..."]]:
    for site in batch.interventions.captures:
        values = sampler_output.captured.get(site)
        if not isinstance(values, np.ndarray) or values.shape[:1] != batch.token_ids.shape:
            raise ExecutorError(f"captured[{site!r}] must have a row for each token, got {_kind(values)}")
    return dict(sampler_output.captured)


def _is_float32(array: object, num_tokens: int) -> TypeGuard[Float32[np.ndarray, "_ tokens _"]]:
    return (
        isinstance(array, np.ndarray)
        and array.dtype == np.float32
        and array.ndim == 3
        and array.shape[1] == num_tokens
    )


def _kind(array: object) -> str:
    return f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__


def _check_layout(
    sampler_output: SamplerOutput,
    plan: StepPlan,
    batch: Batch,
    sampling: SamplingMetadata,
    count: int,
    vocab_size: int,
) -> None:
    scores, num_logprobs = sampler_output.scores, sampling.num_logprobs
    arrays: list[tuple[str, object, type, tuple[int, ...]]] = [
        ("logits_indices", sampler_output.logits_indices, np.int32, batch.logits_indices.shape),
        ("token_ids", sampler_output.token_ids, np.int32, (count,)),
        ("finite", sampler_output.finite, np.bool_, (count,)),
    ]
    if sampling.wants_entropies:
        arrays.append(("entropies", sampler_output.entropies, np.float32, (count,)))
    if sampling.wants_permitted:
        arrays.append(("permitted", sampler_output.permitted, np.uint32, (count, -(-vocab_size // 32))))
    if num_logprobs is not None and isinstance(scores, Scores):
        arrays += [
            ("scores.token_ids", scores.token_ids, np.int32, (count, 1 + num_logprobs)),
            ("scores.logprobs", scores.logprobs, np.float32, (count, 1 + num_logprobs)),
            ("scores.ranks", scores.ranks, np.int32, (count,)),
        ]
    elif num_logprobs is not None or scores is not None:
        raise ExecutorError(
            f"sample() returned scores of {type(scores).__name__} for num_logprobs={num_logprobs}"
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
    for draw in np.flatnonzero(sampler_output.logits_indices != batch.logits_indices)[:1]:
        first = int(origins(batch).searchsorted(draw))
        raise ExecutorError(f"the results are out of order, first at {_owner(plan, first)}")
    if not isinstance(sampler_output.errors, Mapping) or not all(
        type(draw) is int and 0 <= draw < count and isinstance(text, str)
        for draw, text in sampler_output.errors.items()
    ):
        raise ExecutorError(f"errors must map draws below {count} to messages, got {sampler_output.errors!r}")


def _owner(plan: StepPlan, draw: int) -> str:
    index = plan.row_of(draw)
    return f"row {index} (request {plan.rows[index].request_id!r})"
