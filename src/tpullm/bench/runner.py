"""Plays a workload against an engine, as its clients would."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from tpullm.base.arguments import config_check as check
from tpullm.bench.prompts import Prompts
from tpullm.bench.report import Report, Timing
from tpullm.bench.simulator import Simulator
from tpullm.bench.workload import Request
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams


def run(
    engine: Engine,
    workload: Iterable[Request],
    *,
    max_concurrency: int | None = None,
    goodput: Mapping[str, float] | None = None,
    percentiles: Sequence[float] = (90, 99),
    warmup: bool = True,
) -> Report:
    """Send each request at its time, but never more than `max_concurrency` at once, and time the answers.

    `goodput` has targets in milliseconds for any of "ttft", "tpot" and "e2el". The engine must be idle, and
    its prefix cache is emptied first. Time in which it has nothing to do is counted, but not waited for.
    """
    if not isinstance(engine, Engine):
        raise check.refuse("engine", engine, "an Engine or a Simulator")
    requests = _checked_workload(workload, engine)
    limit = len(requests) if max_concurrency is None else check.integer("max_concurrency", max_concurrency, 1)
    targets, shares = checked_targets(goodput), checked_percentiles(percentiles)
    if engine.has_unfinished_requests():
        raise ConfigError("the engine has unfinished requests, which would spoil the timing; run them first")
    if warmup:
        engine.warmup()
    engine.reset_prefix_cache()

    before, clients = engine.stats(), _Clients(engine, requests, limit)
    duration = clients.play()
    after, errors = engine.stats(), clients.errors
    if not clients.completed:
        raise RequestError(f"all {len(requests)} requests failed; {errors[0]}")
    notes = [f"{len(errors)} failed, first {errors[0]}"] if errors else []
    if short := sum(t.num_output_tokens < requests[i].output_len for i, t in clients.completed.items()):
        notes.append(f"{short} outputs were cut short by max_model_len or the KV pool")
    admitted = after.num_admitted_tokens - before.num_admitted_tokens
    return Report(
        _basis(engine),
        duration,
        [timing for _, timing in sorted(clients.completed.items())],
        errors,
        notes,
        (after.num_cached_tokens - before.num_cached_tokens) / admitted,
        after.num_preemptions - before.num_preemptions,
        targets,
        shares,
    )


def checked_targets(goodput: object) -> dict[str, float]:
    if not isinstance(goodput, Mapping | None):
        raise check.refuse("goodput", goodput, 'a dict of milliseconds, such as {"ttft": 500}')
    check.names("goodput", goodput or {}, ["ttft", "tpot", "e2el"], {})
    return {name: check.number(f"goodput's {name}", ms, 0) for name, ms in (goodput or {}).items()}


def checked_percentiles(percentiles: object) -> list[float]:
    values = check.items("percentiles", percentiles, "a list of numbers")
    return [check.number("a percentile", share, 0, 100) for share in values]


def _checked_workload(workload: object, engine: Engine) -> tuple[Request, ...]:
    wanted = "a list of at least one bench.Request, as from synthetic or read_workload"
    requests = check.items("workload", workload, wanted)
    if not requests or not all(isinstance(request, Request) for request in requests):
        raise check.refuse("workload", workload, wanted)
    if engine.tokenizer is None and any(isinstance(request.prompt, str) for request in requests):
        raise ConfigError(
            "the workload has text prompts, and this engine has no tokenizer to count their tokens; "
            "give it the tokenizer option, or give lengths in place of the text"
        )
    return requests


def _basis(engine: Engine) -> str:
    if isinstance(engine, Simulator):
        return engine.basis
    is_wall_clock = engine.clock is time.monotonic
    return "Measured on the wall clock" if is_wall_clock else "Timed by the engine's own clock"


class _Clients:
    """The clients of a run. Their time is the engine's less `_origin`, which moves back to skip a wait."""

    def __init__(self, engine: Engine, requests: Sequence[Request], limit: int) -> None:
        self._engine, self._prompts = engine, Prompts(engine.vocab_size, engine.tokenizer)
        self._unsent = deque(sorted(enumerate(requests), key=lambda pair: pair[1].arrival_time))
        self._free_since = deque([0.0] * min(limit, len(requests)))
        self._open: dict[str, Timing] = {}
        self._origin = engine.clock()
        self.completed: dict[int, Timing] = {}
        self.errors: list[str] = []

    def play(self) -> float:
        """Return the run's duration. However it ends, the engine is left without these requests."""
        engine, timings = self._engine, self._open
        try:
            while self._unsent or timings:
                self._send_due()
                outputs = engine.step().outputs if timings else ()
                now = self._now()
                for output in outputs:
                    timings[output.request_id].times.append(now)
                    if output.finished:
                        self._finish(output, now)
        except BaseException:
            engine.abort_request(list(timings))
            engine.step()
            raise
        return now

    def _now(self) -> float:
        return self._engine.clock() - self._origin

    def _send_due(self) -> None:
        now = self._now()
        while self._unsent and self._free_since:
            index, request = self._unsent[0]
            # One that came in mid-step has waited since then. Waiting for a free client does not count.
            sent = max(request.arrival_time, self._free_since[0])
            if sent > now:
                if self._open:
                    return
                self._origin, now = self._origin - (sent - now), sent
            self._unsent.popleft()
            self._send(index, request, sent)

    def _send(self, index: int, request: Request, sent: float) -> None:
        engine, name = self._engine, str(index)
        prompt = self._prompts.token_ids(name, request)
        detokenize = not isinstance(engine, Simulator)
        params = SamplingParams(
            temperature=0, max_tokens=request.output_len, ignore_eos=True, detokenize=detokenize
        )
        self._open[name] = Timing(sent, len(prompt))
        try:
            engine.add_request(
                prompt,
                params,
                request_id=name,
                priority=request.priority,
                arrival_time=self._origin + sent,
                metadata=request.metadata,
            )
        except RequestError as error:
            del self._open[name]
            self.errors.append(f"request {index}: {error}")
        else:
            self._free_since.popleft()

    def _finish(self, output: RequestOutput, now: float) -> None:
        timing, sample = self._open.pop(output.request_id), output.outputs[0]
        self._free_since.append(now)
        if sample.finish_reason in ("error", "abort"):
            self.errors.append(f"request {output.request_id}: {sample.error or 'aborted'}")
        else:
            timing.num_output_tokens = len(sample.token_ids)
            self.completed[int(output.request_id)] = timing
