"""The life of a request, on the simulator."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

from tests.helpers import events, finals, greedy, run, tokens
from tpullm import ConfigError, Engine, RequestError, SamplingParams, StructuredOutputsParams, TpullmError
from tpullm.testing import toy_engine


def test_the_package_and_the_simulator_do_not_import_jax_or_hypothesis():
    code = """
import sys, tpullm.testing
tpullm.testing.toy_engine().generate([1], tpullm.SamplingParams())
assert not {"jax", "hypothesis"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_outputs_are_cumulative_built_in_and_never_change():
    engine = toy_engine(step_time=lambda plan: 0.5 * plan.num_tokens)
    engine.add_request(np.array([1, 2, 3]), greedy(3, logprobs=1))
    outputs = [output for step in run(engine) for output in step]
    last = outputs[-1].outputs[0]
    assert [output.outputs[0].token_ids for output in outputs] == [last.token_ids[:n] for n in (1, 2, 3)]
    assert [(len(o.outputs[0].logprobs), o.finished) for o in outputs] == [(1, False), (2, False), (3, True)]
    assert {type(id_) for id_ in last.token_ids + outputs[0].prompt_token_ids} == {int}
    assert last.cumulative_logprob == sum(
        entry[id_].logprob for id_, entry in zip(last.token_ids, last.logprobs, strict=True)
    )
    metrics = outputs[-1].metrics
    assert (metrics.arrival_time, metrics.scheduled_ts, metrics.first_token_ts, metrics.last_token_ts) == (
        0,
        0,
        1.5,
        2.5,
    )
    assert pickle.loads(pickle.dumps(outputs)) == outputs


@pytest.mark.parametrize("num_steps", range(8))
def test_abort_in_any_state_frees_all_and_reports_once(num_steps):
    engine = toy_engine(block_size=2, num_blocks=9, max_num_batched_tokens=5, check_invariants=True)
    engine.add_request([1] * 4, greedy(12), request_id="other")
    engine.add_request([2] * 7, SamplingParams(n=2, max_tokens=9), request_id="a")
    for _ in range(num_steps):
        engine.step()
    engine.abort_request("a")
    engine.abort_request(["a", "unknown"])
    state = engine.state()
    assert {view.id for view in state.running + state.waiting} == {"other"}
    steps = run(engine)
    assert [c.finish_reason for o in steps[0] if o.request_id == "a" for c in o.outputs] == ["abort"] * 2
    assert events(steps, "finished") == ["a", "other"]


def test_an_id_is_refused_while_live_and_free_after_an_abort():
    engine = toy_engine()
    engine.add_request([1], greedy(1), request_id="1")
    with pytest.raises(RequestError, match="'1' is in use"):
        engine.add_request([2], greedy(1), request_id="1")
    assert engine.add_request([2], greedy(1)) != "1"
    engine.abort_request("1")
    engine.add_request([3], greedy(1), request_id="1")
    assert [o.outputs[0].finish_reason for o in engine.step() if o.request_id == "1"] == ["abort", "length"]


def test_generate_leaves_other_requests_outputs_for_the_next_step():
    engine = toy_engine()
    engine.add_request([1], greedy(2), request_id="mine")
    assert [o.prompt_token_ids for o in engine.generate([[5, 6], [7]], [greedy(5), greedy(1)])] == [
        [5, 6],
        [7],
    ]
    assert engine.has_unfinished_requests()
    (step,) = run(engine)
    assert list(finals([step])) == ["mine"] and {event.request_id for event in step.events} == {"mine"}


def test_a_refused_prompt_starts_nothing_or_is_returned():
    engine = toy_engine()
    with pytest.raises(RequestError, match=r"prompt 1: prompt_token_ids\[0\].*at most 255.*256"):
        engine.generate([[1], [256]], greedy())
    assert not engine.has_unfinished_requests()
    good, bad = engine.generate([[1], []], greedy(), on_error="return")
    assert good.outputs[0].finish_reason == "length"
    assert bad.finished and bad.outputs[0].finish_reason == "error" and "empty" in bad.outputs[0].error


def test_samples_differ_and_repeat_under_a_seed():
    def samples(engine, **fields):
        return [tuple(c.token_ids) for c in engine.generate([1, 2], SamplingParams(n=4, **fields))[0].outputs]

    engine = toy_engine()
    assert len(set(samples(engine, seed=3))) == 4
    assert samples(engine, seed=3) == samples(toy_engine(seed=9), seed=3) != samples(engine, seed=4)
    assert samples(engine) != samples(engine)
    assert samples(toy_engine(seed=1)) == samples(toy_engine(seed=1)) != samples(toy_engine(seed=2))


def test_nothing_outlives_its_request_and_close_is_final():
    class Tag:
        pass

    with toy_engine(check_invariants=True, speculative_config={"method": "ngram"}) as engine:
        tag = Tag()
        alive = weakref.ref(tag)
        engine.add_request([1, 2, 3], greedy(), metadata=tag)
        del tag
        run(engine)
        engine.step()
        gc.collect()
        assert alive() is None
    engine.close()
    with pytest.raises(TpullmError, match="closed"):
        engine.step()


def test_a_processor_may_abort_requests_in_mid_step():
    engine = toy_engine(check_invariants=True)
    quit_ = greedy(logits_processors=[lambda ids, logits: (engine.abort_request(["a", "b"]), logits)[1]])
    for name, params in (("a", quit_), ("b", greedy()), ("c", greedy())):
        engine.add_request([1, 2], params, request_id=name)
    ended = finals(run(engine))
    assert [ended[name].outputs[0].finish_reason for name in "abc"] == ["abort", "abort", "length"]
    assert ended["c"].outputs[0].token_ids == tokens(toy_engine(), [1, 2], greedy())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": -1}, r"temperature must be a number \(at least 0.*got -1"),
        ({"temperature": float("nan")}, "temperature.*got nan"),
        ({"top_p": 0}, "top_p.*above 0"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"n": True}, "n must be an integer"),
        ({"n": 10**9}, "at most 16384"),
        ({"max_tokens": -1}, "max_tokens.*at least 0"),
        ({"min_tokens": 17}, r"min_tokens \(17\).*max_tokens \(16\)"),
        ({"stop": ["a", ""]}, "stop must be.*none of them empty"),
        ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"logit_bias": {1: float("inf")}}, r"logit_bias\[1\]"),
        ({"logits_processors": [3]}, "list of functions"),
        ({"ignore_eos": "no"}, "True or False"),
        ({"stop": "a", "detokenize": False}, "detokenize=True"),
        (
            {"ignore_eos": True, "structured_outputs": StructuredOutputsParams(regex="a")},
            "ignore_eos cannot be used",
        ),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"max_new_tokens": 1}, "use max_tokens"),
        ({"best_of": 2}, "cumulative_logprob"),
    ],
)
def test_bad_sampling_params(fields, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**fields)


def test_sampling_params_keep_their_own_copies():
    ids, bias = [1], {1: 2.0}
    params = SamplingParams(stop_token_ids=ids, logit_bias=bias)
    ids.append(2), bias.clear()
    assert (params.stop_token_ids, params.logit_bias) == ((1,), {1: 2.0})
    assert pickle.loads(pickle.dumps(params)) == params


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ([], {}, "empty"),
        ([1, -1], {}, r"prompt_token_ids\[1\].*got -1"),
        ([1.0], {}, "must be an integer"),
        (np.ones((2, 2), int), {}, "must be an integer"),
        (b"ab", {}, "a string, a list of token ids or a dict"),
        (None, {}, "got None"),
        ("text", {}, "no tokenizer"),
        ({"prompt_tokens_ids": [1]}, {}, "did you mean 'prompt_token_ids'"),
        ({"prompt_token_ids": [1], "cache_salt": 1}, {}, "cache_salt must be a string"),
        ([1], {"sampling_params": {"n": 1}}, "must be a SamplingParams"),
        ([1], {"sampling_params": greedy(logprobs=21)}, "logprobs=21.*limit of 20"),
        ([1], {"sampling_params": greedy(logit_bias={256: 1})}, "logit_bias holds 256.*below 256"),
        ([1], {"sampling_params": greedy(stop="x")}, "stop needs a tokenizer"),
        ([1], {"request_id": 1}, "request_id must be a string"),
        ([1], {"priority": "high"}, "priority must be an integer"),
        ([1], {"max_tokens": 3}, "put it in SamplingParams"),
    ],
)
def test_bad_requests(prompt, arguments, message):
    engine = toy_engine(num_blocks=8)
    with pytest.raises(RequestError, match=message):
        engine.add_request(prompt, **arguments)
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, r"block_size must be an integer \(at least 1"),
        ({"dtype": "float64"}, "'auto', 'float32', 'bfloat16', 'float16'"),
        ({"max_num_seq": 2}, "did you mean 'max_num_seqs'"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be a number"),
        ({"kv_cache_memory_bytes": 9}, "use gpu_memory_utilization"),
        ({"trust_remote_code": True}, "never runs code"),
        ({"speculative_config": {"method": "eagle"}}, "'ngram', 'draft_model'"),
        ({"speculative_config": {"method": "ngram", "model": "x"}}, "does not take 'model'"),
        ({"speculative_config": {"method": "draft_model"}}, "a hub id or a folder"),
        (
            {"speculative_config": {"model": "x", "quantization": "q4"}},
            "config's quantization must be one of",
        ),
        ({"speculative_config": {"method": "ngram", "quantization": "int4"}}, "does not take 'quantization'"),
        ({"speculative_config": {"method": object()}}, "propose"),
        ({"clock": 3}, "clock must be"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_looked_for(options, message):
    with pytest.raises(ConfigError, match=message):
        Engine("/no/such/folder", **options)


def test_the_simulator_refuses_options_that_it_could_not_honour():
    with pytest.raises(ConfigError, match="dtype='float32' would do nothing"):
        toy_engine(dtype="float32")
