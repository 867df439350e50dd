"""`save_state` and `load_state`."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from tests.training.trees import assert_same
from tpullm import CheckpointError, Engine, SamplingParams
from tpullm.training import Example, Trainer

SAMPLE = Path(__file__).with_name("trainer-v1")
SMALL = {"num_blocks": 16, "max_loras": 1, "max_lora_rank": 4, "max_num_batched_tokens": 8}
ADAPTER = {"lora": "mine", "rank": 1, "targets": "v_proj"}
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0.1, 0.01, 5)))


def learn(engine, trainer, lora):
    """Sample with the engine's own random stream, and add a gradient."""
    (output,) = engine.generate([[5, 6]], SamplingParams(max_tokens=4), lora=lora)
    trainer.forward_backward([Example.from_output(output)])
    return output.outputs[0].token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("of_engine", "of_trainer"),
    [
        ({}, ADAPTER),
        pytest.param({"dtype": "bfloat16"}, {}, marks=pytest.mark.thorough),
        pytest.param({"tensor_parallel_size": 4}, {}, marks=pytest.mark.thorough),
    ],
)
def test_a_run_resumes_to_the_same_bits(tiny_llama, tmp_path, of_engine, of_trainer):
    engines, lora = [Engine(tiny_llama, **SMALL, **of_engine) for _ in range(2)], of_trainer.get("lora")
    first, second = trainers = [Trainer(engine, ADAM, **of_trainer) for engine in engines]
    learn(engines[0], first, lora)
    first.optim_step()
    learn(engines[0], first, lora)  # this gradient is saved too
    first.save_state(tmp_path / "a café")
    second.load_state(tmp_path / "a café")
    for _ in range(2):
        assert learn(engines[0], first, lora) == learn(engines[1], second, lora)
        for trainer in trainers:
            trainer.optim_step()
    assert_same(first.params, second.params)
    assert second.num_steps == 3


@pytest.fixture
def trainer(tiny_llama):
    return Trainer(Engine(tiny_llama, **SMALL), optax.sgd(1.0, momentum=0.5), **ADAPTER)


def test_the_stored_sample_of_version_1_opens(trainer):
    """Its weights are all 1, its momentum 2 and its gradient 4."""
    trainer.load_state(SAMPLE)
    assert trainer.num_steps == 7
    trainer.optim_step()
    assert all(np.all(array == 1 - (0.5 * 2 + 4)) for array in jax.tree.leaves(trainer.params))


@pytest.mark.parametrize(("optimizer", "rank"), [(ADAM, 1), (optax.sgd(1.0, momentum=0.5), 2)])
def test_the_state_of_another_trainer_is_refused(tiny_llama, optimizer, rank):
    trainer = Trainer(Engine(tiny_llama, **SMALL), optimizer, **ADAPTER | {"rank": rank})
    before = jax.device_get(trainer.params)
    with pytest.raises(CheckpointError, match="another model, adapter or optimizer"):
        trainer.load_state(SAMPLE)
    assert_same(trainer.params, before)


@pytest.mark.parametrize("pattern", ["*.json", "*/*-contents.json", "*/*-extra.json", "*/extra/**/d/*"])
def test_a_damaged_state_is_refused(trainer, tmp_path, pattern):
    for path in shutil.copytree(SAMPLE, tmp_path / "copy").glob(pattern):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError):
        trainer.load_state(tmp_path / "copy")
    assert trainer.num_steps == 0


def test_a_state_and_a_model_are_not_mistaken_for_each_other(trainer, tiny_llama, tmp_path):
    Engine(tiny_llama, **SMALL).save_checkpoint(tmp_path / "model", extra={"step": 1})
    with pytest.raises(CheckpointError, match="holds a model"):
        trainer.save_state(tmp_path / "model")
    with pytest.raises(CheckpointError, match="not a folder that save_state wrote"):
        trainer.load_state(tmp_path / "model")
    with pytest.raises(CheckpointError, match="trainer's state"):
        Engine(SAMPLE, **SMALL)
    Engine(tmp_path / "model", **SMALL)
