"""A layer's projections around attention. The attention itself is handed in."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm
from tpullm.layers.rope import Heads, Rotation
from tpullm.layers.sharding import UnevenSplit

Attend = Callable[[Heads, Heads, Heads, AttentionParams], Heads]

_FLOAT32 = np.dtype(np.float32)


class Attention(nnx.Module):
    def __init__(
        self,
        spec: AttentionSpec,
        qkv: Linear,
        out: Linear,
        loader: Loader,
        *,
        norms: tuple[Norm, Norm] | None = None,
        sinks: bool = False,
    ) -> None:
        """`qkv` gives each KV head's queries, key and value: [tokens, kv_heads, (group + 2) x head_dim].

        `norms` are applied to each head of the queries and of the keys, before their rotation.
        """
        self.qkv, self.out = qkv, out
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.sinks = (
            loader.place([loader.read("sinks", spec.num_heads)], ("heads",), 0, _FLOAT32) if sinks else None
        )
        self.k_scale, self.v_scale = _cache_scale(loader, "k"), _cache_scale(loader, "v")
        if loader.has("q_scale"):  # queries are never quantized
            loader.skip("q_scale")
        kv_heads = _stored_kv_heads(spec, loader.num_shards) // loader.num_shards
        self.spec = replace(spec, num_heads=spec.num_heads // loader.num_shards, num_kv_heads=kv_heads)

    @classmethod
    def load(
        cls,
        loader: Loader,
        spec: AttentionSpec,
        hidden_size: int,
        *,
        bias: bool,
        out_bias: bool | None = None,
        norms: tuple[Norm, Norm] | None = None,
        sinks: bool = False,
        adjacent_pairs: bool = False,
    ) -> "Attention":
        """From q_proj, k_proj, v_proj and o_proj, which has a bias like the others unless `out_bias` says.

        With `adjacent_pairs` the checkpoint's RoPE pairs neighbouring dimensions, so they are reordered.
        """
        kv_heads = _stored_kv_heads(spec, loader.num_shards)
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def by_kv_head(name: str, tensor: np.ndarray) -> np.ndarray:
            rest = tensor.shape[1:]
            if adjacent_pairs and name != "v_proj":
                tensor = tensor.reshape(-1, spec.head_dim // 2, 2, *rest).swapaxes(1, 2)
            if name != "q_proj":
                heads = tensor.reshape(spec.num_kv_heads, 1, -1)
                tensor = np.broadcast_to(heads, (len(heads), kv_heads // len(heads), heads.shape[2]))
            return tensor.reshape(kv_heads, -1, *rest)

        outputs = Outputs(
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}, ("heads", None), 1, by_kv_head
        )
        qkv = Linear.load(loader, outputs, hidden_size, bias=bias)
        out_bias = bias if out_bias is None else out_bias
        out = Linear.load(loader, Outputs({"o_proj": hidden_size}), q_size, "heads", bias=out_bias)
        return cls(spec, qkv, out, loader, norms=norms, sinks=sinks)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation | None, attend: Attend
    ) -> Float[Array, "tokens hidden"]:
        spec = self.spec
        heads = self.qkv(x).reshape(len(x), spec.num_kv_heads, spec.group + 2, spec.head_dim)
        q, k, v = heads[:, :, :-2].reshape(len(x), -1, spec.head_dim), heads[:, :, -2], heads[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotation.apply(q, k)
        dtype = self.qkv.dtype
        params = AttentionParams(
            *(None if p is None else p[...] for p in (self.sinks, self.k_scale, self.v_scale))
        )
        mixed = attend(q.astype(dtype), k.astype(dtype), v.astype(dtype), params)
        return self.out(mixed.reshape(len(x), -1).astype(jnp.float32))


def _cache_scale(loader: Loader, which: str) -> nnx.Param | None:
    """The calibrated scale of "k" or "v", if the checkpoint has one and the cache is fp8."""
    spellings = (f"{which}_scale", f"{which}_proj.{which}_scale", f"{which}_proj.output_scale", "kv_scale")
    name = next(filter(loader.has, spellings), None)
    if name is None:
        return None
    if not loader.fp8_cache:
        loader.skip(name)
        return None
    scale = loader.read(name).astype(np.float32)
    if not 0 < scale < np.inf:
        raise CheckpointError(f"{loader.prefix + name!r} is {scale}, and a scale must be positive and finite")
    return loader.scalar(scale)


def _stored_kv_heads(spec: AttentionSpec, num_shards: int) -> int:
    """With fewer KV heads than devices, whole heads are copied side by side: 0, 0, 1, 1."""
    if spec.num_heads % spec.num_kv_heads:
        raise CheckpointError(
            f"{spec.num_heads} query heads cannot share {spec.num_kv_heads} KV heads evenly"
        )
    stored = max(spec.num_kv_heads, num_shards)
    if spec.num_heads % num_shards or stored % num_shards or stored % spec.num_kv_heads:
        raise UnevenSplit(f"the model has {spec.num_heads} query heads and {spec.num_kv_heads} KV heads")
    return stored
