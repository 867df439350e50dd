"""The mixture of experts against a loop over tokens in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.layers.devices import loader_of, mesh_of, run
from tests.models import formats
from tpullm.kernels.xla.grouped import grouped
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts, MixtureOfExperts, Router
from tpullm.layers.sharding import UnevenSplit
from tpullm.weights.tensors import NoTensors

COUNT, HIDDEN, SIZE, TOP_K = 6, 32, 64, 2
RNG = np.random.default_rng(0)
SHAPES = {"gate": (SIZE, HIDDEN), "up": (SIZE, HIDDEN), "down": (HIDDEN, SIZE)}
TENSORS = {"router.weight": RNG.standard_normal((COUNT, HIDDEN), np.float32) / 4} | {
    f"{i}.{name}_proj.weight": RNG.standard_normal(shape, np.float32) / 6
    for i in range(COUNT)
    for name, shape in SHAPES.items()
}
X = RNG.standard_normal((41, HIDDEN), np.float32)


def mixture(loader, scoring="softmax"):
    router = Router(loader / "router", HIDDEN, COUNT, TOP_K, scoring)
    experts = Experts.load(loader, COUNT, HIDDEN, SIZE, "relu")
    return MixtureOfExperts(router, experts, weigh_inputs=scoring == "sigmoid")


def expected(x, scoring="softmax", tensors=TENSORS):
    def expert(i, row):
        gate, up, down = (tensors[f"{i}.{name}_proj.weight"] for name in SHAPES)
        return down @ (np.maximum(gate @ row, 0) * (up @ row))

    def token(row):
        odds = np.exp(tensors["router.weight"] @ row)
        chosen = np.argsort(-odds)[:TOP_K]
        if scoring == "sigmoid":
            return sum(expert(i, row * odds[i] / (1 + odds[i])) for i in chosen)
        total = odds.sum() if scoring == "softmax" else odds[chosen].sum()
        return sum(expert(i, row) * odds[i] / total for i in chosen)

    return np.stack([token(row) for row in x])


@pytest.mark.parametrize(("scoring", "devices"), [("softmax", 1), ("softmax_of_chosen", 2), ("sigmoid", 3)])
def test_each_token_gets_its_own_experts_and_nothing_else(tmp_path, scoring, devices, kernels):
    loader = loader_of(tmp_path, TENSORS, devices, kernels=kernels)
    layer = mixture(loader, scoring)
    np.testing.assert_allclose(run(layer, loader, X), expected(X, scoring), atol=1e-4)

    crowd = X[0] + X / 1000  # more tokens for one expert than a tile holds
    np.testing.assert_allclose(run(layer, loader, crowd), expected(crowd, scoring), atol=1e-4)

    spoiled = X.copy()
    spoiled[0::3], spoiled[1::3] = np.nan, np.inf
    np.testing.assert_allclose(run(layer, loader, spoiled)[2::3], expected(X[2::3], scoring), atol=1e-4)


@pytest.mark.parametrize("name", ["fp8-channel", "fp8-block", "awq"])
def test_quantized_experts(tmp_path, name, kernels):
    scheme, encode = formats.FORMATS[name]
    stored, meant = formats.encoded(TENSORS, encode)
    loader = loader_of(tmp_path, stored, 2, scheme, kernels=kernels)
    np.testing.assert_allclose(run(mixture(loader), loader, X), expected(X, tensors=meant), atol=1e-4)


def test_each_expert_has_its_own_order_of_inputs(tmp_path, kernels):
    scheme, encode = formats.gptq(group_size=16, desc_act=True)
    seeds = itertools.count()  # the first leaves its inputs in order
    stored, meant = formats.encoded(TENSORS, lambda matrix: encode(matrix, next(seeds)))
    loader = loader_of(tmp_path, stored, 2, scheme, kernels=kernels)
    np.testing.assert_allclose(run(mixture(loader), loader, X), expected(X, tensors=meant), atol=1e-4)


def test_quantizing_while_loading_spares_the_router(tmp_path):
    loader = loader_of(tmp_path, TENSORS, quantization="fp8")
    meant = formats.encoded(TENSORS, formats.fp8_channel)[1]
    np.testing.assert_allclose(run(mixture(loader), loader, X), expected(X, tensors=meant), atol=1e-4)


@pytest.mark.slow
def test_the_gradient_equals_that_of_running_every_expert(tmp_path):
    layer = mixture(loader_of(tmp_path, TENSORS))
    x = np.concatenate([X[:5], X[0] + X / 1000])  # some experts take several tiles, and some share one

    def dense(layer, x):
        chosen, weights = layer.router(x)
        gate, up, down = (
            part.weight[...] for part in (layer.experts.gate, layer.experts.up, layer.experts.down)
        )
        every = (jax.nn.relu(x @ gate.mT) * (x @ up.mT)) @ down.mT
        return (every[chosen, np.arange(len(x))[:, None]] * weights[..., None]).sum(axis=1)

    ours, theirs = (
        jax.jit(jax.grad(lambda *args, f=f: (f(*args) * x).sum(), (0, 1)))(layer, x)
        for f in (MixtureOfExperts.__call__, dense)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)


def test_only_chosen_experts_run():
    ran = []

    def record(rows, group):
        jax.debug.callback(lambda group: ran.append(int(group)), group, ordered=True)
        return rows + group

    results = grouped(record, jnp.zeros((12, 1)), jnp.array([0, 9, 0, 0, 2, 0]), tile=4)
    jax.effects_barrier()
    assert ran == [1, 1, 1, 4]
    assert results[:11, 0].tolist() == [1] * 9 + [4] * 2


@pytest.mark.parametrize("quantization", [None, "fp8", "int8", "int4"])
def test_no_step_copies_all_the_experts(quantization):
    loader = Loader(NoTensors(), mesh_of(1), jnp.dtype("bfloat16"), quantization)
    router, experts = Router(loader, 256, 128, 2, "softmax"), Experts.load(loader, 128, 256, 256, "silu")
    layer = MixtureOfExperts(router, experts)
    program = jax.jit(MixtureOfExperts.__call__).lower(layer, np.zeros((2, 256), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < experts.gate.weight.size / 4


@pytest.mark.cpu_only
def test_experts_must_divide_between_devices(tmp_path):
    with pytest.raises(UnevenSplit, match="experts axis"):
        mixture(loader_of(tmp_path, TENSORS, 4))
