"""Packed rows and holes in a mask: each text must come out as it does alone."""

import jax
import numpy as np
import pytest

from tests.tiny_models import dense_logprobs
from tpullm import Engine, RequestError, SamplingParams

SMALL = {"skip_tokenizer_init": True, "num_blocks": 8}
MASK = np.array(
    [
        [1, 1, 1, 1, 2, 2, 2, 3, 4, 4, 4, 4],
        [0, 7, 7, 7, 0, 0, 2, 2, 2, 2, 0, 0],
        [0, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1, 0],
    ]
)
IDS = np.where(MASK, np.random.default_rng(0).integers(389, size=MASK.shape), -100)
TEXTS = [(row, np.flatnonzero(own == i)) for row, own in enumerate(MASK) for i in np.unique(own[own > 0])]
WRONG_ROWS = {
    "holds -1": [1, 1, -1, -1],
    "holds 0.5": [1, 1, 0.5, 0.5],
    "holds -inf": [0, 0, -np.inf, -np.inf],
    "holds nan": [1, 1, 1, np.nan],
    "comes back": [1, 2, 0, 1],
}


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return Engine(tiny_llama, logprobs_mode="processed_logprobs", **SMALL)


def test_each_text_is_scored_alone(tiny_llama, engine):
    expected = np.zeros(MASK.shape)
    for row, columns in TEXTS:
        ids = IDS[row, columns]
        expected[row, columns[1:]] = dense_logprobs(tiny_llama, ids)[np.arange(len(ids) - 1), ids[1:]]
    for mask in (MASK, MASK.astype(np.float32)):
        np.testing.assert_allclose(
            engine.model.logprobs(engine.params, IDS, mask), expected[:, 1:], atol=2e-4
        )


@pytest.mark.slow
def test_apply_keeps_texts_apart(tiny_llama, engine):
    pattern = "layers.1.pattern"
    logits, captured = jax.device_get(engine.model.apply(engine.params, IDS, MASK, capture=pattern))
    for row, columns in TEXTS:
        expected = dense_logprobs(tiny_llama, IDS[row, columns])
        np.testing.assert_allclose(jax.nn.log_softmax(logits[row, columns]), expected, atol=2e-4)
        assert not np.delete(captured[pattern][row][:, columns], columns, axis=2).any()


def test_choices_fill_the_texts_in_order(engine):
    prompts = [[5], [6, 7], [8, 9, 10]]
    sampling = SamplingParams(top_k=3, max_tokens=3, logprobs=0, ignore_eos=True, record_choices=True, seed=0)
    rollouts = [output.outputs[0] for output in engine.generate(prompts, sampling)]
    ids, mask = np.zeros((2, 2, 12), int)
    expected = np.zeros(ids.shape)
    for prompt, rollout, (row, start, segment) in zip(
        prompts, rollouts, [(0, 0, 9), (0, 4, 3), (1, 2, 1)], strict=True
    ):
        stop = start + len(prompt) + 3
        ids[row, start:stop], mask[row, start:stop] = [*prompt, *rollout.token_ids], segment
        for column, entry in enumerate(rollout.logprobs, stop - 3):
            expected[row, column] = entry[ids[row, column]].logprob
    logprobs = engine.model.logprobs(engine.params, ids, mask, choices=engine.model.choices(rollouts, mask))
    sampled = expected[:, 1:] != 0
    assert sampled.sum() == 9
    np.testing.assert_allclose(np.asarray(logprobs)[sampled], expected[:, 1:][sampled], atol=2e-4)
    with pytest.raises(RequestError, match="2 rollouts, and mask has 3 texts"):
        engine.model.choices(rollouts[:2], mask)


@pytest.mark.parametrize(
    ("message", "row"), [*WRONG_ROWS.items(), ("holds 4294967297", [1, 1, 1, 2**32 + 1])]
)
def test_a_mask_of_another_kind_is_refused(engine, message, row):
    model, ids = engine.model, [[1, 2, 3, 4]]
    for function in (model.logprobs, model.apply):
        with pytest.raises(RequestError, match=message):
            function(engine.params, ids, [row])
    with pytest.raises(RequestError, match=message):
        model.choices([], [row])


def test_what_cannot_be_refused_under_jit_is_nan_and_so_is_its_gradient(engine):
    mask = np.array([[1, 1, 2, 2], [1, 1, 1, 1], *WRONG_ROWS.values()], np.float32)
    ids = np.full(mask.shape, 5)
    ids[1, 2] += 2**32  # as an int32 it would be in the vocabulary

    @jax.jit
    def scored(temperature, params, mask):
        return jax.jvp(lambda t: engine.model.logprobs(params, ids, mask, t), [temperature], [1.0])

    for result in jax.device_get(scored(1.0, engine.params, mask)):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()
    assert np.isnan(scored(-1.0, engine.params, mask)[0]).all()
