"""Steering and hidden states inside a step's program. The comparison with transformers is in training/."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import greedy
from tests.tiny_models import write_tiny_llama
from tpullm import Engine
from tpullm.executor import build, platform
from tpullm.executor.forward import Forward

LAYERS = list(range(6))
PROMPT = [20, 21, 22]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, installed):
    folder = write_tiny_llama(tmp_path_factory.mktemp("six"), num_hidden_layers=len(LAYERS))
    return Engine(folder, max_num_batched_tokens=8, num_blocks=32)


def states(engine, layers, steering=None):
    return engine.generate(PROMPT, greedy(1, hidden_states=layers, steering=steering))[0].hidden_states


def test_a_probed_step_is_one_program_whichever_layers_it_names(engine, monkeypatch):
    plain = states(engine, [0, 1])
    compiled = engine.stats().num_compilations
    monkeypatch.delattr(Forward, "_in_stretches")  # the program has been traced
    steered = states(engine, [1, 4, 5], {1: np.ones(40)})
    assert engine.stats().num_compilations == compiled
    np.testing.assert_array_equal(steered[1], plain[1] + 1)


def test_more_layers_and_vectors_than_the_first_program_has_room_for(engine):
    rng = np.random.default_rng(0)
    steerings = [{layer: rng.normal(size=40) for layer in LAYERS} for _ in range(8)]
    outputs = engine.generate([[7]] * 8, [greedy(1, hidden_states=LAYERS, steering=s) for s in steerings])
    for output, steering in zip(outputs, steerings, strict=True):
        for layer in LAYERS:
            (alone,) = engine.generate([7], greedy(1, hidden_states=[layer], steering=steering))
            np.testing.assert_array_equal(output.hidden_states[layer], alone.hidden_states[layer])
            assert output.outputs[0].token_ids == alone.outputs[0].token_ids


@pytest.mark.slow
def test_the_stretches_of_a_deep_model_on_a_tpu_are_probed_within(engine, tmp_path, monkeypatch):
    stretched = replace(platform.TPU, layers_per_program=lambda num_tokens: 3, probes_each_layer=False)
    monkeypatch.setattr(build, "for_depth", lambda *_: stretched)
    folder = write_tiny_llama(tmp_path, num_hidden_layers=len(LAYERS))
    other = Engine(folder, kernels="xla", max_num_batched_tokens=8, num_blocks=32)
    steering = {0: np.ones(40), 2: np.arange(40) / 20, 4: -np.ones(40)}
    found, expected = (states(each, [1, 2, 3, 5], steering) for each in (other, engine))
    for layer, state in expected.items():
        np.testing.assert_allclose(found[layer], state, atol=1e-3)
