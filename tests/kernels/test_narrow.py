"""What the XLA forms do for a GPU's sake: 16-bit operands in gradients, and logprobs without a long sort."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpullm.dense.tokens import prepared
from tpullm.executor.devices import mesh_of
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.xla.dense import dense_attention
from tpullm.kernels.xla.matmul import dot, int8_dot
from tpullm.kernels.xla.sampling_ops import SPLIT, SamplingOps, ShardedSamplingOps
from tpullm.tools.compile.topology import described_gpus

X, W = np.random.default_rng(0).normal(size=(2, 4, 16))


@pytest.mark.parametrize(("dtype", "name"), [(jnp.bfloat16, "bf16"), (jnp.float16, "f16")])
def test_every_product_of_a_gradient_has_16_bit_operands(dtype, name):
    def loss(x, weight):
        y = dot(x.astype(dtype), weight) + int8_dot(
            x, jnp.ones((4, 16), jnp.int8), 1, False, jnp.dtype(dtype)
        )
        heads, ones = y.astype(dtype)[:, None], jnp.ones((1, 4), jnp.int32)
        spec = AttentionSpec(1, 1, 4, 0.5)
        out = dense_attention(heads, heads, heads, AttentionParams(), spec, prepared(ones, ones)[1])
        return jnp.square(out.astype(jnp.float32)).sum()

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(X.astype(np.float32), W.astype(dtype))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    operands = re.findall(r"dot_general .* : \(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\)", text)
    assert len(operands) == 11 and set(operands) == {(name, name), ("i8", "i8")}


def test_forward_mode_and_second_derivatives_are_those_of_the_product():
    x, weight = X.astype(np.float16), W.astype(np.float16)

    def loss(x, weight):
        return jnp.square(dot(x, weight)).sum() / 2

    @jax.jit
    def derivatives():
        return (
            jax.jvp(dot, (x, weight), (weight, x))[1],
            jax.grad(loss)(x, weight),
            jax.hessian(loss)(x, weight),
        )

    expected = W @ W.T + X @ X.T, X @ W.T @ W, np.einsum("ac,bd->abcd", np.eye(4), W.T @ W)
    for ours, theirs in zip(derivatives(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2**-9 * abs(theirs).max())


@pytest.mark.parametrize(("size", "count"), [(5003, 20), (5003, 1), (90, 20), (30, 30)])
def test_the_top_logprobs_are_those_of_a_stable_sort(size, count):
    rng = np.random.default_rng(size)
    few_permitted = np.where(np.arange(size) >= size - 3, 1.0, -np.inf)
    rows = [rng.normal(size=size), rng.integers(size // 8, size=size), np.arange(size), few_permitted]
    logits = np.array(rows, np.float32)
    score = jax.jit(SamplingOps().score, static_argnums=(1, 3))
    ids, logprobs, _ = score(logits, size, np.zeros(4, np.int32), count)
    np.testing.assert_array_equal(ids[:, 1:], np.argsort(-logits, kind="stable")[:, :count])
    expected = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    np.testing.assert_allclose(logprobs, np.take_along_axis(expected, np.asarray(ids), 1), 1e-5, 1e-3)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("num_cards", [1, 2])
def test_a_gpu_ranks_a_small_part_of_the_vocabulary_with_no_loop(num_cards):
    size, mesh = 128_256, mesh_of(described_gpus("h100", num_cards))
    ops = SamplingOps() if num_cards == 1 else ShardedSamplingOps(size)
    on_cards = partial(
        jax.shard_map, mesh=mesh, in_specs=(SPLIT, jax.P()), out_specs=jax.P(), check_vma=False
    )
    logits = jax.ShapeDtypeStruct((16, size), np.float32, sharding=jax.NamedSharding(mesh, SPLIT))
    ids = jax.ShapeDtypeStruct((16,), np.int32, sharding=jax.NamedSharding(mesh, jax.P()))
    score = jax.jit(on_cards(lambda logits, ids: ops.score(logits, size, ids, 20)))
    text = score.lower(logits, ids).compile().as_text()
    widths = {name: int(width) for name, width in re.findall(r"(%\S+) = \w+\[(?:\d+,)*(\d+)\]", text)}
    ranked = re.findall(r" (?:sort|custom-call)\((%[^,)]+)", text)
    assert ranked and max(widths[name] for name in ranked) < size // 30 and " while(" not in text
