"""Threads share an engine, and each gets what it would get alone."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from tqdm.auto import tqdm

from tests.helpers import greedy, tokens
from tpullm import Engine, TpullmError
from tpullm.engine.changes import Observer
from tpullm.engine.guard import CallGuard
from tpullm.testing import ToyModel, toy_engine
from tpullm.testing.faults import Interrupt, interrupted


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


class SlowSteps(Observer):
    """A step lasts until every other thread has ended or waits for the engine, as a real model's does."""

    def __init__(self):
        self.threads, self.ended = [], set()

    def before_execute(self, inputs):
        while any(self._is_busy(thread) for thread in self.threads):
            time.sleep(0)

    def _is_busy(self, thread):
        frame = sys._current_frames().get(thread.ident)
        waits = frame and frame.f_code is CallGuard.wait_in_queue.__code__
        return thread is not threading.current_thread() and thread not in self.ended and not waits

    def run(self, calls):
        """Make each call in a thread of its own, and return the results."""
        results = [None] * len(calls)

        def work(index):
            try:
                results[index] = calls[index]()
            finally:
                self.ended.add(threading.current_thread())

        self.threads = [threading.Thread(target=work, args=[i], daemon=True) for i in range(len(calls))]
        sys.setswitchinterval(100)  # so a thread gives way only where it blocks
        for thread in self.threads:
            thread.start()
        for thread in self.threads:
            thread.join()
        return results


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
DRIVERS = {
    "generate": lambda engine, text: texts(engine.generate([text, text + "a", text + "b"], greedy(25))),
    "chat": lambda engine, text: texts(
        engine.chat([{"role": "user", "content": text}], greedy(25), chat_template=TEMPLATE)
    ),
    "stream": lambda engine, text: "".join(engine.stream(text, greedy(25))),
    "as_completed": lambda engine, text: texts(dict(engine.as_completed([text] * 3, greedy(25))).values()),
    "beam_search": lambda engine, text: engine.beam_search(text, beam_width=2, max_tokens=25),
    "loglikelihood": lambda engine, text: [engine.loglikelihood(text, "a" * n) for n in range(1, 26)],
}


@pytest.mark.parametrize("drivers", [*([name] for name in DRIVERS), list(DRIVERS)], ids="+".join)
def test_sixteen_threads_take_about_the_steps_of_one_call(drivers):
    steps = SlowSteps()
    shared, alone = (
        Engine(ToyModel(40, letters=True, observers=own), num_blocks=256) for own in [(steps,), ()]
    )
    calls = list(zip(itertools.cycle(DRIVERS[name] for name in drivers), "abcdefghijklmnop"))
    results = steps.run([partial(driver, shared, text) for driver, text in calls])
    assert results == [driver(alone, text) for driver, text in calls]
    assert alone.state().num_steps == 16 * 25 and shared.state().num_steps <= 25 + 2


def test_a_short_call_does_not_wait_for_a_long_one():
    steps = SlowSteps()
    engine = Engine(ToyModel(observers=(steps,)), num_blocks=64)

    def steps_after(max_tokens):
        engine.generate([1], greedy(max_tokens))
        return engine.state().num_steps

    long, short = steps.run([partial(steps_after, 100), partial(steps_after, 3)])
    assert long == 100 and short <= 5


def test_a_thread_that_keeps_looking_does_not_stop_the_steps():
    steps, made = SlowSteps(), []
    engine = Engine(ToyModel(observers=(steps,)), num_blocks=64)

    def look():
        while not made:
            engine.stats()

    steps.run([lambda: made.extend(tokens(engine, [1], greedy(9))), look])
    assert made == tokens(toy_engine(), [1], greedy(9))


def test_a_callback_may_call_the_engine_while_others_wait_for_it():
    steps = SlowSteps()
    engine = Engine(ToyModel(observers=(steps,)), num_blocks=64)

    def meddle(ids, logits):
        with pytest.raises(TpullmError, match="in the middle of another call"):
            engine.generate([2])
        engine.check_invariants()
        return logits

    made = steps.run([partial(tokens, engine, [1], greedy(logits_processors=[meddle]))] * 3)
    assert made == [tokens(toy_engine(), [1], greedy())] * 3


def test_ctrl_c_in_one_thread_spares_those_behind_it():
    def press(ids, logits):
        if threading.current_thread() is steps.threads[0] and len(ids) > 1:
            raise KeyboardInterrupt
        return logits

    def interrupted_call():
        with pytest.raises(KeyboardInterrupt) as caught:
            engine.generate([1], greedy(200, logits_processors=[press]))
        return caught  # its traceback lives on, as at a prompt

    steps = SlowSteps()
    engine = Engine(ToyModel(observers=(steps,)), num_blocks=64, check_invariants=True)
    caught, *made = steps.run([interrupted_call, *[partial(tokens, engine, [2], greedy(20))] * 3])
    assert caught and made == [tokens(toy_engine(), [2], greedy(20))] * 3
    assert not engine.has_unfinished_requests()


def test_ctrl_c_at_any_line_of_the_guard_leaves_the_engine_open_to_every_thread():
    engine, tracebacks = toy_engine(num_blocks=8), []
    for line in range(500):
        try:
            interrupted(engine.stats, line)
            break
        except Interrupt as error:
            tracebacks.append(error)  # they live on, as at a prompt
        thread = threading.Thread(target=engine.step, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive() and engine.step().number == 2 * (line + 1)
    assert 10 < line < 499


def test_a_thread_does_not_wait_for_the_lock_that_ctrl_c_left_held_in_a_progress_bar():
    with ThreadPoolExecutor(1) as threads, tqdm.get_lock():
        assert len(threads.submit(tokens, toy_engine(), [1], greedy(3)).result(timeout=60)) == 3
