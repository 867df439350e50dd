import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import faulty_engine, finals, greedy, run
from tpullm import SamplingParams, StructuredOutputsParams, TpullmError, TraceError
from tpullm.testing import InjectedFault, Processor, load_trace, replay, toy_engine
from tpullm.testing.scenario import SMALL_TOY
from tpullm.testing.toy_model import TOY_SHAPE

SAMPLE = Path(__file__).with_name("trace-v1.jsonl")


def eventful(record=True):
    """An engine that has met most things, with its state and its result after each step."""
    speculation = {"method": "ngram", "prompt_lookup_min": 1}
    options = {
        "block_size": 2,
        "num_blocks": 9,
        "max_num_batched_tokens": 6,
        "speculative_config": speculation,
        "max_loras": 1,
    }
    engine, executor = faulty_engine(SMALL_TOY, record=record, **options)
    engine.add_request(
        "abcab", SamplingParams(n=2, seed=1, max_tokens=5, stop="ee", logprobs=1), metadata={"k": 1}
    )
    engine.add_request(
        [1], greedy(8, structured_outputs=StructuredOutputsParams(regex="[ab]cd[ab]")), request_id="é\n"
    )
    engine.add_request([2, 2], greedy(logits_processors=[Processor(2)], logit_bias={1: float("-inf")}))
    engine.add_request([3] * 4, greedy(prompt_logprobs=1), request_id="aborted")
    engine.add_lora("mine", 1)
    picture = {"prompt_token_ids": [1, 2], "multi_modal_data": {"image": np.ones((1, 3, 3), np.uint8)}}
    engine.add_request(picture, greedy(2, steering={0: [0.5] * TOY_SHAPE.hidden_size}), lora="mine")
    history = []
    while engine.has_unfinished_requests():
        executor.inject({2: "lose_pool", 4: "raise_in_select"}.get(len(history)))
        try:
            step = engine.step()
        except InjectedFault:
            step = None
        history.append((engine.state(), step))
        if len(history) == 7:
            engine.abort_request("aborted")
            engine.reset_prefix_cache()
            engine.update_weights(1)
    return engine, history


def test_a_saved_trace_rebuilds_every_step(tmp_path):
    engine, history = eventful()
    engine.trace.save(tmp_path / "a trace.jsonl")
    trace = load_trace(tmp_path / "a trace.jsonl")
    assert trace == engine.trace and trace.num_steps == len(history)
    for number, (state, _) in enumerate(history, 1):
        assert replay(trace, until=number, check_invariants=True).state() == state
    again = replay(trace, until=8)
    steps = run(again)
    assert steps == [step for _, step in history[8:]]
    assert [o.metrics for o in steps[-1]] == [o.metrics for o in history[-1][1]]


def test_the_stored_sample_of_version_1_opens_whole():
    trace = load_trace(SAMPLE)
    assert (trace.header["version"], trace.cut_off) == (1, False)
    ended = finals(run(replay(trace, until=8, check_invariants=True)))
    assert trace.num_steps == 13
    assert {name: [(c.text, c.finish_reason) for c in o.outputs] for name, o in ended.items()} == {
        "é\n": [("bcdb", "stop")],
        "0": [("ecfgf", "length"), ("fegb", "stop")],
        "2": [("a", "stop")],
        "4": [("bg", "length")],
    }


def test_a_file_cut_off_anywhere_opens_up_to_its_last_whole_step(tmp_path):
    engine, history = eventful(record=tmp_path / "live.jsonl")
    data = (tmp_path / "live.jsonl").read_bytes()
    counts = []
    for size in [*range(data.index(b"\n") + 1, len(data), 61), len(data)]:
        (tmp_path / "cut.jsonl").write_bytes(data[:size])
        trace = load_trace(tmp_path / "cut.jsonl")
        assert trace.cut_off and replay(trace).state().num_steps == trace.num_steps
        counts.append(trace.num_steps)
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, len(history))
    engine.close()
    assert load_trace(tmp_path / "live.jsonl") == engine.trace


def test_the_first_divergence_is_reported():
    trace = eventful()[0].trace
    header = json.loads(json.dumps(trace.header))
    header["limits"]["max_num_batched_tokens"] = 5
    with pytest.raises(TraceError, match=r"diverged at step 1: row 0 is \['0', 0, 0, 5, \d+\], and was"):
        replay(replace(trace, header=header))
    with pytest.raises(TraceError, match="until must be.*at most"):
        replay(trace, until=999)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "not a tpullm trace"),
        (lambda text: '{"traceEvents": []}', "not a tpullm trace"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2.*reads version 1"),
        (lambda text: text.replace('{"op":"abort"', "{oops"), r"line \d+: this is not a record"),
        (lambda text: text.replace('"rows"', '"row"'), r"'plan' record lacks \['rows'\]"),
        (lambda text: text.replace('"priority":0', '"priority":"x"'), "cannot be replayed"),
    ],
)
def test_a_foreign_newer_or_damaged_file_is_refused(spoil, message, tmp_path):
    (tmp_path / "bad.jsonl").write_text(spoil(SAMPLE.read_text()))
    with pytest.raises(TraceError, match=message):
        replay(tmp_path / "bad.jsonl")


def test_a_trace_saved_again_on_windows_opens(tmp_path):
    (tmp_path / "t.jsonl").write_text(SAMPLE.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load_trace(tmp_path / "t.jsonl") == load_trace(SAMPLE)


def test_an_engine_that_does_not_record_says_so():
    with pytest.raises(TpullmError, match="record=True"):
        _ = toy_engine().trace
