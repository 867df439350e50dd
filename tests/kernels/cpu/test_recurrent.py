"""The native recurrent layers."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cpu.cases import examples, seeds
from tests.kernels.recurrent_cases import check, random_step
from tpullm.kernels.cpu.calls import native_call_p
from tpullm.kernels.operands import Normalization
from tpullm.kernels.states import ConvSpec, DeltaSpec, KdaSpec, MambaSpec

SPECS = [DeltaSpec(2, 2, 18, 70, 4, 1e-6), KdaSpec(2, 2, 18, 70, 4, 1e-6)]
SPECS += [MambaSpec(1, 19, 130, 22, 4), ConvSpec(300, 3)]
"""Threads share even one decode of this Mamba."""
each_kind = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.operation)

sizes = list(map(st.integers, (1, 1, 2, 2, 2), (3, 3, 35, 70, 5)))
RANDOM_SPECS = {
    "delta_net": st.builds(DeltaSpec, *sizes, st.just(1e-3)),
    "kda": st.builds(KdaSpec, *sizes, st.just(1e-3)),
    "mamba": st.builds(MambaSpec, *sizes, st.sampled_from([0, 0.2]), st.sampled_from([math.inf, 0.6])),
    "short_conv": st.builds(ConvSpec, st.integers(1, 600), st.integers(2, 5)),
}
rows = st.integers(1, 70).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.booleans()))


@pytest.mark.parametrize("kind", RANDOM_SPECS)
def test_against_a_plain_loop(native, kind):
    @examples(native, 3)
    @given(RANDOM_SPECS[kind], st.lists(rows, min_size=1, max_size=4), seeds, st.booleans())
    def each(spec, rows, seed, bias):
        check(native, spec, [*rows, (1, 1, True)], seed, bias=bias)

    each()


@each_kind
def test_decodes_drafts_and_fast_decays_in_a_rows_own_slot(native, spec):
    rows = [
        (35, 35, True),
        (1, 1, True),
        (1, 1, False),
        (1, 0, True),
        (5, 1, True),
        (2, 2, True),
        (1, 1, True),
    ]
    check(native, spec, rows, in_place=True, fast_decays=True)


def test_mamba_with_many_heads_and_limits_on_the_step(native):
    check(native, MambaSpec(2, 19, 5, 16, 2, 0.2, 0.6), [(3, 2, True), (1, 1, True)], bias=False)


@each_kind
def test_a_row_has_the_same_bits_however_it_is_cut(native, spec):
    """With several threads, a decode that is alone is cut into more tasks than one of three."""
    states, projected, rates, _, params = random_step(spec, [(40, 40, False)] * 3)

    def run(states, *rows):
        return native.recur(states, projected, rates, np.array(rows, "i4"), params, spec)

    whole, final = run(states, (0, 40, 40, -1, 0))
    _, states = run(states, (0, 9, 1, -1, 1))
    alone, states = run(states, (1, 1, 1, 1, 2))
    in_a_batch, states = run(states, (50, 1, 1, 1, 4), (2, 1, 1, 2, 3), (51, 1, 1, 1, 5))
    rest, states = run(states, (3, 37, 37, 3, 3))
    np.testing.assert_array_equal(np.concatenate([alone[1:2], in_a_batch[2:3], rest[3:40]]), whole[1:40])
    assert np.isfinite(whole).all()
    jax.tree.map(lambda cut, uncut: np.testing.assert_array_equal(cut[3], uncut[0]), states, final)


@each_kind
def test_it_joins_its_neighbours_in_one_call_that_updates_the_pool_in_place(installed, spec):
    def layer(states, projected, *rest):
        normed = installed.norm(projected, Normalization(1e-5))
        mixed, states = installed.recur(states, normed, *rest, spec)
        mixed = mixed.reshape(len(mixed), -1)
        return installed.add(mixed, installed.norm(mixed, Normalization(1e-5)), 0.25), states

    step = random_step(spec, [(3, 3, True), (1, 1, True)])
    primitives = [equation.primitive for equation in jax.make_jaxpr(installed.fuse(layer))(*step).eqns]
    assert [each for each in primitives if each is not jax.lax.reshape_p] == [native_call_p]
    pools = jax.tree.map(jax.numpy.array, step[0])
    addresses = [pool.unsafe_buffer_pointer() for pool in jax.tree.leaves(pools)]
    joined = jax.jit(installed.fuse(layer), donate_argnums=0)(pools, *step[1:])
    assert [pool.unsafe_buffer_pointer() for pool in jax.tree.leaves(joined[1])] == addresses
    jax.tree.map(np.testing.assert_array_equal, joined, jax.jit(layer)(*step))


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
    spec = SPECS[0]
    states, projected, rates, _, params = random_step(spec, [(4, 4, False)])
    with pytest.raises(Exception, match=message):
        np.asarray(native.recur(states, projected, rates, np.array(rows, "i4"), params, spec)[0])
