"""Joined native calls give the bits that they give apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpullm.batch.inputs import Ragged
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.cpu import fusion
from tpullm.kernels.cpu.calls import InBuffer, native_call_p
from tpullm.kernels.operands import Normalization

SPEC, PAGING = AttentionSpec(1, 1, 32, 0.2), Paging(1, 16, np.dtype(np.float32), 1, 1)
X = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)


def kernels_by_call(function, *arguments):
    equations = jax.make_jaxpr(fusion.fused(function))(*arguments).eqns
    return [len(each.params["call"].kernels) for each in equations if each.primitive is native_call_p]


def assert_same_when_fused(function, *arguments):
    found, expected = jax.jit(fusion.fused(function))(*arguments), jax.jit(function)(*arguments)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def normed(kernels, x, width=32):
    return kernels.norm(x.reshape(-1, width), Normalization(0.5, centred=True)).reshape(x.shape)


def attended(kernels, cache, x, start):
    metadata = kernels.attention.prepare(Ragged.of([start], [2], np.zeros((1, 1), "i4"), 16), 2, SPEC, PAGING)
    heads = x.reshape(2, 1, 32)
    out, cache = kernels.attention.attend(cache, *[heads] * 3, metadata, AttentionParams(), SPEC, PAGING)
    return out.reshape(2, 32), cache


def empty_cache(kernels):
    cache_type = kernels.attention.cache_type(SPEC, PAGING)
    return np.zeros(cache_type.shape, cache_type.dtype)


def test_only_an_operation_that_needs_a_result_ends_a_call(installed):
    def function(x):
        first = normed(installed, x, 8)
        unrelated = jnp.sin(x)
        second, third = normed(installed, first), normed(installed, unrelated)
        return normed(installed, second + third), first.reshape(-1), first.reshape(4, 16)

    assert kernels_by_call(function, X) == [3, 1]
    assert_same_when_fused(function, X)


def test_a_cache_that_is_updated_twice_from_one_value_keeps_both_results(installed):
    def function(cache, x):
        _, first = attended(installed, cache, x, 0)
        out, second = attended(installed, cache, normed(installed, x), 2)
        return first, second, attended(installed, second, out, 4)

    assert kernels_by_call(function, empty_cache(installed), X) == [2, 1, 1]
    assert_same_when_fused(function, empty_cache(installed), X)


def test_large_results_are_left_for_xla_to_reuse(installed):
    def function(x):
        for _ in range(4):
            x = normed(installed, x)
        return x

    for share, expected in [(1 / 8, [4]), (3 / 4, [2, 2]), (2, [1, 1, 1, 1])]:
        rows = int(share * fusion.MOST_JOINED_BYTES) // (4 * 32)
        assert kernels_by_call(function, jax.ShapeDtypeStruct((rows, 32), np.float32)) == expected


PICK = st.integers(0, 20)
STEPS = st.tuples(st.sampled_from(["norm", "attend", "add", "reverse", "read_cache"]), PICK, PICK)


@settings(max_examples=20, deadline=None)
@given(st.lists(STEPS, min_size=2, max_size=9), st.lists(PICK, max_size=3))
def test_any_program_gives_the_same_bits(installed, steps, returned):
    def function(cache, x):
        values, caches = [x], [cache]
        for operation, first, second in steps:
            value, cache = values[-1 - first % len(values)], caches[-1 - second % len(caches)]
            if operation == "norm":
                value = normed(installed, value, 8 << second % 3)
            elif operation == "attend":
                value, cache = attended(installed, cache, value, 2 * (len(caches) % 8))
                caches.append(cache)
            elif operation == "add":
                value = value + values[second % len(values)]
            elif operation == "reverse":
                value = jax.lax.reshape(value, (2, 32), dimensions=(1, 0))
            else:
                bits = installed.library.call("copy", {"x": cache.reshape(-1)}, {"y": flat_cache}, {})[0]
                value = (bits[:64] % 7).astype(np.float32).reshape(2, 32)
            values.append(value)
        return values[-1], [values[i % len(values)] for i in returned], caches[-1]

    flat_cache = jax.ShapeDtypeStruct((empty_cache(installed).size,), np.uint32)
    assert_same_when_fused(function, empty_cache(installed), X)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (InBuffer(1, 4), "outside its memory"),
        (InBuffer(1, -4), "outside its memory"),
        (InBuffer(2), "no such"),
    ],
)
def test_an_array_outside_the_calls_buffers_is_refused(installed, place, message):
    (equation,) = jax.make_jaxpr(lambda x: installed.norm(x, Normalization(1.0)))(X).eqns
    call = equation.params["call"]
    x, y = call.kernels[0].operands
    moved = call.kernels[0]._replace(operands=(x, y._replace(place=place)))
    with pytest.raises((RuntimeError, ValueError), match=message):
        jax.block_until_ready(native_call_p.bind(X, call=call._replace(kernels=(moved,))))
