"""Several schedulers behind one engine, on the toy."""

from pathlib import Path

import pytest

from tests.helpers import finals, greedy, run, tokens
from tpullm import Engine, PolicyError, SamplingParams
from tpullm.testing import FaultyModel, InjectedFault, ToyModel, check_engine, load_trace, replay, toy_engine
from tpullm.testing.faults import Interrupt, interrupted
from tpullm.viz.history import History

OPTIONS = {"data_parallel_size": 2, "block_size": 4, "num_blocks": 64, "check_invariants": True}


def places(engine):
    state = engine.state()
    return {view.id: view.replica for view in state.running + state.waiting}


def with_a_request_on_each(source=None, **options):
    engine = Engine(source or ToyModel(), **OPTIONS, **options)
    for first in (1, 2):
        engine.add_request([first] * 6, greedy(6))
    assert places(engine) == {"0": 0, "1": 1}
    return engine


def test_results_are_those_of_one_replica():
    prompts = [[i % 3] * (3 + i) for i in range(12)]
    params = [SamplingParams(n=2, max_tokens=5, seed=i if i % 2 else None) for i in range(12)]
    assert toy_engine(**OPTIONS).generate(prompts, params) == toy_engine().generate(prompts, params)


def test_a_request_goes_where_its_prefix_is_or_soon_will_be():
    engine = with_a_request_on_each()
    engine.add_request([2] * 4 + [9], greedy(), request_id="early")
    assert places(engine)["early"] == 1
    run(engine)
    engine.add_request([2] * 4 + [8], greedy(), request_id="late")
    assert places(engine) == {"late": 1}
    assert finals(run(engine))["late"].num_cached_tokens == 4


def test_a_live_request_still_draws_its_prefix_after_new_weights():
    engine = with_a_request_on_each()
    engine.update_weights(1)
    engine.add_request([2] * 4 + [9], greedy(), request_id="late")
    assert places(engine)["late"] == 1


def test_a_stored_trace_with_updates_and_failures_is_routed_as_it_was():
    state = replay(Path(__file__).with_name("trace-v1-replicas.jsonl"), check_invariants=True).state()
    assert (state.num_steps, state.num_free_blocks) == (22, 17)


def test_a_shared_prefix_does_not_leave_a_replica_idle():
    engine = toy_engine(**OPTIONS)
    for i in range(40):
        engine.add_request([1] * 8 + [i], greedy())
    assert [len(own.waiting) for own in engine.state().replicas] == [20, 20]


def test_a_fork_stays_with_its_parent():
    engine = with_a_request_on_each()
    engine.step()
    for _ in range(8):
        name = engine.fork("1")
        assert places(engine)[name] == 1


def test_all_are_launched_before_any_is_waited_for():
    engine, calls = with_a_request_on_each(source := FaultyModel(ToyModel())), []
    for index, executor in enumerate(source.executors):
        for name in ("launch", "collect"):

            def noted(*arguments, note=(name, index), method=getattr(executor, name)):  # noqa: B008
                calls.append(note)
                return method(*arguments)

            setattr(executor, name, noted)
    assert [row.replica for row in engine.step().plan.rows] == [0, 1]
    assert calls == [("launch", 0), ("launch", 1), ("collect", 0), ("collect", 1)]


@pytest.mark.parametrize("fault", ["raise_in_forward", "raise_in_select", "lose_pool"])
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_leaves_the_others_step_committed(fault, failing):
    engine = with_a_request_on_each(source := FaultyModel(ToyModel()), record=True)
    engine.step()
    source.executors[failing].inject(fault)
    with pytest.raises(InjectedFault):
        engine.step()
    (other,) = engine.state().replicas[1 - failing].running
    assert (other.num_output_tokens, other.num_computed_tokens) == (2, 7)
    assert finals(run(engine)) == finals(run(with_a_request_on_each()))
    assert replay(engine.trace).state() == engine.state()


def test_a_policy_that_fails_for_one_replica_does_not_stop_the_other():
    class Moody:
        moody = True

        def order(self, requests, state):
            if self.moody and requests[0].replica == 0:
                raise ValueError("not now")
            return requests

        def victim(self, running, state):
            return running[-1]

    engine = with_a_request_on_each(scheduling_policy=(policy := Moody()), record=True)
    with pytest.raises((PolicyError, ValueError)):
        engine.step()
    assert [view.id for view in engine.state().running] == ["1"]
    policy.moody = False
    assert len(finals(run(engine))) == 2
    assert replay(engine.trace).state() == engine.state()


def test_ctrl_c_never_leaves_replicas_with_different_weights():
    old, new = (tokens(Engine(ToyModel(weights=weights)), [1, 2], greedy()) for weights in (0, 1))
    for line in range(10_000):
        engine = Engine(ToyModel(), data_parallel_size=2, num_blocks=2)
        try:
            interrupted(lambda engine=engine: engine.update_weights(1), line)
        except Interrupt:
            results = [output.outputs[0].token_ids for output in engine.generate([[1, 2]] * 2, greedy())]
            assert results in ([old, old], [new, new])
        else:
            break
    assert line > 50 and old != new


def test_the_trace_covers_all_and_opens_when_cut_anywhere(tmp_path):
    engine = with_a_request_on_each(record=(path := tmp_path / "run.jsonl"))
    steps = run(engine)
    assert engine.trace.num_steps == len(steps) == 6
    assert replay(engine.trace, until=2).step().plan == steps[2].plan
    history = History(engine)
    assert [(step.num_rows, step.held_blocks) for step in history.steps[:2]] == [(2, 4), (2, 4)]
    lines = path.read_text().splitlines(keepends=True)
    for count in range(3, len(lines)):
        (cut := tmp_path / "cut.jsonl").write_text("".join(lines[:count]))
        state = replay(load_trace(cut)).state()
        assert {view.num_output_tokens for view in state.running} <= {state.num_steps}


def test_displays_and_the_clock():
    engine = toy_engine(**OPTIONS, step_time=lambda plan: plan.num_tokens)
    engine.add_request([1] * 3, greedy())
    engine.add_request([2] * 7, greedy())
    assert "replica" in str(engine.step()) and engine.clock() == engine.stats().busy_seconds == 7
    assert "Running of replica 1" in str(engine) and "Blocks of replica 1" in engine._repr_html_()
    assert (engine.state().num_blocks, engine.state().num_free_blocks) == (128, 125)


@pytest.mark.slow
def test_the_harness():
    check_engine(max_examples=30, data_parallel_size=2)
