"""Floors, queries and the moving of entries, on each back end."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.compression.by_hand import Sample
from tests.kernels.cuda.small_card import small_card
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import Engine
from tpullm.batch.inputs import Batch, Ragged
from tpullm.compression import KeyNorm, KVCompression
from tpullm.executor.kv_entries import PoolEntries, compression_obstacle
from tpullm.executor.paged import Pools
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.pallas.attention import PallasAttention
from tpullm.kernels.pallas.layout import Tile, Tiles
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.kernels.xla.reference import ReferenceAttention
from tpullm.testing.attention import FLOORS, check_attention_case

SHAPE = {"block_size": 4, "num_blocks": 12, "max_num_seqs": 2, "max_model_len": 40}
TEXT = list(range(5, 37))


@pytest.fixture(
    params=["reference", "xla", "native", "pallas", pytest.param("cuda", marks=pytest.mark.emulated)]
)
def backend(request):
    return {
        "reference": ReferenceAttention,
        "xla": XlaAttention,
        "native": lambda: request.getfixturevalue("installed").attention,
        "pallas": lambda: PallasAttention(True, tiles=Tiles(Tile(4, 2, 1), Tile(16, 2, 1))),
        "cuda": lambda: small_card().attention,
    }[request.param]()


def test_no_token_sees_below_its_floor(backend):
    check_attention_case(backend, FLOORS)


def test_floors_follow_their_rows_into_pieces_and_later_passes():
    ragged = Ragged.of([5, 6, 7], [2, 1, 2], np.arange(3, 12, dtype=np.int32).reshape(3, 3), 4, (), [3, 0, 2])
    spec, last = AttentionSpec(1, 1, 8, 1.0), np.array([1, 4], np.int32)
    assert ragged.from_block(3, 4).first_visible(spec).tolist() == [3, 3, 0, 2, 2]
    assert ragged.piece(2, 4).first_visible(spec).tolist() == [0, 2]
    (later,) = Batch(np.zeros(5, np.int32), (ragged,), last).continued(last, 1).groups
    assert later.first_visible(spec).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("stored", "head_dim", "block_size"),
    [
        ("float32", 72, 4),
        ("bfloat16", 7, 5),
        pytest.param("float8_e4m3fn", 64, 8, marks=pytest.mark.thorough),
    ],
)
def test_a_back_end_locates_what_it_wrote(backend, stored, head_dim, block_size):
    spec, paging = AttentionSpec(2, 2, head_dim, 1.0), Paging(4, block_size, jnp.dtype(stored), 1, 3)
    ragged = Ragged.of([0], [11], np.array([[3, 0, 2]], np.int32), block_size)
    written = np.random.default_rng(0).normal(size=(2, 11, 2, head_dim)).astype(paging.dtype)
    k, v = written.astype("float32" if stored == "float32" else jnp.bfloat16)
    cache_type, metadata = backend.cache_type(spec, paging), backend.prepare(ragged, 11, spec, paging)
    attend = jax.jit(backend.attend, static_argnums=(6, 7))
    _, cache = attend(jnp.zeros_like(cache_type), k, k, v, metadata, AttentionParams(), spec, paging)
    heads, slots = jnp.broadcast_arrays(jnp.arange(2)[:, None], ragged.slots)
    found = np.asarray(cache[backend.entry_index(heads, slots, spec, paging)]).view(paging.dtype)
    np.testing.assert_array_equal(found.reshape(2, 11, 2, -1)[..., :head_dim], written.swapaxes(0, 2))
    padding = backend.entry_index(heads, jnp.full_like(slots, 4 * block_size), spec, paging)
    np.testing.assert_array_equal(cache.at[padding].set(1, mode="drop"), cache)


@dataclass(frozen=True, kw_only=True)
class AtRandom(KVCompression):
    """Its choice differs by head but not by layer, as the mask of `dense_logprobs` does."""

    sums_attention = True  # so that its passes capture queries

    def keep(self, kv):
        return self.best(np.random.default_rng(0).random(kv.positions.shape))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tensor_parallel_size": 4},
        {"kernels": "xla", "tensor_parallel_size": 2},
        pytest.param({"attention_backend": "reference"}, marks=pytest.mark.thorough),
        pytest.param({"attention_backend": "pallas"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_each_head_attends_to_what_it_kept(tiny_llama, options):
    visible = np.ones((8, len(TEXT), len(TEXT)), bool)
    with Engine(tiny_llama, **SHAPE, **options) as engine:
        sample = Sample(engine, AtRandom(budget=7))
        assert (sample.executor.kv_layers, sample.executor.kv_obstacle) == ((0, 1), None)
        for end in (9, 21, 26, 32):  # the first drops no block
            token_id, logprob = sample.run(TEXT[sample.end : end])
            expected = dense_logprobs(tiny_llama, TEXT, visible)[end - 1, token_id]
            assert logprob == pytest.approx(expected, abs=1e-4)
            sample.compress()
            for head, kept in enumerate(sample.history.positions[1].repeat(4, axis=0)):
                visible[head, end:, :end] = np.isin(np.arange(end), kept)


def test_devices_that_share_a_head_give_the_queries_and_keys_of_one_device(tiny_llama):
    sums = []
    for devices in (1, 4):
        with Engine(tiny_llama, tensor_parallel_size=devices, **SHAPE) as engine:
            sample = Sample(engine, AtRandom(budget=12))
            sample.run(TEXT[:12])
            sums.append(sample.history.choose(sample.executor, sample.slots, 12).sums[1])
    np.testing.assert_allclose(*sums, atol=1e-4)


@pytest.mark.parametrize("kernels", ["xla", "auto"])
def test_a_move_is_exact_and_in_place(tiny_llama, kernels):
    with Engine(tiny_llama, dtype="bfloat16", kernels=kernels, **SHAPE) as engine:
        sample = Sample(engine, KeyNorm(budget=3))
        sample.run(TEXT[:8])
        executor, slots, order = sample.executor, sample.slots, np.array([[7, 6, 5], [0, 5, 6]])
        expected = np.array(executor.read_kv(1, slots))
        expected[:, :, 5:] = np.take_along_axis(expected, order[None, :, :, None], axis=2)
        address = executor._caches[1].unsafe_buffer_pointer()
        executor.move_kv(1, slots[order], slots[5:])
        np.testing.assert_array_equal(executor.read_kv(1, slots), expected)
        assert executor._caches[1].unsafe_buffer_pointer() == address
        assert not executor.pool_lost()


@pytest.mark.cpu_only
def test_no_layout_makes_a_move_copy_the_pool(tiny_llama, backend):
    with Engine(tiny_llama, **SHAPE | {"num_blocks": 4096}) as engine:
        own = engine.core.model.executor.pools
        pools = Pools(own.layout, Backend(attention=backend), own.limits, own.pagings[0].dtype, own.mesh)
    cache, slots = pools.types()[0], np.zeros((2, 64), np.int32)
    gather, scatter = PoolEntries(pools)._programs(*pools.layout.caches[0])
    for lowered in (
        gather.lower(cache, slots),
        scatter.lower(cache, slots[0], gather.eval_shape(cache, slots)),
    ):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < cache.size


def test_an_fp8_cache_is_read_with_its_scales(tmp_path):
    folder, read = write_tiny_llama(tmp_path, num_hidden_layers=1), []
    scales = {"model.layers.0.self_attn.k_scale": 0.25, "model.layers.0.self_attn.v_scale": 4}
    tensors = {name: np.array(scale, np.float32) for name, scale in scales.items()}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    for kv_cache_dtype in ("fp8", "auto"):
        with Engine(folder, kv_cache_dtype=kv_cache_dtype, **SHAPE) as engine:
            sample = Sample(engine, KeyNorm(budget=3))
            sample.run(TEXT[:8])
            read.append(sample.executor.read_kv(0, sample.slots))
    np.testing.assert_allclose(*read, rtol=0.07, atol=0.01)


def test_what_would_be_wrong_is_named(tiny_llama):
    class Mine(XlaAttention):
        pass

    with Engine(tiny_llama, attention_backend=Mine(), **SHAPE) as engine:
        assert "back end Mine" in engine.core.model.executor.kv_obstacle
    with Engine(tiny_llama, **SHAPE) as engine:
        executor = engine.core.model.executor
        attention = executor.model.layers[1].mixer.attention
        plain = attention.spec
        for name, change in {"soft cap": {"soft_cap": 5.0}, "latent": {"latent": 4}}.items():
            attention.spec = replace(plain, **change)
            assert name in compression_obstacle(executor.model, executor.pools)
