"""The XLA and Pallas forms of the recurrent layers."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.kernels.recurrent_cases import advanced, check, empty_state, random_layer, random_step
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm import ConfigError
from tpullm.kernels.backend import XLA
from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS
from tpullm.kernels.pallas.backend import PallasBackend
from tpullm.kernels.states import ConvSpec, DeltaSpec, KdaSpec, MambaSpec
from tpullm.training.examples import Example
from tpullm.training.packing import sorted_texts, split

DELTA = DeltaSpec(key_heads=2, group=3, key_dim=10, value_dim=6, width=4, eps=1e-3)
KDA, MAMBA, CONV = KdaSpec(2, 3, 10, 6, 4, 1e-3), MambaSpec(2, 3, 10, 6, 4), ConvSpec(20, 3)
QWEN = DeltaSpec(2, 2, 128, 128, 4, 1e-6)
WITHOUT_KERNELS = [KdaSpec(32, 1, 128, 128, 4, 1e-5), MambaSpec(1, 48, 128, 32, 4), ConvSpec(1024, 3)]
"""Those of Kimi Linear, Granite 4.0 H 350M and LFM2 350M."""
# Prefills over a chunk, drafts, a draft model's guesses, and more decodes than are taken at once.
ROWS = [(70, 70, False), (1, 1, False), (5, 1, True), (131, 65, True), (3, 0, True), (1, 0, True)]
ROWS += [(2, 2, True), *[(1, 1, True)] * 8]


def each_of(*specs):
    return pytest.mark.parametrize("spec", specs, ids=lambda spec: spec.operation)


def check_hard_cases(backend, spec):
    for traits in ({}, {"same_keys": True}, {"fast_decays": True}, {"in_place": True}):
        check(backend, spec, ROWS, **traits)


@each_of(DELTA, KDA, MAMBA, CONV)
@pytest.mark.slow
def test_xla_against_a_plain_loop(spec):
    check_hard_cases(XLA, spec)


@pytest.mark.slow
def test_pallas_against_a_plain_loop():
    check_hard_cases(PallasBackend.of(None), DELTA)


@each_of(replace(MAMBA, width=2, least_step=0.2, largest_step=0.6), replace(CONV, width=2))
@pytest.mark.slow
def test_with_no_bias_and_with_limits_on_the_step(spec):
    check(XLA, spec, ROWS[1:3], bias=False)


@each_of(DELTA, KDA, MAMBA, CONV)
@pytest.mark.slow
def test_a_forest_of_texts_against_a_plain_loop(spec):
    """Texts branch within a convolution's width, inside a chunk and past one. Another starts mid-chunk."""
    trunk = [1] * 80
    branches = [trunk, [*trunk[:1], 2, 2, 2], [*trunk[:30], *[3] * 9], [*trunk[:70], 4, 4, 4], [5] * 12]
    examples = [Example(np.array(ids, "i4"), np.ones(len(ids), "f4")) for ids in branches]
    (one_pass,) = split(sorted_texts(examples, (0, 0)), 1000, 1000, 0)
    texts, count = one_pass.texts(is_recurrent=True), one_pass.num_tokens
    assert count == 79 + 2 + 8 + 2 + 11
    dense_recur = jax.jit(partial(XLA.dense_recur, spec=spec, texts=texts))
    for fast_decays in (False, True):
        rng = np.random.default_rng(0)
        projected, rates, params = random_layer(spec, one_pass.size, rng, fast_decays=fast_decays)
        wanted, states = {}, {-1: empty_state(spec)}
        for token, parent in enumerate(texts.parents[0, :count]):
            wanted[token], states[token] = advanced(spec, params, states[parent], projected, rates, token)
        found = dense_recur(projected, rates, params)[:count]
        np.testing.assert_allclose(found, list(wanted.values()), rtol=2e-4, atol=2e-4)


@each_of(KDA, MAMBA, CONV)
def test_a_backend_with_no_kernel_for_a_kind_gives_its_xla_form(spec):
    def traced(backend):
        jax.eval_shape(partial(backend.empty_state, spec, 2))
        return str(jax.make_jaxpr(partial(backend.recur, spec=spec))(*random_step(spec, ROWS[1:3])))

    assert traced(PallasBackend.of("TPU v6 lite")) == traced(CudaBackend.of(GPUS["a100"].card)) == traced(XLA)


@pytest.mark.slow
def test_pallas_reads_nothing_unwritten_or_out_of_bounds():
    simulated = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    check(PallasBackend.of(None, simulated), QWEN, [(66, 65, True), (1, 1, False)])


@each_of(QWEN, *WITHOUT_KERNELS)
@pytest.mark.tpu_lowering
def test_each_kind_lowers_for_a_tpu(spec):
    backend, step = PallasBackend.of("TPU v6 lite"), random_step(spec, ROWS[:3])
    with jax.sharding.use_abstract_mesh(abstract_mesh("v6e", 1)):
        text = lowered_for_tpu(jax.jit(partial(backend.recur, spec=spec)), step)
    assert ("@tpu_custom_call" in text) == (spec is QWEN)


def test_pallas_refuses_heads_that_a_tpu_cannot_copy():
    with pytest.raises(ConfigError, match="heads of 128.*10 and 6"):
        PallasBackend.of("TPU v6 lite").empty_state(DELTA, 2)
