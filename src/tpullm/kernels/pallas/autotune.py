"""Choose the kernel's tiles by timing them on the attached TPU."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from tpullm.batch.inputs import Ragged
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.pallas.attention import PallasAttention
from tpullm.kernels.pallas.layout import PoolLayout, Tile, Tiles, blocks_for, heads_for

logger = logging.getLogger(__name__)

_CALLS_PER_RUN = 16
"""One call is about as short as a dispatch, so a timed run chains several."""
_RUNS = 5


def autotune(
    spec: AttentionSpec,
    paging: Paging,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    context: int = 2048,
    decode_rows: int = 64,
    prefill_tokens: int = 1024,
    decode_tiles: Sequence[Tile] | None = None,
    prefill_tiles: Sequence[Tile] | None = None,
    interpret: bool = False,
) -> PallasAttention:
    """Return the back end with the fastest tiles, to pass as `Engine(attention_backend=...)`.

    `spec` is one device's share of a layer and `dtype` that of the activations. It times `decode_rows`
    decodes and a chunk of `prefill_tokens`, at about `context` tokens, in a small pool of its own, and
    logs each timing. The candidates default to the chosen tiles and their neighbours that fit VMEM.
    """
    device = jax.local_devices()[0]
    if device.platform != "tpu" and not interpret:
        raise ConfigError(
            f"autotune times the kernel on a TPU, and this device is a {device.platform}. "
            "interpret=True runs it here, but those timings say nothing about a TPU"
        )
    if min(context, decode_rows, prefill_tokens) < 1:
        raise ConfigError(f"{context=}, {decode_rows=} and {prefill_tokens=} must all be at least 1")
    # The interpreter has no chip of its own, so it borrows one's limits.
    base = PallasAttention(interpret, device.device_kind if device.platform == "tpu" else "TPU v6 lite")
    layout, chosen = PoolLayout(spec, paging), base.tiles_for(spec, paging)
    assert chosen.decode is not None
    context = min(context, paging.max_blocks_per_row * paging.block_size)

    if decode_tiles is None:
        decode_tiles = _neighbours(chosen.decode, [chosen.decode.queries], layout, base.vmem_bytes())
    lengths = np.linspace(context, context * 3 // 4 + 1, min(decode_rows, paging.max_rows), dtype=np.int32)
    decodes = _Workload(spec, paging, dtype, lengths.tolist(), 1)
    decode = decodes.fastest(base, [replace(chosen, decode=tile) for tile in decode_tiles]).decode

    if prefill_tiles is None:
        queries = [max(chosen.prefill.queries * n // 2, 1) for n in (2, 1, 4)]
        prefill_tiles = _neighbours(chosen.prefill, queries, layout, base.vmem_bytes())
    chunk = _Workload(spec, paging, dtype, [context], min(prefill_tokens, context))
    return replace(base, tiles=chunk.fastest(base, [Tiles(decode, tile) for tile in prefill_tiles]))


def _neighbours(tile: Tile, queries: Sequence[int], layout: PoolLayout, vmem: int) -> list[Tile]:
    blocks = [blocks_for(tile.slots(layout) * n // 2, layout) for n in (2, 1, 4)]
    heads = [tile.heads, heads_for(max(tile.heads // 2, 1), layout)]
    tiles = dict.fromkeys([tile, *itertools.starmap(Tile, itertools.product(queries, blocks, heads))])
    return [tile for tile in tiles if tile.vmem_bytes(layout) <= vmem]


@dataclass(frozen=True)
class _Workload:
    """A step whose rows each compute the last `new_tokens` of their `lengths`."""

    spec: AttentionSpec
    paging: Paging
    dtype: DTypeLike
    lengths: list[int]
    new_tokens: int

    def fastest(self, base: PallasAttention, candidates: Sequence[Tiles]) -> Tiles:
        if not candidates:
            raise ConfigError("autotune needs at least one decode tile and one prefill tile")
        seconds = {}
        for tiles in candidates:
            seconds[tiles] = self._seconds(replace(base, tiles=tiles))
            microseconds, rows = seconds[tiles] * 1e6, len(self.lengths)
            logger.info("%d rows of %d tokens, %s: %.1f us", rows, self.new_tokens, tiles, microseconds)
        return min(seconds, key=seconds.__getitem__)

    def _seconds(self, backend: PallasAttention) -> float:
        spec, rows, width = self.spec, len(self.lengths), -(-max(self.lengths) // self.paging.block_size)
        paging, tokens = replace(self.paging, num_blocks=rows * width), rows * self.new_tokens
        tables = np.random.default_rng(0).permutation(rows * width).astype(np.int32).reshape(rows, width)
        starts = [length - self.new_tokens for length in self.lengths]
        ragged = Ragged.of(starts, [self.new_tokens] * rows, tables, paging.block_size)
        metadata = jax.device_put(backend.prepare(ragged, tokens, spec, paging))
        pool_type = backend.cache_type(spec, paging)
        pool = jnp.zeros(pool_type.shape, pool_type.dtype)
        q = jnp.ones((tokens, spec.num_heads, spec.head_dim), self.dtype)

        @partial(jax.jit, donate_argnums=1)
        def run(q: Array, pool: Array, metadata: tuple[Array, ...]) -> tuple[Array, Array]:
            def layer(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                q, pool = carry
                kv = q[:, : spec.num_kv_heads]
                v = kv[..., : spec.value_dim]
                out, pool = backend.attend(pool, q, kv, v, metadata, AttentionParams(), spec, paging)
                return q.at[..., : spec.value_dim].set(out), pool

            return jax.lax.fori_loop(0, _CALLS_PER_RUN, layer, (q, pool))

        times = []
        for _ in range(1 + _RUNS):  # the first compiles
            began = time.perf_counter()
            _, pool = jax.block_until_ready(run(q, pool, metadata))
            times.append(time.perf_counter() - began)
        return min(times[1:]) / _CALLS_PER_RUN
