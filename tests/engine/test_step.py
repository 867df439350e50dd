"""What a debugger shows on the way from `Engine.step` to the planner."""

import inspect
import sys

import pytest

from tests.helpers import greedy, run
from tpullm import Engine
from tpullm.sched.planner import Planner
from tpullm.testing import toy_engine

DRIVERS = {
    "step": lambda engine: (engine.add_request([1], greedy(2)), run(engine)),
    "generate": lambda engine: engine.generate([1], greedy(2)),
    "as_completed": lambda engine: list(engine.as_completed([[1]], greedy(2))),
}


def paths_to_the_planner(call):
    """For each time that the planner's algorithm runs, the frames' code from `Engine.step` down to it."""
    paths = []

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Planner.decide.__code__:
            path = [frame.f_code]
            while path[0] is not Engine.step.__code__:
                frame = frame.f_back
                path.insert(0, frame.f_code)
            paths.append(path)

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return paths


@pytest.mark.parametrize("num_replicas", [1, 2])
@pytest.mark.parametrize("driver", DRIVERS)
def test_the_planner_is_three_plain_calls_from_the_step(driver, num_replicas):
    engine = toy_engine(num_blocks=8, data_parallel_size=num_replicas, record=True, check_invariants=True)
    paths = paths_to_the_planner(lambda: DRIVERS[driver](engine))
    assert len(paths) == 2
    for path in paths:
        assert len(path) - 1 <= 3
        assert not [code.co_qualname for code in path if "<" in code.co_qualname]  # <locals>, <lambda>


def test_the_step_is_undecorated_and_fits_on_a_screen():
    assert Engine.step.__code__.co_qualname == "Engine.step"
    assert len(inspect.getsourcelines(Engine.step)[0]) <= 32


def test_outputs_that_are_not_returned_come_with_a_later_step():
    engine = toy_engine(num_blocks=8)
    engine.add_request([1], greedy(1), request_id="a")
    quiet = engine.step(return_outputs=False)
    assert len(quiet.plan.rows) == 1 and not quiet.outputs and not quiet.events
    later = engine.step()
    assert [output.request_id for output in later] == ["a"] and not later.plan.rows
    assert [event.kind for event in later.events] == ["admitted", "finished"]
