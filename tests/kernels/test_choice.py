"""The device's sampler against the plain NumPy one, which sorts."""

import jax
import numpy as np
import pytest

from tpullm.batch.sampling import NO_TOKEN, SamplingMetadata
from tpullm.kernels.xla import sampling_ops
from tpullm.testing.toy_sampler import token_probabilities

DRAWS, VOCAB = 6000, 600
sample = jax.jit(sampling_ops.sample)


def selection(temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    return SamplingMetadata.of(
        [(temperature, top_p, min_p, top_k, i % 50, -7, i // 50, NO_TOKEN) for i in range(DRAWS)]
    )


def draw(logits, s):
    logits = np.tile(logits.astype(np.float32), (DRAWS, 1))
    return np.asarray(sample(logits, s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters))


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
def test_draws_follow_the_truncated_distribution(settings):
    logits, s = some_logits(), selection(**settings)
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
    assert set(draw(some_logits(), selection(**settings))) == {some_logits().argmax()}


def test_rounding_noise_seldom_changes_a_draw():
    noisy = some_logits() + np.random.default_rng(1).normal(0, 1e-2, VOCAB)
    assert (draw(noisy, selection(top_p=0.95)) != draw(some_logits(), selection(top_p=0.95))).mean() < 0.03


def test_no_permitted_token_and_nan_end_the_search():
    assert set(draw(np.full(VOCAB, -np.inf), selection(top_p=0.5, top_k=3))) == {NO_TOKEN}
    assert len(set(draw(np.full(VOCAB, np.nan), selection(top_p=0.5, top_k=3)))) == 1
