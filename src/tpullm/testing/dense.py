"""Judges outputs by `model.apply` on XLA, which has no executor, no pages and no native kernel.

A solo run shares all of those with the engine under test, and so repeats any fault of theirs that does not
depend on the batch.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tpullm.batch.interventions import PAIRWISE, PATTERN, RESID_POST, site_name
from tpullm.batch.sampling import RowSettings, SamplingMetadata, unpacked
from tpullm.engine.engine import Engine
from tpullm.engine.loading.live_weights import LiveWeights
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.policies import drops_blocks
from tpullm.testing.job import FULLEST_ADAPTER, DropOddBlocks, Job, Ripple, adapter, changed_weights
from tpullm.testing.solo import TOLERANCE, Expected, Solo, rounds_activations
from tpullm.testing.toy_model import token_probabilities

Logits = Float[np.ndarray, "vocab"]


class DenseResult(NamedTuple):
    logits: Float[np.ndarray, "length vocab"]
    captured: Mapping[str, Float[np.ndarray, "length ..."]]


@lru_cache(maxsize=4)
def dense_judge(solo: Solo) -> "DenseJudge | None":
    """Return None if the dense pass rounds otherwise than the engine, or cannot know what a token saw."""
    engine, policy = solo.engine(), solo.options.get("scheduling_policy")
    exact = {leaf.dtype.name for leaf in jax.tree.leaves(engine.params)} <= {"float32", "float8_e4m3fn"}
    if not exact or rounds_activations(solo.options):
        return None
    if drops_blocks(policy) and not isinstance(policy, DropOddBlocks):
        return None
    paths = map(str, dict(jax.tree.leaves_with_path(engine.params)))
    if drops_blocks(policy) and any("indexer" in path for path in paths):
        return None  # it selects among the kept tokens, which no edit of a pattern can imitate
    return DenseJudge(engine, policy is not None, solo.options.get("logprobs_mode") == "processed_logprobs")


class DenseJudge:
    """One program serves every request: it edits and captures every site, by amounts that are data."""

    def __init__(self, engine: Engine, drops_odd_blocks: bool, processed_logprobs: bool) -> None:
        weights = engine.core.model.weights
        assert isinstance(weights, LiveWeights)
        self._model, params = weights.model_on_xla, engine.params
        self._length, self._hidden_size = engine.max_model_len, engine.hidden_size
        self._num_valid_ids = engine.core.model.vocabulary.num_tokens
        self._num_layers = engine.num_layers
        self._processed = processed_logprobs
        self._visible = _visible(self._length, engine.state().block_size) if drops_odd_blocks else None
        self._has_sinks = any("sinks" in str(path) for path, _ in jax.tree.leaves_with_path(params))
        self._sites = [site for site in self._model.sites if not site.endswith(PAIRWISE)]
        self._weights = cache(lambda number: changed_weights(params, number))
        self._adapter = cache(self._padded_adapter)
        self._program = jax.jit(self._apply)

    def check(self, output: RequestOutput, expected: Expected) -> bool:
        """Check a request's last output. Returns False if the dense pass cannot compute that request."""
        job = expected.job
        if job.images or job.embedded or expected.has_stale_kv:
            return False
        for sample in output.outputs:
            token_ids, start = output.prompt_token_ids + sample.token_ids, len(output.prompt_token_ids)
            used = [expected.weights_of(sample.index, index) for index in range(len(sample.token_ids))]
            results = {weights: self._run(job, token_ids, weights) for weights in {expected.weights, *used}}
            for index, weights in enumerate(used):
                raw = results[weights].logits[start + index - 1]
                self._check_token(job.params, output, sample, index, raw)
            if sample.index == 0 and not expected.updates:
                self._check_prompt_and_captures(output, results[expected.weights])
        return True

    def _run(self, job: Job, token_ids: Sequence[int], weights: int) -> DenseResult:
        padded = np.zeros((1, self._length), np.int32)
        padded[0, : len(token_ids)] = token_ids
        edits: Mapping[str, Any] = job.params.edit or {}
        amounts = np.array([edits[site].amount if site in edits else 0 for site in self._sites], np.float32)
        steering = np.zeros((self._num_layers, self._hidden_size), np.float32)
        for layer, vector in (job.params.steering or {}).items():
            steering[layer] = vector
        results = self._program(self._weights(weights), self._adapter(job.lora), padded, amounts, steering)
        return DenseResult(*jax.tree.map(lambda x: np.asarray(x)[0], results))

    def _apply(
        self,
        params: Any,
        lora: Any,
        token_ids: Int[Array, "1 length"],
        amounts: Float[Array, "sites"],
        steering: Float[Array, "layers hidden"],
    ) -> tuple[Float[Array, "1 length vocab"], dict[str, Array]]:
        edits: dict[str, Any] = {site: Ripple(amounts[index]) for index, site in enumerate(self._sites)}
        for layer in range(self._num_layers):
            site = site_name(layer, RESID_POST)
            edits[site] = _after_steering(edits[site], steering[layer])
        if self._visible is not None:
            edits[f"layers.*.{PATTERN}"] = self._among_visible
        return self._model.apply(params, token_ids, capture=self._sites, edit=edits, lora=lora)

    def _among_visible(self, pattern: Float[Array, "1 heads query key"]) -> Float[Array, "1 heads query key"]:
        """Share out the attention of the unseen keys. A sink keeps its part, so rows need not sum to 1."""
        kept = pattern * self._visible  # type: ignore[operator]
        # Without sinks this difference is only rounding, which would swamp a small visible share.
        sink = 1 - pattern.sum(axis=-1, keepdims=True) if self._has_sinks else 0
        return kept / (sink + kept.sum(axis=-1, keepdims=True))

    def _padded_adapter(self, number: int | None) -> Any:
        """Return an adapter, or none, in the shapes of the fullest, so that one program serves all."""
        padded = jax.tree.map(np.zeros_like, adapter(self._model, FULLEST_ADAPTER))
        for label, factors in (adapter(self._model, number) if number else {}).items():
            rank = factors["B"].shape[-1]
            padded[label]["A"][..., :rank, :] = factors["A"]
            padded[label]["B"][..., :rank] = factors["B"]
        return padded

    def _check_prompt_and_captures(self, output: RequestOutput, result: DenseResult) -> None:
        for position, logprobs in enumerate(output.prompt_logprobs or ()):
            if logprobs:
                where = f"prompt token {position} of {output.request_id!r}"
                _check_logprobs(where, logprobs, _log_softmax(result.logits[position - 1]))
        states = {site_name(layer, RESID_POST): rows for layer, rows in (output.hidden_states or {}).items()}
        for site, rows in [*(output.captured or {}).items(), *states.items()]:
            assert np.allclose(rows, result.captured[site][: len(rows)], TOLERANCE, TOLERANCE), (
                f"{output.request_id!r} has another {site} than the dense pass"
            )

    def _check_token(
        self, params: SamplingParams, output: RequestOutput, sample: CompletionOutput, index: int, raw: Logits
    ) -> None:
        where = f"token {index} of sample {sample.index} of {output.request_id!r}"
        logprobs = _log_softmax(raw)
        if params.structured_outputs or params.bad_words or index < params.min_tokens:
            if self._processed:  # only the host knows its masks, and the solo run checks those
                return
        else:
            token, before = sample.token_ids[index], sample.token_ids[:index]
            logits = _adjusted(params, output.prompt_token_ids, before, raw, self._num_valid_ids)
            settings = RowSettings(params.temperature, params.top_p, params.min_p, max(0, params.top_k))
            (probs,) = token_probabilities(logits[None], SamplingMetadata.of([settings]).settings)
            is_allowed = probs[token] > 0 if params.temperature else logits[token] >= logits.max() - TOLERANCE
            assert is_allowed, f"{where} is {token}, which the dense pass could not have chosen"
            if sample.choices:
                bits = unpacked(sample.choices.permitted[len(output.prompt_token_ids) + index])
                permitted = np.unpackbits(bits.view(np.uint8), count=len(raw), bitorder="little")
                assert np.array_equal(permitted, probs > 0), f"{where} had other choices in the dense pass"
            if self._processed:
                logprobs = np.log(probs, out=np.full_like(probs, -np.inf), where=probs > 0)
        if sample.logprobs:
            _check_logprobs(where, sample.logprobs[index], logprobs)
        if sample.entropies:
            possible = logprobs[logprobs > -np.inf]
            got, wanted = sample.entropies[index], -(np.exp(possible) * possible).sum()
            assert abs(got - wanted) <= TOLERANCE, f"{where} has the entropy {got}, and {wanted} when dense"


def _after_steering(edit: Ripple, vector: Float[Array, "hidden"]) -> Any:
    return lambda x, positions: edit(x + vector, positions)


def _visible(length: int, block_size: int) -> Bool[np.ndarray, "length length"]:
    blocks = np.arange(length) // block_size
    return np.array([~np.isin(blocks, DropOddBlocks.hidden_from(block)) for block in blocks.tolist()])


def _adjusted(
    params: SamplingParams, prompt: list[int], output: list[int], raw: Logits, num_valid_ids: int
) -> Logits:
    """Return the logits after the mask, the bias, processors, penalties and the transform."""
    ids, logits = np.arange(len(raw)), raw.copy()
    logits[~np.isin(ids, params.allowed_token_ids or range(num_valid_ids))] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for processor in params.logits_processors or ():
        logits = processor(output, logits)
    penalized = np.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
    logits = np.where(np.isin(ids, prompt + output), penalized, logits)
    counts = np.bincount(np.array(output, int), minlength=len(raw))
    logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    return params.logits_transform(logits, np.array(len(output))) if params.logits_transform else logits


def _log_softmax(logits: Logits) -> Logits:
    return logits - np.logaddexp.reduce(logits)


def _check_logprobs(where: str, got: Logprobs, wanted: Logits) -> None:
    for token, entry in got.items():
        assert np.isclose(entry.logprob, wanted[token], 0, TOLERANCE), (
            f"at {where}, {token} has the logprob {entry.logprob}, and {wanted[token]} in the dense pass"
        )
