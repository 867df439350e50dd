"""Work is counted in lines of tpullm, and memory in what is still alive."""

import gc
import os
import sys
import weakref

import numpy as np
import pytest

import tpullm
from tests.helpers import greedy, run
from tpullm import Engine
from tpullm.batch.media import EncoderInput
from tpullm.testing import replay, toy_engine
from tpullm.testing.scenario import SMALL_TOY


def lines_run(call):
    count, package, previous = 0, os.path.dirname(tpullm.__file__), sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("drive", ["step", "generate"])
def test_work_is_linear_in_n(drive):
    def work(n):
        engine, params = toy_engine(num_blocks=16, max_num_seqs=8), greedy(1, n=n)
        if drive == "generate":
            return lines_run(lambda: engine.generate([1], params))
        engine.add_request([1], params)
        return lines_run(lambda: run(engine))

    assert work(512) < 8.2 * work(64)


def test_the_engines_work_for_a_policy_and_its_trace_are_linear_in_the_queue():
    class NewestFirst:
        def order(self, requests, state):
            assert len(state.running) < 4 or len(requests) == 4
            return requests[::-1]

        def victim(self, running, state):
            return running[-1]

    def work(count):
        engine = toy_engine(num_blocks=16, max_num_seqs=4, scheduling_policy=NewestFirst(), record=True)
        lines = lines_run(lambda: engine.generate([[1]] * count, greedy(2)))
        chosen = sum(len(answer) for record in engine.trace.records for answer in record.get("choices", ()))
        return np.array([lines, chosen, lines_run(lambda: replay(engine))])

    assert all(work(128) < 8.2 * work(16))


def test_an_output_keeps_the_samples_as_they_were_at_its_step():
    engine = toy_engine(num_blocks=16, max_num_seqs=2)
    engine.add_request([1], greedy(2, n=3))
    lengths = [[len(sample.token_ids) for sample in step.outputs[0].outputs] for step in run(engine)]
    assert lengths == [[1, 1, 0], [2, 2, 0], [2, 2, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    "end",
    [
        lambda engine, *request: engine.generate(*request),
        lambda engine, *request: list(engine.stream(*request)),
        lambda engine, *request: (next(engine.stream(*request)), engine.state()),
        lambda engine, *request: (engine.add_request(*request), run(engine)),
        lambda engine, *request: (engine.abort_request(engine.add_request(*request)), engine.step()),
        lambda engine, *request: (engine.add_request(*request), engine.step(), engine.close()),
        lambda engine, prompt, _: engine.beam_search(prompt, beam_width=2, max_tokens=2),
    ],
    ids=["generate", "stream", "dropped stream", "step", "abort", "close", "beams"],
)
def test_a_request_that_has_ended_frees_its_pixels_without_the_collector(end, monkeypatch):
    def watched(*arguments, of=EncoderInput.of):
        copies.append(weakref.ref((picture := of(*arguments)).data))
        return picture

    engine, copies = Engine(SMALL_TOY, num_blocks=8, max_model_len=16), []
    monkeypatch.setattr(EncoderInput, "of", watched)
    prompt = {"prompt_token_ids": [1, 2], "multi_modal_data": {"image": np.ones((1, 3, 3), np.uint8)}}
    gc.disable()
    try:
        end(engine, prompt, greedy(3, ignore_eos=True))
        assert [copy() is None for copy in copies] == [True]
    finally:
        gc.enable()
