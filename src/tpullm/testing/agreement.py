"""What it takes for an output to agree with its solo run."""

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
    """False if no solo run has its history: it outlived its weights, or it began inside a grammar."""
    updates: list[tuple[dict[int, int], int]] = field(default_factory=list)
    """For each change of weights that it met, the number of tokens of each live sample, and the weights."""
    has_stale_kv: bool = False
    """It kept KV of other weights, so its results are those of no single model."""
    latest: RequestOutput | None = None
    may_fail: bool = False
    aborted: bool = False

    def weights_of(self, sample_index: int, token_index: int) -> int:
        """The number of the weights that sampled an output token."""
        met = [new for lengths, new in self.updates if lengths.get(sample_index, math.inf) <= token_index]
        return met[-1] if met else self.weights

    def features(self, output: RequestOutput) -> set[str]:
        """The names of what this request made the engine do."""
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
    for got, solo in zip(output.outputs, expected.solo.outputs, strict=True):
        _compare_sample(output, got, solo, expected)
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
    output: RequestOutput, got: CompletionOutput, solo: CompletionOutput, expected: Expected
) -> None:
    difference = f"request {output.request_id!r} gave\n  {got!r}\nand alone\n  {solo!r}"
    cut_short = (
        got.finish_reason is None
        or got.stop_reason == "kv_capacity"
        or (got.finish_reason == "abort" and expected.aborted)
        or (got.finish_reason == "error" and expected.may_fail)
    )
    count = len(got.token_ids)
    assert got.token_ids == solo.token_ids[:count], difference
    assert _agree(got.logprobs, solo.logprobs, expected.tolerance), difference
    if cut_short:
        # Ending early releases what a stop string or an unfinished character was holding back.
        assert got.finish_reason or solo.text.startswith(got.text), difference
    else:
        assert _ending(got) == _ending(solo), difference
        num_scored = len(expected.solo.prompt_logprobs or ())
        assert len(output.prompt_logprobs or ()) == num_scored or got.index, difference
    entropies, solo_entropies = got.entropies or [], (solo.entropies or [])[:count]
    assert len(entropies) == len(solo_entropies), f"it has {len(entropies)} entropies for {count} tokens"
    assert np.allclose(entropies, solo_entropies, 0, expected.tolerance), (
        f"{output.request_id!r} has the entropies {entropies}, and alone {solo_entropies}"
    )
    if count:
        _compare_choices(output, got, solo)
    _compare_captures(output, got, solo, expected.tolerance, cut_short)


def _compare_choices(output: RequestOutput, got: CompletionOutput, solo: CompletionOutput) -> None:
    own, wanted = got.choices, solo.choices
    if own is None or wanted is None:
        assert own is wanted, f"only one of {output.request_id!r} and its solo run recorded choices"
        return
    assert own.num_tokens == len(output.prompt_token_ids) + len(got.token_ids)
    assert own.permitted == {at: ids for at, ids in wanted.permitted.items() if at < own.num_tokens}, (
        f"{output.request_id!r} chose among other tokens alone"
    )
    if wanted.experts is not None:
        assert own.experts is not None, f"{output.request_id!r} recorded no experts"
        assert np.array_equal(own.experts, wanted.experts[own.first_routed : own.num_tokens - 1]), (
            f"{output.request_id!r} was routed to other experts alone"
        )


def _compare_captures(
    output: RequestOutput, got: CompletionOutput, solo: CompletionOutput, tolerance: float, cut_short: bool
) -> None:
    for site, rows in (solo.captured or {}).items():
        own = (got.captured or {}).get(site, rows[:0])
        assert cut_short or len(own) == len(rows), f"it has {len(own)} rows of {site}, and not {len(rows)}"
        known = np.arange(min(len(own), len(rows)))
        if got.index:  # it has NaN for the part of the prompt that the first sample lacks
            lacking = range(len((output.captured or {}).get(site, ())), len(output.prompt_token_ids) - 1)
            known = known[~(np.isin(known, lacking) & np.isnan(own[known].sum(tuple(range(1, own.ndim)))))]
        assert np.allclose(own[known], rows[known], tolerance, tolerance), (
            f"{output.request_id!r} captures another {site} alone"
        )


def _ending(output: CompletionOutput) -> tuple[object, ...]:
    return output.token_ids, output.text, output.finish_reason, output.stop_reason


def _agree(
    got: Sequence[Logprobs | None] | None, solo: Sequence[Logprobs | None] | None, tolerance: float
) -> bool:
    """Whether `got` begins `solo`, up to rounding."""
    if got is None or solo is None:
        return got is solo
    return len(got) <= len(solo) and all(
        a is b
        if a is None or b is None
        else a.keys() == b.keys()
        and all(math.isclose(a[t].logprob, b[t].logprob, rel_tol=0, abs_tol=tolerance) for t in a)
        for a, b in zip(got, solo, strict=False)
    )
