"""Heads, adapters and the choice of tokens, against NumPy or their XLA forms."""

from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import examples, seeds
from tpullm.batch.sampling import SamplingSettings
from tpullm.kernels.backend import XLA


def test_split_heads(native):
    @examples(native, 10)
    @given(
        st.tuples(*map(st.integers, (1, 1, 3, 1), (20, 3, 6, 40))),
        cases.norm_kinds,
        st.booleans(),
        cases.dtypes,
        seeds,
    )
    def check(shape, kind, rotates, dtype, seed):
        rng, (tokens, _, _, half) = np.random.default_rng(seed), shape
        qkv = rng.normal(0, 2, (*shape[:3], 2 * half)).astype("f4")
        norms = [cases.random_norm(rng, kind, 2 * half, dtype) for _ in "qk"]
        turns = np.exp(1j * rng.uniform(0, 7, (tokens, half)) * rotates)
        cos_sin = np.stack([turns.real, turns.imag]).astype("f4") if rotates else None
        wanted = []
        for x, norm in zip((qkv[:, :, :-2].reshape(tokens, -1, 2 * half), qkv[:, :, -2]), norms, strict=True):
            low, high = np.split(cases.normalized(x, norm), 2, axis=-1)
            turned = (low + 1j * high) * turns[:, None]
            wanted.append(np.concatenate([turned.real, turned.imag], axis=-1))
        q, k, v = native.split_heads(qkv, dtype, *norms, cos_sin)
        assert q.dtype == k.dtype == dtype and v.tobytes() == qkv[:, :, -1].astype(dtype).tobytes()
        for found, own in zip((q, k), wanted, strict=True):
            np.testing.assert_allclose(
                np.asarray(found, float), own, 2**-8 if dtype.itemsize == 2 else 1e-5, 2e-5
            )

    check()


@pytest.mark.parametrize("shape", [(1, 3), (50, 333)])
def test_add(native, shape):
    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype("f4")
    np.testing.assert_array_equal(native.add(x, y, 0.246), x + np.float32(0.246) * y)


def test_low_rank(native):
    @examples(native, 8)
    @given(st.lists(st.integers(-1, 2), min_size=1, max_size=9), st.tuples(*[st.integers(1, 50)] * 4), seeds)
    def check(runs, sizes, seed):
        (repeats, inputs, rank, outputs), rng = sizes, np.random.default_rng(seed)
        slots = np.array(runs, np.int32).repeat(1 + repeats % 6)
        shapes = ((len(slots), inputs), (4, rank, inputs), (4, rank, outputs))
        x, down, up = (rng.normal(0, 0.5, shape).astype("f4") for shape in shapes)
        down[3] = up[3] = np.nan  # which a slot of -1 must not be taken for
        wanted = np.where(
            slots[:, None] < 0, 0, np.einsum("ti,tri,tro->to", x, down[slots], up[slots], dtype=float)
        )
        y = native.low_rank(x, down, up, slots)
        np.testing.assert_allclose(y, wanted, atol=2e-5)
        np.testing.assert_array_equal(y[-1:], native.low_rank(x[-1:], down, up, slots[-1:]))

    check()


def test_the_xla_forms_agree(installed):
    rng = np.random.default_rng(0)
    qkv, cos_sin, x, down, up = (
        rng.normal(0, 1, shape).astype("f4")
        for shape in ((3, 2, 4, 6), (2, 3, 3), (3, 7), (2, 4, 7), (2, 4, 5))
    )
    norms = cases.random_norm(rng, "from one", 6), cases.random_norm(rng, "layer", 6)

    def results(kernels):
        heads = kernels.split_heads(qkv, cases.FLOAT32, *norms, cos_sin)
        return *heads, kernels.low_rank(x, down, up, np.array([1, -1, 0], np.int32)), kernels.logsumexp(x)

    for ours, theirs in zip(*(jax.jit(results, static_argnums=0)(k) for k in (installed, XLA)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def choices(kernels, logits, num_valid_ids, settings, num_top):
    settings = SamplingSettings(*settings)
    tokens = kernels.sample(logits, num_valid_ids, settings)
    return {
        "best": kernels.best(logits, num_valid_ids)[0],
        "sampled": tokens,
        "truncated": kernels.truncated(logits, num_valid_ids, tokens, settings),
        **dict(
            zip(
                ("ids", "logprobs", "ranks"),
                kernels.score(logits, num_valid_ids, tokens, num_top),
                strict=True,
            )
        ),
    }


@cache
def random_draws(width, num_valid_ids, num_top):
    """Logits with ties and masks, every mix of settings, and what the XLA forms make of them."""
    rng, draws = np.random.default_rng(width), 120
    logits = rng.normal(-3, 3, (draws, width)).astype("f4")
    logits[::3] = logits[::3].round() + 0.5
    logits[1::4, 1::5] = -np.inf
    cuts = ([0, 0.3, 1, 1, 4], [1, 1, 0.93, 0.41, 1e-6], [0, 0, 0.07])
    settings = [rng.choice(values, draws).astype("f4") for values in cuts]
    settings += [rng.choice([0, 0, 1, 7, 10**6], draws).astype("i4")]
    settings += [rng.integers(-(2**31), 2**31, shape).astype("i4") for shape in ((draws, 2), draws)]
    return (
        logits,
        settings,
        jax.jit(choices, static_argnums=(0, 2, 4))(XLA, logits, num_valid_ids, settings, num_top),
    )


@pytest.mark.parametrize(("width", "num_valid_ids", "num_top"), [(1, 1, 0), (37, 37, 20), (1100, 1030, 5)])
def test_a_seed_gives_the_tokens_and_scores_that_it_gives_on_xla(native, width, num_valid_ids, num_top):
    logits, settings, wanted = random_draws(width, num_valid_ids, num_top)
    for name, found in choices(native, logits, num_valid_ids, settings, num_top).items():
        np.testing.assert_allclose(found, wanted[name], rtol=1e-6, atol=1e-5, err_msg=name)


@pytest.mark.optimized  # bits depend on the machine code
@pytest.mark.parametrize("width", [389, 2048, 49152])
def test_a_rows_entropy_has_the_same_bits_in_any_batch(installed, width):
    logits = 2 * np.random.default_rng(0).standard_normal((32, width), "f4")
    logits[::3, ::2] = -np.inf
    entropy = jax.jit(installed.entropy)
    alone = np.concatenate([entropy(row[None]) for row in logits])
    for size in (8, 32):
        np.testing.assert_array_equal(entropy(logits[:size]), alone[:size])
    weights = [np.exp(row[row > -np.inf].astype("f8")) for row in logits]
    wanted = [np.log(row.sum()) - row @ np.log(row) / row.sum() for row in weights]
    np.testing.assert_allclose(alone, wanted, rtol=1e-5)


def test_logits_that_are_not_finite_are_reported_and_end_the_search(native):
    logits = np.zeros((5, 300), "f4")
    logits[1], logits[2], logits[3, 299], logits[4, 17] = -np.inf, np.nan, np.nan, np.inf
    tokens, finite = native.best(logits, 290)
    assert finite.tolist() == [True, False, False, False, False] and tokens[:2].tolist() == [0, -1]
    half, three = np.full(5, 0.5, "f4"), np.full(5, 3, "i4")
    found = choices(native, logits, 290, [half, half, half, three, np.zeros((5, 2), "i4"), three], 3)
    assert found["sampled"][1] == -1 and (found["sampled"] < 290).all()
