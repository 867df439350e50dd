"""The sampler, the norms and the delta net."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import recurrent_cases
from tests.kernels.cpu.cases import normalized, random_norm
from tests.kernels.cuda.small_card import small_card
from tests.kernels.product_cases import SETTINGS
from tpullm.batch.sampling import RowSettings, SamplingMetadata
from tpullm.kernels.backend import XLA
from tpullm.kernels.checks import FLOAT32, NormCase
from tpullm.kernels.cuda.rowwise import norm_rows
from tpullm.kernels.states import DeltaSpec

pytestmark = pytest.mark.emulated
EXTREMES = [
    (1e-20, 1, 0, 0),
    (1, 1e-9, 0, 0),
    (1, 1, 1, 0),
    (1, 1, 0, 1),
    (1e30, 0.9, 0, 30),
    (1, 1, 0, 10**6),
]


def test_a_seed_draws_what_it_does_on_xla():
    rows = [RowSettings(*row, -i, 3, i) for i, row in enumerate(6 * (SETTINGS + EXTREMES))]
    logits = np.random.default_rng(0).normal(0, 2, (len(rows), 700)).astype("f4").round(1)
    logits[::5, ::3], logits[:, 690:] = -np.inf, 99
    logits[12], logits[14, 5], logits[15, 7] = -np.inf, np.nan, np.inf

    def choose(kernels, logits, settings):
        tokens = kernels.sample(logits, 690, settings)
        return tokens, kernels.truncated(logits, 690, tokens, settings)

    (tokens, kept), (expected, expected_kept) = (
        jax.device_get(jax.jit(choose, static_argnums=0)(kernels, logits, SamplingMetadata.of(rows).settings))
        for kernels in (small_card(), XLA)
    )
    assert tokens.tolist() == expected.tolist() and len(set(tokens)) > 30
    sound = np.setdiff1d(range(len(rows)), [12, 14, 15])
    np.testing.assert_allclose(kept[sound], expected_kept[sound], rtol=1e-6)


@pytest.mark.parametrize("kind", ["weightless", "from one", "layer"])
def test_norms(kind):
    rng = np.random.default_rng(0)
    x, norm = rng.normal(3, 2, (3, 700)).astype("f4"), random_norm(rng, kind, 700, jnp.bfloat16)
    found = jax.jit(lambda x: norm_rows(small_card().launch, x, norm, FLOAT32))(x)
    np.testing.assert_allclose(found, normalized(x, norm), atol=1e-5)


def test_heads_are_normalized_and_rotated():
    assert NormCase(FLOAT32).difference(small_card(), jax.devices()[0]) is None


@pytest.mark.parametrize("in_place", [False, True])
def test_the_delta_net_against_a_plain_loop(in_place):
    rows = [
        (35, 35, False),
        (1, 1, False),
        (5, 1, True),
        (20, 17, True),
        (3, 0, True),
        (2, 2, True),
        (1, 1, True),
    ]
    recurrent_cases.check(small_card(), DeltaSpec(2, 2, 20, 40, 4, 1e-3), rows, in_place=in_place)
