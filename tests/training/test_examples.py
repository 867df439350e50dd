"""Examples from rollouts, which the trainer must score as the sampler did."""

import numpy as np
import optax
import pytest

from tests import tiny_vision
from tests.tiny_vision import noise
from tests.training.trees import assert_close, gradient_of
from tpullm import Engine, RequestError, SamplingParams
from tpullm.training import Example, Trainer

SAMPLING = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True, "seed": 0}
OPTIONS = {"logprobs_mode": "processed_logprobs", "num_blocks": 64, "max_num_batched_tokens": 32}
SGD = optax.sgd(0.01)


def examples_of(outputs):
    return [Example.from_output(x, 0.5, index) for x in outputs for index in range(len(x.outputs))]


def assert_scored_as_sampled(trainer, examples, **options):
    result = trainer.forward(examples, "importance_sampling", **options)
    sampled = np.concatenate([example.logprobs for example in examples])
    np.testing.assert_allclose(np.concatenate(result.logprobs), sampled, atol=2e-4)
    assert result.loss == pytest.approx(-sum(example.advantages.sum() for example in examples), rel=1e-4)
    return result


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return Engine(tiny_llama, **OPTIONS)


def test_samples_are_scored_among_their_recorded_choices(engine):
    narrow = [{"top_k": 3}, {"top_p": 0.5}, {"allowed_token_ids": [7, 8, 9]}]
    params = [SamplingParams(n=2, temperature=0.7, record_choices=True, **SAMPLING, **x) for x in narrow]
    examples = examples_of(engine.generate([[5, 6]] * 3, params))
    assert examples[0].weights.tolist() == [0, 0, *[1] * 6]
    assert examples[0].advantages.tolist() == [0, 0, *[0.5] * 6]
    trainer = Trainer(engine, SGD)
    result = assert_scored_as_sampled(trainer, examples, temperature=0.7, entropies=True)
    assert 0 < result.entropies[0].max() <= np.log(3)


def test_recorded_choices_beside_raw_logprobs_are_refused(tiny_llama):
    engine = Engine(tiny_llama, **OPTIONS | {"logprobs_mode": "raw_logprobs"})
    outputs = engine.generate([[5, 6]], SamplingParams(top_k=3, record_choices=True, **SAMPLING))
    with pytest.raises(RequestError, match="processed_logprobs"):
        Trainer(engine, SGD).forward(examples_of(outputs), "ppo")


def test_a_conversations_turns_share_their_tokens(engine):
    talk, examples = engine.conversation([{"role": "user", "content": "a"}]), []
    for _ in range(2):
        (output,) = engine.generate(talk, SamplingParams(record_choices=True, **SAMPLING))
        talk = talk.with_output(output.outputs[0])
        examples.append(Example.from_conversation(talk, advantage=np.float32(2)))
        talk = talk.with_messages([{"role": "user", "content": "b"}])
    assert [example.weights.sum() for example in examples] == [6, 12]
    result = assert_scored_as_sampled(Trainer(engine, SGD), examples)
    assert result.num_computed_tokens == len(examples[1].token_ids) - 1


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name != "qwen3_vl")) for name in tiny_vision.CONFIGS],
)
def test_pictures_and_routes(tmp_path, family):
    """Two prompts have the same ids and other pictures, and one has two pictures."""
    tiny_vision.save(tmp_path, family)
    size = {"size": {"shortest_edge": 4 * 36, "longest_edge": 24 * 36}}
    options = {"mm_processor_kwargs": size} if family.startswith("qwen") else {}
    engine = Engine(tmp_path, max_model_len=512, **OPTIONS | options | {"num_blocks": 256})
    chats = [
        [{"role": "user", "content": [*({"type": "image", "image": x} for x in images), TEXT]}]
        for images in ([noise(18, 24)], [noise(18, 24, 1)], [noise(18, 24), noise(30, 12, 2)], [])
    ]
    examples = examples_of(engine.chat(chats, SamplingParams(n=2, record_choices=True, **SAMPLING)))
    trainer = Trainer(engine, optax.adamw(1e-2, weight_decay=0.5))
    together = assert_scored_as_sampled(trainer, examples)
    assert together.num_computed_tokens < 0.7 * sum(len(example.token_ids) for example in examples)
    for example in examples[:-1]:
        trainer.forward_backward([example])
    alone = gradient_of(trainer, examples[-1:])[1]
    assert_close(gradient_of(trainer, examples)[1], alone)

    tower = engine.core.model.weights.trainable.executor.encode(examples[0].spans[0].input.data)
    trainer.forward_backward(examples)
    trainer.optim_step()
    assert np.array_equal(tower, trainer._trainable.executor.encode(examples[0].spans[0].input.data))
    again = examples_of(engine.chat(chats, SamplingParams(record_choices=True, **SAMPLING)))
    assert_scored_as_sampled(trainer, again)


TEXT = {"type": "text", "text": "what is it"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "at least one token"),
        (([1, 2], [1]), "2 token_ids and 1 weights"),
        (([1, 2], [1, 1], [0]), "2 token_ids and 1 logprobs"),
        (([1, -2], [1, 1]), "token_ids"),
        (([1.5, 2], [1, 1]), "token_ids"),
        (([1, 2], [1, np.nan]), "weights"),
        (([1, 2], [1, 1], None, [0, np.inf]), "advantages"),
        (("text", [1] * 4), "token_ids"),
    ],
)
def test_a_bad_example_is_refused(arguments, message):
    with pytest.raises(RequestError, match=message):
        Example(*arguments)


def test_an_example_keeps_copies():
    ids, weights = np.array([1, 2], np.int32), np.ones(2, np.float32)
    example = Example(ids, weights)
    ids[:], weights[:] = 0, 0
    assert (example.token_ids.tolist(), example.weights.tolist()) == ([1, 2], [1, 1])
