"""Each loss against its formula on the whole logits of `model.apply`, which XLA computes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.tiny_models import write_tiny_llama
from tests.training.trees import assert_close, forest, gradient_of
from tpullm import ConfigError, Engine
from tpullm.training import Batch, Example, PerToken, Trainer

EXAMPLES = forest(389)
BATCH = Batch.of(EXAMPLES)
WEIGHTS, OLD, ADVANTAGES = (array[:, 1:] for array in BATCH[1:])
SMALL = {"skip_tokenizer_init": True, "num_blocks": 8}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    student = write_tiny_llama(tmp_path_factory.mktemp("student"), num_hidden_layers=1)
    return student, write_tiny_llama(tmp_path_factory.mktemp("teacher"), 1, hidden_size=24)


@pytest.fixture(scope="module")
def trainer(folders):
    return Trainer(Engine(folders[0], **SMALL), optax.sgd(1.0))


@pytest.fixture(scope="module")
def teacher(folders):
    return Engine(folders[1], **SMALL)


@pytest.fixture(scope="module")
def dense(folders):
    """The student's logits, the function that takes their gradient to its weights, and the teacher's."""
    student, teacher = (Engine(folder, kernels="xla", **SMALL) for folder in folders)

    def logits(engine):
        return jax.jit(lambda params: engine.model.apply(params, BATCH.token_ids)[0][:, :-1])

    return *jax.vjp(logits(student), student.params), logits(teacher)(teacher.params)


def chosen(logprobs):
    return jnp.take_along_axis(logprobs, BATCH.token_ids[:, 1:, None], 2)[..., 0]


def kl(p, q):
    return (jnp.exp(p) * (p - q)).sum(-1)


def entropy(logprobs):
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def ppo(own, _):
    ratio = jnp.exp(chosen(own) - OLD)
    return -ADVANTAGES * jnp.where(ADVANTAGES > 0, jnp.minimum(ratio, 1.28), jnp.maximum(ratio, 0.8))


def among_best(own, taught):
    best = jnp.argsort(-taught)[..., :5]
    p, q = (jnp.take_along_axis(jnp.exp(logprobs), best, 2) for logprobs in (taught, own))
    return kl(*(jnp.log(jnp.concatenate([x, 1 - x.sum(2, keepdims=True)], 2)) for x in (p, q)))


def with_a_bonus(tokens):
    return tokens.logprobs * tokens.teacher_logprobs - 0.5 * tokens.entropies


def preference(logprobs, batch):
    totals = (logprobs * batch.weights).sum(axis=1)
    return -jax.nn.log_sigmoid(0.1 * (totals[::2] - totals[1::2])).sum()


LOSSES = {
    "warm": ("cross_entropy", {"temperature": 1.7}, lambda own, _: -chosen(own)),
    "importance": ("importance_sampling", {}, lambda own, _: -jnp.exp(chosen(own) - OLD) * ADVANTAGES),
    "ppo": ("ppo", {"clip": (0.2, 0.28)}, ppo),
    "reverse kl": ("kl", {}, kl),
    "forward kl": ("kl", {"direction": "forward", "temperature": 2}, lambda own, taught: kl(taught, own)),
    "top-k kl": ("kl", {"direction": "forward", "top_k": 5}, among_best),
    "own": (PerToken(with_a_bonus), {}, lambda own, taught: chosen(own) * chosen(taught) - entropy(own) / 2),
    "whole texts": (preference, {}, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient(trainer, teacher, dense, name):
    (loss, options, formula), (logits, pull_back, of_teacher) = LOSSES[name], dense

    def total(logits):
        own, taught = (jax.nn.log_softmax(x / options.get("temperature", 1)) for x in (logits, of_teacher))
        if formula is None:
            return loss(jnp.pad(chosen(own), ((0, 0), (1, 0))), BATCH), entropy(own)
        return (WEIGHTS * formula(own, taught)).sum(), entropy(own)

    (value, entropies), by_logits = jax.jit(jax.value_and_grad(total, has_aux=True))(logits)
    taught_by = teacher if loss == "kl" or isinstance(loss, PerToken) else None
    result, gradient = gradient_of(trainer, EXAMPLES, loss, teacher=taught_by, entropies=True, **options)
    assert result.loss == pytest.approx(float(value), rel=1e-4)
    assert_close(gradient, pull_back(by_logits)[0])
    for ours, theirs, weights in zip(result.entropies, entropies, WEIGHTS, strict=True):
        np.testing.assert_allclose(ours[1:], (theirs * (weights != 0))[: len(ours) - 1], atol=1e-4)


@pytest.mark.slow
def test_many_tokens_take_several_pieces(trainer):
    """There are more rows of logits than one piece holds, and more tokens that follow one text."""
    rng = np.random.default_rng(0)
    long = [Example(rng.integers(389, size=100), np.ones(100)) for _ in range(3)]
    short = [Example([1, token], [0, 1]) for token in range(389)]
    for example in long:
        trainer.forward_backward([example])
    for _ in range(2):
        trainer.forward_backward(short)
    _, in_calls = gradient_of(trainer, short)
    result, gradient = gradient_of(trainer, long + 3 * short)
    assert_close(gradient, in_calls)
    assert np.exp([row[1] for row in result.logprobs[3:]]).sum() == pytest.approx(3)


def test_a_teacher_with_another_vocabulary_is_refused(trainer, tmp_path):
    teacher = Engine(write_tiny_llama(tmp_path, vocab_size=400), **SMALL)
    with pytest.raises(ConfigError, match="another vocabulary"):
        trainer.forward(EXAMPLES, "kl", teacher=teacher)
