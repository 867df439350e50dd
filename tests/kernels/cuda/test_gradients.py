"""Dense attention and its gradients, against the XLA form in float32."""

import jax
import numpy as np
import pytest

from tests.kernels.cpu.cases import BFLOAT16
from tests.kernels.cpu.test_gradients import normal
from tests.kernels.cuda.small_card import small_card
from tpullm.kernels.backend import XLA
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.cuda.gradients import _may_see
from tpullm.kernels.operands import Texts
from tpullm.training import Example
from tpullm.training.packing import sorted_texts, split

pytestmark = pytest.mark.emulated
THOROUGH = pytest.mark.thorough


def texts_of(texts, size):
    (batch,) = split(sorted_texts([Example(x, np.ones(len(x))) for x in texts], (0, 0)), size, size, 0)
    return batch.texts(is_recurrent=False)


def forest(length):
    """Two rows that end in padding. In the second, a picture's tokens see each other across two tiles."""
    texts = texts_of([[1] * 70 + [2] * 60, [1] * 70 + [3] * 21, [1] * 9 + [4] * 3, [5] * 30], 256)
    rows = [np.repeat(array[:, :length], 2, axis=0) for array in texts[:4]]
    rows[3][1, 50:68] = 67
    return Texts(*rows, None)


def both_ways(backend, spec, texts, dtype):
    tokens = texts.positions.size
    sizes = [
        (spec.num_heads, spec.head_dim),
        *((spec.num_kv_heads, x) for x in (spec.head_dim, spec.value_dim)),
    ]
    sizes.append((spec.num_heads, spec.value_dim))
    rng = np.random.default_rng(0)
    q, k, v, by_out = (rng.normal(size=(tokens, *size)).astype(BFLOAT16).astype(dtype) for size in sizes)

    def run(q, k, v, sinks):
        out, pull_back = jax.vjp(
            lambda q, k, v, sinks: backend.dense_attention(q, k, v, AttentionParams(sinks), spec, texts),
            *(q, k, v, sinks),
        )
        return out, pull_back(by_out)

    arguments = q, k, v, normal(spec.num_heads) + 2 if spec.soft_cap else None
    return [np.asarray(x, "f4") for x in jax.tree.leaves(jax.jit(run)(*arguments))]


@pytest.mark.parametrize(
    ("spec", "gpu", "length"),
    [
        (AttentionSpec(4, 2, 16, 0.3, soft_cap=2.0), "a100", 200),
        pytest.param(AttentionSpec(1, 1, 64, 0.1, window=11), "a100", 256, marks=THOROUGH),
        pytest.param(AttentionSpec(2, 1, 128, 0.09), "l4", 190, marks=THOROUGH),
        pytest.param(AttentionSpec(1, 1, 192, 0.07, chunk=16, latent=128), "a100", 256, marks=THOROUGH),
        pytest.param(AttentionSpec(2, 1, 256, 0.06), "a100", 256, marks=THOROUGH),
    ],
    ids=["capped", "window", "plain", "unequal", "wide"],
)
def test_attention(spec, gpu, length, monkeypatch):
    texts, backend = forest(length), small_card(gpu).differentiable(frozen=True)
    expected = both_ways(XLA, spec, texts, "f4")
    monkeypatch.delattr("tpullm.kernels.xla.dense.dense_attention")  # only the kernel is left to run
    for ours, theirs in zip(both_ways(backend, spec, texts, BFLOAT16), expected, strict=True):
        # bfloat16 rounds the weights and the results, each by up to 2 ** -8.
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2**-7 * np.abs(theirs).max())


def test_tiles_of_different_texts_never_meet():
    texts = texts_of([[1] * 64 + [2] * 65, [1] * 64 + [3] * 65, [4] * 65], 256)  # the last is only a target
    places = np.stack([texts.last_visible, 0 * texts.positions, texts.positions, texts.ends], axis=2)
    assert _may_see(places)[0].astype(int).tolist() == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 0, 1, 0],
        [0, 0, 0, 1],
    ]
