"""One thread that steps an engine for callers who cannot, such as the handlers of an event loop.

It steps only while someone waits. A caller who is slow to ask again gets all that came since in one output,
so nothing piles up.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tpullm.engine.drivers.generation import Steppable
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.sched.request import Request, RequestSpec

_LEAST_PAUSE, _PAUSE_A_ROW = 0.02, 0.004
"""The seconds between two reports to a stream. A report takes time from every row of a batch."""

_log = logging.getLogger(__name__)


class Job:
    """The requests of one call. Closing or dropping it aborts them before the engine does anything else."""

    def __init__(self, specs: Sequence[RequestSpec], is_streamed: bool) -> None:
        self.specs, self.is_streamed = specs, is_streamed
        self.requests: list[Request] = []
        self.owner = _never_run()
        """The core discards the requests once this has ended. Any thread or finalizer may end it."""
        self.error: BaseException | None = None
        """What whoever waits for it is given, once it has been closed."""
        self.reported_at, self.num_tokens_reported = -math.inf, 0

    @property
    def num_tokens(self) -> int:
        return sum(len(sample.output_ids) for request in self.requests for sample in request.samples)

    def close(self, error: BaseException | None = None) -> None:
        self.error = error or RequestError("the request was aborted")
        self.owner.close()


def _never_run() -> Generator[None, None, None]:
    yield


class _Waiter(NamedTuple):
    job: Job
    future: Future[list[RequestOutput]]


class Stepper:
    def __init__(self, engine: Steppable) -> None:
        self._engine, self._core = engine, engine.core
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid, self._thread = os.getpid(), ThreadPoolExecutor(1, "tpullm-stepper")
        self._arrivals: deque[_Waiter] = deque()
        self._next_run: Future[None] | None = None
        self._num_rows, self._has_failed = 0, False  # These are of the last step.

    def outputs(self, job: Job) -> Future[list[RequestOutput]]:
        """Return a future of the job's outputs: its last ones, or if it is streamed, any with news."""
        if self._pid != os.getpid():  # A forked child has no thread, and would wait for ever.
            self._start_afresh()
        waiter = _Waiter(job, Future())
        self._arrivals.append(waiter)
        if (run := self._next_run) is None or run.running() or run.done():
            self._next_run = self._thread.submit(self._run)
        return waiter.future

    def _run(self) -> None:
        waiters: list[_Waiter] = []
        try:
            while self._arrivals or waiters:
                while self._arrivals:
                    self._admit(self._arrivals.popleft(), waiters)
                if waiters := self._report(waiters):
                    self._step(waiters)
        except BaseException as error:  # The engine may have been closed. Nobody is left waiting.
            for waiter in waiters:
                _fail(waiter, error)

    def _admit(self, waiter: _Waiter, waiters: list[_Waiter]) -> None:
        job, core = waiter.job, self._core
        if not waiter.future.set_running_or_notify_cancel():
            return
        try:
            if not job.requests:
                with core.guard.call("add_request"):
                    core.require_idle()
                    core.owned_by(job.owner, job.requests)
                    core.add_all(job.specs, job.requests)
        except Exception as error:
            _fail(waiter, error)
        else:
            waiters.append(waiter)

    def _report(self, waiters: Sequence[_Waiter]) -> list[_Waiter]:
        """Give their outputs to the waiters whose turn has come, and return the others."""
        now, pause = time.monotonic(), max(_LEAST_PAUSE, _PAUSE_A_ROW * self._num_rows)
        still_waiting = []
        with self._core.guard.call("step"):
            self._core.require_idle()
            for waiter in waiters:
                job = waiter.job
                is_due = job.is_streamed and now >= job.reported_at + pause
                has_news = is_due and job.num_tokens != job.num_tokens_reported
                if job.error:
                    _fail(waiter, job.error)
                elif has_news or all(request.finished for request in job.requests):
                    job.reported_at, job.num_tokens_reported = now, job.num_tokens
                    waiter.future.set_result([request.output() for request in job.requests])
                else:
                    still_waiting.append(waiter)
        return still_waiting

    def _step(self, waiters: list[_Waiter]) -> None:
        """Run a step. One that fails loses nothing, so only a second failure costs a job: the newest."""
        try:
            self._num_rows = len(self._engine.step(return_outputs=False).plan.rows)
            self._has_failed = False
        except Exception as error:
            if self._has_failed:
                waiters.sort(key=lambda waiter: waiter.job.requests[0].arrival)
                _fail(waiters.pop(), error)
            else:
                _log.exception("A step failed, and will be run again")
            self._has_failed = True


def _fail(waiter: _Waiter, error: BaseException) -> None:
    waiter.job.close()  # It does not keep this error, whose traceback would keep it.
    if not waiter.future.done():
        waiter.future.set_exception(error)
