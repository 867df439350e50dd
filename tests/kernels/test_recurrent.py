"""The XLA and Pallas forms of a gated delta net."""

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.kernels.recurrent_cases import check, random_step
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm import ConfigError
from tpullm.kernels.backend import XLA
from tpullm.kernels.pallas.backend import PallasBackend
from tpullm.kernels.states import (
    DeltaSpec,
)

SPEC = DeltaSpec(key_heads=2, group=3, key_dim=10, value_dim=6, width=4, eps=1e-3)
PUBLISHED = DeltaSpec(2, 2, 128, 128, 4, 1e-6)
# Prefills over a chunk, drafts, a draft model's guesses, and more decodes than are taken at once.
ROWS = [(70, 70, False), (1, 1, False), (5, 1, True), (131, 65, True), (3, 0, True), (1, 0, True)]
ROWS += [(2, 2, True), *[(1, 1, True)] * 8]


@pytest.mark.parametrize("same_keys", [False, True])
@pytest.mark.parametrize("backend", [XLA, PallasBackend.of(None)], ids=["xla", "pallas"])
@pytest.mark.slow
def test_against_a_plain_loop(backend, same_keys):
    check(backend, SPEC, ROWS, same_keys=same_keys)


@pytest.mark.slow
def test_a_row_may_update_its_own_slot(installed):
    for backend in (XLA, PallasBackend.of(None), installed):
        check(backend, SPEC, ROWS, in_place=True)


@pytest.mark.slow
def test_pallas_reads_nothing_unwritten_or_out_of_bounds():
    simulated = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    check(PallasBackend.of(None, simulated), PUBLISHED, [(66, 65, True), (1, 1, False)])


@pytest.mark.tpu_lowering
def test_pallas_lowers():
    backend, step = PallasBackend.of("TPU v6 lite"), random_step(PUBLISHED, ROWS)
    with jax.sharding.use_abstract_mesh(abstract_mesh("v6e", 1)):
        assert "@tpu_custom_call" in lowered_for_tpu(jax.jit(lambda *a: backend.recur(*a, PUBLISHED)), step)


def test_pallas_refuses_heads_that_a_tpu_cannot_copy():
    with pytest.raises(ConfigError, match="heads of 128.*10 and 6"):
        PallasBackend.of("TPU v6 lite").empty_state(SPEC, 2)
