"""Solo runs, and what it takes to agree with one."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tpullm.config import EngineConfig
from tpullm.core.model import LoadedModel, ModelSource
from tpullm.engine import Engine
from tpullm.inputs.prompts import read_prompt
from tpullm.loading import open_model
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput
from tpullm.params import SamplingParams
from tpullm.testing.toy import ToyModel

Model = str | os.PathLike[str] | ModelSource

AS_SOLO = (
    "max_model_len",
    "dtype",
    "revision",
    "tokenizer",
    "skip_tokenizer_init",
    "load_format",
    "quantization",
    "kernels",
    "seed",
    "max_loras",
    "logprobs_mode",
    "deterministic",
)
"""The options that a solo run shares with the engine under test."""


@dataclass(frozen=True)
class Job:
    """A request, in a form that is short to print."""

    token_ids: tuple[int, ...]
    params: SamplingParams
    images: tuple[tuple[int, int, int], ...] = ()
    """Each a shade, a height and a width."""
    embedded_in: int = 0
    """If not 0, the prompt is given as embeddings of this size, made up from its ids."""
    lora: int | None = None
    continued: tuple[int, ...] = ()
    """For a fork, the tokens that follow the prompt."""

    def submit(self, engine: Engine, **options: Any) -> str:
        pictures = [np.full((height, width, 3), shade, np.uint8) for shade, height, width in self.images]
        prompt: Any = {"prompt_token_ids": self.token_ids, "multi_modal_data": {"image": pictures}}
        if self.embedded_in:
            prompt = {"prompt_embeds": np.sin(np.add.outer(self.token_ids, 3 * np.arange(self.embedded_in)))}
        if self.continued:  # these ids are never placeholders
            parsed = read_prompt(prompt, engine._intake._target)
            prompt = replace(
                parsed, layout=replace(parsed.layout, token_ids=parsed.layout.token_ids + self.continued)
            )
        if self.lora:  # always under one name, so that only its contents tell it apart
            engine.add_lora("adapter", self.lora)
        return engine.add_request(prompt, self.params, lora="adapter" if self.lora else None, **options)


@lru_cache(maxsize=4096)
def run_solo(model: Model, job: Job, **options: Any) -> RequestOutput:
    roomy = {"max_num_seqs": 1, "block_size": options["max_model_len"], "enable_prefix_caching": False}
    engine = Engine(Reused(model, solo=True), **{**roomy, **options})
    job.submit(engine)
    while True:
        for output in engine.step():
            if output.finished:
                return output


@dataclass(frozen=True)
class Reused:
    """Engines that differ only on the host share one loaded model, so that a real one compiles once."""

    model: Model
    solo: bool = False

    def load(self, config: EngineConfig) -> LoadedModel:
        if config.speculation and not config.speculation.has_pool:
            config = replace(config, speculation=None)
        loaded = _load_once(self, replace(config, enable_prefix_caching=True))
        for executor in loaded.all_executors:
            executor.reset_pool()
        for replica in loaded.replicas:
            if isinstance(self.model, ToyModel) and replica.weights:
                replica.weights.install(self.model.weights)
        return loaded


@lru_cache(maxsize=4)
def _load_once(source: Reused, config: EngineConfig) -> LoadedModel:
    return open_model(source.model, config)


@dataclass
class Expected:
    solo: RequestOutput
    latest: RequestOutput | None = None
    may_fail: bool = False
    aborted: bool = False
    first_version: int = 0
    tolerance: float = 1e-3
    job: Job | None = None
    comparable: bool = True
    """False once its KV may be of two sets of weights, which no solo run has."""


def compare(output: RequestOutput, expected: Expected) -> None:
    if not expected.comparable:
        return
    for got, solo in zip(output.outputs, expected.solo.outputs, strict=True):
        difference = f"request {output.request_id!r} gave\n  {got!r}\nand alone\n  {solo!r}"
        cut_short = (
            got.finish_reason is None
            or got.stop_reason == "kv_capacity"
            or (got.finish_reason == "abort" and expected.aborted)
            or (got.finish_reason == "error" and expected.may_fail)
        )
        assert got.token_ids == solo.token_ids[: len(got.token_ids)], difference
        assert _agree(got.logprobs, solo.logprobs, expected.tolerance), difference
        if cut_short:
            # Ending early releases what a stop string or an unfinished character was holding back.
            assert got.finish_reason or solo.text.startswith(got.text), difference
        else:
            assert _ending(got) == _ending(solo), difference
            assert (
                len(output.prompt_logprobs or ()) == len(expected.solo.prompt_logprobs or ()) or got.index
            ), difference
        for site, rows in (solo.captured or {}).items():
            own = (got.captured or {}).get(site, rows[:0])
            assert cut_short or len(own) == len(rows), (
                f"it has {len(own)} rows of {site}, and not {len(rows)}"
            )
            known = np.arange(min(len(own), len(rows)))
            if got.index:  # it has NaN for the part of the prompt that the first sample lacks
                lacking = range(len((output.captured or {}).get(site, ())), len(output.prompt_token_ids) - 1)
                known = known[
                    ~(np.isin(known, lacking) & np.isnan(own[known].sum(tuple(range(1, own.ndim)))))
                ]
            assert np.allclose(own[known], rows[known], expected.tolerance, expected.tolerance), (
                f"{output.request_id!r} captures another {site} alone"
            )
        versions = [expected.first_version, *got.weight_versions]
        assert versions == sorted(versions) and len(versions) == 1 + len(got.token_ids), (
            f"it has weight versions {versions[1:]}"
        )
        if expected.latest:
            earlier = expected.latest.outputs[got.index]
            assert got.text.startswith(earlier.text) and len(got.token_ids) >= len(earlier.token_ids), (
                "output was taken back"
            )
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
