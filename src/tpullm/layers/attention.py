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
from tpullm.layers.rope import Rotation, rotate
from tpullm.layers.sharding import UnevenSplit

Heads = Float[Array, "tokens _ head_dim"]
Attend = Callable[[Heads, Heads, Heads, AttentionParams], Heads]


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, qkv: Linear, out: Linear, num_shards: int) -> None:
        """`qkv` gives each KV head's queries, key and value: [tokens, kv_heads, (group + 2) x head_dim]."""
        self.qkv, self.out = qkv, out
        kv_heads = _stored_kv_heads(spec, num_shards) // num_shards
        self.spec = replace(spec, num_heads=spec.num_heads // num_shards, num_kv_heads=kv_heads)

    @classmethod
    def load(cls, loader: Loader, spec: AttentionSpec, hidden_size: int, *, bias: bool) -> "Attention":
        """From q_proj, k_proj, v_proj and o_proj."""
        kv_heads = _stored_kv_heads(spec, loader.num_shards)
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def by_kv_head(name: str, tensor: np.ndarray) -> np.ndarray:
            if name == "q_proj":
                return tensor.reshape(kv_heads, -1, *tensor.shape[1:])
            heads = tensor.reshape(spec.num_kv_heads, -1, *tensor.shape[1:])
            return heads if kv_heads == len(heads) else heads.repeat(kv_heads // len(heads), axis=0)

        outputs = Outputs(
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}, ("heads", None), 1, by_kv_head
        )
        qkv = Linear(loader, outputs, hidden_size, bias=bias)
        out = Linear(loader, Outputs({"o_proj": hidden_size}), q_size, "heads", bias=bias)
        return cls(spec, qkv, out, loader.num_shards)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: Rotation | None, attend: Attend
    ) -> Float[Array, "tokens hidden"]:
        spec = self.spec
        heads = self.qkv(x).reshape(len(x), spec.num_kv_heads, spec.group + 2, spec.head_dim)
        q, k, v = heads[:, :, :-2].reshape(len(x), -1, spec.head_dim), heads[:, :, -2], heads[:, :, -1]
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        dtype = self.qkv.dtype
        mixed = attend(q.astype(dtype), k.astype(dtype), v.astype(dtype), AttentionParams())
        return self.out(mixed.reshape(len(x), -1).astype(jnp.float32))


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
