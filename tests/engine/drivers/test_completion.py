"""`engine.as_completed`."""

import gc
import itertools
import sys

import pytest

from tests.helpers import greedy, run
from tpullm import RequestError, SamplingParams
from tpullm.testing import toy_engine
from tpullm.testing.faults import Interrupt, interrupted


def test_outputs_are_generates_and_come_as_they_end():
    prompts, params = [[i, i] for i in range(9)], [SamplingParams(max_tokens=9 - i, seed=i) for i in range(9)]
    done = list(toy_engine(check_invariants=True).as_completed(iter(prompts), iter(params)))
    assert [index for index, _ in done] == list(range(9))[::-1]
    assert [output for _, output in done][::-1] == toy_engine().generate(prompts, params)


def test_an_endless_iterable_is_read_only_as_there_is_room_and_memory_stays_flat():
    engine, counter, sizes = toy_engine(max_num_seqs=4, num_blocks=16), itertools.count(), []
    results = engine.as_completed(([i % 256, 1] for i in counter), greedy(2))
    for _ in range(3):
        assert len(list(itertools.islice(results, 600))) == 600
        gc.collect()
        sizes.append(sys.getallocatedblocks())
    assert next(counter) <= 1808 and sizes[2] - sizes[1] < 200
    results.close()
    assert not engine.has_unfinished_requests()


def test_a_refused_prompt_raises_or_is_returned():
    engine = toy_engine()
    done = dict(engine.as_completed([[1], [], [2]], greedy(), on_error="return"))
    assert [done[i].outputs[0].finish_reason for i in range(3)] == ["length", "error", "length"]
    with pytest.raises(RequestError, match="prompt 1: the prompt is empty"):
        list(engine.as_completed([[1], []], greedy()))
    with pytest.raises(RequestError, match="more prompts than sampling_params"):
        list(engine.as_completed([[1], [2]], [greedy()]))
    with pytest.raises(RequestError, match="an iterable of prompts"):
        engine.as_completed("one text")
    assert not engine.has_unfinished_requests()


def test_the_engine_may_be_used_between_outputs():
    engine = toy_engine(check_invariants=True)
    results = engine.as_completed([[1], [2], [3]], [greedy(1), greedy(5), greedy(9)])
    assert next(results)[0] == 0
    engine.abort_request("1")
    run(engine)
    assert [(i, output.outputs[0].finish_reason) for i, output in results] == [(1, "abort"), (2, "length")]


def test_ctrl_c_anywhere_leaves_nothing_behind():
    for line in range(0, 2500, 13):
        engine = toy_engine(num_blocks=16)
        try:
            interrupted(lambda engine=engine: list(engine.as_completed([[1], [2]], greedy(2))), line)
        except Interrupt:
            assert not engine.has_unfinished_requests()
            engine.check_invariants()
        else:
            break
    assert line > 500
