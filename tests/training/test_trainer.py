"""The trainer's passes and steps, against a model in NumPy and against `model.logprobs`."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import greedy
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tests.training.adapters import merged, prompt_logprobs, random_lora
from tests.training.trees import assert_close, assert_same, forest, gradient_of, shares_the_samplers_weights
from tpullm import ConfigError, Engine, NonFiniteError, OutOfMemoryError, RequestError
from tpullm.training import Batch, Example, PerToken, Trainer, room
from tpullm.training.packing import sorted_texts, split

EXAMPLES = forest(389)
SMALL = {"num_blocks": 16, "max_loras": 1, "max_lora_rank": 4}
SGD = optax.sgd(0.01)


def by_label(lora):
    return {name.removeprefix("model."): pair for name, pair in lora.items()}


def trainer_of(folder, optimizer=SGD, **options):
    """Return an engine, and a trainer of a random adapter that it has."""
    engine = Engine(folder, **SMALL | options)
    engine.add_lora("mine", random_lora(folder, 3, 0))
    return engine, Trainer(engine, optimizer, lora="mine")


def on_xla(engine, lora, examples):
    """Return the gradient of the cross-entropy, with each example in a row of its own."""
    batch = Batch.of(examples)
    mask = np.arange(batch.weights.shape[1]) < np.array([[len(x.token_ids)] for x in examples])

    def loss(lora, params):
        return -(engine.model.logprobs(params, batch.token_ids, mask, lora=lora) * batch.weights[:, 1:]).sum()

    return jax.device_get(jax.jit(jax.grad(loss))(jax.device_get(lora), engine.params))


@pytest.fixture(scope="module")
def trainer(tiny_llama):
    return trainer_of(tiny_llama)[1]


@pytest.fixture(scope="module")
def whole(trainer):
    return gradient_of(trainer, EXAMPLES)


def test_a_tree_of_examples_has_the_logprobs_and_the_slope_of_each_alone(tiny_llama, whole, tmp_path):
    (result, gradient), (lora, direction) = whole, (random_lora(tiny_llama, 3, seed) for seed in (0, 1))

    def logprobs(step):
        moved = jax.tree.map(lambda x, d: x + step * d.astype(float), lora, direction)
        folder, texts = merged(tiny_llama, moved, tmp_path / str(step)), [x.token_ids for x in EXAMPLES]
        rows = [dense_logprobs(folder, ids)[np.arange(len(ids) - 1), ids[1:]] for ids in texts]
        return np.concatenate([np.pad(row, (1, 0)) for row in rows])

    weights, expected = np.concatenate([x.weights for x in EXAMPLES]), logprobs(0)
    np.testing.assert_allclose(np.concatenate(result.logprobs), expected * (weights != 0), atol=2e-4)
    assert result.loss == pytest.approx(-weights @ expected, rel=1e-5)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, by_label(direction))))
    assert slope == pytest.approx(-weights @ (logprobs(1e-6) - logprobs(-1e-6)) / 2e-6, rel=1e-3)


def prefixes(texts):
    """Return those that have to be computed. A text's last token is only predicted."""
    return {tuple(ids[:stop]) for ids in texts for stop in range(1, len(ids))}


def test_each_token_is_computed_once(whole):
    assert whole[0].num_computed_tokens == len(prefixes(x.token_ids.tolist() for x in EXAMPLES))


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9)), st.integers(1, 40))
def test_a_packed_token_sees_its_own_text_and_no_other(texts, most):
    members = sorted_texts([Example(ids, np.ones(len(ids))) for ids in texts], (0, 0))
    passes, found = split(members, most, most, 0), set()
    for batch in passes:
        assert batch.num_tokens <= most or len(batch.members) == 1
        ids, packed = batch.token_ids, batch.texts(is_recurrent=False)
        for query in range(batch.num_tokens):
            seen = np.flatnonzero(packed.ends[0, : query + 1] > query)
            assert packed.positions[0, seen].tolist() == list(range(len(seen)))
            found.add(tuple(ids[seen].tolist()))
    assert found == prefixes(texts)
    assert len(passes) != 1 or passes[0].num_tokens == len(found)


def test_gradients_add_up_over_calls_and_passes(tiny_llama, trainer, whole):
    trainer.forward_backward(EXAMPLES[:4])
    assert_close(gradient_of(trainer, iter(EXAMPLES[4:]))[1], whole[1])
    result, gradient = gradient_of(Trainer(trainer._engine, SGD, "mine", max_tokens_per_pass=20), EXAMPLES)
    assert result.num_computed_tokens > whole[0].num_computed_tokens
    assert_close((result.logprobs, gradient), (whole[0].logprobs, whole[1]))


def test_forward_adds_no_gradient(trainer, whole):
    assert_close(trainer.forward(EXAMPLES).logprobs, whole[0].logprobs)
    assert trainer.gradient is None


def test_tokens_of_no_weight_cost_nothing(trainer):
    assert trainer.forward([Example([5, 6, 7, 8], [0, 0, 1, 0])]).num_computed_tokens == 2
    result, gradient = gradient_of(trainer, [Example([5, 6], [0, 0]), Example([5], [1])])
    assert (result.loss, result.num_computed_tokens) == (0, 0)
    assert [row.tolist() for row in result.logprobs] == [[0, 0], [0]]
    assert not any(array.any() for array in jax.tree.leaves(gradient))


def test_another_batch_of_the_same_size_compiles_nothing(tiny_llama, caplog):
    _, trainer = trainer_of(tiny_llama, optax.adam(1e-3))

    def step(examples):
        trainer.forward_backward(examples)
        trainer.optim_step()

    with jax.log_compiles():
        step(EXAMPLES)
        assert "Compiling" in caplog.text
        caplog.clear()
        step(forest(389, seed=1)[2:7])
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_short_of_memory_it_frees_the_pool_splits_and_recomputes(tiny_llama, monkeypatch):
    engine, trainer = trainer_of(tiny_llama)
    rng = np.random.default_rng(0)
    examples = [Example(rng.integers(389, size=100), rng.normal(size=100)) for _ in range(6)]
    _, expected = gradient_of(trainer, examples)
    passes, run = [], trainer._runner.run

    def watched(batch, *arguments, recomputes, **options):
        with pytest.raises(Exception, match="released"):
            engine.step()
        passes.append((batch.size, recomputes))
        return run(batch, *arguments, recomputes=recomputes, **options)

    need = room.Room.of(trainer._trainable, trainer._weights, None, differentiates=True)
    monkeypatch.setattr(trainer._runner, "run", watched)
    for tokens, wanted in ((256, [(256, False)] * 3), (127, [(128, True)] * 6)):
        free = (need.fixed + tokens * need.per_token.kept + 8) / room._USABLE
        monkeypatch.setattr(room, "free_bytes", lambda _, free=free: free)
        passes.clear()
        assert_close(gradient_of(trainer, examples)[1], expected)
        assert passes == wanted
    monkeypatch.setattr(room, "free_bytes", lambda _: 1000)
    with pytest.raises(OutOfMemoryError, match="a pass of 128 tokens needs about"):
        trainer.forward_backward(examples)
    assert engine.generate([[5]], greedy())[0].finished


@pytest.mark.slow
def test_short_of_memory_an_engine_still_teaches_its_own_adapter(tiny_llama, monkeypatch):
    engine, trainer = trainer_of(tiny_llama)
    roomy = trainer.forward(EXAMPLES, "kl", teacher=engine).loss
    monkeypatch.setattr(room.Room, "is_short_for", lambda *_: True)
    assert trainer.forward(EXAMPLES, "kl", teacher=engine).loss == roomy != 0
    assert engine.generate([[5]], greedy())[0].finished


def test_a_step_reaches_the_sampler(tiny_llama, whole):
    engine, trainer = trainer_of(tiny_llama)
    ids, before = EXAMPLES[0].token_ids.tolist(), jax.device_get(trainer.params)
    old = prompt_logprobs(engine, ids, "mine")
    trainer.forward_backward(EXAMPLES)
    trainer.optim_step()
    assert (trainer.num_steps, trainer.gradient) == (1, None)
    assert_close(trainer.params, jax.tree.map(lambda x, slope: x - 0.01 * slope, before, whole[1]))
    (new,) = trainer.forward([Example(ids, np.ones(len(ids)))]).logprobs
    np.testing.assert_allclose(prompt_logprobs(engine, ids, "mine"), new[1:], atol=2e-4)
    assert abs(new[1:] - old).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kernels"), [("bfloat16", "auto"), pytest.param("float16", "xla", marks=pytest.mark.thorough)]
)
def test_steps_too_small_for_the_engines_dtype_add_up(tmp_path, dtype, kernels):
    folder = write_tiny_llama(tmp_path, initializer_range=0.05)
    engine = Engine(folder, dtype=dtype, kernels=kernels, **SMALL)
    trainer, start = Trainer(engine, optax.adam(1e-5)), jax.device_get(engine.params)
    exact = gradient_of(Trainer(Engine(folder, **SMALL), SGD), EXAMPLES)[1]
    assert_close(gradient_of(trainer, EXAMPLES)[1], exact, 0.05)
    for _ in range(3):
        trainer.forward_backward(EXAMPLES)
        trainer.optim_step()
    moved = jax.tree.map(lambda new, old: np.mean(new != old.astype("f4")), trainer.params, start)
    assert min(jax.tree.leaves(moved["layers"])) > 0.99
    assert_same(engine.params, jax.tree.map(lambda x: x.astype(dtype), trainer.params))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int4"},
        *(
            pytest.param(options, marks=pytest.mark.thorough)
            for options in (
                {"kernels": "xla"},
                {"quantization": "int8"},
                {"quantization": "fp8"},
                {"quantization": "int4", "tensor_parallel_size": 2},
                {"data_parallel_size": 2},
                {"dtype": "bfloat16"},
                {"dtype": "float16", "kernels": "xla"},
                {"deterministic": True},
                {"kv_cache_dtype": "fp8"},
            )
        ),
    ],
    ids=str,
)
def test_with_the_engines_options(tmp_path, options):
    folder = write_tiny_llama(tmp_path, hidden_size=64, intermediate_size=128, initializer_range=0.05)
    engine, trainer = trainer_of(folder, **options)
    reference = Engine(folder, **SMALL | options | {"kernels": "xla", "deterministic": False})
    # The two kinds of kernel round a narrow product's inputs otherwise.
    share = 0.05 if options.keys() & {"quantization", "dtype"} else 2e-4
    before, gradient = gradient_of(trainer, EXAMPLES)
    assert_close(gradient, on_xla(reference, trainer.params, EXAMPLES), share)
    trainer.forward_backward(EXAMPLES)
    trainer.optim_step()
    assert trainer.forward(EXAMPLES).loss < before.loss and shares_the_samplers_weights(trainer)
    assert engine.generate([[5]], greedy(), lora="mine")[0].outputs[0].error is None


def test_an_adapter_is_trained_on_the_samplers_own_weights(trainer):
    assert shares_the_samplers_weights(trainer)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (PerToken(lambda tokens: tokens.logprobs / 0), "the loss is (nan|-?inf)"),
        (PerToken(lambda tokens: (0 * tokens.logprobs) ** 0.5), "the loss is 0, but its gradient"),
        (lambda logprobs, _: logprobs.sum() / 0, "the loss is -inf"),
        (lambda logprobs, _: (0 * logprobs.sum()) ** 0.5, "the loss is -?0, but its gradient"),
    ],
)
def test_what_is_not_finite_raises_and_adds_nothing(trainer, whole, loss, message):
    trainer.forward_backward(EXAMPLES)
    with pytest.raises(NonFiniteError, match=message):
        trainer.forward_backward(EXAMPLES, loss)
    assert_same(trainer.gradient, whole[1])
    trainer.zero_grad()


def test_a_step_that_overflows_changes_no_weight(tiny_llama):
    engine, trainer = trainer_of(tiny_llama, optax.sgd(np.inf))
    before, key = jax.device_get(trainer.params), engine.validator.adapter("mine").key
    trainer.forward_backward(EXAMPLES)
    with pytest.raises(NonFiniteError, match="The old weights stay"):
        trainer.optim_step()
    assert_same(trainer.params, before)
    assert (trainer.num_steps, engine.validator.adapter("mine").key) == (0, key)


def test_weights_that_changed_behind_its_back_are_not_overwritten(tiny_llama):
    engine, of_adapter = trainer_of(tiny_llama)
    of_all = Trainer(engine, SGD)
    engine.add_lora("mine", random_lora(tiny_llama, 3, 1))
    engine.update_weights(engine.params)
    for trainer in (of_adapter, of_all):
        with pytest.raises(ConfigError, match="since this trainer last set"):
            trainer.forward_backward(EXAMPLES)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([],), {}, "examples is empty"),
        ((EXAMPLES[0],), {}, "examples must be a list of Example"),
        (([[1, 2]],), {}, r"examples\[0\] must be an Example"),
        (([Example([1, 389], [0, 1])],), {}, "example 0 has the token id 389"),
        (([Example([1] * 129, [1] * 129)],), {}, "129 tokens, and the model reads at most 128"),
        ((EXAMPLES, "nll"), {}, "loss must be .*'cross_entropy'"),
        ((EXAMPLES, "kl"), {}, "needs teacher="),
        ((EXAMPLES,), {"clip": 0.1}, "clip"),
        ((EXAMPLES, "ppo"), {"clip": -1}, "clip must be"),
        ((EXAMPLES,), {"temperature": 0}, "temperature must be"),
        (([Example([1, 2], [0, 1], advantages=[0, 1])], "ppo"), {}, "needs logprobs in every example"),
        (([Example([1, 2], [0, 1], [0, -1])], "importance_sampling"), {}, "needs advantages"),
        ((EXAMPLES, PerToken(lambda tokens: tokens.logprobs.sum())), {}, "a loss for each token"),
        ((EXAMPLES, lambda logprobs, batch: logprobs), {}, "must return one float"),
    ],
)
def test_a_bad_call_is_refused(trainer, arguments, options, message):
    with pytest.raises(RequestError, match=message):
        trainer.forward_backward(*arguments, **options)
    with pytest.raises(RequestError, match="no gradient to step by"):
        trainer.optim_step()


@pytest.mark.parametrize(
    ("of_engine", "of_trainer", "message"),
    [
        ({}, {"optimizer": optax.adam}, "optimizer must be one of Optax's"),
        ({}, {"rank": 4}, "need its name"),
        ({}, {"lora": "a", "rank": 5}, "max_lora_rank"),
        ({"max_loras": 0}, {"lora": "a"}, "max_loras"),
        ({"quantization": "int8"}, {}, "train an adapter"),
        ({}, {"max_tokens_per_pass": 0}, "max_tokens_per_pass must be"),
    ],
)
def test_a_bad_trainer_is_refused(tiny_llama, of_engine, of_trainer, message):
    engine = Engine(tiny_llama, **SMALL | of_engine)
    with pytest.raises(ConfigError, match=message):
        Trainer(engine, **{"optimizer": SGD} | of_trainer)
