"""An engine under test, with the checks that need a memory of what it was asked and what it answered."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from tpullm.config import EngineConfig
from tpullm.engine import Engine
from tpullm.errors import ExecutorError, RequestError
from tpullm.model_source import LoadedModel, ModelSource, load
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput, StepResult
from tpullm.params import SamplingParams
from tpullm.sampling.drafters import DraftContext
from tpullm.testing.faults import (
    MALFORMED,
    POISONS,
    RAISING,
    Fault,
    FaultyModel,
    InjectedFault,
    Interrupt,
    interrupted,
)
from tpullm.testing.replay import replay
from tpullm.testing.toy import ToyModel

Model = str | os.PathLike[str] | ModelSource
Drafts = Literal["ngram", "good", "bad", "mixed", "model"]

SMALL_TOY = ToyModel(vocab_size=8, eos_token_id=7, letters=True)
"""So few tokens that prefixes repeat, stop strings match and EOS comes often."""
MAX_MODEL_LEN = 40

_AS_SOLO = ("max_model_len", "dtype", "revision", "tokenizer", "load_format", "quantization", "seed")

# These run more lines the first time, so counting them would move an interrupt from one run to the next.
_CACHING_CODE = ("config", "inputs/tokenizer", "inputs/vocabulary", "kernels", "layers", "models", "runtime")


@dataclass(frozen=True)
class Processor:
    """A logits processor that reads the history, and raises once that is `fails_at` long."""

    fails_at: int | None = None

    def __call__(
        self, output_token_ids: list[int], logits: Float[np.ndarray, "vocab"]
    ) -> Float[np.ndarray, "vocab"]:
        if len(output_token_ids) == self.fails_at:
            raise ValueError("planned failure")
        logits[sum(output_token_ids) % len(logits)] += 2
        return logits


@dataclass
class _Expected:
    solo: RequestOutput
    latest: RequestOutput | None = None
    may_fail: bool = False
    aborted: bool = False


class Scenario:
    """Each method does one thing to the engine and checks the outcome against solo runs.

    A solo run is the same request alone in a roomy engine, with no caching, chunking or drafts. When a
    check fails, the error's note is a script that makes it fail again.
    """

    def __init__(self, model: Model = SMALL_TOY, drafts: Drafts | None = None, **engine_options: Any) -> None:
        arguments = (
            []
            if model == SMALL_TOY
            else [repr(os.fspath(model) if isinstance(model, os.PathLike) else model)]
        )
        arguments += _keywords(drafts=drafts, **engine_options)
        self._opening = f"s = Scenario({', '.join(arguments)})"
        self.lines: deque[str] = deque(maxlen=1000)
        self._drafts = drafts
        self._expected: dict[str, deque[_Expected]] = {}
        """By id. An id may be used again before its last holder's last output has been returned."""
        self._faulty = FaultyModel(_Reused(model))
        options = {"max_model_len": MAX_MODEL_LEN, "check_invariants": True, "record": True, **engine_options}
        if drafts:
            method: dict[str, dict[str, object]] = {
                "ngram": {"method": "ngram", "prompt_lookup_min": 1},
                "model": {"model": _name(model)},
            }
            options["speculative_config"] = {
                **method.get(drafts, {"method": self}),
                "num_speculative_tokens": 3,
            }
        self.engine, self._recording = Engine(self._faulty, **options), options["record"]
        same = {name: options[name] for name in _AS_SOLO if name in options}
        self._solo = partial(_solo, _Reused(model, solo=True), **same)

    def add(
        self, prompt: Sequence[int], request_id: str | None = None, priority: int = 0, **params: Any
    ) -> None:
        """`params` are SamplingParams' fields. A request that samples needs a seed."""
        with self._line(
            "add", repr(prompt), *_keywords(request_id=request_id, priority=priority or None, **params)
        ):
            sampling, before = SamplingParams(**{"temperature": 0, **params}), self.engine.state()
            solo = self._solo(tuple(prompt), sampling)
            try:
                request_id = self.engine.add_request(
                    prompt, sampling, request_id=request_id, priority=priority
                )
            except RequestError as error:
                assert "in use" in str(error) or "does not fit" in str(error), (
                    f"refused for no good reason: {error}"
                )
                assert self.engine.state() == before, "a refused request changed the engine"
            else:
                self._expected.setdefault(request_id, deque()).append(_Expected(solo))

    def step(self, count: int = 1) -> None:
        with self._line("step", repr(count)):
            for _ in range(count):
                before, plan = self.engine.state(), self.engine.plan()
                assert self.engine.state() == before, "plan() changed the engine"
                assert self._take(self.engine.step()).plan == plan, "step() did not run what plan() said"

    def abort(self, request_id: str) -> None:
        with self._line("abort", repr(request_id)):
            self.engine.abort_request(request_id)
            for expected in self._expected.get(request_id, ()):
                expected.aborted = True
            assert request_id not in self.live_ids(), "an aborted request is still queued"

    def reset_prefix_cache(self) -> None:
        with self._line("reset_prefix_cache"):
            self.engine.reset_prefix_cache()
            assert self.engine.state().num_cached_blocks == 0, "blocks are still cached"

    def fail(self, fault: Fault, row: int = 0) -> None:
        """A step in which the executor misbehaves."""
        with self._line("fail", repr(fault), *_keywords(row=row or None)):
            if not (rows := self.engine.plan().rows):
                return
            self._faulty.executor.inject(fault, row)
            victim = rows[row % len(rows)]
            if fault in POISONS:
                self._expected[victim.request_id][-1].may_fail = True
                outputs = {output.request_id: output for output in self._take(self.engine.step())}
                ended = (
                    victim.request_id in outputs
                    and outputs[victim.request_id].outputs[victim.sample_index].error
                )
                assert ended or fault != "nan", "a row with NaN logits went on"
                return
            try:
                self.engine.step()
            except (InjectedFault, ExecutorError) as error:
                assert fault in (RAISING if isinstance(error, InjectedFault) else MALFORMED), (
                    f"{fault} gave {error!r}"
                )
            else:
                raise AssertionError(f"the fault {fault!r} went unnoticed")

    def interrupt(self, line: int) -> bool:
        """A step with Ctrl-C at its `line`-th line. Returns whether it was that long."""
        with self._line("interrupt", repr(line)):
            try:
                self._take(interrupted(self.engine.step, line, skip=_CACHING_CODE))
            except Interrupt:
                self.engine.check_invariants()
                return True
            return False

    def drain(self) -> None:
        """Step to the end, which must come, and check that nothing is lost or left over."""
        with self._line("drain"):
            # In the worst case every sample is computed a token a step, and again for each token it gains.
            for _ in range(1 + (1 + len(self.live_ids())) * self.engine.max_model_len**2):
                if not self.engine.has_unfinished_requests():
                    break
                self._take(self.engine.step())
            assert not self._expected, f"requests {list(self._expected)} never ended"
            state = self.engine.state()
            assert state.num_free_blocks == state.num_blocks, "an idle engine holds blocks"
            if self._recording:
                assert replay(self.engine.trace).state() == state, "the replay ends in another state"

    def live_ids(self) -> list[str]:
        state = self.engine.state()
        return [view.id for view in state.running + state.waiting]

    def script(self) -> str:
        imports = "from tpullm import *\nfrom tpullm.testing import *\n"
        return "\n".join([imports, self._opening, *self.lines])

    def propose(self, contexts: Sequence[DraftContext]) -> list[list[int]]:
        """As a drafter: the solo run's next tokens, spoilt never, always or now and then."""
        answers = []
        for context in contexts:
            row, made = context.row, len(context.token_ids) - context.row.num_prompt_tokens
            truth = self._expected[row.request_id][-1].solo.outputs[row.sample_index].token_ids[made:]
            spoilt = {"good": len(truth), "bad": 0}.get(str(self._drafts), sum(context.token_ids) % 4)
            answers.append([*truth[:spoilt], *(token ^ 1 for token in truth[spoilt:][:2]), -1, 2**40])
        return answers

    @contextmanager
    def _line(self, method: str, *arguments: str) -> Iterator[None]:
        self.lines.append(f"s.{method}({', '.join(arguments)})")
        try:
            yield
        except Exception as error:
            error.add_note(f"To reproduce it:\n\n{self.script()}\n")
            raise

    def _take(self, step: StepResult) -> StepResult:
        for output in step:
            assert output.request_id in self._expected, f"{output.request_id!r} was reported after its end"
            holders = self._expected[output.request_id]
            _compare(output, holders[0])
            holders[0].latest = output
            if output.finished:
                holders.popleft()
            if not holders:
                del self._expected[output.request_id]
        endings = [event.request_id for event in step.events if event.kind == "finished"]
        assert endings == [output.request_id for output in step if output.finished], (
            "events and outputs disagree"
        )
        return step


def _compare(output: RequestOutput, expected: _Expected) -> None:
    for got, solo in zip(output.outputs, expected.solo.outputs, strict=True):
        difference = f"request {output.request_id!r} gave\n  {got}\nand alone\n  {solo}"
        cut_short = (
            got.finish_reason is None
            or got.stop_reason == "kv_capacity"
            or (got.finish_reason == "abort" and expected.aborted)
            or (got.finish_reason == "error" and expected.may_fail)
        )
        assert got.token_ids == solo.token_ids[: len(got.token_ids)], difference
        assert _agree(got.logprobs, solo.logprobs), difference
        if cut_short:
            # Ending early releases what a stop string or an unfinished character was holding back.
            assert got.finish_reason or solo.text.startswith(got.text), difference
        else:
            assert _ending(got) == _ending(solo), difference
            assert (
                len(output.prompt_logprobs or ()) == len(expected.solo.prompt_logprobs or ()) or got.index
            ), difference
        if expected.latest:
            earlier = expected.latest.outputs[got.index]
            assert got.text.startswith(earlier.text) and len(got.token_ids) >= len(earlier.token_ids), (
                "output was taken back"
            )
    assert _agree(output.prompt_logprobs, expected.solo.prompt_logprobs), (
        f"{output.request_id!r} has other prompt logprobs alone"
    )


def _ending(output: CompletionOutput) -> tuple[object, ...]:
    return output.token_ids, output.text, output.finish_reason, output.stop_reason


def _agree(got: Sequence[Logprobs | None] | None, solo: Sequence[Logprobs | None] | None) -> bool:
    """Whether `got` begins `solo`, up to rounding."""
    if got is None or solo is None:
        return got is solo
    return len(got) <= len(solo) and all(
        a is b
        if a is None or b is None
        else a.keys() == b.keys() and all(math.isclose(a[t].logprob, b[t].logprob, abs_tol=1e-3) for t in a)
        for a, b in zip(got, solo, strict=False)
    )


@lru_cache(maxsize=4096)
def _solo(
    source: "_Reused", prompt: tuple[int, ...], params: SamplingParams, **options: Any
) -> RequestOutput:
    engine = Engine(
        source, max_num_seqs=1, block_size=options["max_model_len"], enable_prefix_caching=False, **options
    )
    return engine.generate([prompt], params, use_tqdm=False)[0]


@dataclass(frozen=True)
class _Reused:
    """Engines that differ only on the host share one loaded model, so that a real one compiles once."""

    model: Model
    solo: bool = False

    def load(self, config: EngineConfig) -> LoadedModel:
        if config.speculation and config.speculation.model is None:
            config = replace(config, speculation=None)
        loaded = _load_once(self, replace(config, enable_prefix_caching=True))
        for executor in loaded.executors:
            executor.reset_pool()
        return loaded


@lru_cache(maxsize=4)
def _load_once(source: _Reused, config: EngineConfig) -> LoadedModel:
    return load(source.model, config)


def _name(model: Model) -> str | os.PathLike[str]:
    return "toy" if isinstance(model, ModelSource) else model


def _keywords(**values: object) -> list[str]:
    return [f"{name}={_source(value)}" for name, value in values.items() if value is not None]


def _source(value: object) -> str:
    """Python for a value, as near as can be guessed for an object with no repr of its own."""
    return f"{type(value).__name__}()" if type(value).__repr__ is object.__repr__ else repr(value)
