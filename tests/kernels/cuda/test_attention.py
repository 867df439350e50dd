"""CUDA attention against dense attention in NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import or_when_thorough
from tests.kernels.cuda.small_card import small_card
from tpullm import ConfigError
from tpullm.batch.inputs import Ragged
from tpullm.kernels import checks
from tpullm.kernels.contract import AttentionSpec, Paging
from tpullm.kernels.cuda.attention import CudaAttention
from tpullm.kernels.cuda.cards import GPUS
from tpullm.kernels.cuda.launch import Launcher
from tpullm.testing.attention import AttentionCase, check_attention_backend, check_attention_case
from tpullm.testing.attention import RaggedRow as Row

BFLOAT16 = jnp.dtype("bfloat16")


@pytest.mark.emulated
@or_when_thorough("examples", 1, 25)
def test_the_contract(examples):
    check_attention_backend(small_card().attention, max_examples=examples)


@pytest.mark.emulated
def test_long_rows_are_split_on_tensor_cores(cuda):
    spec = AttentionSpec(6, 1, 32, 0.2, soft_cap=5.0)
    rows = (Row(500, 1), Row(3, 2, poisoned=True), Row(200, 4), Row(0, 30))
    dtype = "bfloat16" if cuda.launch.card.has_bfloat16 else "float16"
    check_attention_case(cuda.attention, AttentionCase(spec, (rows,), 7, dtype, sinks=True))


@pytest.mark.emulated
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(
    "spec",
    [AttentionSpec(5, 1, 576, 0.04, latent=512), AttentionSpec(2, 1, 512, 0.04), AttentionSpec(3, 3, 6, 0.4)],
    ids=["latent", "wide", "unaligned"],
)
def test_unusual_heads(cuda, spec, fp8_cache, dtype):
    rows = (Row(70, 1), Row(3, 2, poisoned=True), Row(9, 21))
    check_attention_case(cuda.attention, AttentionCase(spec, (rows,), 16, dtype, fp8_cache))


@pytest.mark.emulated
def test_the_order_of_threads_changes_no_bit():
    case, cuda = (
        checks.AttentionCase(AttentionSpec(2, 1, 16, 0.25), BFLOAT16, BFLOAT16, 16),
        small_card(),
    )
    first, second = (case.results(cuda, np.random.default_rng(0), jax.devices()[0]) for _ in range(2))
    assert np.concatenate(first).tobytes() == np.concatenate(second).tobytes()


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 9000), st.just(1) | st.integers(1, 200)), max_size=12),
    st.sampled_from([1, 4, 7, 128]),
    st.sampled_from([None, 700]),
    st.sampled_from(list(GPUS)),
)
def test_work_items_cover_each_pair_of_a_query_and_a_key_once(rows, group, window, gpu):
    spec, attention = AttentionSpec(8 * group, 8, 64, 1, window), CudaAttention(Launcher(GPUS[gpu].card))
    starts, counts = np.array(rows, np.int32).reshape(-1, 2).T
    ragged = Ragged.of(starts, counts, np.zeros((len(rows), 600), np.int32), 16)
    paging, size = Paging(600, 16, BFLOAT16, max(len(rows), 1), 600), max(ragged.num_tokens, 1)
    *_, items, merges = attention.prepare(ragged, size, spec, paging)
    first, last = (edge.repeat(group) for edge in (ragged.first_visible(spec), ragged.last_visible))
    seen = np.zeros(len(first), int)
    for _, query, count, start, stop, _ in items:
        own = slice(query, query + count)
        seen[own] += (np.minimum(last[own] + 1, stop) - np.maximum(first[own], start)).clip(0)
    assert (seen == last + 1 - first).all()
    partials = {partial: (query, count) for _, query, count, _, _, partial in items if count and partial >= 0}
    assert partials == {start + i: (query, count) for query, count, start, n in merges for i in range(n)}
    assert len(partials) <= GPUS[gpu].card.num_sms  # twice the four blocks of an SM, over eight KV heads


def test_one_long_decode_fills_a_card():
    card, spec = GPUS["h100"].card, AttentionSpec(32, 8, 128, 1)
    ragged = Ragged.of([100_000], [1], np.zeros((1, 8192), np.int32), 16)
    *_, items, _ = CudaAttention(Launcher(card)).prepare(
        ragged, 16, spec, Paging(8192, 16, BFLOAT16, 1, 8192)
    )
    assert (items[:, 2] > 0).sum() * spec.num_kv_heads >= 2 * card.num_sms


def test_heads_that_shared_memory_cannot_hold_are_refused():
    attention, paging = CudaAttention(Launcher(GPUS["t4"].card)), Paging(4, 16, jnp.dtype("float16"), 1, 4)
    latent = AttentionSpec(16, 1, 576, 1, latent=512)
    assert attention.cache_type(latent, paging).shape == (64, 1, 1, 576)
    with pytest.raises(ConfigError, match="heads of 576 needs .* this card has 65,536"):
        attention.cache_type(latent, replace(paging, dtype=jnp.dtype("float32")))
