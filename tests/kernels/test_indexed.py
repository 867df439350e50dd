"""Indexed attention over pages and with no cache, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpullm.batch.inputs import Ragged, padded
from tpullm.kernels.contract import AttentionParams, Paging
from tpullm.kernels.indexing import NO_ENTRY, Index, IndexedSpec
from tpullm.kernels.operands import Texts
from tpullm.kernels.xla.dense import SoftmaxHooks
from tpullm.kernels.xla.indexed import IndexedAttention, dense_attend, dense_select

SPEC = IndexedSpec(3, 1, 10, 0.3, latent=6, top_k=5, index_heads=2, index_dim=3)
LENGTHS, BLOCK, SIZE = (41, 3, 18), 4, 16
TABLES = 1 + np.random.default_rng(0).permutation(33).astype(np.int32).reshape(3, 11)


def text_of(seed, length):
    """Small integers, which every dtype holds exactly. Most of the scores are tied, and many at -0 or 0."""
    draw = partial(np.random.default_rng(seed).integers, -2, 3)
    shapes = [(3, 10), (1, 10), (2, 3), (2,), (3,)]
    return [draw((length, *shape)).astype(np.float32) for shape in shapes]


def expected(q, k, queries, weights, keys):
    out = []
    for t in range(len(q)):
        scores = weights[t] @ np.maximum(queries[t] @ keys[: t + 1].T, 0)
        latents = k[sorted(range(t + 1), key=lambda s: (-scores[s], s))[: SPEC.top_k], 0]
        pattern = np.exp(q[t].astype(float) @ latents.T * SPEC.scale)
        out.append(pattern / pattern.sum(1, keepdims=True) @ latents[:, : SPEC.latent])
    return np.array(out)


@pytest.mark.parametrize(
    ("attention", "dtype", "params"),
    [
        (IndexedAttention(tokens_at_once=3), "float32", AttentionParams()),
        (IndexedAttention.on("tpu"), "float8_e4m3fn", AttentionParams(None, *[jnp.float32(2.0**-8)] * 2)),
    ],
)
def test_any_chunks_select_the_earliest_of_equals_and_no_nan_leaks(attention, dtype, params):
    paging, texts = Paging(34, BLOCK, jnp.dtype(dtype), 3, 11), list(map(text_of, range(3), LENGTHS))
    texts[1] = [x * np.nan for x in texts[1]]
    if params.k_scale is not None:  # 2 would be over fp8's range
        texts = [[q, k / 2, *index] for q, k, *index in texts]
    attend, cache_type = (
        jax.jit(attention.attend_indexed, static_argnums=(6, 7)),
        attention.cache_type(SPEC, paging),
    )
    for chunk in (1, 4, 5):
        cache = np.full(cache_type.shape, np.nan, paging.dtype).view(cache_type.dtype)
        outputs = [[] for _ in texts]
        for start in range(0, max(LENGTHS), chunk):
            rows = [row for row, length in enumerate(LENGTHS) if start < length]
            counts = [min(chunk, LENGTHS[row] - start) for row in rows]
            ragged = Ragged.of([start] * len(rows), counts, TABLES[rows], BLOCK)
            parts = zip(*(texts[row] for row in rows), strict=True)
            q, k, *index = (
                padded(np.concatenate([x[start : start + chunk] for x in part]), SIZE, fill=np.nan)
                for part in parts
            )
            metadata = attention.prepare(ragged, SIZE, SPEC, paging)
            out, cache, _ = attend(cache, q, k, Index(*index), metadata, params, SPEC, paging)
            for row, own in zip(rows, np.split(np.asarray(out), ragged.query_starts[1:]), strict=False):
                outputs[row].append(own)
        for row in (0, 2):
            np.testing.assert_allclose(np.concatenate(outputs[row]), expected(*texts[row]), atol=1e-5)


@pytest.mark.cpu_only
def test_scratch_grows_with_neither_the_pool_nor_the_longest_context():
    attention, paging = IndexedAttention.on("cpu"), Paging(2**18, BLOCK, jnp.dtype("bfloat16"), 3, 2**14)
    q, k, *index = text_of(0, SIZE)
    metadata = attention.prepare(Ragged.of([0], [SIZE], TABLES[:1], BLOCK), SIZE, SPEC, paging)
    attend = jax.jit(attention.attend_indexed, static_argnums=(6, 7), donate_argnums=0)
    arguments = attention.cache_type(SPEC, paging), q, k, Index(*index), metadata, AttentionParams()
    assert attend.lower(*arguments, SPEC, paging).compile().memory_analysis().temp_size_in_bytes < 2**17


def test_a_forest_selects_as_each_of_its_texts_would():
    """Two branches follow 20 shared tokens. The second row has a text and then padding."""
    arrays, branches = text_of(0, 80), [[*range(31)], [*range(20), *range(31, 40)], [*range(40, 70)]]
    positions = np.array([[*range(31), *range(20, 29)], [*range(30), *[0] * 10]], np.int32)
    ends = np.array([[40] * 20 + [31] * 11 + [40] * 9, [30] * 30 + [0] * 10], np.int32)
    texts = Texts(positions, positions, ends, np.tile(np.arange(40, dtype=np.int32), (2, 1)), None)
    idle = SoftmaxHooks(scores=lambda x: x, pattern=lambda x: x)

    @jax.jit
    def run(q, k, *index):
        selection = dense_select(Index(*index), SPEC.top_k, texts)
        return selection, [dense_attend(q, k, selection, SPEC, texts, hooks) for hooks in (None, idle)]

    selection, outputs = jax.device_get(run(*arrays))
    assert (selection[70:] == NO_ENTRY).all()
    for out in outputs:
        assert np.isfinite(out).all()
        for tokens in branches:
            np.testing.assert_allclose(out[tokens], expected(*(x[tokens] for x in arrays)), atol=1e-5)
