"""Launches the kernels that treat each token alone. Each does in one launch what XLA does in several."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tpullm.kernels.backend import Heads
from tpullm.kernels.cuda.launch import WARP, Launcher
from tpullm.kernels.operands import Normalization

_MOST_NORM_WARPS, _NUMBERS_PER_THREAD = 16, 8
_HEADS_PER_BLOCK = 4


def norm_rows(
    launch: Launcher, x: Float[Array, "tokens size"], norm: Normalization, dtype: np.dtype
) -> Float[Array, "tokens size"]:
    size = x.shape[1]
    warps = min(-(-size // (WARP * _NUMBERS_PER_THREAD)), _MOST_NORM_WARPS)
    learned = [array for array in (norm.gain, norm.bias) if array is not None]
    gain_type = jnp.result_type(*learned) if learned else dtype
    gain, bias = jax.tree.map(
        lambda array: jnp.broadcast_to(array, size).astype(gain_type), (norm.gain, norm.bias)
    )
    settings = {"EPS": float(norm.eps), "OFFSET": float(norm.offset), "CENTRED": norm.centred}
    return launch(
        "norm_rows",
        {"x": x.astype(jnp.float32), "gain": gain, "bias": bias},
        {"y": jax.ShapeDtypeStruct(x.shape, dtype)},
        {"T": dtype, "Gain": gain_type, "SIZE": size, **settings},
        grid=[len(x)],
        threads=WARP * warps,
        shared_bytes=2 * 4 * warps,
    )[0]


def are_twin_rms_norms(q_norm: Normalization, k_norm: Normalization) -> bool:
    """Say whether they are what `split_heads` takes: RMS norms that differ only in their gains' values."""
    kinds = [jax.tree.map(jax.typeof, norm.gain) for norm in (q_norm, k_norm)]
    plain = Normalization(q_norm.eps, offset=q_norm.offset)
    has_gains = kinds[0] is not None and kinds[0] == kinds[1] and kinds[0].ndim == 1
    return has_gains and all(
        norm.bias is None and norm._replace(gain=None) == plain for norm in (q_norm, k_norm)
    )


def split_heads(
    launch: Launcher,
    qkv: Float[Array, "tokens kv_heads group+2 head_dim"],
    dtype: np.dtype,
    q_norm: Normalization,
    k_norm: Normalization,
    cos_sin: Float[Array, "2 tokens pairs"],
) -> tuple[Heads, Heads, Heads]:
    tokens, kv_heads, members, head_dim = qkv.shape
    heads = {"q": kv_heads * (members - 2), "k": kv_heads, "v": kv_heads}
    assert q_norm.gain is not None
    sizes = {"TOKENS": tokens, "KV_HEADS": kv_heads, "GROUP": members - 2, "HEAD_DIM": head_dim}
    sizes["PAIRS"] = cos_sin.shape[2]
    q, k, v = launch(
        "split_heads",
        {
            "qkv": qkv.astype(jnp.float32),
            "cos_sin": cos_sin.astype(jnp.float32),
            "q_gain": q_norm.gain,
            "k_gain": k_norm.gain,
        },
        {name: jax.ShapeDtypeStruct((tokens, count, head_dim), dtype) for name, count in heads.items()},
        {
            "T": dtype,
            "Gain": q_norm.gain.dtype,
            "EPS": float(q_norm.eps),
            "OFFSET": float(q_norm.offset),
            **sizes,
        },
        grid=[tokens, -(-kv_heads * members // _HEADS_PER_BLOCK)],
        threads=WARP * _HEADS_PER_BLOCK,
    )
    return q, k, v
