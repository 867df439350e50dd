"""Failures and Ctrl-C, at every line."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import faulty_engine, finals, greedy, or_when_thorough, run, tokens
from tpullm import Engine, RequestError, StructuredOutputsParams
from tpullm.testing import CacheGroup, InjectedFault, Scenario, toy_engine
from tpullm.testing.faults import Interrupt, interrupted
from tpullm.testing.scenario import SMALL_TOY
from tpullm.text.grammar.vocabulary import _Splitter


def busy_scenario():
    """Its next step admits, verifies drafts, scores a prompt, ends a request and reports an abort."""
    toy = replace(SMALL_TOY, groups=(CacheGroup(), CacheGroup(window=3)))
    s = Scenario(toy, "good", block_size=2, num_blocks=20, max_num_batched_tokens=12, check_invariants=False)
    s.add([1, 2, 3], max_tokens=3, logprobs=1, stop="dd", ignore_eos=True)
    s.add([4], max_tokens=7, structured_outputs=StructuredOutputsParams(regex="[a-d]{5}"))
    s.add([5, 5], "gone")
    s.step()
    s.abort("gone")
    s.add([1, 2, 3], max_tokens=2, prompt_logprobs=0, n=2, seed=1, temperature=1)
    return s


@pytest.mark.slow
@or_when_thorough("stride", 7, 1)
def test_ctrl_c_at_every_line_of_a_step(stride):
    for line in itertools.count(0, stride):
        scenario = busy_scenario()
        was_interrupted = scenario.interrupt(line)
        scenario.drain()
        if not was_interrupted:
            break
    assert line > 1000


@pytest.mark.slow
@or_when_thorough("stride", 3, 1)
def test_ctrl_c_at_every_line_of_a_recovery(stride):
    for line in itertools.count(0, stride):
        scenario = busy_scenario()
        assert not scenario.fail("lose_pool")
        try:
            interrupted(scenario.engine.state, line)
        except Interrupt:
            scenario.drain()
        else:
            break
    assert line > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.generate([[1, 2]], greedy(2)),
        lambda engine: list(engine.stream([1, 2], greedy(2))),
        lambda engine: engine.abort_request(engine.add_request([1], greedy(n=2))),
    ],
    ids=["generate", "stream", "add and abort"],
)
@or_when_thorough("stride", 5, 1)
def test_ctrl_c_at_every_line_of_a_call_spares_other_requests(call, stride, request):
    expected = Engine(SMALL_TOY, num_blocks=8).generate([3], greedy(5, ignore_eos=True))[0].outputs
    for line in itertools.count(0, stride):
        engine = Engine(SMALL_TOY, num_blocks=8, max_model_len=16)
        engine.add_request([3], greedy(5, ignore_eos=True), request_id="other")
        try:
            interrupted(lambda engine=engine: call(engine), line)
            break
        except Interrupt:
            engine.check_invariants()
            ended = finals(run(engine))
            assert ended.pop("other").outputs == expected
            assert not ended or "abort" in request.node.name
    assert line > 100


def test_a_lost_pool_is_rebuilt_and_a_kept_one_keeps_its_cache():
    for fault, cached in (("raise_in_select", 2), ("lose_pool", 0)):
        engine, executor = faulty_engine(block_size=4)
        engine.add_request([1] * 9, greedy(6), request_id="a")
        engine.step()
        executor.inject(fault)
        with pytest.raises(InjectedFault):
            engine.step()
        assert engine.state().num_cached_blocks == cached
        assert finals(run(engine))["a"].outputs[0].token_ids == tokens(toy_engine(), [1] * 9, greedy(6))


def test_a_generate_that_raises_takes_only_its_own_requests_with_it():
    engine, executor = faulty_engine()
    engine.add_request([1], greedy(), request_id="other")
    executor.inject("raise_in_forward")
    with pytest.raises(InjectedFault):
        engine.generate([[2], [3]], greedy())
    assert list(finals(run(engine))) == ["other"]


def test_blocks_that_met_nan_in_mid_prompt_are_dropped():
    engine, executor = faulty_engine(block_size=2, max_num_batched_tokens=4)
    engine.add_request([1] * 12, greedy())
    engine.step()
    executor.inject("nan")
    assert engine.step().outputs[0].outputs[0].finish_reason == "error"
    assert engine.state().num_cached_blocks == 0


def test_a_stream_raises_its_error_and_aborts_when_closed():
    engine, executor = faulty_engine(SMALL_TOY)
    pieces = engine.stream([1], greedy(9, ignore_eos=True))
    next(pieces)
    assert engine.has_unfinished_requests()
    pieces.close()
    assert not engine.has_unfinished_requests()
    executor.inject("nan")
    with pytest.raises(RequestError, match="NaN"):
        list(engine.stream([1], greedy()))


@pytest.mark.parametrize("drafts", [None, "ngram"])
def test_ctrl_c_while_llguidance_calls_back_is_no_failure_of_the_grammar(monkeypatch, drafts):
    s = Scenario(drafts=drafts, num_blocks=16)
    s.add([1], max_tokens=12, structured_outputs=StructuredOutputsParams(regex="[ab]{2}cdc[ab]{2}dcd"))
    split, calls = _Splitter.__call__, itertools.count()

    def once_interrupted(splitter, data):
        if not next(calls):
            raise KeyboardInterrupt
        return split(splitter, data)

    monkeypatch.setattr(_Splitter, "__call__", once_interrupted)
    with pytest.raises(KeyboardInterrupt):
        s.step(12)
    s.drain()


def test_captured_rows_keep_their_positions_when_the_first_sample_fails():
    engine, executor = faulty_engine()
    params = greedy(2, n=2, capture="layers.0.resid_post")
    (whole,) = engine.generate([1, 2, 3], params)
    executor.inject("nan", row=0)
    first, second = engine.generate([1, 2, 3], params)[0].outputs
    rows, wanted = (sample.captured["layers.0.resid_post"] for sample in (second, whole.outputs[1]))
    assert first.error and np.isnan(rows[:2]).all() and rows[2:].tolist() == wanted[2:].tolist()
