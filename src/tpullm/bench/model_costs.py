"""One device's share of a model's sizes, read off the real layers built without weights. This imports JAX."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpullm.config import CacheGroup, EngineConfig, Limits
from tpullm.errors import ConfigError
from tpullm.executor.build import compute_dtype
from tpullm.executor.groups import CacheLayout, pool_sizes_in, with_states_in
from tpullm.executor.platform import TPU
from tpullm.executor.sizes import bytes_in, modules_in, multiplied_in
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.recurrent import DeltaSpec
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder
from tpullm.layers.moe import MixtureOfExperts
from tpullm.layers.sharding import TENSOR, UnevenSplit
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES
from tpullm.weights.tensors import NoTensors


class WeightCost(NamedTuple):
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
    page_bytes: Sequence[int]
    layers: Sequence[WeightCost]
    head: WeightCost
    attention: Sequence[AttentionCost]
    reduced_bytes: int
    """What each token puts through all-reduces."""
    slot_bytes: int
    """Of a sample's recurrent state."""

    def limits_in(self, room: int) -> Limits:
        limits = with_states_in(room, self.slot_bytes, self.limits, 1)
        sizes = pool_sizes_in(room - limits.num_states * self.slot_bytes, self.page_bytes, limits)
        return limits.with_pools(sizes)


def model_costs(name: str | os.PathLike[str], config: EngineConfig) -> ModelCosts:
    folder = locate(name, config.revision, weights=False, files=CONFIG_FILES)
    model_config = ModelConfig.read(folder, config.hf_overrides, config.language_model_only)
    dtype, fp8_cache = compute_dtype(config.dtype, model_config), config.kv_cache_dtype == "fp8"
    mesh = jax.sharding.AbstractMesh((config.tensor_parallel_size,), (TENSOR,))
    try:
        model = build_model(model_config, NoTensors(), mesh, dtype, config.quantization, fp8_cache)  # type: ignore[arg-type]
    except UnevenSplit as error:
        raise ConfigError(f"tensor_parallel_size={mesh.size} cannot work, because {error}") from None

    def key_bytes(spec: AttentionSpec) -> int:
        return 2 * spec.num_kv_heads * spec.head_dim * (1 if fp8_cache else jnp.dtype(dtype).itemsize)

    caches = [layer.cache for layer in model.layers]
    specs = [c.spec if isinstance(c, SharedKV) else c for c in caches if not isinstance(c, DeltaSpec)]
    layout = CacheLayout.of(caches, model.max_length, True)
    table = (model.ends.head or model.ends.embedding).rows
    limits = Limits(model.max_length, TPU.max_num_seqs, TPU.max_num_batched_tokens, TPU.block_size, 1)
    return ModelCosts(
        replace(
            limits,
            groups=layout.groups,
            token_sizes=tuple(TPU.token_sizes),
            num_states=layout.most_states(limits),
        ),
        bytes_in(model),
        layout.page_bytes(lambda spec: TPU.block_size * key_bytes(spec)),
        _layer_weights(model),
        WeightCost(multiplied_in(table), bytes_in(table)),
        [
            AttentionCost(CacheGroup(s.window, s.chunk), n * 4 * s.num_heads * s.head_dim, n * key_bytes(s))
            for s, n in Counter(specs).items()
        ],
        2 * len(caches) * table.weight.shape[-1] * 4,  # two a layer, of the float32 residual
        layout.slot_bytes,
    )


def _layer_weights(model: Decoder) -> list[WeightCost]:
    mixtures = modules_in(model.layers, MixtureOfExperts)
    experts = [mixture.experts for mixture in mixtures]
    count, size = sum(map(multiplied_in, experts)), sum(map(bytes_in, experts))
    dense = WeightCost(multiplied_in(model.layers) - count, bytes_in(model.layers) - size)
    return [dense, *(WeightCost(count, size, m.router.top_k / m.router.count) for m in mixtures[:1])]
