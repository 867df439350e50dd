"""The Pallas kernel under both interpreters."""

import logging
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.helpers import or_when_thorough
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionBackend, AttentionSpec, Paging
from tpullm.kernels.pallas import PallasAttention, Tile, Tiles
from tpullm.kernels.pallas.autotune import autotune
from tpullm.kernels.pallas.kernel import Transfers
from tpullm.testing.attention import AttentionCase, check_attention_backend, check_attention_case
from tpullm.testing.attention import RaggedRow as Row

V6E = "TPU v6 lite"
SMALL_TILES = Tiles(decode=Tile(queries=4, blocks=2, heads=1), prefill=Tile(queries=24, blocks=2, heads=1))
LLAMA = AttentionSpec(32, 8, 128, 128**-0.5)


def paging(block_size=128, dtype="bfloat16", blocks_per_row=64):
    return Paging(64, block_size, jnp.dtype(dtype), max_rows=4, max_blocks_per_row=blocks_per_row)


@contextmanager
def simulated(capfd, tiles, dma="on_wait"):
    """The kernel in the TPU interpreter, where memory starts as NaN and a stray access or a race fails."""
    params = pltpu.InterpretParams(
        detect_races=True, out_of_bounds_reads="raise", uninitialized_memory="nan", dma_execution_mode=dma
    )
    try:
        yield PallasAttention(params, tiles=tiles)
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    # JAX 0.12 raises on a race; 0.10 only prints.
    printed = capfd.readouterr().out
    assert "RACE DETECTED" not in printed, printed


@pytest.fixture
def retraced():
    """For tests that patch the kernel, whose traces must neither come from the cache nor stay in it."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_is_a_hashable_backend():
    assert isinstance(PallasAttention(), AttentionBackend)
    assert (
        len({PallasAttention(tiles=SMALL_TILES), PallasAttention(tiles=SMALL_TILES), PallasAttention()}) == 2
    )


@pytest.mark.slow
@or_when_thorough("examples", 1, 4)
def test_conforms_in_the_fast_interpreter(examples):
    check_attention_backend(PallasAttention(interpret=True), max_examples=examples)


@pytest.mark.slow
@pytest.mark.thorough
def test_conforms_without_races_or_stray_accesses(capfd):
    with simulated(capfd, Tiles(Tile(4, 8, 1), Tile(64, 8, 1))) as backend:
        check_attention_backend(backend, max_examples=2)


@pytest.mark.slow
def test_rows_that_cross_tiles_do_not_race(capfd):
    # The draft straddles two KV tiles; the prefill's second item reads the strip that its first wrote.
    spec = AttentionSpec(3, 1, 64, 0.125, window=45)
    case = AttentionCase(spec, ((Row(62, 4), Row(21, 50), Row(0, 1)),), 32, "bfloat16", sinks=True)
    with simulated(capfd, SMALL_TILES) as backend:
        check_attention_case(backend, case)


@pytest.mark.slow
@pytest.mark.thorough
def test_latent_rows_that_see_ahead_do_not_race(capfd):
    spec = AttentionSpec(2, 1, 160, 0.08, latent=128, bidirectional=30)
    case = AttentionCase(spec, ((Row(62, 3, stretches=(63,)), Row(5, 50, stretches=(44,))),), 32, "bfloat16")
    with simulated(capfd, SMALL_TILES) as backend:
        check_attention_case(backend, case)


@pytest.mark.slow
def test_a_race_fails_the_check(capfd, retraced):
    settle = Transfers.settle_writes

    def settle_only_at_the_end(self, in_flight, when=True):
        return settle(self, in_flight) if when is True else in_flight

    # Eager DMAs still give the right numbers, so only the detector can object.
    case = AttentionCase(AttentionSpec(1, 1, 64, 0.125), ((Row(0, 30),),))
    with (
        mock.patch.object(Transfers, "settle_writes", settle_only_at_the_end),
        pytest.raises(Exception, match="RACE DETECTED"),
        simulated(capfd, Tiles(None, SMALL_TILES.prefill), dma="eager") as backend,
    ):
        check_attention_case(backend, case)


EDGES = (
    (Row(63, 1), Row(64, 1), Row(0, 24), Row(0, 1), Row(61, 4), Row(60, 5), Row(39, 25), Row(15, 130)),
    (Row(40, 30, poisoned=True), Row(33, 2, shared_blocks=1), Row(128, 1, poisoned=True), Row(1, 49)),
)


@pytest.mark.slow
def test_tile_edges_with_every_dma_awaited(retraced):
    """A TPU halts on a semaphore that is left signalled, which neither interpreter notices."""
    sizes, make_copy = Counter(), pltpu.make_async_copy

    def counted_copy(source, target, semaphore):
        copy, size = make_copy(source, target, semaphore), source.size * source.dtype.itemsize

        def counted(name, action):
            return lambda: (jax.debug.callback(lambda: sizes.update({name: size})), action())

        return mock.Mock(start=counted("started", copy.start), wait=counted("awaited", copy.wait))

    case = AttentionCase(AttentionSpec(6, 2, 72, 0.1, chunk=50, soft_cap=3.0), EDGES, block_size=32)
    with mock.patch.object(pltpu, "make_async_copy", counted_copy):
        check_attention_case(PallasAttention(True, tiles=SMALL_TILES), case)
    jax.effects_barrier()
    assert sizes["started"] == sizes["awaited"] > 0


@pytest.mark.slow
def test_a_block_size_that_only_interprets():
    case = AttentionCase(AttentionSpec(2, 1, 8, 0.3, window=9), EDGES, block_size=3)
    check_attention_case(PallasAttention(True, tiles=SMALL_TILES), case)


@pytest.mark.slow
def test_the_tiles_that_a_tpu_gets():
    rows = (Row(510, 4), Row(400, 270))
    case = AttentionCase(AttentionSpec(8, 2, 128, 0.09), (rows,), 128, "bfloat16", fp8_cache=True)
    check_attention_case(PallasAttention(True, V6E), case)


@pytest.mark.parametrize(
    ("backend", "spec", "pool", "message"),
    [
        (PallasAttention(device_kind=V6E), LLAMA, paging(24), "multiple of 16"),
        (PallasAttention(device_kind=V6E), LLAMA, paging(16, "float8_e4m3fn"), "multiple of 32"),
        (PallasAttention(device_kind=V6E), LLAMA, paging(2**15), "smaller block_size"),
        (PallasAttention(device_kind=V6E), LLAMA, paging(16, blocks_per_row=2**16), "at least 32"),
        (PallasAttention(False, V6E, Tiles(None, Tile(4096, 8, 8))), LLAMA, paging(), "MiB of VMEM"),
        (PallasAttention(True, tiles=Tiles(None, Tile(8, 1, 3))), LLAMA, paging(), "must divide"),
        (PallasAttention(True), AttentionSpec(1, 1, 768, 1.0), paging(), "up to 640"),
        (PallasAttention(device_kind="cpu"), LLAMA, paging(), "interpret=True"),
    ],
)
def test_refuses_what_it_cannot_compile(backend, spec, pool, message):
    with pytest.raises(ConfigError, match=message):
        backend.cache_type(spec, pool)


def test_tiles_shrink_to_a_smaller_vmem():
    large, small = (PallasAttention(device_kind=kind).tiles_for(LLAMA, paging()) for kind in (V6E, "TPU v4"))
    assert small.prefill.queries * small.prefill.blocks < large.prefill.queries * large.prefill.blocks


@pytest.mark.slow
@pytest.mark.thorough
def test_autotune_keeps_the_fastest_tiles(caplog):
    decodes, prefills = [Tile(1, 1, 1)], [Tile(8, 1, 1), Tile(32, 2, 1)]
    spec, pool = AttentionSpec(2, 1, 64, 0.125), paging(16, "float32", blocks_per_row=2)
    with caplog.at_level(logging.INFO, "tpullm.kernels.pallas"):
        backend = autotune(spec, pool, decode_tiles=decodes, prefill_tiles=prefills, interpret=True)
    timed = [record.args[2:] for record in caplog.records if record.name.startswith("tpullm")]
    assert [tiles for tiles, _ in timed[1:]] == [Tiles(decodes[0], tile) for tile in prefills]
    assert backend.tiles_for(spec, pool) == min(timed[1:], key=lambda timing: timing[1])[0]


def test_autotune_tries_neighbours_that_fit():
    tried = []

    def prefer_long_tiles(_, backend):
        tried.append(PallasAttention(False, V6E, backend.tiles).tiles_for(LLAMA, paging()))
        return 1 / (backend.tiles.decode.blocks * backend.tiles.prefill.blocks)

    with mock.patch("tpullm.kernels.pallas.autotune._Workload._seconds", prefer_long_tiles):
        tiles = autotune(LLAMA, paging(), interpret=True).tiles
    assert PallasAttention(device_kind=V6E).tiles_for(LLAMA, paging()) in tried
    assert (tiles.decode.blocks, tiles.prefill.blocks) == (8, 8)


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="it is not refused on a TPU")
def test_autotune_refuses_to_time_a_cpu():
    with pytest.raises(ConfigError, match="on a TPU"):
        autotune(LLAMA, paging())
