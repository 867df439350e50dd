"""Reads and moves single entries of the KV pool, for compression. An entry is a token's K and V in a head."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Wrapped
from jaxtyping import Array, Int, Int32, Shaped

from tpullm.batch.compression import Entries, Slots
from tpullm.batch.inputs import padded
from tpullm.executor.paged import DeviceCaches, Pools
from tpullm.executor.programs import WHOLE
from tpullm.executor.sizes import modules_in
from tpullm.kernels.contract import AttentionSpec, EntryIndex, LocatesEntries
from tpullm.layers.attention import Attention
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder
from tpullm.layers.sharding import TENSOR

Stored = Shaped[Array, "kv_heads tokens ..."]
_HEADS_FIRST = PartitionSpec(TENSOR)
_FEWEST_SLOTS = 64
"""Slots are padded to a power of two, from this on, so that few programs compile."""


class _Programs(NamedTuple):
    """They are apart so that XLA cannot fuse them, for which it would have to copy the cache."""

    gather: Wrapped
    scatter: Wrapped


def layers_with_kv(model: Decoder) -> tuple[int, ...]:
    return tuple(i for i, layer in enumerate(model.layers) if isinstance(layer.cache_spec, AttentionSpec))


def compression_obstacle(model: Decoder, pools: Pools) -> str | None:
    """Name what would make the entries, or the scores that the host computes from them, wrong."""
    backend = pools.backend.attention
    if pools.mesh.is_multi_process:
        return "it spans several hosts"
    if not type(backend).__module__.startswith("tpullm.kernels."):  # even a subclass may store KV otherwise
        return f"the attention back end {type(backend).__name__} is not one of tpullm's own"
    for index, layer in enumerate(model.layers):
        spec, modules = layer.cache_spec, modules_in(layer, Attention)
        if isinstance(spec, SharedKV):
            return "the model's layers share KV"
        if not isinstance(spec, AttentionSpec):
            continue
        if spec.latent:
            return "the model has latent attention"
        if spec.soft_cap:
            return "the model's attention has a soft cap"
        if spec.bidirectional:
            return "the model's attention is bidirectional within images"
        if len(modules) != 1:
            return f"layer {index} does not attend through one tpullm.layers.attention.Attention"
        if modules[0].sinks is not None:
            return "the model's attention has learned sinks"
    return None


class PoolEntries:
    """Nothing is compiled until a request asks for compression."""

    def __init__(self, pools: Pools) -> None:
        self._pools, self._programs = pools, cache(partial(_new_programs, pools))

    def read(self, caches: DeviceCaches, model: Decoder, layer: int, slots: Slots) -> tuple[Entries, Entries]:
        index, pool, spec = self._place(layer)
        sources = np.tile(self._in_pool(slots, pool), (spec.num_kv_heads * self._pools.mesh.size, 1))
        stored = np.asarray(self._programs(pool, spec).gather(caches[index], sources))
        dtype, (attention,) = self._pools.pagings[pool].dtype, modules_in(model.layers[layer], Attention)
        stored = stored[:: attention.kv_copies, : len(slots)].view(dtype)
        parts = stored.reshape(*stored.shape[:2], 2, -1)[..., : spec.head_dim]
        return _unscaled(parts[:, :, 0], attention.k_scale), _unscaled(parts[:, :, 1], attention.v_scale)

    def move(
        self,
        caches: DeviceCaches,
        layer: int,
        sources: Int[np.ndarray, "kv_heads kept"],
        targets: Int[np.ndarray, "kept"],
    ) -> None:
        """Replace the layer's cache, which is donated."""
        index, pool, spec = self._place(layer)
        gather, scatter = self._programs(pool, spec)
        # With fewer KV heads than devices, each is stored several times, side by side.
        sources = sources.repeat(spec.num_kv_heads * self._pools.mesh.size // len(sources), axis=0)
        stored = gather(caches[index], self._in_pool(sources, pool))
        caches[index] = scatter(caches[index], self._in_pool(targets, pool), stored)

    def _place(self, layer: int) -> tuple[int, int, AttentionSpec]:
        _, index = self._pools.layout.places[layer]
        assert index is not None
        return index, *self._pools.layout.caches[index]

    def _in_pool(self, slots: Int[np.ndarray, "*heads _"], pool: int) -> Int32[np.ndarray, "*heads _"]:
        """Number the slots from the pool's first, and pad them with the one past its last."""
        blocks, block_size = self._pools.limits.pools[pool], self._pools.limits.block_size
        size = max(_FEWEST_SLOTS, 1 << (slots.shape[-1] - 1).bit_length())
        slots = (slots - blocks.start * block_size).astype(np.int32)
        return padded(slots, *slots.shape[:-1], size, fill=len(blocks) * block_size)


def _unscaled(stored: Shaped[np.ndarray, "kv_heads tokens head_dim"], scale: nnx.Param | None) -> Entries:
    """Only an fp8 cache has scales."""
    entries = stored.astype(np.float32)
    return entries if scale is None else entries * np.asarray(scale[...])


def _new_programs(pools: Pools, pool: int, spec: AttentionSpec) -> _Programs:
    pages = pools.spec_of(pool)

    def index(slots: Int[Array, "..."]) -> EntryIndex:
        heads, slots = jnp.broadcast_arrays(jnp.arange(spec.num_kv_heads)[:, None], slots)
        attention = cast(LocatesEntries, pools.backend.attention)
        return attention.entry_index(heads, slots, spec, pools.pagings[pool])

    def gather_kv(cache: Shaped[Array, "..."], slots: Int[Array, "kv_heads tokens"]) -> Stored:
        return cache.at[index(slots)].get(mode="clip")

    def scatter_kv(cache: Shaped[Array, "*shape"], slots: Int[Array, "tokens"], new: Stored) -> Array:
        return cache.at[index(slots)].set(new, mode="drop")

    def program(function: Callable, ins: tuple, out: PartitionSpec, donate: tuple = ()) -> Wrapped:
        on_each = jax.shard_map(function, mesh=pools.mesh, in_specs=ins, out_specs=out, check_vma=False)
        return jax.jit(on_each, out_shardings=NamedSharding(pools.mesh, out), donate_argnums=donate)

    return _Programs(
        program(gather_kv, (pages, _HEADS_FIRST), _HEADS_FIRST),
        program(scatter_kv, (pages, WHOLE, _HEADS_FIRST), pages, donate=(0,)),
    )
