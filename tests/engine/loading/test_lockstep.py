"""What hosts compare before a step, on the toy and in one process."""

from dataclasses import replace

import pytest

from tests.helpers import greedy
from tpullm import Engine, StructuredOutputsParams
from tpullm.engine.loading import lockstep
from tpullm.testing.scenario import SMALL_TOY


class Processor:
    def __call__(self, token_ids, logits):
        return logits


class LoneHost(lockstep.Lockstep):
    def __init__(self):
        self.notes = []

    def _exchange(self, value):
        self.notes.append(value)
        return [value]


def notes_of(salt=None, adapter=1, updates=0, regex="[a-c]{4}", **params):
    host = LoneHost()
    engine = Engine(replace(SMALL_TOY, observers=(host,)), num_blocks=16, max_loras=1, num_scheduler_steps=2)
    engine.add_lora("mine", adapter)
    for _ in range(updates):
        engine.update_weights(0)
    form = StructuredOutputsParams(regex=regex)
    busy = greedy(3, logits_processors=[Processor()], structured_outputs=form, **params)
    prompts = [{"prompt_token_ids": [1, 3], "cache_salt": salt}, [4]]
    engine.generate(prompts, [busy, greedy(3, repetition_penalty=2)], lora="mine")
    return host.notes, busy  # the processor stays alive, so the next has another address


def test_hosts_that_make_the_same_calls_agree():
    first, second = notes_of(), notes_of()
    assert first[0] == second[0] and len(set(first[0])) == 3


@pytest.mark.parametrize(
    "difference",
    [
        {"salt": "x"},
        {"adapter": 2},
        {"updates": 1},
        {"regex": "[a-d]{4}"},
        {"logit_bias": {5: 1.0}},
        {"steering": {0: [1.0]}},
        {"logprobs": 1},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_a_difference_shows_before_the_first_step(difference):
    assert notes_of(**difference)[0][0] != notes_of()[0][0]
