"""The native kernel as an attention back end."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

from tpullm.batch.ragged import Ragged, padded
from tpullm.kernels.contract import EXTENSIONS, AttentionParams, AttentionSpec, Paging
from tpullm.kernels.cpu.library import Library

Cache = Shaped[Array, "kv_heads blocks parts block_size*head_dim"]


@dataclass(frozen=True)
class NativeAttention:
    """The kernel finds shared prefixes itself, so the host only hands it the block tables."""

    library: Library

    head_axis = 0
    extensions = EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        slots, size = (count + count % 2 for count in (paging.block_size, spec.head_dim))
        shape = (spec.num_kv_heads, paging.num_blocks, spec.stored_parts, slots * size)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(f"uint{8 * paging.dtype.itemsize}"))

    def prepare(
        self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging
    ) -> tuple[Int32[np.ndarray, "..."], ...]:
        table = np.zeros((min(paging.max_rows, num_tokens), 2 + paging.max_blocks_per_row), np.int32)
        rows, width = ragged.block_tables.shape
        table[:rows, 0] = ragged.query_starts[1:] - ragged.query_starts[:-1]
        table[:rows, 1] = ragged.seq_lens
        table[:rows, 2 : 2 + width] = ragged.block_tables
        return table, padded(ragged.first_visible(spec), num_tokens), padded(ragged.last_visible, num_tokens)

    def attend(
        self,
        cache: Cache,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Cache]:
        learned = jax.tree.map(lambda array: array.astype(jnp.float32), params)
        places = dict(zip(("table", "first_visible", "last_visible"), metadata, strict=True))
        out, cache = self.library.call(
            "attention",
            {"cache": cache, "q": q, "k": k, "v": None if spec.latent else v, **places, **vars(learned)},
            {
                "out": jax.ShapeDtypeStruct((*q.shape[:2], spec.value_dim), q.dtype),
                "new_cache": jax.ShapeDtypeStruct(cache.shape, cache.dtype),
            },
            {
                "block_size": paging.block_size,
                "latent": spec.latent or 0,
                "scale": spec.scale,
                "soft_cap": spec.soft_cap or 0,
            },
        )
        return out, cache
