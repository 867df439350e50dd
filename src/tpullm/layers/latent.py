"""Latent attention: a token caches one short vector, from which every head's key and value follow.

They are never made. The matrix that would make the keys is applied, transposed, to the queries, and the
one that would make the values is applied to attention's output. What is left is attention over one KV head.
"""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.indexing import IndexedSpec
from tpullm.kernels.xla.matmul import dequantize_matrix
from tpullm.kernels.xla.products import einsum
from tpullm.layers.attention import Attend, cache_scale
from tpullm.layers.decoder import Residual
from tpullm.layers.indexer import Indexer
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import RMSNorm
from tpullm.layers.rope import Heads, Rotation
from tpullm.layers.sharding import UnevenSplit

_EPS = 1e-6  # of the latents' norms, whatever the config says of the others

Adapters = tuple[
    Float[Array, "slots rank latent"], Float[Array, "slots rank heads size"], Bool[Array, "tokens slots"]
]


@dataclass(frozen=True)
class LatentSizes:
    hidden: int
    heads: int
    query_rank: int | None
    """None for queries that come straight from the input."""
    rank: int
    unrotated: int
    """The part of a head's key that comes from the latent."""
    rotated: int
    """The rest, which all heads share."""
    value: int


class Expansion(Linear):
    """Maps a latent to each head's key and value. It is used a head at a time, so no backend packs it."""

    adapters: Adapters | None = None

    def use(self, backend: Backend) -> None:
        pass

    def absorbed(self, q: Heads) -> Float[Array, "tokens _ latent"]:
        """Return queries whose products with latents are those of `q` with keys."""
        keys = slice(q.shape[-1])
        y = einsum("thk,hkl->thl", q.astype(self.dtype), dequantize_matrix(self.matrix)[:, keys], self.dtype)
        if self.adapters is None:
            return y
        down, up, in_slot = self.adapters
        low = jnp.where(in_slot[:, None, :, None], einsum("thk,srhk->thsr", q, up[..., keys], up.dtype), 0)
        return y + einsum("thsr,srl->thl", low, down, down.dtype)

    def values(self, latents: Float[Array, "tokens _ latent"], size: int) -> Heads:
        y = einsum("thl,hvl->thv", latents, dequantize_matrix(self.matrix)[:, -size:], self.dtype)
        if self.adapters is None:
            return y
        down, up, in_slot = self.adapters
        low = jnp.where(in_slot[:, None, :, None], einsum("thl,srl->thsr", latents, down, down.dtype), 0)
        return y + einsum("thsr,srhv->thv", low, up[..., -size:], up.dtype)


class LatentAttention(nnx.Module):
    indexer: Indexer | None = None

    def __init__(
        self, at: Loader, sizes: LatentSizes, scale: float, *, bias: bool, adjacent_pairs: bool
    ) -> None:
        """Each device has some of the heads, and all of the cache. `adjacent_pairs` is as in `Attention`."""
        heads, cached = sizes.heads, sizes.rank + sizes.rotated
        if heads % at.num_shards:
            raise UnevenSplit(f"the model has {heads} heads")

        def by_head(name: str, size: int) -> Outputs:
            def arrange(_: str, tensor: np.ndarray) -> np.ndarray:
                return tensor.reshape(heads, size, *tensor.shape[1:])

            return Outputs({name: heads * size}, ("heads", None), arrange=arrange)

        first = {"q_a_proj": sizes.query_rank} if sizes.query_rank else {}
        self.down = Linear.load(at, Outputs(first | {"kv_a_proj_with_mqa": cached}), sizes.hidden, bias=bias)
        self.q_norm = RMSNorm(at / "q_a_layernorm", sizes.query_rank, _EPS) if sizes.query_rank else None
        queries = by_head("q_b_proj" if sizes.query_rank else "q_proj", sizes.unrotated + sizes.rotated)
        self.q = Linear.load(at, queries, sizes.query_rank or sizes.hidden)
        self.kv_norm = RMSNorm(at / "kv_a_layernorm", sizes.rank, _EPS)
        self.kv = Expansion.load(at, by_head("kv_b_proj", sizes.unrotated + sizes.value), sizes.rank)
        self.out = Linear.load(at, Outputs({"o_proj": sizes.hidden}), heads * sizes.value, "heads", bias=bias)
        self.k_scale = cache_scale(at, "k")
        at.skip("v_scale", "q_scale")  # values lie in the keys, and queries are never quantized
        self.sizes, self.adjacent_pairs = sizes, adjacent_pairs
        self.spec = AttentionSpec(heads // at.num_shards, 1, cached, scale, latent=sizes.rank)

    def select_with(self, indexer: Indexer | None, top_k: int) -> None:
        """Attend to only `top_k` tokens: those that `indexer` selects, or else the last layer with one."""
        heads, dim = (0, 0) if indexer is None else (indexer.heads, indexer.head_dim)
        self.indexer = nnx.data(indexer)
        self.spec = IndexedSpec(**vars(self.spec), top_k=top_k, index_heads=heads, index_dim=dim)

    def __call__(self, x: Residual, rotation: Rotation | None, attend: Attend) -> Residual:
        sizes, dtype = self.sizes, self.down.dtype
        bounds = np.cumsum([sizes.query_rank or 0, sizes.rank])
        low_q, latent, shared = jnp.split(self.down(x), bounds, axis=1)
        q = self.q(x) if self.q_norm is None else self.q(low_q, norm=self.q_norm.normalization)
        q_part, k_part = self._in_halves(q[..., sizes.unrotated :]), self._in_halves(shared[:, None])
        q_rotated, k_rotated = (q_part, k_part) if rotation is None else rotation.apply(q_part, k_part)
        q = jnp.concatenate([self.kv.absorbed(q[..., : sizes.unrotated]), q_rotated], axis=-1).astype(dtype)
        k = jnp.concatenate([self.kv_norm(latent)[:, None], k_rotated], axis=-1).astype(dtype)
        scale = None if self.k_scale is None else self.k_scale[...]
        if self.indexer is not None and self.q_norm is not None:
            attend = partial(attend, index=self.indexer(x, self.q_norm(low_q), rotation))  # type: ignore[call-arg]
        mixed = attend(q, k, k[..., : sizes.rank], AttentionParams(None, scale, scale))
        return self.out(self.kv.values(mixed, sizes.value).reshape(len(x), -1))

    def _in_halves(self, x: Heads) -> Heads:
        return jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1) if self.adjacent_pairs else x
