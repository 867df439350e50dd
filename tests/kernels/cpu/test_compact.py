"""bfloat16 weights in 12 bits: nothing is lost, and no result changes."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, MatrixCase
from tests.tiny_models import write_tiny_llama
from tpullm import Engine


def matrix_of(weight, **case):
    *_, outputs, inputs = weight.shape
    matrix = MatrixCase("float", outputs, 1, inputs, weight.dtype, **case).make()[0]
    return matrix._replace(weight=jax.device_put(weight, matrix.weight.sharding))


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(BFLOAT16)


def with_rare_weights(weight):
    """Zeros and tiny weights, which keep about a third of the rows plain."""
    chance = np.random.default_rng(1).uniform(size=weight.shape)
    return np.where(chance < 0.003, 0, np.where(chance < 0.006, -1e-9, weight)).astype(BFLOAT16)


EVERY_VALUE = np.arange(2**16, dtype=np.uint16).view(BFLOAT16)
WEIGHTS = {
    "in order": EVERY_VALUE.reshape(-1, 128),
    "shuffled": np.random.default_rng(0).permutation(EVERY_VALUE).reshape(-1, 256),
    "odd sizes": with_rare_weights(normal(71, 333)),
    "zeros": np.zeros((33, 40), BFLOAT16),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_value_comes_back_by_unpacking_and_by_lookup(native, name):
    weight = WEIGHTS[name]
    matrix = native.pack(matrix_of(weight))
    native.pack(matrix_of(normal(64, 64)))  # it lies over the unused end of the first
    assert np.asarray(native.unpack(matrix).weight).tobytes() == weight.tobytes()
    ids = np.arange(-1, len(weight) + 1, dtype=np.int32)
    rows = native._stored_rows(matrix, ids)
    assert np.asarray(rows).tobytes() == weight[ids.clip(0, len(weight) - 1)].tobytes()


def test_a_stack_of_gated_matrices_comes_back(native):
    weight = with_rare_weights(normal(3, 2, 40, 150))
    matrix = native.pack(matrix_of(weight, experts=3, gated=True))
    assert np.asarray(native.unpack(matrix).weight).tobytes() == weight.tobytes()


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 6, 13])
def test_a_product_has_the_same_bits_whether_rows_are_packed_or_plain(native, rows):
    weight, x = (
        with_rare_weights(normal(96, 610)),
        np.random.default_rng(2).normal(size=(rows, 610)).astype("f4"),
    )
    spoilt = weight.copy()
    spoilt[::32] = 2.0**40  # no other weight of these panels has a code
    packed, plain = (np.asarray(native.matmul(x, native.pack(matrix_of(w)))) for w in (weight, spoilt))
    others = np.arange(96) % 32 > 0
    assert packed[:, others].tobytes() == plain[:, others].tobytes()

    in_float32 = matrix_of(weight)
    in_float32 = in_float32._replace(form=replace(in_float32.form, dtype=FLOAT32))
    wide = native.matmul(x, native.pack(matrix_of(weight.astype(FLOAT32))))
    assert np.asarray(native.matmul(x, native.pack(in_float32))).tobytes() == np.asarray(wide).tobytes()


@pytest.mark.parametrize(("kept", "least", "most"), [(1, 0.75, 0.76), (0.5, 1, 1.003)])
def test_usual_weights_take_three_quarters_of_the_memory_and_others_no_more(installed, kept, least, most):
    weight = normal(256, 512)
    weight[np.random.default_rng(0).uniform(size=weight.shape) > kept] = 0
    matrices = [installed.pack(matrix_of(weight)) for _ in range(3)]
    starts = [matrix.weight.unsafe_buffer_pointer() for matrix in matrices]
    apart = np.abs(np.diff(starts)).min()  # one of the three may begin a new chunk
    assert least <= apart / weight.nbytes <= most


@pytest.mark.slow
def test_weights_that_pack_differently_compile_nothing(installed, tmp_path):
    folder = write_tiny_llama(tmp_path, hidden_size=128, intermediate_size=256, head_dim=32)
    engine, params = Engine(folder, dtype="bfloat16", max_model_len=64), greedy(6, ignore_eos=True)
    before, compiled = tokens(engine, [5, 6, 7], params), engine.stats().num_compilations
    loaded = engine.params
    pruned = jax.tree.map(
        lambda x: np.where(np.arange(x.shape[-1]) % 2, np.asarray(x), 0).astype(x.dtype), loaded
    )
    engine.update_weights(pruned)
    assert tokens(engine, [5, 6, 7], params) != before
    engine.update_weights(loaded)
    assert tokens(engine, [5, 6, 7], params) == before and engine.stats().num_compilations == compiled
