"""Forks, kept KV and the released pool."""

import gc
import itertools
import re
from dataclasses import replace

import pytest

from tests.helpers import finals, greedy, or_when_thorough, rows, run, tokens
from tpullm import Engine, RequestError, SamplingParams, StructuredOutputsParams, TpullmError
from tpullm.testing import CacheGroup, Scenario, ToyModel, load_trace, replay, toy_engine
from tpullm.testing.faults import Interrupt, interrupted
from tpullm.testing.scenario import SMALL_TOY

PROMPT = [1, 3, 2, 4, 5, 6, 1, 3, 4, 5, 6]
MODELS = {
    "full": SMALL_TOY,
    "windows": replace(SMALL_TOY, groups=(CacheGroup(window=5), CacheGroup(chunk=6))),
    "recurrent": replace(SMALL_TOY, snapshots=4),
}


def started(model=None, steps=5, params=None, **options):
    options = {"block_size": 4, "num_blocks": 64, "check_invariants": True, "record": True, **options}
    engine = Engine(model or ToyModel(), **options)
    engine.add_request(PROMPT, params or greedy(20), request_id="a")
    for _ in range(steps):
        engine.step()
    return engine


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("drafts", [None, "good"])
@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_fork_computes_at_most_a_block_again(model, drafts, keep_kv):
    for steps in range(2, 6):
        s = Scenario(MODELS[model], drafts, block_size=4, num_blocks=60, max_loras=1)
        s.add(PROMPT, "a", max_tokens=24, ignore_eos=True, images=[(1, 2, 2)], lora=2, steering={0: 0.5})
        s.step(steps)
        if keep_kv:
            s.update_weights(0, keep_kv=True)
        s.fork("a", max_tokens=3, temperature=1, seed=1, n=2)
        s.abort("a")
        assert [row.num_tokens <= 4 for row in s.engine.plan().rows] == [True, True]
        s.drain()


def test_it_goes_on_as_its_parent_does_even_after_a_reset():
    engine = started()
    engine.reset_prefix_cache()
    name = engine.fork("a")
    ended = finals(run(engine))
    parent, fork = ended["a"].outputs[0].token_ids, ended[name]
    assert fork.prompt_token_ids == PROMPT + parent[:5] and fork.num_cached_tokens == 12
    assert fork.outputs[0].token_ids[:15] == parent[5:]


def test_forks_of_a_seeded_request_differ_and_stay_in_its_grammar():
    form = StructuredOutputsParams(regex="ab[a-f]{12}d")
    engine = started(SMALL_TOY, params=SamplingParams(seed=0, temperature=9, structured_outputs=form))
    names = [engine.fork("a"), engine.fork("a")]
    ended = finals(run(engine))
    texts = {ended["a"].outputs[0].text[:5] + ended[name].outputs[0].text for name in names}
    assert len(texts) == 2 and all(re.fullmatch(form.regex, text) for text in texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"request_id": "b"}, "request_id must be"),
        ({"request_id": ["a"]}, "request_id must be"),
        ({"sample_index": 1}, "sample_index"),
        ({"sampling_params": 3}, "sampling_params"),
        ({"sampling_params": greedy(prompt_logprobs=0)}, "prompt_logprobs"),
        ({"sampling_params": greedy(hidden_states=[0])}, "hidden_states"),
        ({"sampling_params": greedy(steering={0: [1.0]})}, "steering"),
    ],
)
def test_a_refusal_changes_nothing(arguments, message):
    engine = started()
    before = engine.state()
    with pytest.raises(RequestError, match=message):
        engine.fork(**{"request_id": "a", **arguments})
    assert engine.state() == before


def test_kept_kv_serves_live_requests_and_their_forks_alone(tmp_path):
    engine = started()
    early = engine.fork("a")
    engine.update_weights(1, keep_kv=True)
    late, new = engine.fork("a"), engine.add_request(PROMPT, greedy())
    steps = run(engine)
    assert rows(steps[0])[0] == ("a", 15, 1)
    ended = finals(steps)
    assert [ended[name].num_cached_tokens for name in (early, late, new)] == [12, 12, 0]
    assert ended[new].outputs[0].token_ids == tokens(Engine(ToyModel(weights=1)), PROMPT, greedy())
    assert ended["a"].outputs[0].weight_versions == [0] * 5 + [1] * 15
    assert engine.generate(PROMPT, greedy())[0].num_cached_tokens == 8

    engine.trace.save(tmp_path / "trace")
    again = finals(run_to(replay(load_trace(tmp_path / "trace"), until=6), len(steps) - 1))
    assert again[late] == ended[late] and again[late].metrics == ended[late].metrics


def run_to(engine, count):
    return [engine.step() for _ in range(count)]


def test_weight_versions_show_a_replaced_adapter():
    engine = toy_engine(max_loras=2, record=True)
    engine.add_lora("policy", 1)
    old = engine.add_request([1], greedy(), lora="policy")
    engine.add_lora("policy", 2)
    new, plain = engine.add_request([1], greedy(), lora="policy"), engine.add_request([1], greedy())
    engine.step()
    engine.update_weights(0)
    fork = engine.fork(new, sampling_params=greedy(3))
    ended = finals(run(engine))
    versions = [ended[name].outputs[0].weight_versions for name in (old, new, plain, fork)]
    assert versions == [[0, 1, 1, 1], [1, 2, 2, 2], [0, 1, 1, 1], [2, 2, 2]]
    assert replay(engine, until=3).step().outputs[1].outputs[0].weight_versions == [1, 2, 2, 2]


def test_nothing_runs_while_the_pool_is_released_and_nothing_is_lost():
    engine = started()
    with pytest.raises(ZeroDivisionError), engine.released_pool():
        with engine.released_pool():
            engine.add_request([1], greedy(), request_id="b")
        engine.update_weights(0, keep_kv=True)
        for call in (engine.step, engine.warmup, lambda: engine.generate([1])):
            with pytest.raises(TpullmError, match="released_pool"):
                call()
        assert engine.core.model.executor.pages.size == 0
        raise ZeroDivisionError
    ended = finals(run(engine))
    assert ended["a"].outputs[0].token_ids == tokens(toy_engine(), PROMPT, greedy(20)) and "b" in ended
    assert replay(engine).state() == engine.state()


def test_an_abandoned_block_gives_the_pool_back():
    engine = started()
    engine.released_pool().__enter__()
    gc.collect()
    assert engine.step().outputs


def borrow(engine):
    with engine.released_pool():
        engine.state()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [lambda e: e.fork("a", sampling_params=greedy(16)), lambda e: e.update_weights(0, keep_kv=True), borrow],
    ids=["fork", "keep_kv", "released_pool"],
)
@or_when_thorough("stride", 5, 1)
def test_ctrl_c_at_every_line(call, stride):
    expected = tokens(Engine(ToyModel(snapshots=2)), PROMPT, greedy(20))
    for line in itertools.count(0, stride):
        engine = started(ToyModel(snapshots=2), check_invariants=False, num_blocks=16, max_num_seqs=2)
        engine.update_weights(0, keep_kv=True)
        try:
            interrupted(lambda engine=engine: call(engine), line)
            break
        except Interrupt:
            engine.check_invariants()
        for output in finals(run(engine)).values():
            assert output.prompt_token_ids + output.outputs[0].token_ids == PROMPT + expected
        assert replay(engine, check_invariants=stride == 1).state() == engine.state()
    assert line > 50
