"""A layer's projections around attention. The attention itself is handed in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import Normalization
from tpullm.layers.linear import Linear, Outputs, SkipsPadding, with_live_rows
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, can_fuse
from tpullm.layers.rope import Angles, Heads, Rotation
from tpullm.layers.sharding import UnevenSplit

Attend = Callable[[Heads, Heads, Heads, AttentionParams], Heads]
Projected = Float[Array, "tokens kv_heads _ head_dim"]


class Attention(SkipsPadding):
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

        `norms` are applied to the heads of the queries and of the keys, before their rotation.
        """
        self.qkv, self.out = qkv, out
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        learned_sinks = [loader.read("sinks", spec.num_heads)] if sinks else None
        self.sinks = loader.place(learned_sinks, ("heads",), 0, np.float32) if learned_sinks else None
        self.k_scale, self.v_scale = cache_scale(loader, "k"), cache_scale(loader, "v")
        if loader.has("q_scale"):  # queries are never quantized
            loader.skip("q_scale")
        stored = stored_kv_heads(spec, loader.num_shards)
        self.kv_copies, kv_heads = stored // spec.num_kv_heads, stored // loader.num_shards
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
        fused: str | None = None,
        out: str = "o_proj",
        in_size: int | None = None,
    ) -> Self:
        """Load q_proj, k_proj, v_proj and `out`, which has a bias like the others unless `out_bias` says.

        `fused` names one matrix that holds the first three in turn.
        With `adjacent_pairs` the checkpoint's RoPE pairs neighbouring dimensions, so they are reordered.
        """
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}

        def arrange(name: str, tensor: np.ndarray) -> np.ndarray:
            if name == fused:
                parts = np.split(tensor, [q_size, q_size + kv_size])
                return np.concatenate(list(map(arrange, sizes, parts)), axis=1)
            if adjacent_pairs and name != "v_proj":
                pairs = tensor.reshape(-1, spec.head_dim // 2, 2, *tensor.shape[1:])
                tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
            return by_kv_head(spec, loader.num_shards, name, tensor)

        outputs = Outputs({fused: sum(sizes.values())} if fused else sizes, ("heads", None), 1, arrange)
        qkv = Linear.load(loader, outputs, in_size or hidden_size, bias=bias)
        out_bias = bias if out_bias is None else out_bias
        merge = Linear.load(loader, Outputs({out: hidden_size}), q_size, "heads", bias=out_bias)
        return cls(spec, qkv, merge, loader, norms=norms, sinks=sinks)

    def __call__(
        self,
        x: Float[Array, "tokens in"],
        rotation: Rotation | None,
        attend: Attend,
        *,
        norm: Normalization | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        # Whatever a user's `mixed` does, the rows of these two calls are the tokens, so they skip padding.
        qkv, out = with_live_rows(self.qkv, self.num_live_rows), with_live_rows(self.out, self.num_live_rows)
        projected = qkv(x, norm=norm).reshape(len(x), self.spec.num_kv_heads, -1, self.spec.head_dim)
        learned = (self.sinks, self.k_scale, self.v_scale)
        params = AttentionParams(*(None if param is None else param[...] for param in learned))
        mixed = self.mixed(projected, rotation, attend, params)
        return out(mixed.reshape(len(x), -1), residual=residual)

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        """Compute what lies between the two projections. A subclass may change it."""
        return attend(*self._heads(projected, rotation), params)

    def _heads(
        self, qkv: Float[Array, "tokens kv_heads group+2 head_dim"], rotation: Rotation | None
    ) -> tuple[Heads, Heads, Heads]:
        """Split into queries, keys and values, in one kernel if it knows the norms and the rotation."""
        backend, dtype = self.qkv.backend, self.qkv.dtype
        norms = [norm for norm in (self.q_norm, self.k_norm) if norm is not None]
        angles = rotation if isinstance(rotation, Angles) else None
        if all(map(can_fuse, norms)) and rotation is angles:
            q_norm, k_norm = (norms[0].normalization, norms[1].normalization) if norms else (None, None)
            return backend.split_heads(qkv, dtype, q_norm, k_norm, angles.cos_sin if angles else None)
        q, k, v = backend.split_heads(qkv, np.dtype(np.float32))
        if norms:
            q, k = norms[0](q), norms[1](k)
        if rotation is not None:
            q, k = rotation.apply(q, k)
        return q.astype(dtype), k.astype(dtype), v.astype(dtype)


class ClippedAttention(Attention):
    """Clips queries, keys and values to within `limit` of zero, after their norms and before RoPE."""

    limit: float

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        q, k, v = self._heads(projected, _ClippedRotation(rotation, self.limit))
        return attend(q, k, jnp.clip(v, -self.limit, self.limit), params)


@dataclass(frozen=True)
class _ClippedRotation:
    rotation: Rotation | None
    limit: float

    def apply(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        q, k = jnp.clip(q, -self.limit, self.limit), jnp.clip(k, -self.limit, self.limit)
        return (q, k) if self.rotation is None else self.rotation.apply(q, k)


def by_kv_head(spec: AttentionSpec, num_shards: int, name: str, tensor: np.ndarray) -> np.ndarray:
    """Give the rows of q_proj, k_proj or v_proj a first axis of the KV heads that the devices hold."""
    kv_heads, rest = stored_kv_heads(spec, num_shards), tensor.shape[1:]
    if name != "q_proj":
        heads = tensor.reshape(spec.num_kv_heads, 1, -1)
        tensor = np.broadcast_to(heads, (len(heads), kv_heads // len(heads), heads.shape[2]))
    return tensor.reshape(kv_heads, -1, *rest)


def cache_scale(loader: Loader, which: str) -> nnx.Param | None:
    """Load the calibrated scale of "k" or "v", if the checkpoint has one and the cache is fp8."""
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


def stored_kv_heads(spec: AttentionSpec, num_shards: int) -> int:
    """With fewer KV heads than devices, whole heads are copied side by side: 0, 0, 1, 1."""
    if spec.num_heads % spec.num_kv_heads:
        raise CheckpointError(
            f"{spec.num_heads} query heads cannot share {spec.num_kv_heads} KV heads evenly"
        )
    stored = max(spec.num_kv_heads, num_shards)
    if spec.num_heads % num_shards or stored % num_shards or stored % spec.num_kv_heads:
        raise UnevenSplit(f"the model has {spec.num_heads} query heads and {spec.num_kv_heads} KV heads")
    return stored
