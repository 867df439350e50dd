"""What only some models ask of attention, on every back end."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tpullm.executor.devices import device_of, mesh_of
from tpullm.kernels.contract import AttentionSpec, Paging
from tpullm.kernels.pallas import PallasAttention
from tpullm.kernels.selector import choose_backend
from tpullm.testing.attention import AttentionCase, check_attention_case
from tpullm.testing.attention import RaggedRow as Row

THOROUGH = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture(params=["native", *(pytest.param(n, marks=THOROUGH) for n in ("xla", "pallas", "reference"))])
def backend(request):
    return choose_backend("xla", request.param, device_of(mesh_of(jax.devices()[:1]))).attention


def test_heads_of_512(backend):
    steps = ((Row(70, 1), Row(66, 5, shared_blocks=4), Row(0, 21)),)
    check_attention_case(backend, AttentionCase(AttentionSpec(4, 2, 512, 512**-0.5), steps, dtype="bfloat16"))


LATENT = AttentionSpec(5, 1, 576, 576**-0.5, latent=512)
IMAGES = AttentionSpec(6, 2, 32, 0.2, bidirectional=40)
MIXED = (Row(140, 1), Row(130, 4, shared_blocks=8), Row(3, 2, poisoned=True), Row(21, 50))
# Rows that begin inside an image, that end with one, and that have two with nothing between.
WITH_IMAGES = (
    Row(140, 3, stretches=(141,)),
    Row(130, 1, shared_blocks=8),
    Row(0, 45, poisoned=True, stretches=(42,)),
    Row(23, 150, stretches=(40, 80, 128, 172)),
)
CASES = {
    "latent": AttentionCase(LATENT, (MIXED,), dtype="bfloat16"),
    "latent-fp8": AttentionCase(replace(LATENT, window=45), (MIXED,), 32, "bfloat16", fp8_cache=True),
    "latent-odd": AttentionCase(AttentionSpec(3, 1, 19, 0.3, latent=13), (MIXED,), 3, "bfloat16"),
    "images": AttentionCase(IMAGES, (WITH_IMAGES,)),
    "images-window": AttentionCase(
        replace(IMAGES, window=21), (WITH_IMAGES,), 32, "bfloat16", fp8_cache=True
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_extensions(backend, name):
    check_attention_case(backend, CASES[name])


def test_a_latent_cache_holds_each_number_once(backend):
    cache = backend.cache_type(LATENT, Paging(1, 16, np.dtype("float32"), 1, 1))
    assert cache.size / 16 == (640 if isinstance(backend, PallasAttention) else 576)
