"""A bad call is an error, and never touches memory that is not its own."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import FLOAT32, MatrixCase
from tests.kernels.cpu.conftest import REMOTES
from tests.kernels.cpu.remote import Refused
from tests.kernels.cpu.test_rowwise import choices
from tests.kernels.recurrent_cases import random_step
from tpullm.batch.inputs import Ragged
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.cpu.backend import NativeBackend
from tpullm.kernels.operands import Texts
from tpullm.kernels.states import ConvSpec, DeltaSpec, KdaSpec, MambaSpec


@dataclass(eq=False)
class Recorder:
    level, num_threads = "none", 1
    calls: list = field(default_factory=list)

    def call(self, kernel, inputs, results, settings):
        given = {name: array for name, array in inputs.items() if array is not None}
        if not any(isinstance(array, jax.core.Tracer) for array in given.values()):
            self.calls.append((kernel, jax.tree.map(np.array, given), dict(results), dict(settings)))
        return [jnp.zeros(result.shape, result.dtype) for result in results.values()]

    def run(self, kernel, inputs, results):
        self.call(
            kernel, inputs, {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in results.items()}, {}
        )
        for array in results.values():
            array[...] = 0


@cache
def good_calls():
    """Every kernel, with every optional array."""
    kernels, rng = NativeBackend.of(Recorder()), np.random.default_rng(0)
    x, ints = np.ones((6, 64), "f4").cumsum(0), np.array([0, 1, 0, 1, 1, -1], "i4")
    norm = cases.random_norm(rng, "layer", 64)
    for kind in cases.KINDS:
        matrix = cases.packed(kernels, MatrixCase(kind, 33, 2, 32, cases.BFLOAT16, 2, bias=True).make()[0])
        kernels.matmul(x, matrix, np.array([1, 5]), norm, "silu", x[:, :33])
    table = kernels.pack(MatrixCase("float", 33, 2, 32, cases.BFLOAT16).make()[0])
    kernels.lookup(table, ints)
    kernels.unpack(table)
    kernels.norm(x, norm)
    kernels.add(x, x, 0.5)
    kernels.library.call("copy", {"x": ints}, {"y": jax.ShapeDtypeStruct(ints.shape, ints.dtype)}, {})
    kernels.split_heads(x.reshape(2, 1, 3, 64), FLOAT32, norm, norm, x[:2].reshape(2, 2, 32))
    kernels.low_rank(x, x.reshape(2, 3, 64), x.reshape(2, 3, 64), ints)
    choices(kernels, x, 60, [x[:, 0], x[:, 0] / 7, x[:, 0] / 9, ints, np.zeros((6, 2), "i4"), ints], 3)
    spec, paging = AttentionSpec(2, 1, 32, 0.1, window=20, bidirectional=2), Paging(4, 16, FLOAT32, 2, 2)
    table = kernels.attention.prepare(
        Ragged.of([0, 24], [2, 3], ints[:4].reshape(2, 2) * 3, 16), 6, spec, paging
    )
    pool, heads = np.zeros((1, 4, 2, 512), "u4"), x.reshape(6, 2, 32)
    learned = AttentionParams(x[0, :2], np.float32(2), np.float32(3))
    kernels.attention.attend(pool, heads, heads[:, :1], heads[:, 1:], table, learned, spec, paging)
    sizes = 2, 2, 5, 6, 3
    for layer in (DeltaSpec(*sizes, 1e-3), KdaSpec(*sizes, 1e-3), MambaSpec(*sizes), ConvSpec(9, 3)):
        kernels.recur(*random_step(layer, [(3, 2, True), (1, 1, True)]), layer)
    call_with_gradients(kernels, x)
    return kernels.library.calls


def call_with_gradients(kernels, x):
    trained, frozen = (kernels.differentiable(frozen=frozen) for frozen in (False, True))
    table = MatrixCase("float", 33, 2, 32).make()[0]
    kernels.pack(table)
    stack = cases.packed(kernels, MatrixCase("uint4", 32, 2, 32, experts=2, gated=True).make()[0])
    columns, counts = np.arange(6, dtype="i4")[None], np.array([1, 4], "i4")
    texts, spec = Texts(columns, columns - 1, 0 * columns + 6, columns, None), AttentionSpec(2, 1, 16, 0.1)

    def total(x, weight):
        q, k, v = trained.split_heads(x.reshape(6, 1, 4, 16), FLOAT32, cos_sin=np.ones((2, 6, 8), "f4"))
        results = [
            trained.dense_attention(q, k, v, AttentionParams(x[0, :2]), spec, texts),
            trained.product(x, x.reshape(2, 3, 64), counts, x[:, :3], transposed=True),
            trained.token_logprobs(x, columns[0], columns[0]),
            trained.lookup(table._replace(weight=weight), columns[0]),
            frozen.matmul(x, stack, counts, activation="silu"),
        ]
        return sum(result.sum() for result in results)

    jax.grad(total, (0, 1))(x, table.weight)


def changed(kernel, name, change):
    _, *parts = next(call for call in good_calls() if call[0] == kernel)
    return kernel, *(
        {key: change(value) if key == name else value for key, value in part.items()} for part in parts
    )


def setting(index, value):
    def change(array):
        array = array.copy()
        array[index] = value
        return array

    return change


@pytest.mark.parametrize(
    ("kernel", "name", "change", "message"),
    [
        ("attention", "table", setting((1, 3), 4), "row 1 has block 4, and the pool has 4 blocks"),
        ("attention", "table", setting((0, 2), -1), "row 0 has block -1"),
        ("attention", "table", setting((1, 1), 33), "row 1 has 3 new tokens of 33.* the table for 32"),
        ("attention", "table", setting((1, 0), 5), "the step has room for 4"),
        ("attention", "last_visible", setting(1, 2), "the token at 1 of 2 cannot see up to 2"),
        ("attention", "first_visible", setting(1, 2), "the token at 1 cannot see from 2"),
        ("attention", "first_visible", setting(3, 0), "the token at 25 cannot see from 0"),
        ("attention", "k", lambda k: k[:5], r"k has shape \[5, 1, 32\], and must have shape \[6, 1, 32\]"),
        ("matmul", "counts", setting(1, 6), r"counts\[1\] is 6, with 5 rows left"),
        ("matmul", "counts", setting(0, -1), r"counts\[0\] is -1"),
        ("matmul", "weight", lambda weight: weight[:, :1], "weight has shape"),
        ("matmul", "weight", setting((0, 2), 1000), "weight has a segment that ends outside it"),
        ("unpack", "weight", setting((0, 6), 2**32 - 1), "weight has a segment that ends outside it"),
        ("lookup", "weight", setting((0, 2), 1000), "weight has a segment that ends outside it"),
        ("matmul", "x", lambda x: x.astype("f2"), "x has a dtype"),
        ("matmul", "format", lambda _: 7, "format is 7, and must be from 0 to 6"),
        ("low_rank", "slots", setting(2, 2), r"slots\[2\] is 2, and must be below 2"),
        ("add", "y", lambda y: y[:5], "y has shape"),
        ("kda", "rates", lambda rates: rates[:, :, :2], "rates has shape"),
        ("mamba", "key_dim", lambda _: 6, "conv_state has 22 channels"),
        ("mamba", "skip", lambda skip: skip[1:], "skip has shape"),
        ("mamba", "table", setting((1, 4), 5), "and there are 5"),
        ("short_conv", "conv_bias", lambda bias: bias[1:], "conv_bias has shape"),
        ("short_conv", "table", setting((0, 1), 8), "keeps 2 of 8 tokens"),
        ("product", "counts", setting(1, 6), r"counts\[1\] is 6, with 5 rows left"),
        ("outer_product", "right", lambda right: right[:5], "right has shape"),
        ("transposed_matmul", "x", lambda x: x[:, :32], "x has shape"),
        ("dense_attention", "last_visible", setting((0, 2), 6), r"last_visible\[2\] lies past its row"),
        ("score", "tokens", setting(0, 64), r"tokens\[0\] is 64"),
        ("best", "num_tokens", lambda _: 65, "num_tokens is 65"),
    ],
)
def test_a_bad_call_names_its_fault(native, kernel, name, change, message):
    with pytest.raises((Refused, jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(native.library.call(*changed(kernel, name, change)))
    assert jax.block_until_ready(native.library.call(*changed(kernel, name, lambda value: value)))


@pytest.mark.parametrize(
    "native", [param for param in REMOTES if not param.id.startswith("neon_")], indirect=True
)
def test_no_mangled_call_crashes(native):
    numbers = st.integers(-2, 70) | st.sampled_from([2**31 - 1, -(2**31)])

    @settings(max_examples=600)
    @given(st.sampled_from(good_calls()), st.data())
    def check(call, data):
        kernel, inputs, results, options = call[0], *map(dict, call[1:])
        name = data.draw(st.sampled_from([*inputs, *results, *options]))
        if name in options:
            options[name] = data.draw(numbers)
        elif name in inputs and inputs[name].dtype == np.int32 and data.draw(st.booleans()):
            inputs[name] = inputs[name].copy()
            inputs[name].flat[data.draw(st.integers(0, inputs[name].size - 1))] = data.draw(numbers)
        elif not name.endswith(("cache", "state")):  # XLA keeps the two alike
            array = (inputs | results)[name]
            shape = [max(0, size + data.draw(st.sampled_from([0, 0, -1, 1, -size]))) for size in array.shape]
            dtype = data.draw(st.sampled_from([array.dtype] * 3 + [cases.BFLOAT16, np.dtype("u1")]))
            (inputs if name in inputs else results)[name] = np.ones(shape, dtype)
        with suppress(Refused):  # a crash is an AssertionError
            native.library.call(kernel, inputs, results, options)

    check()
