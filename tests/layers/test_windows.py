"""Attention within windows of patches, against one mask over all the patches."""

import jax
import numpy as np
import pytest

from tpullm.layers.vision import places
from tpullm.layers.windows import Windows


@jax.jit
def attend(qkv, grid):
    return Windows.of(places(qkv.shape[1], grid, 2), grid, 6).attend(*qkv)


@pytest.mark.parametrize("grid", [(2, 2), (6, 6), (12, 12), (8, 14), (14, 10), (2, 80), (80, 2), (16, 10)])
def test_each_patch_sees_its_window_and_no_padding(grid):
    qkv, live = np.random.default_rng(0).standard_normal((3, 160, 2, 4), np.float32), grid[0] * grid[1]
    qkv[:, live:] = np.nan
    q, k, v = qkv[:, :live]
    windows = np.asarray(places(live, np.array(grid), 2)) // 6
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k)) * (windows[:, None] == windows[..., None]).all(axis=0)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v)
    padded = np.pad(expected, [(0, 160 - live), (0, 0), (0, 0)])
    np.testing.assert_allclose(attend(qkv, np.array(grid)), padded, atol=1e-5)


def test_the_work_is_linear_in_the_patches():
    def flops(count):
        qkv = jax.ShapeDtypeStruct((3, count, 2, 16), np.float32)
        return attend.lower(qkv, np.array([2, 2])).cost_analysis()["flops"]

    assert flops(36_000) == pytest.approx(10 * flops(3600), rel=0.01)
