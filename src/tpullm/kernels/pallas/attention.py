"""The Pallas kernel as an attention back end."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from tpullm.batch.inputs import Ragged, round_up
from tpullm.errors import ConfigError
from tpullm.kernels.contract import (
    EXTENSIONS,
    AttentionParams,
    AttentionSpec,
    ByEntry,
    EntryIndex,
    HostArrays,
    Paging,
    to_stored,
)
from tpullm.kernels.pallas.kernel import attention_kernel
from tpullm.kernels.pallas.layout import LANES, PoolLayout, Tile, Tiles, check_fits, vmem_budget
from tpullm.kernels.pallas.work import list_items, most_items, window_gaps
from tpullm.kernels.tables import padded_tables

MAX_HEAD_DIM = 640
_PINS_POOL = ("TPU7x",)
"""Here the pool is pinned to HBM, or XLA may move it to VMEM. On older chips, pinning an alias has faults."""


@dataclass(frozen=True)
class PallasAttention:
    """Ragged paged attention for TPUs, with the KV write fused in."""

    interpret: bool | pltpu.InterpretParams = False
    """False compiles for a TPU. True runs on any device; InterpretParams also simulates DMAs and memory."""
    device_kind: str | None = None
    """The `jax.Device.device_kind` to size tiles for. None means the first device's, unless interpreting."""
    tiles: Tiles | None = None
    """Overrides the tiles chosen from the shape and the chip."""

    head_axis = 1
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        self.tiles_for(spec, paging)
        return PoolLayout(spec, paging).pool

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        blocks, offsets = jnp.divmod(slots[..., None], paging.block_size)
        return blocks, heads[..., None], jnp.arange(PoolLayout(spec, paging).slot_width // LANES), offsets

    def tiles_for(self, spec: AttentionSpec, paging: Paging) -> Tiles:
        """Return the tiles that this layer runs with. Raise ConfigError if the kernel cannot serve it."""
        return _checked_tiles(self, PoolLayout(spec, paging))

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        tiles, max_rows = self._bucket_tiles(num_tokens, spec, paging), min(paging.max_rows, num_tokens)
        short = 0 if tiles.decode is None else tiles.decode.queries
        is_short = np.diff(ragged.query_starts) <= short
        firsts, lasts = ragged.query_starts[:-1], ragged.query_starts[1:] - 1
        if ragged.ahead is not None:  # a decode item must be a whole row
            is_short &= np.maximum.reduceat(ragged.ahead, firsts) == 0
        if ragged.dropped:
            gaps = window_gaps(ragged, spec)
            is_short &= gaps[firsts] == gaps[lasts]
        decodes, prefills = (np.flatnonzero(chosen).astype(np.int32) for chosen in (is_short, ~is_short))
        queries = tiles.prefill.queries
        capacity = most_items(max_rows, num_tokens, queries, spec, paging.block_size)
        return (
            list_items(ragged, decodes, max(short, 1), max_rows, spec),
            list_items(ragged, prefills, queries, capacity, spec),
            padded_tables(ragged, paging, max_rows, 1, round_up(paging.max_blocks_per_row, LANES)),
        )

    # Under a jit of its own, the kernel is traced and lowered once for all the layers that share a spec.
    @partial(jax.jit, static_argnames=("self", "spec", "paging"))
    def attend(
        self,
        cache: Int[Array, "blocks kv_heads planes block_size 128"],
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Int[Array, "blocks kv_heads planes block_size 128"]]:
        layout, tiles = PoolLayout(spec, paging), self._bucket_tiles(len(q), spec, paging)
        decode_items, prefill_items, tables = metadata
        spare = tiles.prefill.queries
        k, v = to_stored(k, paging.dtype, params.k_scale), to_stored(v, paging.dtype, params.v_scale)
        scales = [1.0 if scale is None else scale for scale in (params.k_scale, params.v_scale)]
        scalars = jnp.hstack(scales if params.sinks is None else [*scales, params.sinks], dtype=jnp.float32)
        queries, new_slots = layout.pack_queries(q, spare), layout.pack_slots(k, v, spare)

        out_shape = (len(queries), len(layout.value_planes), *queries.shape[2:])
        narrow = q.dtype == jnp.bfloat16 and paging.dtype.itemsize < 4
        operand_dtype = jnp.dtype(jnp.bfloat16 if narrow else jnp.float32)
        vmem_limit = None if self.interpret else self.vmem_bytes()
        smem, hbm = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pltpu.HBM)
        pool: Any = layout.pool
        if not self.interpret and self._chip in _PINS_POOL:
            pool, cache = (
                pltpu.HBM(pool.shape, pool.dtype),
                pltpu.with_memory_space_constraint(cache, pltpu.HBM),
            )
        # A chip would check the bounds of every DMA. The interpreter, which runs the same copies, does that.
        options = pltpu.CompilerParams(vmem_limit_bytes=vmem_limit, disable_bounds_checks=not self.interpret)
        out, cache = pl.pallas_call(
            partial(attention_kernel, layout=layout, tiles=tiles, operand_dtype=operand_dtype),
            out_shape=(jax.ShapeDtypeStruct(out_shape, queries.dtype), pool),
            in_specs=[smem, smem, smem, hbm, hbm, hbm, hbm],
            out_specs=(hbm, hbm),
            input_output_aliases={6: 1},  # the pool
            compiler_params=options,
            interpret=self.interpret,
            name="paged_attention",
        )(decode_items, prefill_items, scalars, tables, queries, new_slots, cache)
        return layout.unpack_outputs(out, len(q)).astype(q.dtype), cache

    def vmem_bytes(self) -> int:
        """Return the VMEM that the kernel may use on its chip."""
        return vmem_budget(self._chip)

    @property
    def _chip(self) -> str:
        return self.device_kind or jax.devices()[0].device_kind

    def _bucket_tiles(self, num_tokens: int, spec: AttentionSpec, paging: Paging) -> Tiles:
        tiles = self.tiles_for(spec, paging)
        return replace(tiles, prefill=replace(tiles.prefill, queries=min(tiles.prefill.queries, num_tokens)))


@lru_cache(maxsize=256)
def _checked_tiles(backend: PallasAttention, layout: PoolLayout) -> Tiles:
    spec = layout.spec
    if spec.head_dim > MAX_HEAD_DIM:
        raise ConfigError(f"the Pallas kernel takes heads of up to {MAX_HEAD_DIM}, not {spec.head_dim}")
    if layout.paging.dtype == jnp.float16 and not backend.interpret:
        raise ConfigError("the Pallas kernel cannot read float16 on a TPU; use dtype='bfloat16'")
    if backend.tiles is not None:
        tiles = backend.tiles
    elif backend.interpret and backend.device_kind is None:
        # One small tile: a CPU pays for all padding, and would compile a second tile for every layer.
        tiles = Tiles(None, Tile(16, max(128 // layout.paging.block_size, 1), spec.num_kv_heads))
    else:
        tiles = Tiles.choose(layout, backend.vmem_bytes())
    for tile in filter(None, (tiles.decode, tiles.prefill)):
        if spec.num_kv_heads % tile.heads:
            raise ConfigError(f"the heads of {tile} must divide this device's {spec.num_kv_heads} KV heads")
    if not backend.interpret:
        check_fits(tiles, layout, backend.vmem_bytes())
    return tiles
