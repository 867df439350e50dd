"""Short ways to drive an engine."""

import pytest

from tpullm import Engine, SamplingParams
from tpullm.testing import FaultyModel, ToyModel


def greedy(max_tokens=4, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, **fields})


def run(engine):
    """Every step to the end."""
    steps = []
    while engine.has_unfinished_requests():
        steps.append(engine.step())
        assert len(steps) < 5000, "the engine makes no progress"
    return steps


def finals(steps):
    return {output.request_id: output for step in steps for output in step if output.finished}


def tokens(engine, prompt, params):
    return engine.generate([prompt], params)[0].outputs[0].token_ids


def rows(step):
    return [(row.request_id, row.start, row.num_tokens) for row in step.plan.rows]


def events(steps, kind):
    return [event.request_id for step in steps for event in step.events if event.kind == kind]


def faulty_engine(model=None, **options):
    source = FaultyModel(model or ToyModel())
    return Engine(source, **{"check_invariants": True, "num_blocks": 64, **options}), source.executor


def or_when_thorough(name, usual, more):
    """Runs a test with `usual`, and under --thorough with `more` too."""
    return pytest.mark.parametrize(name, [usual, pytest.param(more, marks=pytest.mark.thorough)])
