"""What `Backend` must give for matrices, experts, adapters and split logits. Also run on real devices."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernels.cpu.cases import ACTIVATIONS, FLOAT32, exact_rows
from tests.layers.devices import mesh_of
from tpullm.batch.sampling import RowSettings, SamplingMetadata
from tpullm.kernels.backend import XLA
from tpullm.kernels.xla.sampling_ops import SPLIT, ShardedSamplingOps

SETTINGS = [(1, 1, 0, 0), (0, 1, 0, 0), (0.7, 0.5, 0, 0), (2, 1, 0, 5), (1, 1, 0.1, 0), (2, 0.6, 0.05, 40)]


def check_matmul(kernels, case, counts):
    """`counts` are the rows of each expert, which three rows of no expert follow, or of the one matrix."""
    (matrix, values), rng = case.make(), np.random.default_rng(case.seed)
    x = exact_rows(rng, sum(counts) + 3 * bool(case.experts), case.inputs)
    x = np.rint(x / np.abs(x).max(axis=1, keepdims=True) * 127) / 128  # nor would int8 by token round these
    form, *arrays = kernels.pack(matrix)
    activation = "silu" if case.gated else None

    def multiply(arrays, x, expert=None):
        return kernels.matmul(x, type(matrix)(form, *arrays), expert, activation=activation)

    found = jax.jit(multiply)(arrays, x, np.array(counts, np.int32) if case.experts else None)
    stack = values if case.experts else values[None]
    pieces = np.split(x, np.cumsum(counts))[:-1]
    expected = np.concatenate([np.tensordot(p, w, (1, -1)) for p, w in zip(pieces, stack, strict=True)])
    if case.bias:
        expected += np.repeat(matrix.bias.astype(float).reshape(stack.shape[:-1]), counts, axis=0)
    if case.gated:
        expected = ACTIVATIONS["silu"](expected[:, 0]) * expected[:, 1]
    assert_close(found[: len(expected)], expected)
    for plain, restored in zip(matrix[1:4], kernels.unpack(kernels.pack(matrix))[1:4], strict=True):
        assert plain is None or np.asarray(plain).tobytes() == np.asarray(restored).tobytes()


def check_low_rank(kernels, slots, inputs, outputs, counts=None, rank=8):
    """Slots that no row uses hold NaN."""
    rng, slots, stack = np.random.default_rng(0), np.array(slots, np.int32), (len(counts or [0]), 4, rank)
    x = rng.normal(size=(len(slots), inputs)).astype(FLOAT32)
    down, up = (rng.normal(size=(*stack, size)).astype(FLOAT32) for size in (inputs, outputs))
    unused = np.setdiff1d(range(4), slots)
    down[:, unused] = up[:, unused] = np.nan
    owners = np.repeat(range(len(down)), counts or len(x))
    expected = [
        np.zeros(outputs) if slot < 0 else down[owner, slot] @ row.astype(float) @ up[owner, slot]
        for row, owner, slot in zip(x, owners, slots, strict=True)
    ]
    operands = (down, up, slots, np.array(counts, np.int32)) if counts else (down[0], up[0], slots)
    assert_close(jax.jit(kernels.low_rank)(x, *operands), np.array(expected))


def check_sharded_choice(devices, vocab_size, num_valid_ids):
    """Against whole rows, on one device."""
    sampling = SamplingMetadata.of([RowSettings(*SETTINGS[i % 6], i, 3, i // 6) for i in range(300)])
    settings = jax.tree.map(jnp.asarray, sampling.settings)
    logits = np.random.default_rng(0).normal(0, 2, (300, vocab_size)).astype("f4").round(1)  # with ties
    logits[::5, ::3] = -np.inf

    def choose(kernels, logits):
        tokens = kernels.sample(logits, num_valid_ids, settings)
        kept = kernels.truncated(logits, num_valid_ids, tokens, settings)
        return (
            tokens,
            kernels.best(logits, num_valid_ids),
            kernels.score(logits, num_valid_ids, tokens, 5),
        ), kept

    shards = ShardedSamplingOps(vocab_size=vocab_size)
    split = jax.shard_map(
        lambda x: choose(shards, x),
        mesh=mesh_of(devices),
        in_specs=SPLIT,
        out_specs=(jax.P(), SPLIT),
        check_vma=False,
    )
    found, kept = jax.jit(split)(np.pad(logits, ((0, 0), (0, -vocab_size % devices)), constant_values=99))
    expected = jax.jit(lambda x: choose(XLA, x))(logits)
    for ours, theirs in zip(*map(jax.tree.leaves, ((found, kept[:, :num_valid_ids]), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert len(set(found[0].tolist())) > 15


def assert_close(found, expected):
    """Every operand is exact, so only float32's sums differ."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * np.abs(expected).max(initial=0))
