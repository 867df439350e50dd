"""Checks that an output agrees with its solo run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tpullm.batch.sites import layer_and_kind
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput
from tpullm.testing.job import Job

TOLERANCE = 1e-3


@dataclass
class Expected:
    """What the harness remembers of a request that has yet to end."""

    job: Job
    solo: RequestOutput
    weights: int = 0
    """The number of the weights that it arrived under."""
    first_version: int = 0
    tolerance: float = TOLERANCE
    comparable: bool = True
    """This is false if no solo run has its history: it outlived its weights, or began inside a grammar."""
    updates: list[tuple[dict[int, int], int]] = field(default_factory=list)
    """For each change of weights that it met, the number of tokens of each live sample, and the weights."""
    has_stale_kv: bool = False
    """It kept KV of other weights, so its results are those of no single model."""
    latest: RequestOutput | None = None
    may_fail: bool = False
    aborted: bool = False

    def weights_of(self, sample_index: int, token_index: int) -> int:
        """Return the number of the weights that sampled an output token."""
        met = [new for lengths, new in self.updates if lengths.get(sample_index, math.inf) <= token_index]
        return met[-1] if met else self.weights

    def features(self, output: RequestOutput) -> set[str]:
        """Name the features that this request made the engine use."""
        job, params = self.job, self.job.params
        flags = {
            "images": job.images,
            "prompt_embeds": job.embedded,
            "lora": job.lora,
            "fork": job.continued,
            "new weights": self.weights,
            "new weights while live": self.updates,
            "drafts": output.metrics.num_draft_tokens,
            "accepted drafts": output.metrics.num_accepted_tokens,
        }
        names = {name for name, applies in flags.items() if applies} | params.changed().keys()
        names |= {f"capture {layer_and_kind(site)[1]}" for site in params.capture or ()}
        return names | {f"edit {layer_and_kind(site)[1]}" for site in params.edit or ()}


def compare(output: RequestOutput, expected: Expected) -> None:
    for sample in output.outputs:
        _check_history(sample, expected)
    if not expected.comparable:
        return
    for sample, solo in zip(output.outputs, expected.solo.outputs, strict=True):
        _compare_sample(output, sample, solo, expected)
    assert _agree(output.prompt_logprobs, expected.solo.prompt_logprobs, expected.tolerance), (
        f"{output.request_id!r} has other prompt logprobs alone"
    )
    for layer, solo_states in (expected.solo.hidden_states or {}).items():
        states, first = (output.hidden_states or {}).get(layer, solo_states[:0]), output.outputs[0]
        if first.token_ids:
            assert len(states) == len(output.prompt_token_ids) + len(first.token_ids) - 1, (
                f"{output.request_id!r} has {len(states)} hidden states"
            )
        if expected.solo.outputs[0].token_ids or len(states) <= len(solo_states):
            assert np.allclose(states, solo_states[: len(states)], expected.tolerance, expected.tolerance), (
                f"{output.request_id!r} has other hidden states alone"
            )


def _check_history(sample: CompletionOutput, expected: Expected) -> None:
    versions = [expected.first_version, *sample.weight_versions]
    assert versions == sorted(versions) and len(versions) == 1 + len(sample.token_ids), (
        f"it has weight versions {versions[1:]}"
    )
    if expected.latest:
        earlier = expected.latest.outputs[sample.index]
        kept = sample.token_ids[: len(earlier.token_ids)] == earlier.token_ids
        assert kept and sample.text.startswith(earlier.text), "output was taken back"


def _compare_sample(
    output: RequestOutput, sample: CompletionOutput, solo: CompletionOutput, expected: Expected
) -> None:
    difference = f"request {output.request_id!r} gave\n  {sample!r}\nand alone\n  {solo!r}"
    cut_short = (
        sample.finish_reason is None
        or sample.stop_reason == "kv_capacity"
        or (sample.finish_reason == "abort" and expected.aborted)
        or (sample.finish_reason == "error" and expected.may_fail)
    )
    count = len(sample.token_ids)
    assert sample.token_ids == solo.token_ids[:count], difference
    assert _agree(sample.logprobs, solo.logprobs, expected.tolerance), difference
    if cut_short:
        # Ending early releases what a stop string or an unfinished character was holding back.
        assert sample.finish_reason or solo.text.startswith(sample.text), difference
    else:
        assert _ending(sample) == _ending(solo), difference
        num_scored = len(expected.solo.prompt_logprobs or ())
        assert len(output.prompt_logprobs or ()) == num_scored or sample.index, difference
    entropies, solo_entropies = sample.entropies or [], (solo.entropies or [])[:count]
    assert len(entropies) == len(solo_entropies), f"it has {len(entropies)} entropies for {count} tokens"
    assert np.allclose(entropies, solo_entropies, 0, expected.tolerance), (
        f"{output.request_id!r} has the entropies {entropies}, and alone {solo_entropies}"
    )
    if count:
        _compare_choices(output, sample, solo)
    _compare_captures(output, sample, solo, expected.tolerance, cut_short)


def _compare_choices(output: RequestOutput, sample: CompletionOutput, solo: CompletionOutput) -> None:
    actual, wanted = sample.choices, solo.choices
    if actual is None or wanted is None:
        assert actual is wanted, f"only one of {output.request_id!r} and its solo run recorded choices"
        return
    assert actual.num_tokens == len(output.prompt_token_ids) + len(sample.token_ids)
    assert actual.permitted == {
        position: ids for position, ids in wanted.permitted.items() if position < actual.num_tokens
    }, f"{output.request_id!r} chose among other tokens alone"
    if wanted.experts is not None:
        assert actual.experts is not None, f"{output.request_id!r} recorded no experts"
        assert np.array_equal(actual.experts, wanted.experts[actual.first_routed : actual.num_tokens - 1]), (
            f"{output.request_id!r} was routed to other experts alone"
        )


def _compare_captures(
    output: RequestOutput, sample: CompletionOutput, solo: CompletionOutput, tolerance: float, cut_short: bool
) -> None:
    for site, rows in (solo.captured or {}).items():
        actual = (sample.captured or {}).get(site, rows[:0])
        assert cut_short or len(actual) == len(rows), (
            f"it has {len(actual)} rows of {site}, and not {len(rows)}"
        )
        known = np.arange(min(len(actual), len(rows)))
        if sample.index:  # it has NaN for the part of the prompt that the first sample lacks
            lacking = range(len((output.captured or {}).get(site, ())), len(output.prompt_token_ids) - 1)
            known = known[
                ~(np.isin(known, lacking) & np.isnan(actual[known].sum(tuple(range(1, actual.ndim)))))
            ]
        assert np.allclose(actual[known], rows[known], tolerance, tolerance), (
            f"{output.request_id!r} captures another {site} alone"
        )


def _ending(output: CompletionOutput) -> tuple[object, ...]:
    return output.token_ids, output.text, output.finish_reason, output.stop_reason


def _agree(
    sample: Sequence[Logprobs | None] | None, solo: Sequence[Logprobs | None] | None, tolerance: float
) -> bool:
    """Tell whether `sample` is the beginning of `solo`, up to rounding."""
    if sample is None or solo is None:
        return sample is solo
    return len(sample) <= len(solo) and all(
        a is b
        if a is None or b is None
        else a.keys() == b.keys()
        and all(math.isclose(a[t].logprob, b[t].logprob, rel_tol=0, abs_tol=tolerance) for t in a)
        for a, b in zip(sample, solo, strict=False)
    )
