"""Marks steps for `jax.profiler`, and counts what they compile."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax

from tpullm.batch.executor import Instruments
from tpullm.executor.compat import COMPILATION_EVENT


class JaxInstruments(Instruments):
    _everyones = 0
    """JAX tells of the compilations of the whole process."""

    def step(self, number: int) -> AbstractContextManager[object]:
        return self._watch(jax.profiler.StepTraceAnnotation("tpullm.step", step_num=number))

    def warmup(self) -> AbstractContextManager[object]:
        return self._watch(jax.profiler.TraceAnnotation("tpullm.warmup"))

    @contextmanager
    def _watch(self, annotation: AbstractContextManager[object]) -> Iterator[None]:
        before = JaxInstruments._everyones
        with annotation:
            yield
        self.num_compilations += JaxInstruments._everyones - before

    @classmethod
    def listen(cls, event: str, duration_secs: float, **details: object) -> None:
        cls._everyones += event == COMPILATION_EVENT


jax.monitoring.register_event_duration_secs_listener(JaxInstruments.listen)
