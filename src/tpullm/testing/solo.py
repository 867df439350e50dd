"""Solo runs, the loaded models that their many engines share, and checks that an output agrees with one."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

import numpy as np

from tpullm.batch.interventions import layer_and_kind
from tpullm.config import EngineConfig
from tpullm.engine.assembly import open_model
from tpullm.engine.engine import Engine
from tpullm.engine.model import LoadedModel, ModelSource
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput
from tpullm.sched.policies import drops_blocks
from tpullm.testing.job import Job, changed_weights
from tpullm.testing.toy import CHECKPOINT_OPTIONS, ToyModel

Model = str | os.PathLike[str] | ModelSource

_ENGINE_OPTIONS = ("max_model_len", "skip_tokenizer_init", "seed", "max_loras", "logprobs_mode")
_SHARED_OPTIONS = (*CHECKPOINT_OPTIONS, *_ENGINE_OPTIONS, "deterministic")

TOLERANCE = 1e-3
_ending = attrgetter("token_ids", "text", "finish_reason", "stop_reason")


def rounds_activations(options: Mapping[str, Any]) -> bool:
    """Tell whether an engine rounds values so coarsely that a change in their last bit can show."""
    return options.get("quantization") in ("int8", "int4") or options.get("kv_cache_dtype") == "fp8"


@dataclass(frozen=True)
class Solo:
    """Runs a request alone in a roomy engine, on one device, with no caching or drafts."""

    model: Model
    options: Mapping[str, Any] = field(hash=False)
    weights: int = 0

    @classmethod
    def beside(cls, model: Model, loaded: LoadedModel, options: Mapping[str, Any]) -> "Solo":
        """Match an engine with these options in all those that change what the model computes."""
        solo_options = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        solo_options.update(max_num_seqs=1, block_size=options["max_model_len"], enable_prefix_caching=False)
        if not isinstance(model, ToyModel) and not (loaded.images and loaded.images.bidirectional):
            solo_options["max_num_batched_tokens"] = 1  # so that each kind of pass compiles for one size
        if options.get("deterministic") or options.get("quantization") or rounds_activations(options):
            # These set the order of sums, and how weights are grouped to be quantized.
            solo_options["block_size"] = options.get("block_size")
            solo_options["tensor_parallel_size"] = options.get("tensor_parallel_size", 1)
        if drops_blocks(options.get("scheduling_policy")):  # it changes what a token sees
            solo_options |= {name: options.get(name) for name in ("scheduling_policy", "block_size")}
        return cls(model, solo_options)

    def engine(self) -> Engine:
        return Engine(Reused(self.model, self.weights, solo=True), **self.options)


@lru_cache(maxsize=4096)
def run_solo(solo: Solo, job: Job) -> RequestOutput:
    engine = solo.engine()
    job.submit(engine)
    while True:
        for output in engine.step():
            if output.finished:
                return output


@dataclass
class Reused:
    """Engines that differ only on the host share one loaded model, so that a real one compiles once."""

    model: Model
    weights: int = 0
    solo: bool = False
    """A solo run happens while the engine under test is live, so the two never share."""
    shared: "SharedModel" = field(init=False)

    def load(self, config: EngineConfig) -> LoadedModel:
        if config.speculation and not config.speculation.has_pool:
            config = replace(config, speculation=None)
        config = replace(config, enable_prefix_caching=True)
        self.shared = load_once(cast(Hashable, self.model), config, self.solo)
        self.shared.reset(self.weights)
        return self.shared.model


class SharedModel:
    """A loaded model that can be put back as it was, so that no failure depends on an earlier engine."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._stores = [replica.weights for replica in model.replicas if replica.weights]
        self._first_params = model.weights.params if model.weights else None
        self._conformed: dict[int, list[object]] = {}

    def params(self, weights: int) -> Any:
        """Make the weights with this number, for `update_weights`."""
        return changed_weights(self._first_params, weights)

    def reset(self, weights: int) -> None:
        for executor in self.model.all_executors:
            executor.reset_pool()
            if slots := getattr(executor, "adapters", None):  # only the real executor has slots
                slots.clear()
        if weights not in self._conformed:
            self._conformed[weights] = [store.conform(self.params(weights)) for store in self._stores]
        for store, conformed in zip(self._stores, self._conformed[weights], strict=True):
            store.install(conformed)


@lru_cache(maxsize=6)
def load_once(model: Hashable, config: EngineConfig, solo: bool) -> SharedModel:
    return SharedModel(open_model(model, config))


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
    name, tolerance = repr(output.request_id), expected.tolerance
    agrees = _agree(output.prompt_logprobs, expected.solo.prompt_logprobs, tolerance)
    assert agrees, f"{name} has other prompt logprobs alone"
    for layer, solo_states in (expected.solo.hidden_states or {}).items():
        states, first = (output.hidden_states or {}).get(layer, solo_states[:0]), output.outputs[0]
        if first.token_ids:
            num_computed = len(output.prompt_token_ids) + len(first.token_ids) - 1
            assert len(states) == num_computed, f"{name} has {len(states)} hidden states"
        if expected.solo.outputs[0].token_ids or len(states) <= len(solo_states):
            agrees = np.allclose(states, solo_states[: len(states)], tolerance, tolerance)
            assert agrees, f"{name} has other hidden states alone"


def _check_history(sample: CompletionOutput, expected: Expected) -> None:
    versions = [expected.first_version, *sample.weight_versions]
    is_sound = versions == sorted(versions) and len(versions) == 1 + len(sample.token_ids)
    assert is_sound, f"it has weight versions {sample.weight_versions}"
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
    permitted = {position: ids for position, ids in wanted.permitted.items() if position < actual.num_tokens}
    assert actual.permitted == permitted, f"{output.request_id!r} chose among other tokens alone"
    if wanted.experts is not None:
        assert actual.experts is not None, f"{output.request_id!r} recorded no experts"
        experts = wanted.experts[actual.first_routed : actual.num_tokens - 1]
        assert np.array_equal(actual.experts, experts), f"{output.request_id!r} was routed otherwise alone"


def _compare_captures(
    output: RequestOutput, sample: CompletionOutput, solo: CompletionOutput, tolerance: float, cut_short: bool
) -> None:
    for site, rows in (solo.captured or {}).items():
        actual = (sample.captured or {}).get(site, rows[:0])
        assert cut_short or len(actual) == len(rows), f"it has {len(actual)} rows of {site}, not {len(rows)}"
        known = np.arange(min(len(actual), len(rows)))
        if sample.index:  # it has NaN for the part of the prompt that the first sample lacks
            lacking = range(len((output.captured or {}).get(site, ())), len(output.prompt_token_ids) - 1)
            is_nan = np.isnan(actual[known].sum(tuple(range(1, actual.ndim))))
            known = known[~(np.isin(known, lacking) & is_nan)]
        assert np.allclose(actual[known], rows[known], tolerance, tolerance), (
            f"{output.request_id!r} captures another {site} alone"
        )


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
