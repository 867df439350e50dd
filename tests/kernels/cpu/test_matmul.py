"""The native matmul against NumPy and against its XLA form."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, MatrixCase, exact_rows, examples, matrices, packed

row_counts = st.integers(1, 26) | st.sampled_from([49, 61, 150])
activations = st.sampled_from(list(cases.ACTIVATIONS))


def expected(x, case, matrix, values, activation=None):
    y = np.einsum("ri,...i->r...", x, values) + (0 if matrix.bias is None else matrix.bias.astype(float))
    act = cases.ACTIVATIONS[activation]
    return act(y[:, 0]) * y[:, 1] if case.gated and activation else act(y)


def assert_close(y, wanted, tolerance=2e-5):
    assert y.shape == wanted.shape and y.dtype == np.float32
    np.testing.assert_allclose(y, wanted, rtol=tolerance, atol=tolerance * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize("kind", cases.KINDS)
def test_products_of_odd_sizes(native, kind):
    @examples(native, 8)
    @given(matrices(kind=st.just(kind)), row_counts, activations, st.booleans(), cases.dtypes)
    @example(MatrixCase(kind, 1600, 9, 32, BFLOAT16, gated=True), 150, "silu", True, FLOAT32)
    @example(MatrixCase(kind, 130, 18, 32, BFLOAT16), 1, None, False, BFLOAT16)
    def check(case, rows, activation, has_residual, x_dtype):
        (matrix, values), rng = case.make(), np.random.default_rng(case.seed)
        x = exact_rows(rng, rows, case.inputs)
        wanted = expected(x, case, matrix, values, activation)
        residual = rng.normal(0, 1, wanted.shape).astype("f4") if has_residual else None
        y = native.matmul(x.astype(x_dtype), packed(native, matrix), None, None, activation, residual)
        assert_close(y, wanted + (residual if has_residual else 0))

    check()


def test_the_fused_norm_is_the_plain_one(native):
    @examples(native, 8)
    @given(matrices(), row_counts, cases.norm_kinds)
    def check(case, rows, kind):
        (matrix, values), rng = case.make(), np.random.default_rng(case.seed)
        x = rng.normal(0.5, 3, (rows, case.inputs)).astype("f4")
        norm = cases.random_norm(rng, kind, case.inputs, case.dtype)
        alone, matrix = np.asarray(native.norm(x, norm)), packed(native, matrix)
        assert_close(alone, cases.normalized(x, norm))
        y = native.matmul(x, matrix, norm=norm)
        np.testing.assert_array_equal(y, native.matmul(alone, matrix))
        assert_close(y, expected(alone, case, matrix, values), 2e-5 if case.dtype == FLOAT32 else 2e-2)

    check()


def test_a_rows_bits_owe_nothing_to_the_others(native):
    """The others are NaN, infinite or padding, and take it through other tiles and other threads."""

    @examples(native, 8)
    @given(matrices(), row_counts, activations, st.data())
    def check(case, rows, activation, data):
        matrix, rng = packed(native, case.make()[0]), np.random.default_rng(case.seed)
        x, row = rng.normal(0, 1, (rows + 3, case.inputs)).astype("f4"), data.draw(st.integers(0, rows - 1))
        own = x[row].copy()
        x[0::3, -1], x[1::3, 0], x[row], x[rows:] = np.nan, np.inf, own, own
        together = np.asarray(native.matmul(x, matrix, activation=activation))
        alone = np.asarray(native.matmul(own[None], matrix, activation=activation))
        assert np.isfinite(alone).all()
        np.testing.assert_array_equal(together[[row, -3, -2, -1]], alone.repeat(4, axis=0))
        assert np.isnan(together[np.isnan(x).any(axis=1)]).all()

    check()


def test_equal_rows_keep_their_own_residuals(native):
    case, rng = MatrixCase("float", 5, 1, 6), np.random.default_rng(0)
    (matrix, values), x = case.make(), np.ones((4, 6), "f4")
    residual = rng.normal(0, 1, (4, 5)).astype("f4")
    assert_close(native.matmul(x, packed(native, matrix), residual=residual), x @ values.T + residual)


@pytest.mark.parametrize("live", [0, 3, 150])
def test_rows_past_the_live_ones_are_not_multiplied(native, live):
    (matrix, values), x = MatrixCase("float", 5, 1, 6).make(), np.ones((152, 6), "f4")
    y = np.asarray(native.matmul(x, packed(native, matrix), num_live_rows=np.array(live, "i4")))
    assert_close(y, x @ values.T * (np.arange(152) < live)[:, None])


def test_each_expert_takes_its_own_rows(native):
    @examples(native, 10)
    @given(matrices(experts=st.just(4), gated=st.just(False)), st.tuples(*[st.just(0) | row_counts] * 4))
    def check(case, counts):
        matrix, values = case.make()
        x = exact_rows(np.random.default_rng(case.seed), sum(counts) + 2, case.inputs)
        x[-4:] = x[-1]
        owners = np.arange(4).repeat(counts)
        wanted = expected(x, case, matrix, values)[np.arange(len(owners)), owners]
        y = np.asarray(native.matmul(x, packed(native, matrix), np.array(counts, np.int32)))
        assert_close(y, np.pad(wanted, ((0, 2), (0, 0))))

    check()


@pytest.mark.parametrize("kind", cases.KINDS)
def test_the_xla_form_agrees_and_unpacking_gives_back_the_bits(installed, kind):
    case, rng = MatrixCase(kind, 37, 3, 14, gated=True, bias=True), np.random.default_rng(0)
    matrix, x = case.make()[0], rng.normal(0, 1, (5, 42)).astype("f4")
    fused = (None, cases.random_norm(rng, "layer", 42), "gelu", rng.normal(0, 1, (5, 37)).astype("f4"))
    wanted = jax.jit(lambda x: installed.unpacked.matmul(x, matrix, *fused))(x)
    assert_close(installed.matmul(x, installed.pack(matrix), *fused), np.asarray(wanted))
    for before, after in zip(
        *map(jax.tree.leaves, (matrix[1:], installed.unpack(installed.pack(matrix))[1:])), strict=True
    ):
        assert (before.shape, before.dtype, before.tobytes()) == (after.shape, after.dtype, after.tobytes())


@pytest.mark.parametrize(("kind", "dtype"), [("float", FLOAT32), ("float", BFLOAT16), ("int8", BFLOAT16)])
def test_rows_are_looked_up_in_a_packed_table(installed, kind, dtype):
    (matrix, values), ids = MatrixCase(kind, 70, 1, 37, dtype).make(), np.array([69, 0, 32, 31, 5])
    for kernels in (installed, installed.unpacked):
        table = kernels.pack(matrix)
        assert_close(jax.jit(lambda ids, k=kernels, table=table: k.lookup(table, ids))(ids), values[ids])
