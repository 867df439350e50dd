from dataclasses import FrozenInstanceError

import pytest

from tests.helpers import events, finals, greedy, rows, run, tokens
from tpullm import Engine, RequestError, SamplingParams
from tpullm.testing import CacheGroup, ToyModel, toy_engine


def small(**options):
    return toy_engine(**{"block_size": 4, "num_blocks": 32, "check_invariants": True, **options})


def span(first, count):
    return list(range(first, first + count))


def test_decodes_and_a_chunked_prefill_share_one_budget():
    engine = small(max_num_batched_tokens=8)
    engine.add_request(span(0, 3), greedy(), request_id="a")
    engine.add_request(span(50, 15), greedy(), request_id="b")
    assert [rows(engine.step()) for _ in range(4)] == [
        [("a", 0, 3), ("b", 0, 5)],
        [("a", 3, 1), ("b", 5, 7)],
        [("a", 4, 1), ("b", 12, 3)],
        [("a", 5, 1), ("b", 15, 1)],
    ]


def test_plan_and_state_change_nothing_and_cannot_be_changed():
    engine = small()
    engine.add_request(span(0, 9), greedy())
    before, plan = engine.state(), engine.plan()
    assert engine.state() == before and len(before.waiting) == 1
    assert engine.step().plan == plan
    assert (plan.rows[0].block_ids, plan.rows[0].num_prompt_tokens) == ((0, 1, 2), 9)
    assert (before.num_free_blocks, engine.state().num_free_blocks) == (32, 29)
    with pytest.raises(FrozenInstanceError):
        before.num_blocks = 1


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "abcd"), ("priority", "cbda")])
def test_order_of_service(policy, order):
    engine = small(max_num_seqs=1, scheduling_policy=policy)
    for name, priority in zip("abcd", [5, 1, -2, 1], strict=True):
        engine.add_request([1], greedy(), request_id=name, priority=priority)
    assert "".join(finals(run(engine))) == order


@pytest.mark.parametrize(("policy", "victim"), [("fcfs", "late"), ("priority", "early")])
def test_two_long_requests_do_not_preempt_each_other_in_turn(policy, victim):
    engine = small(num_blocks=12, scheduling_policy=policy)
    prompts = {"early": span(0, 4), "late": span(9, 4)}
    for priority, (name, prompt) in zip([1, 0], prompts.items(), strict=True):
        engine.add_request(prompt, greedy(28), request_id=name, priority=priority)
    steps = run(engine)
    assert events(steps, "preempted") == [victim]
    for name, output in finals(steps).items():
        assert output.outputs[0].token_ids == tokens(small(), prompts[name], greedy(28))
        assert output.metrics.num_preemptions == (name == victim)


def test_a_resumed_request_runs_only_what_the_cache_lacks():
    engine = small(num_blocks=5)
    engine.add_request(span(0, 8), greedy(3), request_id="a")
    engine.add_request(span(20, 8), greedy(3), request_id="b")
    steps = run(engine)
    assert events(steps, "preempted") == ["b"]
    assert [row for step in steps for row in rows(step) if row[0] == "b"] == [
        ("b", 0, 8),
        ("b", 8, 1),
        ("b", 9, 1),
    ]


def test_what_is_admitted_can_finish_alone():
    engine = small(num_blocks=2)
    with pytest.raises(RequestError, match=r"9 tokens does not fit the KV pool, which holds 8"):
        engine.add_request(span(0, 9))
    (capped,) = engine.generate(span(0, 6), greedy(10))[0].outputs
    assert (len(capped.token_ids), capped.finish_reason, capped.stop_reason) == (3, "length", "kv_capacity")
    assert engine.generate(span(0, 6), greedy(3))[0].outputs[0].stop_reason is None


def test_max_model_len_refuses_a_prompt_and_caps_an_output():
    engine = small(max_model_len=10)
    with pytest.raises(RequestError, match="10 tokens leaves no room.*max_model_len=10"):
        engine.add_request(span(0, 10))
    assert len(tokens(engine, span(0, 7), greedy(None))) == 3


@pytest.mark.parametrize(("prompts", "n"), [(1, 8), (8, 1)])
def test_equal_prompts_cost_one_prefill_and_block_nobody(prompts, n):
    engine = small()
    for _ in range(prompts):
        engine.add_request(span(0, 18), SamplingParams(n=n, max_tokens=1))
    engine.add_request([7, 7], greedy(1), request_id="other")
    first, second = run(engine)
    assert rows(first) == [("0", 0, 18), ("other", 0, 2)]
    assert [row[1:] for row in rows(second)] == [(16, 2)] * 7


def test_a_prompt_cached_whole_computes_its_last_block_again():
    engine = small()
    cold, warm = (engine.generate(span(0, 12), greedy())[0] for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 8)
    assert cold.outputs == warm.outputs
    assert engine.state().num_free_blocks == 32


def test_a_block_is_found_only_after_the_same_prefix_and_salt():
    def cached(prompt, salt=None):
        return engine.generate({"prompt_token_ids": prompt, "cache_salt": salt}, greedy(1))[
            0
        ].num_cached_tokens

    engine = small()
    assert [cached(span(0, 9)), cached([9, 1, 2, 3, *span(4, 5)]), cached(span(0, 9))] == [0, 0, 8]
    assert [cached(span(0, 9), salt) for salt in ("x", "x", "y", "None")] == [0, 8, 0, 0]
    engine.reset_prefix_cache()
    assert cached(span(0, 9)) == 0


def test_the_least_recently_used_tail_is_evicted_first():
    engine = small(num_blocks=5)
    for prompt in (span(0, 9), span(20, 9), span(0, 9)):
        engine.generate(prompt, greedy(1))
    engine.add_request(span(40, 5), greedy(1), request_id="new")
    assert events(run(engine), "evicted") == ["new"]
    assert engine.generate(span(0, 9), greedy(1))[0].num_cached_tokens == 8
    assert engine.generate(span(20, 9), greedy(1))[0].num_cached_tokens == 4


def test_prompt_logprobs_are_the_same_cold_warm_chunked_and_preempted():
    params = greedy(2, prompt_logprobs=2)
    engine = small()
    cold, warm = (engine.generate(span(0, 14), params)[0].prompt_logprobs for _ in range(2))
    tight = small(num_blocks=5, max_num_batched_tokens=3)
    tight.add_request([99] * 3, greedy(12))
    tight.add_request(span(0, 14), params, request_id="scored")
    scored = finals(run(tight))["scored"]
    assert scored.metrics.num_preemptions == 1
    assert cold == warm == scored.prompt_logprobs
    assert cold[0] is None and [token in entry for token, entry in enumerate(cold[1:], 1)] == [True] * 13


def test_alternating_windows_hold_little_more_than_half_the_blocks():
    def peak(*groups):
        engine = Engine(ToyModel(groups=groups), max_num_batched_tokens=512, num_blocks=2000)
        engine.add_request([5] * 8000, greedy(200))
        held = []
        while engine.has_unfinished_requests():
            held.append(sum(len(table.held) for row in engine.step().plan.rows for table in row.tables))
        return max(held)

    assert peak(CacheGroup(), CacheGroup(window=128)) <= 0.6 * peak(CacheGroup(), CacheGroup())


def test_a_hit_needs_only_the_window_and_a_window_outlives_the_pool():
    engine = Engine(
        ToyModel(groups=(CacheGroup(window=8),)), block_size=4, num_blocks=6, max_num_batched_tokens=4
    )
    cold, warm = (engine.generate(span(0, 101), greedy(1))[0] for _ in range(2))
    assert warm.num_cached_tokens == 100 and cold.outputs == warm.outputs
