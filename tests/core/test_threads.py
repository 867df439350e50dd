"""Threads that share an engine take turns, and each gets what it would get alone."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import greedy
from tpullm import Engine, TpullmError
from tpullm.testing import ToyModel, toy_engine


@pytest.fixture(autouse=True)
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_each_thread_gets_its_own_tokens():
    def work(engine, index):
        prompts = [[1 + index] * (3 + i) for i in range(12)]
        made = [engine.generate(prompt, greedy(9))[0].outputs[0].text for prompt in prompts]
        engine.abort_request(engine.add_request(prompts[0], greedy(9)))
        engine.check_invariants()
        return made + ["".join(engine.stream(prompt, greedy(9))) for prompt in prompts]

    shared, alone = (Engine(ToyModel(40, letters=True), block_size=4, num_blocks=12) for _ in range(2))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, [shared] * 4, range(4))) == [work(alone, index) for index in range(4)]


def test_closing_ends_another_threads_call():
    engine, started = toy_engine(), threading.Event()
    endless = greedy(16_000, logits_processors=[lambda ids, logits: started.set() or logits])

    def generate_for_ever():
        while True:
            engine.generate([1], endless)

    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(generate_for_ever)
        started.wait()
        engine.close()
        with pytest.raises(TpullmError, match="closed"):
            call.result()
