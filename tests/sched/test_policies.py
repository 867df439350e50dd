import copy

import pytest

from tests.helpers import events, finals, greedy, or_when_thorough, run
from tpullm import ConfigError, PolicyError
from tpullm.testing import check_engine, replay, toy_engine


class ShortestFirst:
    def order(self, requests, state):
        return sorted(requests, key=lambda request: request.num_tokens)

    def victim(self, running, state):
        return running[0]


def crowded(policy, **options):
    engine = toy_engine(
        block_size=2, num_blocks=8, scheduling_policy=policy, check_invariants=True, **options
    )
    for name, length in (("long", 6), ("short", 2), ("middle", 4)):
        engine.add_request([length] * length, greedy(6), request_id=name, metadata={"user": name})
    return engine


def test_a_policy_orders_and_preempts_and_replays_without_it():
    engine = crowded(ShortestFirst(), record=True)
    assert engine.state().waiting[0].metadata == {"user": "long"}
    steps = run(engine)
    assert events(steps, "admitted")[:3] == ["short", "middle", "long"]
    assert events(steps, "preempted")
    assert finals(steps) == finals(run(crowded("fcfs")))
    assert finals(run(replay(engine.trace, until=0))) == finals(steps)


@pytest.mark.slow
@or_when_thorough("examples", 15, 40)
def test_the_harness_takes_a_users_policy(examples):
    check_engine(scheduling_policy=ShortestFirst(), max_examples=examples)


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("order", lambda views, state: 1 / 0, "order failed with ZeroDivisionError"),
        ("order", lambda views, state: None, "order failed with TypeError"),
        ("order", lambda views, state: views[1:], r"left out \['long'\]"),
        ("order", lambda views, state: views + views, "repeated some"),
        ("order", lambda views, state: [view.id for view in views], "returned 'long', which is not one of"),
        ("victim", lambda views, state: None, "victim returned None"),
        ("victim", lambda views, state: views[99], "victim failed with IndexError"),
    ],
)
def test_a_broken_policy_is_named_and_corrupts_nothing(method, answer, message):
    policy = ShortestFirst()
    engine = crowded(policy)
    setattr(policy, method, answer)
    with pytest.raises(PolicyError, match=message):
        for _ in range(10):
            before = engine.state()
            engine.step()
    assert engine.state() == before
    delattr(policy, method)
    assert finals(run(engine)) == finals(run(crowded("fcfs")))


@pytest.mark.parametrize("policy", ["lifo", None, object(), ShortestFirst])
def test_what_is_not_a_policy_is_refused(policy):
    with pytest.raises(ConfigError, match="scheduling_policy"):
        toy_engine(scheduling_policy=policy)


def test_a_policy_may_sort_in_place_and_answer_with_copies():
    class Copying:
        def order(self, requests, state):
            requests.sort(key=lambda request: request.num_tokens)
            return map(copy.copy, requests)

        def victim(self, running, state):
            return copy.copy(running.pop(0))

    assert run(crowded(Copying())) == run(crowded(ShortestFirst()))
