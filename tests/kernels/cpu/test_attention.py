"""The native attention against the contract that every back end keeps."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cpu import cases
from tpullm.batch.inputs import Ragged
from tpullm.kernels.backend import XLA
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.testing import check_attention_backend
from tpullm.testing.attention import AttentionCase, RaggedRow, check_attention_case

SPEC = AttentionSpec(6, 2, 32, 0.2)
NESTED = (
    RaggedRow(200, 1),
    RaggedRow(200, 3, 99),
    RaggedRow(150, 1, 9, poisoned=True),
    RaggedRow(140, 20, 5),
)
STEPS = (
    NESTED,
    (RaggedRow(70, 110), RaggedRow(0, 33, poisoned=True), RaggedRow(0, 1)),
    (RaggedRow(128, 9, 99),) * 4,
)
CASES = {
    "float32": AttentionCase(SPEC, STEPS),
    "bfloat16": AttentionCase(SPEC, STEPS, dtype="bfloat16"),
    "window-sinks": AttentionCase(replace(SPEC, window=131), STEPS, dtype="bfloat16", sinks=True),
    "chunk-cap": AttentionCase(replace(SPEC, chunk=75, soft_cap=3.0), STEPS, block_size=48),
    "fp8": AttentionCase(SPEC, STEPS, dtype="bfloat16", fp8_cache=True),
    "odd": AttentionCase(AttentionSpec(5, 1, 7, 0.3, window=30), STEPS, block_size=3, dtype="bfloat16"),
    "odd-fp8": AttentionCase(AttentionSpec(2, 2, 19, 0.3), STEPS[:1], block_size=1, fp8_cache=True),
    "latent-odd": AttentionCase(AttentionSpec(3, 1, 51, 0.2, latent=35), STEPS[:1], 5, fp8_cache=True),
    "latent-images": AttentionCase(
        AttentionSpec(3, 1, 64, 0.1, latent=32, bidirectional=40),
        ((RaggedRow(30, 60, stretches=(45, 89)),),),
        dtype="bfloat16",
    ),
    "wide": AttentionCase(AttentionSpec(27, 1, 160, 0.08), ((RaggedRow(70, 5),),), dtype="bfloat16"),
}


def test_it_conforms(installed):
    check_attention_backend(installed.attention, max_examples=15)


@pytest.mark.parametrize("name", CASES)
def test_each_feature(native, name):
    check_attention_case(native.attention, CASES[name])


def test_a_tokens_bits_owe_nothing_to_chunks_or_shared_prefixes(native):
    @cases.examples(native, 4)
    @given(
        st.sampled_from([8, 32, 40]), st.sampled_from([5, 16]), st.sampled_from([None, 90]), cases.dtypes,
        st.integers(130, 159), cases.seeds,
    )  # fmt: skip
    def check(head_dim, block_size, window, dtype, cut, seed):
        spec, width = AttentionSpec(3, 1, head_dim, 0.5, window), 160 // block_size
        paging, backend = Paging(2 * width, block_size, dtype, 2, width), native.attention
        qkv = np.random.default_rng(seed).normal(0, 2, (160, 5, head_dim)).astype(dtype)
        kind = backend.cache_type(spec, paging)

        def attend(cache, starts, stops, tables):
            ragged = Ragged.of(starts, np.subtract(stops, starts), np.array(tables, np.int32), block_size)
            table = backend.prepare(ragged, ragged.num_tokens, spec, paging)
            heads = np.split(qkv[ragged.positions], [3, 4], axis=1)
            return map(np.asarray, backend.attend(cache, *heads, table, AttentionParams(), spec, paging))

        own, shared = list(range(width)), 128 // block_size + 1
        whole, cache = attend(np.full(kind.shape, -1).astype(kind.dtype), [0], [160], [own])
        start = min(shared, cut // block_size) * block_size
        other = own[: start // block_size] + [width + i for i in own[start // block_size :]]
        both, _ = attend(cache, [159, start], [160, cut + 1], [own, other])
        assert both.tobytes() == whole[[159, *range(start, cut + 1)]].tobytes()

    check()


@pytest.mark.parametrize(
    ("patches", "count", "head_dim", "dtype"),
    [(150, 101, 72, cases.BFLOAT16), (70, None, 32, cases.FLOAT32), (20, 1, 10, cases.FLOAT32)],
)
def test_a_towers_patches_all_see_each_other_and_no_padding(native, patches, count, head_dim, dtype):
    qkv = np.random.default_rng(0).normal(0, 0.5, (3, patches, 2, head_dim)).astype(dtype)
    q, k, v = qkv[:, :count].astype(float)
    weights = np.exp(np.einsum("qhd,khd->qhk", q, k))
    wanted = np.einsum("qhk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    tolerance, live = 1e-5 if dtype == cases.FLOAT32 else 1e-2, count and np.int32(count)
    on_xla = jax.jit(XLA.full_attention)(*qkv.copy(), live)
    qkv[:, len(q) :] = np.nan
    for found in (on_xla, native.full_attention(*qkv, live)):
        assert found.dtype == dtype
        np.testing.assert_allclose(np.asarray(found, float)[:count], wanted, atol=tolerance)
