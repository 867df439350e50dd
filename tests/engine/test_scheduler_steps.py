"""Several tokens a row in one step, on the toy, against single steps."""

import itertools
from dataclasses import replace

import pytest

from tests.helpers import finals, greedy, or_when_thorough, run
from tpullm import ConfigError, Engine, InvariantViolation, SamplingParams, StructuredOutputsParams, bench
from tpullm.sched.request import Sample
from tpullm.testing import CacheGroup, Processor, Scenario, check_engine, load_trace, replay, toy_engine
from tpullm.testing.scenario import SMALL_TOY

KINDS = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.2},
    "masks": {"allowed_token_ids": [0, 1, 3, 7], "logit_bias": {3: 1.0}, "min_tokens": 6, "logprobs": 2},
    "stop id": {"stop_token_ids": [4, 5], "ignore_eos": False},
    "stop string": {"stop": ["bc", "ab", "dd"], "n": 2, "prompt_logprobs": 1},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="[a-d]{9}"), "ignore_eos": False},
    "processor": {"logits_processors": [Processor()]},
    "bad words": {"bad_words": ["ab"]},
    "steering": {"steering": {0: [0.5]}},
    "hidden states": {"hidden_states": [1]},
    "entropy": {"entropy": True},
}
ON_HOST = list(KINDS)[5:]


def mixed_run(steps, **options):
    engine = Engine(SMALL_TOY, num_scheduler_steps=steps, block_size=2, check_invariants=True, **options)
    for seed, (name, fields) in enumerate(KINDS.items()):
        params = SamplingParams(**{"max_tokens": 11, "seed": seed, "ignore_eos": True, **fields})
        engine.add_request([1, 3, 1], params, request_id=name)
    return engine, run(engine)


def test_every_kind_of_request_gets_what_single_steps_give_it(tmp_path):
    (_, single), (engine, looped) = mixed_run(1, num_blocks=99), mixed_run(4, num_blocks=99, record=True)
    assert finals(looped) == finals(single)
    assert {finals(looped)[name].outputs[0].finish_reason for name in ("stop id", "stop string")} == {"stop"}

    def steps_of(name):
        return [row.num_steps for step in looped for row in step.plan.rows if row.request_id == name]

    assert steps_of("plain") == [4, 4, 3] and steps_of("masks")[:2] == [4, 2]
    assert {count for name in ON_HOST for count in steps_of(name)} == {1}
    assert "prefill + 3 steps" in str(looped[0].plan)
    engine.trace.save(tmp_path / "trace")
    again = replay(load_trace(tmp_path / "trace"), until=1, check_invariants=True)
    assert again.step().plan == looped[1].plan


def test_later_steps_take_only_spare_blocks():
    engine = toy_engine(num_scheduler_steps=8, block_size=2, num_blocks=4, check_invariants=True)
    for prompt in ([1, 2], [3, 4, 5]):
        engine.add_request(prompt, greedy(5))
    step = engine.step()
    assert [row.num_steps for row in step.plan.rows] == [3, 2]
    assert [len(output.outputs[0].token_ids) for output in step] == [3, 2]
    assert (engine.stats().num_computed_tokens, engine.stats().num_preemptions) == (8, 0)


def test_a_row_that_goes_too_far_breaks_a_rule(monkeypatch):
    monkeypatch.setattr(Sample, "steps_alone", lambda sample, most: most)
    engine = toy_engine(num_scheduler_steps=4, num_blocks=4, check_invariants=True)
    with pytest.raises(InvariantViolation, match="4 steps, past max_tokens"):
        engine.generate([1], greedy(3))


def test_a_simulator_is_shown_every_pass():
    engine = bench.Simulator(lambda plan: len(list(plan.passes())), num_scheduler_steps=4, num_blocks=8)
    engine.add_request([1, 2, 3], greedy(6))
    engine.add_request([4], greedy(2))
    passes = [[(row.start, row.num_tokens) for row in one.rows] for one in engine.plan().passes()]
    assert passes == [[(0, 3), (0, 1)], [(3, 1), (1, 1)], [(4, 1)], [(5, 1)]]
    assert len(run(engine)) == 2 and engine.stats().busy_seconds == 6
    assert engine.stats().tokens_per_second == 8 / 6


class DropsNothing:
    order = victim = drop_blocks = lambda *arguments: ()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speculative_config": {"method": "ngram"}}, "speculative_config"),
        ({"scheduling_policy": DropsNothing()}, "drop_blocks"),
        *[({"num_scheduler_steps": wrong}, "an integer") for wrong in (0, 65, 2.0, None)],
    ],
)
def test_refusals(options, words):
    with pytest.raises(ConfigError, match=f"num_scheduler_steps.*{words}"):
        Engine(**{"model": SMALL_TOY, "num_scheduler_steps": 2, **options})


@pytest.mark.slow
@or_when_thorough("stride", 41, 1)
def test_ctrl_c_at_every_line(stride):
    toy = replace(SMALL_TOY, groups=(CacheGroup(), CacheGroup(window=3)))
    for line in itertools.count(0, stride):
        s = Scenario(toy, num_scheduler_steps=3, block_size=2, num_blocks=40, check_invariants=False)
        s.add([1, 2, 3], max_tokens=7, logprobs=1, stop="dd", frequency_penalty=1.0, ignore_eos=True)
        s.add([4], max_tokens=5, ignore_eos=True)
        s.add([5], max_tokens=9, ignore_eos=True, temperature=1, seed=0)
        s.step()
        was_interrupted = s.interrupt(line)
        s.drain()
        if not was_interrupted:
            break
    assert line > 500


@pytest.mark.slow
@pytest.mark.thorough
def test_the_machine():
    check_engine(max_examples=300, num_scheduler_steps=4)
