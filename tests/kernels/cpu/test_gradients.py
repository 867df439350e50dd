"""The kernels that training adds, forward and back, against NumPy and their XLA forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, MatrixCase, packed
from tests.kernels.cpu.test_matmul import assert_close
from tpullm.kernels.backend import XLA
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import Texts
from tpullm.kernels.xla import grouped
from tpullm.training import Example
from tpullm.training.packing import sorted_texts, split


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def both_ways(function, *arrays):
    """Return a function's results, and then its gradients."""

    def run(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return results, pull_back(jax.tree.map(lambda y: normal(*y.shape), results))

    return jax.device_get(jax.tree.leaves(jax.jit(run)(*arrays)))


def assert_alike(native, function, *arrays):
    """`function` takes a backend before its arrays."""
    backends = native.differentiable(frozen=False), XLA
    for ours, theirs in zip(*(both_ways(partial(function, x), *arrays) for x in backends), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "counts", "transposed"),
    [(1, 1, 1, None, True), (530, 7, 650, [521], False), (45, 131, 37, [20, 0, 23], True)],
)
def test_product(native, rows, inputs, outputs, counts, transposed):
    counts = counts and np.array(counts, np.int32)
    stack = normal(1 if counts is None else len(counts), *(inputs, outputs)[:: -1 if transposed else 1])

    def product(backend, x, stack):
        return getattr(backend, "product", grouped.product)(x, stack, counts, transposed=transposed)

    assert_alike(native, product, normal(rows, inputs), stack)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_gradient_passes_through_packed_matrices(native, kind):
    kernels, counts = native.differentiable(frozen=True), np.array([13, 0, 6], np.int32)
    for case in (MatrixCase(kind, 150, 5, 32, BFLOAT16, gated=True), MatrixCase(kind, 33, 3, 22, FLOAT32, 3)):
        matrix, values = case.make()
        product = partial(
            kernels.matmul, matrix=packed(native, matrix), expert=counts if case.experts else None
        )
        y, by_x = both_ways(product, normal(19, case.inputs))
        of_each_row = values[np.repeat(range(3), counts)] if case.experts else [values] * 19
        assert_close(
            by_x, np.stack(list(map(partial(np.tensordot, axes=y.ndim - 1), normal(*y.shape), of_each_row)))
        )


def tree_of_texts():
    """Return two rows of a tree, of which the second has a picture whose tokens see each other."""
    texts = [[1] * 40 + [2] * 30, [1] * 40 + [3] * 21, [1] * 9 + [4] * 3, [5] * 20]
    (batch,) = split(sorted_texts([Example(x, np.ones(len(x))) for x in texts], (0, 0)), 128, 128, 0)
    rows = [np.repeat(array, 2, axis=0) for array in batch.texts(is_recurrent=False)[:4]]
    rows[3][1, 12:35] = 34
    return Texts(*rows, None)


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(6, 2, 20, 0.3, soft_cap=2.0),
        AttentionSpec(1, 1, 64, 0.1, window=11),
        AttentionSpec(4, 4, 12, 0.3, chunk=16, latent=5),
    ],
    ids=["capped", "window", "latent"],
)
def test_attention(native, spec):
    texts, sinks = tree_of_texts(), normal(spec.num_heads) if spec.soft_cap else None
    q, k = normal(256, spec.num_heads, spec.head_dim), normal(spec.num_kv_heads, 256, spec.head_dim)
    v = normal(spec.value_dim, spec.num_kv_heads, 256).T

    def attend(backend, q, k, v, sinks):
        return backend.dense_attention(q, k, v, AttentionParams(sinks), spec, texts)

    assert_alike(native, attend, q, k.swapaxes(0, 1), v, sinks)


@pytest.mark.parametrize("activation", [name for name in cases.ACTIVATIONS if name])
def test_gate(native, activation):
    assert_alike(
        native, lambda kernels, x: kernels.epilogue(x, None, True, activation, None), 4 * normal(5, 2, 37)
    )


def test_rotation(native):
    angles = normal(7, 10)
    cos_sin = 1.2 * np.stack([np.cos(angles), np.sin(angles)])
    assert_alike(
        native, lambda kernels, x: kernels.split_heads(x, FLOAT32, cos_sin=cos_sin), normal(7, 2, 5, 20)
    )


def test_logprobs(native):
    logits, rows, ids = 9 * normal(3, 77), np.array([0, 2, 2, 2]), np.array([76, 1, 1, 0])
    logits[2, 5:70] = -np.inf
    assert_alike(native, lambda kernels, logits: kernels.token_logprobs(logits, rows, ids), logits)


def test_other_transformations_fall_to_the_xla_form(installed):
    def transformed(backend, x, down):
        def f(x, down):
            return jnp.sin(backend.low_rank(x, down, down, np.zeros(4, np.int32))).sum()

        gradient = jax.grad(f, (0, 1))
        forward_twice = jax.jacfwd(jax.jacfwd(lambda size: f(size * x, down)))(1.0)
        backward_twice = jax.grad(lambda x: (gradient(x, down)[1] ** 2).sum())(x)
        batched = jax.vmap(gradient, (0, None))(jnp.stack([x, 2 * x]), down)
        return forward_twice, backward_twice, batched, jax.jvp(gradient, (x, down), (x, down))

    backends, arrays = (installed.differentiable(frozen=False), XLA), (normal(4, 6), normal(1, 2, 6) / 3)
    results = (jax.tree.leaves(jax.jit(partial(transformed, backend))(*arrays)) for backend in backends)
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)
