"""The decisions that a user may replace: eviction, making way and routing, and what a policy sees."""

import inspect
import math
import pickle
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from examples.policies import FairShare, InOrder, LongestPrefixFirst, ShortestRemaining
from tests.helpers import finals, greedy, run, tokens
from tpullm import ConfigError, PolicyError, TpullmError
from tpullm.testing import check_engine, replay, toy_engine
from tpullm.testing.faults import at_line


def small(**options):
    return toy_engine(**{"block_size": 4, "check_invariants": True, "record": True, **options})


def hits(engine, firsts):
    return [engine.generate([[first] * 9], greedy(1))[0].num_cached_tokens for first in firsts]


class KeepOdd:
    def __init__(self):
        self.seen = []

    def rank(self, block):
        self.seen.append(block)
        return block.token_ids[0] % 2


@pytest.mark.parametrize(
    ("eviction", "survivor", "reason"),
    [("lru", 4, "least_recently_used"), ("lfu", 2, "least_frequently_used"), (KeepOdd(), 3, "lowest_rank")],
)
def test_the_policy_chooses_the_prefix_that_survives(eviction, survivor, reason):
    engine = small(prefix_eviction=eviction, num_blocks=7)
    assert hits(engine, [2, 2, 3, 4]) == [0, 8, 0, 0]
    engine.add_request([6] * 17, greedy(1))
    assert [event.reason for event in engine.step().events if event.kind == "evicted"] == [reason]
    assert replay(engine, check_invariants=True).state() == engine.state()
    for first in (2, 3, 4):
        engine.add_request([first] * 9, greedy(1), request_id=str(first) + "!")
    assert {view.id for view in engine.state().waiting if view.num_cached_tokens} == {f"{survivor}!"}


def test_what_an_eviction_policy_sees():
    engine = small(prefix_eviction=(policy := KeepOdd()))
    for tenant in "abc":
        engine.add_request(list(range(9)), greedy(1), metadata=tenant)
        engine.step()
    assert [(b.index, b.token_ids[0], b.metadata, b.num_hits, b.last_used) for b in policy.seen] == [
        (1, 4, "a", 0, 0),
        (0, 0, "a", 0, 1),
        (1, 4, "b", 1, 2),
        (0, 0, "b", 1, 3),
    ]


@pytest.mark.parametrize("answer", [lambda: None, lambda: math.nan, lambda: 10**400, lambda: 1 / 0])
def test_a_wrong_rank_changes_nothing(answer):
    engine = small(prefix_eviction=(policy := SimpleNamespace(rank=lambda block: answer())))
    hits(engine, [1])
    engine.add_request([1] * 9, greedy(1))
    before = engine.state()
    with pytest.raises(PolicyError, match=r"SimpleNamespace\.rank"):
        engine.step()
    assert engine.state() == before
    policy.rank = lambda block: 0
    assert engine.step().outputs[0].num_cached_tokens == 8


@pytest.mark.parametrize("limit", [{"max_num_seqs": 2}, {"num_blocks": 7}])
def test_a_short_request_takes_a_long_ones_place_at_once(limit):
    engine = small(scheduling_policy=ShortestRemaining(), **limit)
    for name, length in ("long", 15), ("middle", 10):
        engine.add_request([length] * 9, greedy(length), request_id=name)
    engine.step()
    engine.add_request([1] * 9, greedy(2), request_id="short")
    step = engine.step()
    assert [(e.request_id, e.reason) for e in step.events if e.kind == "preempted"] == [("long", "made_way")]
    assert [row.request_id for row in step.plan.rows] == ["middle", "short"]
    outputs = finals(run(engine))
    assert list(outputs) == ["short", "middle", "long"]
    assert outputs["long"].outputs[0].token_ids == tokens(toy_engine(), [15] * 9, greedy(15))
    assert replay(engine, check_invariants=True).state() == engine.state()


class Asks(InOrder):
    def __init__(self, answer):
        self._answer = answer

    def preempt(self, waiting, running, state):
        return self._answer(waiting, running)


def test_nobody_is_preempted_in_vain():
    engine = small(scheduling_policy=Asks(lambda waiting, running: running[:1]), num_blocks=7)
    for prompt in ([1] * 5, [2] * 13, [3] * 17):
        engine.add_request(prompt, greedy(3))
    engine.step()
    assert [row.request_id for row in engine.step().plan.rows] == ["0", "1"]


def test_two_samples_cannot_preempt_each_other_for_ever():
    policy = Asks(lambda waiting, running: running)
    engine = small(scheduling_policy=policy, max_num_seqs=1, max_num_batched_tokens=2)
    engine.generate([[1] * 9, [2] * 9], greedy(3))
    assert 2 <= engine.stats().num_preemptions <= 6


@pytest.mark.parametrize(
    "answer", [lambda w, r: None, lambda w, r: [w], lambda w, r: r * 2, lambda w, r: 1 / 0]
)
def test_a_wrong_answer_to_preempt_is_named(answer):
    engine = small(scheduling_policy=Asks(answer), max_num_seqs=1)
    for _ in range(2):
        engine.add_request([1, 2], greedy(3))
    engine.step()
    with pytest.raises(PolicyError, match=r"Asks\.preempt"):
        engine.step()


def test_a_view_has_the_tokens_the_time_and_the_hit():
    engine = small(scheduling_policy=LongestPrefixFirst(), max_num_seqs=1)
    hits(engine, [1])
    engine.add_request([2] * 9, greedy(2), request_id="miss")
    engine.add_request([1] * 9, greedy(3), request_id="hit", arrival_time=0.5)
    state = pickle.loads(pickle.dumps(engine.state()))
    assert [(view.num_cached_tokens, view.arrival_time) for view in state.waiting] == [(0, 1.0), (8, 0.5)]
    (output,) = engine.step().outputs
    (view,) = engine.state().running
    engine.step()
    assert (view.id, view.num_cached_tokens) == ("hit", 8)
    assert view.token_ids == (*[1] * 9, *output.outputs[0].token_ids)


def test_a_policy_cannot_read_the_queue_of_a_later_step():
    states = []
    policy = SimpleNamespace(order=lambda requests, state: states.append(state) or requests, victim=min)
    small(scheduling_policy=policy).generate([[1]], greedy(1))
    with pytest.raises(TpullmError, match="only while the policy is asked"):
        len(states[0].waiting)


def test_a_tenant_that_comes_late_gets_its_share():
    engine = small(scheduling_policy=FairShare(), max_num_seqs=4)
    for tenant in "aaaaaaaa" + "bbb":
        engine.add_request([1, 2], greedy(30), metadata=tenant)
        engine.step()
    assert Counter(view.metadata for view in engine.state().running) == {"a": 2, "b": 2}


@pytest.mark.parametrize("policy", [LongestPrefixFirst, ShortestRemaining, FairShare])
def test_the_examples_are_short_and_survive_the_harness(policy):
    assert len(inspect.getsourcelines(policy)[0]) < 25
    assert check_engine(scheduling_policy=policy(), max_examples=8)["solo"]


def test_a_step_does_not_grow_with_the_queue_or_the_pool(monkeypatch):
    def runs_fewer_lines_than(limit, size):
        policies = {"scheduling_policy": ShortestRemaining(), "prefix_eviction": KeepOdd()}
        engine = toy_engine(block_size=1, num_blocks=size, max_num_seqs=1, kv_offload_bytes=2**20, **policies)
        engine.generate([[1] * (size - 1)], greedy(1))
        for _ in range(size):
            engine.add_request([2, 3], greedy(9))
        engine.step()
        reached = []
        at_line(engine.step, limit, lambda: reached.append(True))
        return not reached

    monkeypatch.setattr(ShortestRemaining, "max_waiting", 4)
    assert runs_fewer_lines_than(1500, size=2000) and not runs_fewer_lines_than(300, size=2000)


class LeastCached:
    def route(self, request, replicas):
        return min(replicas, key=lambda replica: replica.num_cached_tokens).index


@pytest.mark.parametrize(
    ("policy", "replicas"),
    [("prefix", [0, 0, 0, 0]), ("round_robin", [0, 1, 2, 0]), (LeastCached(), [0, 1, 2, 0])],
)
def test_the_policy_chooses_the_replica(policy, replicas):
    engine, chosen = small(routing_policy=policy, data_parallel_size=3), []
    for _ in replicas:
        engine.add_request([1] * 9, greedy(1))
        chosen += [row.replica for row in engine.step().plan.rows]
    assert chosen == replicas
    assert replay(engine).state() == engine.state()


@pytest.mark.parametrize("answer", [lambda: 2, lambda: -1, lambda: True, lambda: "0", lambda: 1 / 0])
def test_a_wrong_route_adds_nothing(answer):
    engine = small(routing_policy=SimpleNamespace(route=lambda *_: answer()), data_parallel_size=2)
    with pytest.raises(PolicyError, match=r"SimpleNamespace\.route"):
        engine.add_request([1], greedy())
    assert not engine.has_unfinished_requests()


def test_a_policy_that_could_not_work_is_refused():
    for options, message in [
        ({"prefix_eviction": "fifo"}, r"object with rank\(\)"),
        ({"prefix_eviction": KeepOdd}, r"object with rank\(\)"),
        ({"prefix_eviction": "lfu", "enable_prefix_caching": False}, "would do nothing"),
        ({"routing_policy": "random"}, r"object with route\(\)"),
        ({"routing_policy": "round_robin"}, "has only one"),
        ({"scheduling_policy": SimpleNamespace(order=min, victim=min, max_waiting=0)}, "max_waiting"),
        ({"scheduling_policy": SimpleNamespace(order=min, victim=min, prempt=min)}, "did you mean 'preempt'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            toy_engine(**options)


def test_a_stored_trace_with_every_decision_the_tier_and_compression_replays():
    stats = replay(Path(__file__).with_name("trace-v1-decisions.jsonl"), check_invariants=True).stats()
    assert (stats.num_generated_tokens, stats.num_preemptions, stats.num_loaded_bytes) == (15, 10, 416)
