"""Puts a model, its KV pool and its programs on a set of devices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.tensors import NoTensors, Tensors
from tpullm.config import EngineConfig, Limits
from tpullm.errors import ConfigError
from tpullm.kernels.xla import TokenwiseAttention
from tpullm.layers.decoder import Decoder
from tpullm.layers.sharding import TENSOR, UnevenSplit
from tpullm.models.registry import build_model
from tpullm.runtime.backends import choose_backend
from tpullm.runtime.deterministic import one_shape, refuse_unverified
from tpullm.runtime.executor import JaxExecutor, paging_for
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.platform import platform_of
from tpullm.runtime.programs import Compiler
from tpullm.tpu_fit import GIB


class Blueprint:
    """All that config.json and the engine's options decide, checked before any weight is read."""

    def __init__(
        self, model_config: ModelConfig, config: EngineConfig, devices: Sequence[jax.Device]
    ) -> None:
        self._model_config, self._config = model_config, config
        self.mesh = Mesh(np.array(devices), (TENSOR,))
        self.platform = platform_of(devices[0])
        self.dtype = compute_dtype(config.dtype, model_config)
        self.kv_dtype = jnp.dtype("float8_e4m3fn") if config.kv_cache_dtype == "fp8" else self.dtype
        self.backend = choose_backend(config.attention_backend, devices[0])
        if config.deterministic:
            refuse_unverified(config, model_config, devices[0])
            self.platform, self.backend = one_shape(self.platform), TokenwiseAttention()
        self.shapes = self._abstract_model()
        specs = [layer.mixer.attention.spec for layer in self.shapes.layers]
        # A draft model reads the same blocks, and might see further back.
        drafted = config.speculation is not None and config.speculation.model is not None
        self.layout = CacheLayout.of(specs, config.max_model_len or self.shapes.max_length, not drafted)
        self.limits = self._limits()

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(self.shapes)
        )

    @property
    def block_bytes(self) -> int:
        """What one block takes on each device."""
        paging = replace(paging_for(self.limits, self.kv_dtype), num_blocks=1)
        caches = [self.backend.cache_type(spec, paging) for spec in self.layout.caches]
        return sum(cache.size * cache.dtype.itemsize for cache in caches)

    def model(self, tensors: Tensors, mesh: Mesh | None = None) -> Decoder:
        quantization, fp8_cache = self._config.quantization, self._config.kv_cache_dtype == "fp8"
        return build_model(
            self._model_config, tensors, mesh or self.mesh, self.dtype, quantization, fp8_cache
        )

    def executor(self, model: Decoder, limits: Limits, num_tokens: int) -> JaxExecutor:
        compiler = Compiler(self.mesh, self.platform)
        return JaxExecutor(
            model,
            self.layout,
            self.backend,
            compiler,
            limits,
            self.kv_dtype,
            num_tokens,
            self._config,
        )

    def fit_pool(self, free: int, draft: "Blueprint | None" = None) -> Limits:
        """The limits, with a pool that fits beside the weights in `free` bytes a device."""
        weights = self.weight_bytes + (draft.weight_bytes if draft else 0)
        block = self.block_bytes + (draft.block_bytes if draft else 0)
        least = self._config.num_blocks or len(self.limits.groups)
        if weights + block * least > free:
            raise ConfigError(
                f"the weights take {weights / GIB:.1f} GiB a device and {least} KV blocks take "
                f"{block * least / GIB:.1f} GiB, but only {free / GIB:.1f} GiB are free; "
                "use quantization, a larger tensor_parallel_size or fewer num_blocks"
            )
        if self._config.num_blocks:
            return self.limits
        if self.mesh.devices[0].platform == "cpu":  # its memory is everyone's
            room = min(max(GIB // 2 // self.mesh.size, weights), (free - weights) // 2)
        else:  # a tenth is left for activations and programs
            room = int(0.9 * free) - weights
        return replace(self.limits, num_blocks=max(least, min(self.limits.num_blocks, room // block)))

    def _limits(self) -> Limits:
        """Unless it is given, the pool is as large as could ever be used."""
        config, platform, longest = self._config, self.platform, self.shapes.max_length
        if config.max_model_len and config.max_model_len > longest:
            raise ConfigError(
                f"max_model_len={config.max_model_len} is more than the {longest} positions that config.json "
                "gives the model; lower it, or change that with hf_overrides"
            )
        length, block_size = config.max_model_len or longest, config.block_size or platform.block_size
        seqs = config.max_num_seqs or platform.max_num_seqs
        budget = min(
            config.max_num_batched_tokens or max(platform.max_num_batched_tokens, seqs), seqs * length
        )
        limits = Limits(
            length, seqs, budget, block_size, 1, self.layout.groups, config.max_loras, max(budget, block_size)
        )
        return replace(limits, num_blocks=config.num_blocks or seqs * limits.peak_blocks(length))

    def _abstract_model(self) -> Decoder:
        try:
            return self.model(NoTensors())
        except UnevenSplit as error:
            sizes = [size for size in range(1, 65) if self._splits(size)]
            raise ConfigError(
                f"tensor_parallel_size={self.mesh.size} cannot work, because {error}; these can: {sizes}"
            ) from None

    def _splits(self, size: int) -> bool:
        try:
            self.model(NoTensors(), jax.sharding.AbstractMesh((size,), (TENSOR,)))  # type: ignore[arg-type]
        except UnevenSplit:
            return False
        return True


def compute_dtype(wanted: str, model_config: ModelConfig) -> np.dtype:
    if wanted == "auto":
        stored = model_config.values.get("dtype", model_config.values.get("torch_dtype"))
        narrow = stored in ("bfloat16", "float16") or (not stored and "quantization_config" in model_config)
        wanted = "bfloat16" if narrow else "float32"
    return jnp.dtype(wanted)
