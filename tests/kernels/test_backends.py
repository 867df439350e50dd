"""What only some models ask of attention, on every back end."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tpullm.executor.devices import device_of, mesh_of
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionSpec, Paging, block_axis
from tpullm.kernels.pallas import PallasAttention
from tpullm.kernels.selector import choose_backend
from tpullm.kernels.xla import XlaAttention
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
GAPS = (Row(50, 1, dropped=(3,)), Row(64, 3, dropped=(1, 3)), Row(3, 2), Row(36, 60, dropped=(0, 2, 3)))
CASES = {
    "gaps-window": AttentionCase(AttentionSpec(4, 2, 32, 0.2, window=34), (GAPS,)),
    "gaps-chunk": AttentionCase(AttentionSpec(4, 2, 32, 0.2, chunk=40), (GAPS,)),
    "gaps-images": AttentionCase(
        replace(IMAGES, window=45), ((Row(36, 70, stretches=(85,), dropped=(1, 3)),),)
    ),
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


@pytest.mark.parametrize("mask", ["window", "chunk"])
def test_a_mask_longer_than_int32_hides_nothing(mask):
    spec = replace(LATENT, **{mask: 2**40})
    assert not spec.first_visible(np.array([0, 7, 2**24], np.int32)).any()


@pytest.mark.parametrize("spec", [IMAGES, LATENT], ids=["heads", "latent"])
def test_blocks_are_copied_in_place(backend, spec):
    paging = Paging(64, 16, np.dtype("float32"), 1, 1)
    cache, ids = backend.cache_type(spec, paging), np.zeros(2, np.int32)
    copy = jax.jit(Backend(attention=backend).copy_blocks, static_argnums=(3, 4), donate_argnums=0)
    memory = copy.lower(cache, ids, ids, spec, paging).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.size * cache.dtype.itemsize / 8


@pytest.mark.parametrize("shape", [(2, 2, 9, 16, 64), (2, 8, 8, 256)], ids=["a spare block", "two axes"])
def test_a_cache_without_an_axis_of_blocks_is_not_copied(shape):
    class Mine(XlaAttention):
        def cache_type(self, spec, paging):
            sizes = {8: paging.num_blocks, 9: paging.num_blocks + 1}
            return jax.ShapeDtypeStruct([sizes.get(size, size) for size in shape], np.float32)

    assert block_axis(Mine(), LATENT, Paging(8, 16, np.dtype("float32"), 1, 1)) is None


def test_a_latent_cache_holds_each_number_once(backend):
    cache = backend.cache_type(LATENT, Paging(1, 16, np.dtype("float32"), 1, 1))
    assert cache.size / 16 == (640 if isinstance(backend, PallasAttention) else 576)
