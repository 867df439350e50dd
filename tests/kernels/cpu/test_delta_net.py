"""The native gated delta net."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cpu.cases import examples, seeds
from tests.kernels.recurrent_cases import check, random_step
from tpullm.kernels.states import DeltaSpec

SPEC = DeltaSpec(2, 2, 18, 70, 4, 1e-6)
specs = st.builds(DeltaSpec, *map(st.integers, (1, 1, 2, 2, 2), (3, 3, 35, 70, 5)), st.just(1e-3))
rows = st.integers(1, 70).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.booleans()))


def test_against_a_plain_loop(native):
    @examples(native, 6)
    @given(specs, st.lists(rows, min_size=1, max_size=4), seeds)
    def each(spec, rows, seed):
        check(native, spec, rows, seed)

    each()


def test_a_row_has_the_same_bits_however_it_is_cut(native):
    states, projected, rates, _, params = random_step(SPEC, [(40, 40, False)])

    def run(states, *row):
        return native.recur(states, projected, rates, np.array([row], "i4"), params, SPEC)

    whole, final = run(states, 0, 40, 40, -1, 0)
    _, states = run(states, 0, 9, 1, -1, 1)
    rest, states = run(states, 1, 39, 39, 1, 2)
    np.testing.assert_array_equal(rest[1:40], whole[1:40])
    for cut, uncut in zip(states, final, strict=True):
        np.testing.assert_array_equal(cut[2], uncut[0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(5, 3, 3, -1, 0)], "keeps 3 of 3 tokens from 5"),
        ([(-1, 2, 2, -1, 0)], "from -1"),
        ([(0, 2, 3, -1, 0)], "keeps 3 of 2"),
        ([(0, 2, 0, -1, 0)], "keeps 0 of 2"),
        ([(0, 2, 2, 3, 0)], "the slots 3 and 0"),
        ([(0, 2, 2, 0, -2)], "the slots 0 and -2"),
        ([(0, 2, 2, -1, 0), (1, 1, 1, -1, 1)], "token 1 is in two rows"),
        ([(0, 2, 2, -1, 0), (2, 1, 1, -1, 0)], "written twice"),
        ([(0, 2, 2, 1, 0), (2, 1, 1, -1, 1)], "both read and written"),
        ([(0, 2, 1, 0, 0)], "both read and written"),
    ],
)
def test_a_bad_table_is_refused(native, rows, message):
    states, projected, rates, _, params = random_step(SPEC, [(4, 4, False)])
    with pytest.raises(Exception, match=message):
        np.asarray(native.recur(states, projected, rates, np.array(rows, "i4"), params, SPEC)[0])
