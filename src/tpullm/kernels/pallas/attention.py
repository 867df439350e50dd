"""The Pallas kernel as an attention back end."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int, Int32

from tpullm.batch.ragged import Ragged, padded
from tpullm.errors import ConfigError
from tpullm.kernels.contract import EXTENSIONS, AttentionParams, AttentionSpec, Paging, to_stored
from tpullm.kernels.pallas.kernel import attention_kernel
from tpullm.kernels.pallas.layout import LANES, Layout, round_up
from tpullm.kernels.pallas.tiles import Tiles, check_fits, choose_tiles, interpreter_tiles, vmem_budget
from tpullm.kernels.pallas.work import list_items, most_items, window_gaps

MAX_HEAD_DIM = 640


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
        return Layout(spec, paging).pool

    def tiles_for(self, spec: AttentionSpec, paging: Paging) -> Tiles:
        """Return the tiles that this layer runs with. Raise ConfigError if the kernel cannot serve it."""
        return _checked_tiles(self, Layout(spec, paging))

    def prepare(
        self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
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
            padded(ragged.block_tables[:, None], max_rows, 1, round_up(paging.max_blocks_per_row, LANES)),
        )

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
        layout, tiles = Layout(spec, paging), self._bucket_tiles(len(q), spec, paging)
        decode_items, prefill_items, tables = metadata
        spare = tiles.prefill.queries
        k, v = to_stored(k, paging.dtype, params.k_scale), to_stored(v, paging.dtype, params.v_scale)
        narrow = q.dtype == jnp.bfloat16 and paging.dtype.itemsize < 4
        out, cache = _launch(
            (decode_items, prefill_items, _scalars(params)),
            (tables, layout.pack_queries(q, spare), layout.pack_slots(k, v, spare)),
            cache,
            backend=self,
            layout=layout,
            tiles=tiles,
            operand_dtype=jnp.dtype(jnp.bfloat16 if narrow else jnp.float32),
        )
        return layout.unpack_outputs(out, len(q)).astype(q.dtype), cache

    def vmem_bytes(self) -> int:
        """Return the VMEM that the kernel may use on its chip."""
        return vmem_budget(self.device_kind or jax.devices()[0].device_kind)

    def _bucket_tiles(self, num_tokens: int, spec: AttentionSpec, paging: Paging) -> Tiles:
        tiles = self.tiles_for(spec, paging)
        return replace(tiles, prefill=replace(tiles.prefill, queries=min(tiles.prefill.queries, num_tokens)))


@lru_cache(maxsize=256)
def _checked_tiles(backend: PallasAttention, layout: Layout) -> Tiles:
    spec = layout.spec
    if spec.head_dim > MAX_HEAD_DIM:
        raise ConfigError(f"the Pallas kernel takes heads of up to {MAX_HEAD_DIM}, not {spec.head_dim}")
    if backend.tiles is not None:
        tiles = backend.tiles
    elif backend.interpret and backend.device_kind is None:
        tiles = interpreter_tiles(layout)
    else:
        tiles = choose_tiles(layout, backend.vmem_bytes())
    for tile in filter(None, (tiles.decode, tiles.prefill)):
        if spec.num_kv_heads % tile.heads:
            raise ConfigError(f"the heads of {tile} must divide this device's {spec.num_kv_heads} KV heads")
    if not backend.interpret:
        check_fits(tiles, layout, backend.vmem_bytes())
    return tiles


def _scalars(params: AttentionParams) -> Float32[Array, "_"]:
    scales = [1.0 if scale is None else scale for scale in (params.k_scale, params.v_scale)]
    return jnp.hstack(scales if params.sinks is None else [*scales, params.sinks], dtype=jnp.float32)


# Under a jit of its own, the kernel is traced and lowered once for all the layers that share a spec.
@partial(jax.jit, static_argnames=("backend", "layout", "tiles", "operand_dtype"))
def _launch(
    in_smem: tuple[Array, Array, Array],
    in_hbm: tuple[Array, Array, Array],
    pool: Int[Array, "blocks kv_heads planes block_size 128"],
    *,
    backend: PallasAttention,
    layout: Layout,
    tiles: Tiles,
    operand_dtype: np.dtype,
) -> tuple[
    Float32[Array, "kv_heads value_planes rows 128"], Int[Array, "blocks kv_heads planes block_size 128"]
]:
    smem, hbm = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pltpu.HBM)
    _, queries, _ = in_hbm
    outputs = (len(queries), len(layout.value_planes), *queries.shape[2:])
    return pl.pallas_call(
        partial(attention_kernel, layout=layout, tiles=tiles, operand_dtype=operand_dtype),
        out_shape=(jax.ShapeDtypeStruct(outputs, queries.dtype), layout.pool),
        in_specs=[smem] * len(in_smem) + [hbm] * (len(in_hbm) + 1),
        out_specs=(hbm, hbm),
        input_output_aliases={len(in_smem) + len(in_hbm): 1},
        compiler_params=pltpu.CompilerParams(
            vmem_limit_bytes=None if backend.interpret else backend.vmem_bytes()
        ),
        interpret=backend.interpret,
        name="paged_attention",
    )(*in_smem, *in_hbm, pool)
