"""Replicas of a real model, on virtual devices."""

import jax
import numpy as np
import pytest

from tests.helpers import greedy
from tpullm import ConfigError, Engine, SamplingParams

SHAPE = {"dtype": "float32", "max_model_len": 32, "max_num_batched_tokens": 8, "max_num_seqs": 4}
PROMPTS = [[5, 6, 7], [5, 6, 7], [9, 8, 7, 6, 5, 4, 3, 2, 1], [3]]


def sampled(engine, **options):
    params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
    return [output.outputs[0].token_ids for output in engine.generate(PROMPTS, params, **options)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tensor_parallel_size": 2},
        pytest.param({"num_scheduler_steps": 4}, marks=pytest.mark.thorough),
        pytest.param({"speculative_config": "itself"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_every_replica_gives_one_engines_tokens_with_new_weights_and_adapters(tiny_llama, options):
    if "speculative_config" in options:
        options = {"speculative_config": {"model": tiny_llama}}
    alone = Engine(tiny_llama, max_loras=1, **SHAPE)
    engine = Engine(tiny_llama, max_loras=1, data_parallel_size=2, **SHAPE, **options)
    size = options.get("tensor_parallel_size", 1)
    for index, replica in enumerate(engine.core.replicas):
        held = {d for leaf in jax.tree.leaves(replica.model.executor.model) for d in leaf.devices()}
        assert held == set(jax.devices()[index * size : (index + 1) * size])
    assert (before := sampled(engine)) == sampled(alone)

    lora = jax.tree.map(lambda x: np.asarray(x) + 0.1, alone.model.init_lora(2))
    for own in (engine, alone):
        own.update_weights(jax.tree.map(lambda x: 1.5 * x, own.params))
        own.add_lora("a", lora)
    assert (
        before != sampled(engine) == sampled(alone) != sampled(alone, lora="a") == sampled(engine, lora="a")
    )
    for prompt in PROMPTS[:2]:
        engine.add_request(prompt, greedy())
    assert [row.replica for row in engine.plan().rows] == [0, 1]


def test_devices_must_suffice(tiny_llama):
    with pytest.raises(ConfigError, match="data_parallel_size times tensor_parallel_size=16"):
        Engine(tiny_llama, data_parallel_size=8, tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="devices has 3"):
        Engine(tiny_llama, data_parallel_size=2, devices=jax.devices()[:3])
