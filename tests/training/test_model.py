"""`engine.model` against a model in NumPy, and against the sampler."""

import gc
import weakref

import jax
import numpy as np
import pytest

from tests.tiny_models import dense_logprobs, write_tiny_llama
from tests.training.adapters import merged, random_lora
from tpullm import ConfigError, Engine, RequestError, SamplingParams

IDS = np.random.default_rng(0).integers(389, size=(2, 12))
ONES = np.ones_like(IDS)
SMALL = {"skip_tokenizer_init": True, "num_blocks": 8}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return Engine(tiny_llama, **SMALL)


def reference(folder, ids):
    return dense_logprobs(folder, ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.slow
def test_long_padded_rows_and_their_gradient_on_four_devices(tmp_path):
    """The rows take several pieces of attention and of logits, and the KV heads are copied."""
    folder = write_tiny_llama(tmp_path / "model", max_position_embeddings=301)
    engine = Engine(folder, tensor_parallel_size=4, **SMALL)
    spans, rng = [slice(0, 301), slice(30, 301), slice(0, 17)], np.random.default_rng(0)
    ids = np.full((3, 301), -100)
    for row, span in zip(ids, spans, strict=True):
        row[span] = rng.integers(389, size=span.stop - span.start)
    lora, direction = (random_lora(folder, 3, seed, ("k_proj", "o_proj", "up_proj")) for seed in (0, 1))

    def expected(step):
        moved = jax.tree.map(lambda x, d: x + step * d.astype(float), lora, direction)
        copy, logprobs = merged(folder, moved, tmp_path / str(step)), np.zeros((3, 300))
        for row, span in enumerate(spans):
            logprobs[row, span.start : span.stop - 1] = reference(copy, ids[row, span])
        return logprobs

    def total(lora, params):
        logprobs = engine.model.logprobs(params, ids, ids >= 0, lora=lora)
        return logprobs.sum(), logprobs

    gradient, logprobs = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(lora, engine.params))
    np.testing.assert_allclose(logprobs, expected(0), atol=5e-4)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((expected(1e-6) - expected(-1e-6)).sum() / 2e-6, rel=1e-3)


def test_it_agrees_with_the_sampler_at_a_temperature(tiny_llama):
    engine = Engine(tiny_llama, logprobs_mode="processed_logprobs", max_loras=1, **SMALL)
    lora = random_lora(tiny_llama, 2, 0)
    engine.add_lora("a", lora)
    sampling = SamplingParams(temperature=0.6, max_tokens=10, logprobs=0, ignore_eos=True)
    (sample,) = engine.generate([[5, 6]], sampling, lora="a")[0].outputs
    sampled = [entry[token].logprob for entry, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    trained = engine.model.logprobs(engine.params, [[5, 6, *sample.token_ids]], ONES[:1], 0.6, lora=lora)
    np.testing.assert_allclose(trained[0, 1:], sampled, atol=2e-4)


@pytest.mark.slow
def test_gradients_pass_through_int8_products(tiny_llama, engine):
    def gradient(engine):
        def total(lora, params):
            return engine.model.logprobs(params, IDS, ONES, lora=lora).sum()

        lora = engine.model.init_lora(2, targets="v_proj")
        return np.ravel(jax.jit(jax.grad(total))(lora, engine.params)["layers.0.self_attn.v_proj"]["B"])

    exact, rounded = gradient(engine), gradient(Engine(tiny_llama, quantization="int8", **SMALL))
    assert np.linalg.norm(rounded - exact) < 0.25 * np.linalg.norm(exact)


def test_logits_never_exist_for_the_whole_batch(tmp_path):
    engine = Engine(write_tiny_llama(tmp_path, vocab_size=8000, num_hidden_layers=1), **SMALL)
    ids = np.zeros((256, 32), int)
    gradient = jax.jit(jax.grad(lambda params, ids: engine.model.logprobs(params, ids, ids >= 0).sum()))
    memory = gradient.lower(engine.params, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ids.size * 8000 * 4 / 3


def test_a_new_adapter_is_seeded_and_adds_nothing(engine):
    first, again, other = (
        jax.device_get(engine.model.init_lora(3, seed=seed, targets=["q_proj", "mlp.down_proj"]))
        for seed in (1, 1, 2)
    )
    assert set(first) == {
        f"layers.{i}.{name}" for i in (0, 1) for name in ("self_attn.q_proj", "mlp.down_proj")
    }
    for name, pair in first.items():
        assert not pair["B"].any()
        assert (pair["A"] == again[name]["A"]).all() and (pair["A"] != other[name]["A"]).all()
    assert len(engine.model.init_lora(1)) == 14
    with pytest.raises(ConfigError, match="targets must be .*mlp.down_proj.*norm"):
        engine.model.init_lora(1, targets=["q_proj", "norm"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS[0], ONES[0]), r"token_ids must be a \[batch, length\]"),
        (([[1, 2], [3]], ONES), "shorter rows padded"),
        ((IDS / 2, ONES), "array of integers"),
        ((IDS, ONES[:, 1:]), r"mask has shape \(2, 11\)"),
        ((np.ones((1, 129), int),) * 2, "2 to 128 tokens"),
        (([[1, 389]], [[1, 1]]), "from 0 to 388, got 389"),
        (([[5, 6, 7]], [[5, 6, 7]]), "a segment id of its own"),
        ((IDS, ONES, 0), "temperature must be a number"),
    ],
)
def test_bad_batches_are_refused(engine, arguments, message):
    with pytest.raises(RequestError, match=message):
        engine.model.logprobs(engine.params, *arguments)


def test_wrong_params_are_named(engine):
    params = engine.params
    params["ends"]["norm"]["weight"] = np.ones(3)
    with pytest.raises(
        ConfigError, match=r"params\['ends'\]\['norm'\]\['weight'\] holds floats of shape \(3,\)"
    ):
        engine.model.logprobs(params, IDS, ONES)


def test_an_unknown_id_under_jit_spoils_only_its_row(tiny_llama, engine):
    ids = IDS.copy()
    ids[0, 3] = -1
    logprobs = np.asarray(jax.jit(engine.model.logprobs)(engine.params, ids, ONES, 1.0))
    assert np.isnan(logprobs[0]).all()
    np.testing.assert_allclose(logprobs[1], reference(tiny_llama, ids[1]), atol=2e-4)


def test_it_keeps_no_weights(tiny_llama):
    engine = Engine(tiny_llama, **SMALL)
    model, old = engine.model, [weakref.ref(array) for array in jax.tree.leaves(engine.params)]
    engine.update_weights(jax.tree.map(np.array, engine.params))
    gc.collect()
    assert engine.model is model and not any(array() is not None for array in old)
