"""A call inside a call: it may look, and a change is made, put off or refused."""

import gc
import itertools
from bisect import bisect
from contextlib import suppress
from typing import get_args

import pytest

from tests.engine.test_recovery import busy_scenario
from tests.helpers import finals, greedy, or_when_thorough, run, tokens
from tpullm import Engine, TpullmError
from tpullm.testing import replay, toy_engine
from tpullm.testing.faults import Interrupt, at_line, interrupted
from tpullm.testing.scenario import SMALL_TOY, Call

PROMPT = list(range(11))
CALLBACKS = ["processor", "drafter", "policy", "clock", "step_time"]


def calling_back(where, call):
    """An engine, and parameters, whose callback makes `call(engine)`. `PROMPT` takes it three steps."""
    busy = []

    def hook(result):
        if not busy:  # a policy is also asked by `plan`, and a clock by `add_request`
            busy.append(call)
            call(engine)
            busy.clear()
        return result

    class Plugin:
        def propose(self, contexts):
            return hook([[] for _ in contexts])

        def order(self, requests, state):
            return hook(requests)

        def victim(self, running, state):
            return running[-1]

    options = {
        "drafter": {"speculative_config": {"method": Plugin()}},
        "policy": {"scheduling_policy": Plugin()},
        "clock": {"clock": lambda: hook(0)},
        "step_time": {"step_time": lambda plan: hook(1)},
    }.get(where, {})
    engine = toy_engine(num_blocks=8, max_num_batched_tokens=4, check_invariants=True, record=True, **options)
    return engine, greedy(logits_processors=[lambda ids, logits: hook(logits)] * (where == "processor"))


def alone():
    return tokens(toy_engine(num_blocks=8), PROMPT, greedy())


@pytest.mark.parametrize("where", CALLBACKS)
def test_a_callback_may_look(where):
    seen = []

    def look(engine):
        seen.append((engine.state(), engine.stats(), str(engine), engine.trace, engine.params))
        engine.has_unfinished_requests()
        engine.check_invariants()
        if where == "policy":
            with pytest.raises(TpullmError, match=r"plan\(\) cannot run here"):
                engine.plan()
        else:
            engine.plan()

    engine, params = calling_back(where, look)
    engine.add_request(PROMPT, params, request_id="a")
    steps = run(engine)
    assert seen and len(steps) == 6 and finals(steps)["a"].outputs[0].token_ids == alone()
    assert replay(engine.trace).state() == engine.state()


@pytest.mark.parametrize("where", CALLBACKS)
def test_a_callback_may_not_step_or_change_the_weights(where):
    refused = set()

    def meddle(engine):
        for name, arguments in {
            "step": (),
            "warmup": (),
            "update_weights": (1,),
            "generate": ([1],),
            "chat": ([],),
            "beam_search": ([1],),
            "loglikelihood": ([1], [2]),
            **({} if where == "processor" else {"add_request": ([1],)}),
        }.items():
            with pytest.raises(TpullmError, match=rf"^{name}\(\) cannot run here, in the middle of"):
                getattr(engine, name)(*arguments)
            refused.add(name)

    engine, params = calling_back(where, meddle)
    assert tokens(engine, PROMPT, params) == alone() and len(refused) >= 7
    assert replay(engine.trace).state() == engine.state() and not engine.has_unfinished_requests()


@pytest.mark.parametrize("where", CALLBACKS)
def test_a_callback_may_abort_and_close(where):
    calls = []
    engine, params = calling_back(where, lambda engine: [call() for call in calls])
    engine.add_request([1], params, request_id="a")
    calls.append(lambda: engine.abort_request("a"))
    assert finals(run(engine))["a"].outputs[0].finish_reason == "abort"
    assert replay(engine.trace).state() == engine.state()

    engine.add_request([1], params)
    calls[:] = [engine.close]
    assert len(engine.step().outputs[0].outputs[0].token_ids) == 1
    with pytest.raises(TpullmError, match="closed"):
        engine.step()


def test_a_callback_may_use_another_engine():
    other, made = toy_engine(num_blocks=8), []
    engine, params = calling_back("drafter", lambda _: made.append(tokens(other, PROMPT, greedy())))
    assert [tokens(engine, PROMPT, params)] * 6 == made


@pytest.mark.parametrize("call", get_args(Call))
@pytest.mark.slow
@or_when_thorough("stride", 197, 7)
def test_a_call_at_any_line_of_a_step(call, stride):
    for at in itertools.chain(["executor", "drafter"], itertools.count(0, stride)):
        scenario = busy_scenario()
        reached = scenario.intrude(call, at)
        scenario.drain()
        if not reached:
            break
    assert at > 1000


def test_the_collector_may_end_a_stream_in_the_middle_of_generate():
    def fresh():
        return Engine(SMALL_TOY, block_size=2, num_blocks=12, max_model_len=16)

    prompts, params = [[1, 2, 3], [4]], greedy(3, ignore_eos=True)
    expected, collections = [output.outputs for output in fresh().generate(prompts, params)], []
    gc.disable()
    try:
        for line in itertools.count(0, 61):
            engine = fresh()
            cycle = [engine.stream([5], greedy(9, ignore_eos=True))]
            next(cycle[0])
            cycle.append(cycle)
            del cycle
            collections.clear()
            outputs = at_line(
                lambda engine=engine: engine.generate(prompts, params),
                line,
                lambda: collections.append(gc.collect(0)),
            )
            if not collections:
                break
            engine.check_invariants()
            assert [output.outputs for output in outputs] == expected and not engine.has_unfinished_requests()
    finally:
        gc.enable()
    assert line > 1000


@pytest.mark.parametrize("consume", [Engine.generate, lambda *given: list(Engine.stream(*given))])
def test_a_second_ctrl_c_at_any_line_leaves_no_request(consume):
    def is_pressed_twice(line):
        def press(ids, logits):
            pressed.append(line)
            raise KeyboardInterrupt if len(pressed) == 1 else ValueError

        engine, pressed = Engine(SMALL_TOY, num_blocks=8, max_model_len=16), []
        engine.add_request([3], greedy(2), request_id="other")
        with pytest.raises(KeyboardInterrupt) as last:  # whose traceback lives on, as at a prompt
            interrupted(lambda: consume(engine, [1], greedy(logits_processors=[press])), line)
        assert list(finals(run(engine))) == ["other"]
        return bool(pressed) if last.type is Interrupt else None

    first = bisect(range(4096), False, key=lambda line: is_pressed_twice(line) is not False)
    assert len(list(itertools.takewhile(is_pressed_twice, itertools.count(first)))) > 1


def test_a_step_is_run_again_if_its_processor_swallows_ctrl_c_in_a_call():
    def abort_once(engine):
        with suppress(Interrupt):
            while lines:
                interrupted(lambda: engine.abort_request("b"), lines.pop())
                finished.append(True)

    expected, finished = tokens(toy_engine(), [1], greedy()), []
    for line in itertools.count(0, 5):
        lines = [line]
        engine, params = calling_back("processor", abort_once)
        engine.add_request([1], params, request_id="a")
        engine.add_request([2], greedy(), request_id="b")
        with suppress(TpullmError):
            engine.step()
        assert finals(run(engine))["a"].outputs[0].token_ids == expected
        if finished:
            break
