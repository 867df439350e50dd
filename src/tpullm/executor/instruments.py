"""Marks steps for `jax.profiler`, and counts what they compile."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax

from tpullm.batch.executor import Instruments
from tpullm.executor.compat import COMPILATION_EVENT


class JaxInstruments(Instruments):
    _num_in_process = 0
    """JAX reports the compilations of the whole process."""

    def step(self, number: int) -> AbstractContextManager[object]:
        return self._counting(jax.profiler.StepTraceAnnotation("tpullm.step", step_num=number))

    def warmup(self) -> AbstractContextManager[object]:
        return self._counting(jax.profiler.TraceAnnotation("tpullm.warmup"))

    @contextmanager
    def _counting(self, annotation: AbstractContextManager[object]) -> Iterator[None]:
        before = JaxInstruments._num_in_process
        with annotation:
            yield
        self.num_compilations += JaxInstruments._num_in_process - before

    @classmethod
    def listen(cls, event: str, duration_secs: float, **details: object) -> None:
        cls._num_in_process += event == COMPILATION_EVENT


jax.monitoring.register_event_duration_secs_listener(JaxInstruments.listen)
