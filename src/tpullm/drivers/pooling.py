"""Embeddings and class scores. Each is a request that samples nothing and reads the final norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float32

from tpullm.base.arguments import request_check as check
from tpullm.base.progress import progress
from tpullm.boundary.sites import FINAL_NORM
from tpullm.core.intake import Intake
from tpullm.core.model import LoadedModel
from tpullm.core.step import Core
from tpullm.drivers.completion import as_completed
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.samples.request import RequestSpec

_READING = SamplingParams(max_tokens=0, capture=FINAL_NORM, detokenize=False)

Rows = Float32[np.ndarray, "tokens hidden"]


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]


@dataclass(frozen=True)
class Classification:
    probs: list[float]
    logits: list[float]


@dataclass(frozen=True)
class PoolingOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: Embedding | Classification | None
    """None if the request failed, and then `error` says why."""
    num_cached_tokens: int
    error: str | None = None


@dataclass(frozen=True)
class Pooler:
    first_read: Callable[[Sequence[int]], int]
    """Of a prompt's positions. Those before it may come from the prefix cache."""
    pool: Callable[[Rows], Embedding | Classification]

    def spec(self, intake: Intake, prompt: object, params: object, lora: object) -> RequestSpec:
        """It has `params` so that `check_requests` can call it."""
        parsed = intake.read(prompt)
        return intake.spec(
            replace(parsed, captured_from=self.first_read(parsed.layout.token_ids)), _READING, lora
        )

    def result(self, output: RequestOutput) -> PoolingOutput:
        completion, pooled = output.outputs[0], None
        if completion.finish_reason != "length" or not output.captured:
            error = completion.error or "the request was aborted"
        elif not np.isfinite(rows := output.captured[FINAL_NORM]).all():
            error = "the model's hidden states hold NaN or an infinity"
        else:
            error, pooled = None, self.pool(rows)
        return PoolingOutput(
            output.request_id, output.prompt_token_ids, pooled, output.num_cached_tokens, error
        )


def embedder(model: LoadedModel, pooling: object, normalize: bool, dimensions: int | None = None) -> Pooler:
    check.choice("pooling", pooling, [None, "last", "mean"])
    if model.pooling.obstacle:
        raise RequestError(f"this model cannot embed: {model.pooling.obstacle}")
    if (mode := pooling or model.pooling.mode) not in ("last", "mean"):
        raise RequestError(f"this model's pooling is {mode!r}, and tpullm has only 'last' and 'mean'")

    def pool(rows: Rows) -> Embedding:
        vector = rows.mean(axis=0, dtype=np.float64)[:dimensions]
        return Embedding((vector / max(np.linalg.norm(vector), 1e-12) if normalize else vector).tolist())

    return Pooler(lambda ids: len(ids) - 1 if mode == "last" else 0, pool)


def classifier(model: LoadedModel) -> Pooler:
    if (head := model.pooling.classifier) is None or model.weights is None:
        raise RequestError("classify needs a model whose config.json names a ...ForSequenceClassification")
    if model.pooling.obstacle:
        raise RequestError(f"this model cannot classify: {model.pooling.obstacle}")
    score = model.weights.score

    def pool(rows: Rows) -> Classification:
        probs = logits = score @ rows[0].astype(np.float64)
        if head.problem_type == "single_label_classification":
            probs = np.exp(logits - np.logaddexp.reduce(logits))
        elif head.problem_type == "multi_label_classification":
            probs = np.exp(-np.logaddexp(0, -logits))
        return Classification(probs.tolist(), logits.tolist())

    return Pooler(partial(_last_unpadded, head.pad_token_id), pool)


def pool_all(
    core: Core, pooler: Pooler, specs: Sequence[RequestSpec | RequestOutput], use_tqdm: bool
) -> list[PoolingOutput]:
    """Each is pooled as it ends, so that few prompts' states are held at once."""
    results = {}
    with progress("Pooling", len(specs), "prompt", show=use_tqdm) as bar:
        for index, output in as_completed(core, enumerate(specs)):
            results[index] = pooler.result(output)
            bar.update()
    return [results[index] for index in range(len(specs))]


def _last_unpadded(pad_token_id: int | None, token_ids: Sequence[int]) -> int:
    """Where transformers reads a classifier."""
    return next((at for at in reversed(range(len(token_ids))) if token_ids[at] != pad_token_id), 0)
