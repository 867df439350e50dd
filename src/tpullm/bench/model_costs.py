"""One device's share of a model's sizes, read off the real layers built without weights. This imports JAX."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.hub import locate
from tpullm.checkpoints.tensors import NoTensors
from tpullm.config import CacheGroup, EngineConfig, Limits
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.decoder import Decoder
from tpullm.layers.linear import Linear
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.sharding import TENSOR, UnevenSplit
from tpullm.models.registry import build_model
from tpullm.runtime.build import compute_dtype
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.platform import TPU


class Weights(NamedTuple):
    num_items: int
    num_bytes: int
    share: float = 1
    """The part of them that one token uses, which is less than all for experts."""


class AttentionCost(NamedTuple):
    """Of all the layers that see equally far back."""

    group: CacheGroup
    flops_per_pair: int
    bytes_per_key: int


@dataclass(frozen=True)
class ModelCosts:
    limits: Limits
    weight_bytes: int
    block_bytes: int
    layers: Sequence[Weights]
    head: Weights
    attention: Sequence[AttentionCost]
    reduced_bytes: int
    """What each token puts through all-reduces."""


def model_costs(name: str | os.PathLike[str], config: EngineConfig) -> ModelCosts:
    model_config = ModelConfig.read(locate(name, config.revision, weights=False), config.hf_overrides)
    dtype, fp8_cache = compute_dtype(config.dtype, model_config), config.kv_cache_dtype == "fp8"
    mesh = jax.sharding.AbstractMesh((config.tensor_parallel_size,), (TENSOR,))
    try:
        model = build_model(model_config, NoTensors(), mesh, dtype, config.quantization, fp8_cache)  # type: ignore[arg-type]
    except UnevenSplit as error:
        raise ConfigError(f"tensor_parallel_size={mesh.size} cannot work, because {error}") from None

    def key_bytes(spec: AttentionSpec) -> int:
        return 2 * spec.num_kv_heads * spec.head_dim * (1 if fp8_cache else jnp.dtype(dtype).itemsize)

    specs = [layer.mixer.attention.spec for layer in model.layers]
    layout, table = (
        CacheLayout.of(specs, model.max_length, True),
        (model.ends.head or model.ends.embedding).rows,
    )
    limits = Limits(model.max_length, TPU.max_num_seqs, TPU.max_num_batched_tokens, TPU.block_size, 1)
    return ModelCosts(
        replace(limits, groups=layout.groups, token_sizes=tuple(TPU.token_sizes)),
        _bytes(model),
        TPU.block_size * sum(map(key_bytes, layout.caches)),
        _layer_weights(model),
        Weights(_count(table), _bytes(table)),
        [
            AttentionCost(CacheGroup(s.window, s.chunk), n * 4 * s.num_heads * s.head_dim, n * key_bytes(s))
            for s, n in Counter(specs).items()
        ],
        2 * len(specs) * table.weight.shape[-1] * 4,  # two a layer, of the float32 residual
    )


def _layer_weights(model: Decoder) -> list[Weights]:
    mixtures = [module for module in _modules(model.layers) if isinstance(module, MixtureOfExperts)]
    experts = [mixture.experts for mixture in mixtures]
    count, size = sum(map(_count, experts)), sum(map(_bytes, experts))
    dense = Weights(_count(model.layers) - count, _bytes(model.layers) - size)
    return [dense, *(Weights(count, size, m.router.top_k / m.router.count) for m in mixtures[:1])]


def _modules(root: nnx.Module) -> Iterator[object]:
    return (node for _, node in nnx.iter_graph(root))


def _count(root: nnx.Module) -> int:
    """Of the weights that are multiplied. Four-bit formats hold two in an item."""
    return sum(
        _items(jax.tree.leaves(layer.weight)[0]) * (2 if layer.encoding in ("awq", "mxfp4") else 1)
        for layer in _modules(root)
        if isinstance(layer, Linear)
    )


def _bytes(root: nnx.Module) -> int:
    return sum(_items(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(root))


def _items(leaf: jax.ShapeDtypeStruct) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape))
