"""The CUDA matmul, emulated, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, KINDS, MatrixCase, matrices
from tests.kernels.product_cases import check_low_rank, check_matmul
from tpullm.kernels.cuda.backend import CudaBackend

pytestmark = pytest.mark.emulated
FLOAT16 = jnp.dtype("float16")


@pytest.mark.parametrize("kind", KINDS)
def test_each_format(kind):
    """The first two have inputs enough to be split between thread blocks."""
    experts = 3 * (KINDS.index(kind) % 2 == 0)
    case = MatrixCase(kind, 70, 33 if kind in KINDS[:2] else 5, 32, BFLOAT16, experts, bias=True)
    check_matmul(CudaBackend.emulated(), case, [2, 0, 1] if experts else [3])


def test_more_experts_than_lanes_and_more_rows_than_a_tile(cuda):
    counts = [0, 70, *[1, 0, 2] * 13]
    dtype = BFLOAT16 if cuda.launch.card.has_bfloat16 else FLOAT16
    check_matmul(cuda, MatrixCase("uint4", 130, 3, 64, dtype, len(counts), gated=True), counts)


def test_rows_that_fill_no_whole_chunk():
    check_matmul(CudaBackend.emulated(), MatrixCase("int4", 9, 3, 22, FLOAT32), [40])


@pytest.mark.thorough
@settings(max_examples=40)
@given(
    case=matrices(dtype=st.sampled_from([FLOAT32, BFLOAT16, FLOAT16]), experts=st.sampled_from([0, 4])),
    counts=st.lists(st.integers(0, 70), min_size=4, max_size=4),
)
def test_any_shape(cuda, case, counts):
    check_matmul(cuda, case, counts if case.experts else [counts[0] + 1])


def test_adapters_on_experts():
    check_low_rank(CudaBackend.emulated(), [1, 3, -1, 1], 48, 20, [1, 0, 3])


def test_a_wrong_number_of_inputs_is_refused():
    matrix, _ = MatrixCase("int8", 8, 1, 32).make()
    with pytest.raises(TypeError, match="32 inputs cannot multiply"):
        CudaBackend.emulated().matmul(np.zeros((2, 31), "f4"), matrix)
