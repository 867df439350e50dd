"""Checks the prompts of a call such as `generate`, and runs them to their end in loops over `Engine.step`.

A loop's requests belong to a generator, and the core discards them once that has ended. So there is no
clean-up for Ctrl-C to cut short, or for the garbage collector to run in mid-step. A loop lets other threads
in between its steps, so the requests of several threads share batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import TypeVar

from tpullm.base.arguments import request_check as check
from tpullm.base.display import counted
from tpullm.base.progress import progress
from tpullm.batch.plan import Row
from tpullm.engine.core import Core
from tpullm.engine.guard import SHARING
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, Finish, RequestMetrics, RequestOutput, StepResult
from tpullm.params import SamplingParams
from tpullm.sched.request import Request, RequestSpec

MakeSpec = Callable[[object, object, object], RequestSpec]
"""Checks a prompt, its parameters and the name of its adapter."""
SpecOrRefusal = RequestSpec | RequestOutput
"""With `on_error="return"`, a prompt that is refused gets an output that says why."""


def check_requests(
    prompts: Sequence[object], params: object, lora: object, on_error: str, make_spec: MakeSpec
) -> list[SpecOrRefusal]:
    """Check all the prompts before any of them starts."""
    params = _listed("sampling_params", params, SamplingParams, len(prompts))
    lora = _listed("lora", lora, str, len(prompts))
    return list(check_lazily(prompts, params, lora, on_error, make_spec, numbered=len(prompts) > 1))


def check_lazily(
    prompts: Iterable[object],
    params: object,
    lora: object,
    on_error: str,
    make_spec: MakeSpec,
    numbered: bool = True,
) -> Iterator[SpecOrRefusal]:
    """Check each prompt only when its spec is asked for, so that the iterables may be of any length."""
    check.choice("on_error", on_error, ["raise", "return"])
    all_params, adapters = _repeated("sampling_params", params, SamplingParams), _repeated("lora", lora, str)

    def specs() -> Iterator[SpecOrRefusal]:
        for index, (prompt, *settings) in enumerate(zip(prompts, all_params, adapters, strict=False)):
            try:
                yield make_spec(prompt, *settings)
            except RequestError as error:
                if on_error == "return":
                    yield _refusal(index, prompt, error)
                elif numbered:
                    raise RequestError(f"prompt {index}: {error}") from error
                else:
                    raise

    return specs()


def _listed(name: str, value: object, kind: type, count: int) -> object:
    if value is None or isinstance(value, kind):
        return value
    values = check.items(name, value, f"a {kind.__name__}, or a list with one for each prompt")
    if len(values) != count:
        raise RequestError(f"there are {count} prompts and {len(values)} {name}; give one, or one each")
    return values


def _repeated(name: str, value: object, kind: type) -> Iterator[object]:
    if value is None or isinstance(value, kind):
        return repeat(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, Mapping)):
        raise check.refuse(name, value, f"a {kind.__name__}, or an iterable with one for each prompt")

    def then_refuse(values: Iterable[object]) -> Iterator[object]:
        yield from values
        raise RequestError(f"there are more prompts than {name}; give one, or one each")

    return then_refuse(value)


def _refusal(index: int, prompt: object, error: RequestError) -> RequestOutput:
    completion = CompletionOutput(0, ((), 0), ((), 0), None, Finish("error", error=str(error)))
    text = prompt if isinstance(prompt, str) else None
    return RequestOutput(f"refused-{index}", text, (), None, [completion], True, 0, RequestMetrics(0.0))


Key = TypeVar("Key")

_MAX_WAITS = 8
"""How often a step waits for other threads' calls. A loop makes fewer between two of its steps."""


class Steppable(ABC):
    """What a loop needs of an `Engine`."""

    core: Core
    validator: RequestValidator

    @abstractmethod
    def step(self, *, return_outputs: bool = True) -> StepResult: ...


def run_to_end(engine: Steppable, specs: Sequence[SpecOrRefusal], use_tqdm: bool) -> list[RequestOutput]:
    driver = Driver(engine, "generate")
    outputs = list(engine.core.owned_by(driver.in_order(specs, use_tqdm), driver.requests))
    driver.release()
    return outputs


def stream_text(engine: Steppable, spec: RequestSpec) -> Iterator[str]:
    driver = Driver(engine, "stream")
    yield from engine.core.owned_by(driver.pieces(spec), driver.requests)
    driver.release()


def as_completed(
    engine: Steppable, specs: Iterable[tuple[Key, SpecOrRefusal]]
) -> Iterator[tuple[Key, RequestOutput]]:
    """Run any number of requests, and hold only those that the engine has room for."""
    driver = Driver(engine, "as_completed")
    yield from engine.core.owned_by(driver.as_they_end(iter(specs)), driver.requests)
    driver.release()


class Driver:
    """The requests of one call such as `generate`, and the ways to run them."""

    def __init__(self, engine: Steppable, name: str) -> None:
        self._engine, self._core, self._name = engine, engine.core, name
        self.requests: list[Request] = []

    def in_order(
        self, specs: Sequence[SpecOrRefusal], use_tqdm: bool
    ) -> Generator[RequestOutput, None, None]:
        self._add([spec for spec in specs if isinstance(spec, RequestSpec)])
        self._step_to_end(use_tqdm)
        outputs = iter(self._outputs())
        for spec in specs:
            yield next(outputs) if isinstance(spec, RequestSpec) else spec

    def pieces(self, spec: RequestSpec) -> Generator[str, None, None]:
        self._add([spec])
        num_sent = 0
        while True:
            (completion,) = self._outputs()[0].outputs
            if piece := completion.text[num_sent:]:
                num_sent += len(piece)
                yield piece
            elif completion.finish_reason is None:
                self._share_step(self.requests)
            elif completion.error:
                raise RequestError(f"the request failed: {completion.error}")
            else:
                return

    def as_they_end(
        self, specs: Iterator[tuple[Key, SpecOrRefusal]]
    ) -> Generator[tuple[Key, RequestOutput], None, None]:
        keys: list[Key] = []  # one for each of `self.requests`
        # As many may wait as run, so that a step in which all end leaves the next one full.
        room = 2 * self._core.model.limits.max_num_seqs * len(self._core.replicas)
        while True:
            num_samples = sum(not sample.finish for request in self.requests for sample in request.samples)
            arrivals = []
            while num_samples < room and (item := next(specs, None)):
                key, spec = item
                if isinstance(spec, RequestOutput):
                    yield key, spec
                else:
                    keys.append(key)
                    arrivals.append(spec)
                    num_samples += spec.params.n
            if arrivals:
                self._add(arrivals)
            if not self.requests:
                return
            self._share_step(self.requests)
            yield from self._take_ended(keys)

    def release(self) -> None:
        """Discard the requests of a generator that has ended, without waiting for the next call."""
        with self._core.guard.call(self._name):
            self._core.catch_up()

    def _add(self, specs: Sequence[RequestSpec]) -> None:
        with self._core.guard.call(self._name):
            self._core.require_idle()
            self._core.add_all(specs, self.requests)

    def _share_step(self, awaited: Sequence[Request]) -> Sequence[Row]:
        """Run a step and return its rows, unless another thread runs one first or one of `awaited` ends."""
        guard, num_steps, num_waits = self._core.guard, self._core.num_steps, 0
        while True:
            num_calls = guard.num_calls
            with guard.stage(SHARING):
                if self._core.num_steps != num_steps or any(request.finished for request in awaited):
                    return ()
                # Other threads' calls go first, so that the requests which they are about to add can join.
                if guard.num_calls == num_calls or num_waits == _MAX_WAITS:
                    return self._engine.step(return_outputs=False).plan.rows
            num_waits += 1

    def _step_to_end(self, use_tqdm: bool) -> None:
        pending = {request.id: request for request in self.requests}
        totals = self._core.stats.totals
        num_tokens_before = totals["num_generated_tokens"]
        with progress("Generating", len(self.requests), "request", show=use_tqdm) as bar:
            for oldest in self.requests:
                while oldest.id in pending:
                    # Another thread's step, or an abort, may have ended it.
                    rows = () if oldest.finished else self._share_step([oldest])
                    ids = [oldest.id, *(row.request_id for row in rows)]
                    ended = [pending.pop(id_) for id_ in ids if id_ in pending and pending[id_].finished]
                    if use_tqdm:
                        num_tokens = totals["num_generated_tokens"] - num_tokens_before
                        bar.set_postfix_str(counted(num_tokens, "token"), refresh=False)
                        bar.update(len(ended))

    def _outputs(self) -> list[RequestOutput]:
        with self._core.guard.call(self._name):
            self._core.catch_up()
            return [request.output() for request in self.requests]

    def _take_ended(self, keys: list[Key]) -> list[tuple[Key, RequestOutput]]:
        with self._core.guard.call(self._name):
            self._core.require_idle()
            running = dict(zip(self.requests, keys, strict=True))
            ended = [request for request in self.requests if request.finished]
            outputs = [(running.pop(request), request.output()) for request in ended]
            self._core.discard(ended)
            self.requests[:], keys[:] = running.keys(), running.values()
            return outputs
