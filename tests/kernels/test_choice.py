"""The device's sampler against the plain NumPy one, which sorts."""

import jax
import numpy as np
import pytest

from tpullm.batch.sampling import NO_TOKEN, RowSettings, SamplingMetadata
from tpullm.kernels.xla.sampling_ops import SamplingOps
from tpullm.testing.toy_model import token_probabilities

DRAWS, VOCAB = 6000, 600
sample = jax.jit(SamplingOps().sample, static_argnums=1)


def settings_of(**fields):
    row = RowSettings(temperature=1.0, second_seed_word=-7)._replace(**fields)
    rows = [row._replace(first_seed_word=i % 50, counter=i // 50) for i in range(DRAWS)]
    return SamplingMetadata.of(rows).settings


def draw(logits, settings):
    return np.asarray(sample(np.tile(logits.astype(np.float32), (DRAWS, 1)), VOCAB, settings))


def some_logits():
    logits = np.random.default_rng(0).normal(-3, 2, VOCAB).astype(np.float32)
    logits[::7] = -np.inf
    return logits


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 1e30, "top_k": 30},
        {"top_p": 0.9},
        {"top_p": 0.3},
        {"top_k": 5},
        {"top_k": 590},
        {"min_p": 0.1},
        {"temperature": 2.0, "min_p": 0.05, "top_k": 40, "top_p": 0.6},
    ],
    ids=str,
)
@pytest.mark.slow
def test_draws_follow_the_truncated_distribution(settings):
    logits, s = some_logits(), settings_of(**settings)
    expected = DRAWS * token_probabilities(np.tile(logits, (DRAWS, 1)), s)[0]
    counts = np.bincount(draw(logits, s), minlength=VOCAB)
    assert not counts[expected == 0].any() and counts[expected > 15].all()
    common = expected >= 5
    cells = [
        *zip(counts[common], expected[common], strict=True),
        (counts[~common].sum(), expected[~common].sum()),
    ]
    chi_square = sum((seen - mean) ** 2 / mean for seen, mean in cells if mean)
    assert chi_square < len(cells) + 4 * np.sqrt(2 * len(cells))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-20},
        {"top_p": 1e-9},
        {"top_p": 1e-60},
        {"top_k": 1},
        {"min_p": 1},
    ],
    ids=str,
)
def test_extreme_settings_give_the_best_token(settings):
    assert set(draw(some_logits(), settings_of(**settings))) == {some_logits().argmax()}


def test_rounding_noise_seldom_changes_a_draw():
    noisy = some_logits() + np.random.default_rng(1).normal(0, 1e-2, VOCAB)
    assert (
        draw(noisy, settings_of(top_p=0.95)) != draw(some_logits(), settings_of(top_p=0.95))
    ).mean() < 0.03


def test_no_permitted_token_and_nan_end_the_search():
    assert set(draw(np.full(VOCAB, -np.inf), settings_of(top_p=0.5, top_k=3))) == {NO_TOKEN}
    assert len(set(draw(np.full(VOCAB, np.nan), settings_of(top_p=0.5, top_k=3)))) == 1
