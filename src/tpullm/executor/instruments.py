"""Watches an engine's work on its devices: marks it for the profiler, and counts and shows compilations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import jax

from tpullm.base.progress import Stopwatch
from tpullm.batch.executor import Instruments
from tpullm.executor.compat import COMPILATION_EVENT
from tpullm.executor.compile_cache import keeping_first_programs
from tpullm.executor.memory import STEP, explaining_memory

_stopwatch: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)
"""It is set in a step or a warmup, so that a user's own compilations show nothing."""


class JaxInstruments(Instruments):
    _num_in_process = 0
    """JAX reports the compilations of the whole process. A program from its persistent cache counts too."""

    def step(self, number: int) -> AbstractContextManager[object]:
        watching = self._watching(jax.profiler.StepTraceAnnotation("tpullm.step", step_num=number))
        return watching if self.num_compilations else _first_step(watching)

    def warmup(self) -> AbstractContextManager[object]:
        return self._watching(jax.profiler.TraceAnnotation("tpullm.warmup"))

    @contextmanager
    def _watching(self, annotation: AbstractContextManager[object]) -> Iterator[None]:
        before, outer, stopwatch = JaxInstruments._num_in_process, _stopwatch.get(), Stopwatch()
        try:
            _stopwatch.set(stopwatch)
            with annotation, explaining_memory(STEP):
                yield
        finally:
            _stopwatch.set(outer)
            stopwatch.stop()
        self.num_compilations += JaxInstruments._num_in_process - before

    @staticmethod
    def on_start(event: str, value: float, **details: object) -> None:
        if event == COMPILATION_EVENT and (stopwatch := _stopwatch.get()):
            name = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
            stopwatch.start(f"Compiling {name}")

    @classmethod
    def on_end(cls, event: str, duration_secs: float, **details: object) -> None:
        if event == COMPILATION_EVENT:
            cls._num_in_process += 1
            if stopwatch := _stopwatch.get():
                stopwatch.stop()


@contextmanager
def _first_step(watching: AbstractContextManager[object]) -> Iterator[None]:
    with keeping_first_programs(), watching:
        yield


jax.monitoring.register_scalar_listener(JaxInstruments.on_start)
jax.monitoring.register_event_duration_secs_listener(JaxInstruments.on_end)
