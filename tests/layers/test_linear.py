"""Each encoding of the linear layer against plain NumPy."""

import jax
import numpy as np
import pytest

from tests.layers.devices import loader_of, run
from tests.models import formats
from tpullm import ConfigError
from tpullm.kernels.backend import XLA
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.sharding import TENSOR
from tpullm.weights.matrices import read_mxfp4

RNG = np.random.default_rng(0)
# Rows of unlike sizes, so that a misplaced scale shows. 40 rows and 48 inputs a device both end in mid-block.
MATRIX = RNG.standard_normal((40, 96), np.float32) * RNG.uniform(0.2, 2, (40, 1)).astype(np.float32)
X = RNG.standard_normal((5, 96), np.float32)


def product(tmp_path, parts, devices=1, x=X, outliers=False, **options):
    loader = loader_of(tmp_path, {f"proj.{name}": part for name, part in parts.items()}, devices, **options)
    layer = Linear.load(loader, Outputs({"proj": 40}), 96, "mlp", outliers=outliers)
    assert loader.tensors.unread == []
    return layer, run(layer, loader, x, (None, TENSOR))


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        *((name, 1) for name in formats.FORMATS),
        ("gptq-4-desc-act", 1),
        *((n, 2) for n in formats.ALL_FORMATS),
    ],
)
def test_format_stays_quantized_and_means_what_numpy_says(tmp_path, name, devices, kernels):
    scheme, encode = formats.ALL_FORMATS[name]
    parts, meant = encode(MATRIX)
    layer, y = product(tmp_path, parts, devices, scheme=scheme, kernels=kernels)
    np.testing.assert_allclose(y, X @ meant.T, atol=1e-4)
    held = MATRIX.size if kernels is XLA else 64 * (96, 128)[devices - 1]  # packing pads both sizes to 32s
    assert layer.weight[...].nbytes == held // (2 if name.startswith(("awq", "gptq-4", "w4")) else 1)


def test_mxfp4(tmp_path):
    blocks, scales, meant = formats.random_mxfp4(np.random.default_rng(1), 3, 40, 96)
    loader = loader_of(tmp_path, {"proj_blocks": blocks, "proj_scales": scales})
    layer = Linear(loader, [read_mxfp4(loader, "proj", 3, 40, 96)], ("experts", None))
    np.testing.assert_allclose(jax.jit(lambda x: layer(x, 2))(X), X @ meant[2].T, atol=1e-5)
    assert layer.weight[...].nbytes == meant.size // 2


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("stored", [True, False])
def test_int8_rounds_each_token_and_each_output(tmp_path, stored, devices):
    parts, meant = formats.int8_channel(MATRIX)
    if stored:
        _, y = product(tmp_path, parts, devices, scheme=formats.compressed(type="int"))
    else:
        _, y = product(tmp_path, {"weight": MATRIX}, devices, quantization="int8")
    step = np.abs(X).max(axis=1, keepdims=True) / 127
    np.testing.assert_allclose(y, (np.rint(X / step) * step) @ meant.T, atol=1e-4)


def test_int8_keeps_small_inputs_beside_an_outlier(tmp_path):
    x = X.copy()
    x[:, 7] = 500
    exact = x @ formats.int8_channel(MATRIX)[1].T
    plain, careful = (
        np.abs(
            product(tmp_path, {"weight": MATRIX}, x=x, outliers=outliers, quantization="int8")[1] - exact
        ).max()
        for outliers in (False, True)
    )
    assert careful < plain / 100


@pytest.mark.parametrize("devices", [1, 2])
def test_int4_while_loading(tmp_path, devices, kernels):
    matrix = MATRIX.copy()
    matrix[3], matrix[4, :32] = 0, np.arange(-8, 8).repeat(2) / -4
    _, values = product(
        tmp_path, {"weight": matrix}, devices, np.eye(96), quantization="int4", kernels=kernels
    )
    groups, rounded = matrix.reshape(-1, 32), values.T.reshape(-1, 32)
    np.testing.assert_array_equal(rounded[9:13], groups[9:13])
    assert max(len(set(group)) for group in rounded) <= 16
    step = np.abs(groups).max(axis=1, keepdims=True).clip(1e-9) / 7  # of the plainest rounding to 4 bits
    assert np.square(rounded - groups).sum() < 0.85 * np.square(np.rint(groups / step) * step - groups).sum()


def test_int4_refuses_inputs_that_cannot_be_paired(tmp_path):
    loader = loader_of(tmp_path, {"proj.weight": MATRIX[:, :95]}, quantization="int4")
    with pytest.raises(ConfigError, match="int4' packs inputs in pairs, but .* has 95"):
        Linear.load(loader, Outputs({"proj": 40}), 95)


def test_fp8_while_loading(tmp_path):
    layer, y = product(tmp_path, {"weight": MATRIX}, quantization="fp8")
    np.testing.assert_allclose(y, X @ formats.fp8_channel(MATRIX)[1].T, atol=1e-4)
    assert layer.weight[...].dtype == formats.FP8
