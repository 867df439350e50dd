"""The CUDA matmul against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, FP8, KINDS, MatrixCase, matrices
from tests.kernels.cuda.small_card import small_card
from tests.kernels.product_cases import check_low_rank, check_matmul
from tpullm.kernels.xla.matmul import dequantize_matrix

pytestmark = pytest.mark.emulated
FLOAT16 = jnp.dtype("float16")


@pytest.mark.parametrize("kind", KINDS)
def test_each_format(kind):
    """The first two have inputs enough to be split between thread blocks."""
    experts = 3 * (KINDS.index(kind) % 2 == 0)
    case = MatrixCase(kind, 70, 33 if kind in KINDS[:2] else 5, 32, BFLOAT16, experts, bias=True)
    check_matmul(small_card(), case, [2, 0, 1] if experts else [3])


def test_more_experts_than_lanes_and_more_rows_than_a_tile(cuda):
    counts = [0, 70, *[1, 0, 2] * 13]
    dtype = BFLOAT16 if cuda.launch.card.has_bfloat16 else FLOAT16
    check_matmul(cuda, MatrixCase("uint4", 130, 3, 64, dtype, len(counts), gated=True), counts)


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("uint4", "channel") else pytest.param(kind, marks=pytest.mark.thorough)
        for kind in KINDS
    ],
)
def test_many_rows_go_through_a_matrix_that_is_written_out(kind):
    cuda, case = small_card("h100"), MatrixCase(kind, 9, 3, 32, BFLOAT16, gated=True, bias=True)
    if not cuda.launch.card.has_group_products:
        pytest.skip("this card writes out no matrix")
    form, written = case.make()[0].form, 0 if kind == "float" else 2 * 9 * 96 * 2
    assert (cuda.matmul_bytes(form, 511), cuda.matmul_bytes(form, 512)) == (0, written)
    check_matmul(cuda, case, [512])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_every_fp8_code_has_its_value_and_nan_stays_nan(dtype):
    codes = np.zeros((256, 32), np.uint8)
    codes[:, 5] = range(256)
    weight, (matrix, _) = codes.view(FP8), MatrixCase("channel", 256, 1, 32, dtype).make()
    found = small_card().matmul(
        np.ones((1, 32), "f4"), matrix._replace(weight=weight, scale=np.ones(256, "f4"))
    )
    np.testing.assert_array_equal(found[0], weight[:, 5].astype("f4"))


def test_a_scale_keeps_more_bits_than_bfloat16_has():
    """AWQ's and GPTQ's scales are float16, and each weight is rounded once."""
    matrix, _ = MatrixCase("uint4", 64, 1, 32, BFLOAT16).make()
    matrix = matrix._replace(scale=np.random.default_rng(0).normal(size=(64, 1)).astype("f2").astype("f4"))
    found = small_card().matmul(np.eye(32, dtype="f4"), matrix)
    np.testing.assert_array_equal(found.T, dequantize_matrix(matrix).astype(BFLOAT16).astype("f4"))


def test_rows_that_fill_no_whole_chunk():
    check_matmul(small_card(), MatrixCase("int4", 9, 3, 22, FLOAT32), [40])


@pytest.mark.thorough
@settings(max_examples=40)
@given(
    case=matrices(dtype=st.sampled_from([FLOAT32, BFLOAT16, FLOAT16]), experts=st.sampled_from([0, 4])),
    counts=st.lists(st.integers(0, 70), min_size=4, max_size=4),
)
def test_any_shape(cuda, case, counts):
    check_matmul(cuda, case, counts if case.experts else [counts[0] + 1])


def test_adapters_on_experts():
    check_low_rank(small_card(), [1, 3, -1, 1], 48, 20, [1, 0, 3])


def test_a_wrong_number_of_inputs_is_refused():
    matrix, _ = MatrixCase("int8", 8, 1, 32).make()
    with pytest.raises(TypeError, match="32 inputs cannot multiply"):
        small_card().matmul(np.zeros((2, 31), "f4"), matrix)
