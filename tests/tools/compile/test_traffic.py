"""The count of a traced program's bytes, on programs that can be counted by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.tpus import abstract_mesh
from tpullm.executor.programs import Program, described
from tpullm.kernels.backend import TPU_TUNING
from tpullm.kernels.pallas.copies import Load
from tpullm.kernels.xla import grouped
from tpullm.tools.compile.traffic import traffic_of

X, WEIGHT, SCALE = np.zeros((8, 512), "f4"), np.zeros((512, 512), "i1"), np.zeros(512, "f4")


def traffic(function, *arguments, **load):
    return traffic_of(
        Program("", jax.jit(function), described(arguments, abstract_mesh("v6e", 1))), Load(**load)
    )


def test_cheap_operations_cost_nothing_of_their_own():
    found = traffic(lambda x, w, s: jnp.tanh((x * 2) @ w.astype("f4") * s), X, WEIGHT, SCALE)
    assert (found.moved, found.scratch) == (2 * X.nbytes + WEIGHT.nbytes + SCALE.nbytes, X.nbytes)


def test_pinning_an_array_to_hbm_copies_nothing():
    found = traffic(lambda w: pltpu.with_memory_space_constraint(w, pltpu.HBM), WEIGHT)
    assert (found.moved, found.scratch) == (0, 0)


def test_a_matrix_that_is_scaled_first_is_written_out():
    found = traffic(lambda x, w, s: x @ (w * s), X, WEIGHT, SCALE)
    assert found.moved == 2 * X.nbytes + 9 * WEIGHT.nbytes + SCALE.nbytes
    assert found.scratch >= 4 * WEIGHT.nbytes


def test_the_experts_loop_reads_one_expert_a_turn():
    def experts(x, stack, counts):
        return grouped.grouped(lambda rows, i: rows @ grouped.picked(stack, i).astype("f4"), x, counts, 1)

    few, more = (
        traffic(experts, X, np.stack([WEIGHT] * 8), np.ones(8, "i4"), experts=n).moved for n in (2, 5)
    )
    assert more - few == pytest.approx(3 * WEIGHT.nbytes, rel=0.1)


@pytest.mark.parametrize(("layers", "is_deep"), [(80, True), (61, True), (48, False)])
def test_only_a_deep_model_runs_a_layer_at_a_time(layers, is_deep):
    assert (TPU_TUNING.for_depth(layers).max_one_program_tokens < 2048) == is_deep
