"""Puts a model, its KV pool and its programs on a set of devices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpullm.arguments import config_check
from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.tensors import NoTensors, Tensors
from tpullm.config import EngineConfig, Limits
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionBackend
from tpullm.kernels.reference import ReferenceAttention
from tpullm.kernels.xla import XlaAttention
from tpullm.layers.decoder import Decoder
from tpullm.layers.sharding import TENSOR, UnevenSplit
from tpullm.models.registry import build_model
from tpullm.runtime.executor import JaxExecutor, paging_for
from tpullm.runtime.platform import free_bytes, platform_of
from tpullm.runtime.programs import Compiler

GIB = 2**30


class Blueprint:
    """All that config.json and the engine's options decide, checked before any weight is read."""

    def __init__(
        self, model_config: ModelConfig, config: EngineConfig, devices: Sequence[jax.Device]
    ) -> None:
        if config.tensor_parallel_size > len(devices):
            raise ConfigError(
                f"tensor_parallel_size={config.tensor_parallel_size} needs as many devices, and JAX has "
                f"{len(devices)}. On a CPU, JAX_NUM_CPU_DEVICES gives virtual ones."
            )
        self._model_config, self._config = model_config, config
        self.mesh = _mesh(devices[: config.tensor_parallel_size])
        self.platform = platform_of(devices[0])
        self.dtype = _dtype(config.dtype, model_config)
        self.kv_dtype = jnp.dtype("float8_e4m3fn") if config.kv_cache_dtype == "fp8" else self.dtype
        self.backend = _backend(config.attention_backend, self.platform.attention_backend, devices[0])
        self.shapes = self._abstract_model()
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
        """What one block of every layer takes on each device."""
        paging = replace(paging_for(self.limits, self.kv_dtype), num_blocks=1)
        caches = [self.backend.cache_type(layer.mixer.attention.spec, paging) for layer in self.shapes.layers]
        return sum(cache.size * cache.dtype.itemsize for cache in caches)

    def model(self, tensors: Tensors, mesh: Mesh | None = None) -> Decoder:
        quantization, fp8_cache = self._config.quantization, self._config.kv_cache_dtype == "fp8"
        return build_model(self._model_config, tensors, mesh or self.mesh, self.dtype, quantization, fp8_cache)

    def executor(self, model: Decoder, limits: Limits, num_tokens: int) -> JaxExecutor:
        compiler = Compiler(self.mesh, self.platform)
        return JaxExecutor(
            model, self.backend, compiler, limits, self.kv_dtype, num_tokens, self._config.max_logprobs
        )

    def fit_pool(self, draft: "Blueprint | None") -> Limits:
        """The limits, with a pool that fits beside the weights, which must not be loaded yet."""
        devices = self.mesh.local_devices
        on_cpu = devices[0].platform == "cpu"
        free = min(map(free_bytes, devices)) // (len(devices) if on_cpu else 1)
        weights = self.weight_bytes + (draft.weight_bytes if draft else 0)
        block = self.block_bytes + (draft.block_bytes if draft else 0)
        if weights + block * (self._config.num_blocks or 1) > free:
            raise ConfigError(
                f"the weights take {weights / GIB:.1f} GiB a device and a KV pool of {self._config.num_blocks or 1} "
                f"blocks {block * (self._config.num_blocks or 1) / GIB:.1f} GiB, but only {free / GIB:.1f} GiB are free; "
                "lower num_blocks, or use quantization or a larger tensor_parallel_size"
            )
        if self._config.num_blocks:
            return self.limits
        # A CPU shares its memory with everything else. An accelerator keeps some back for activations.
        room = (
            min(max(GIB // len(devices), weights), (free - weights) // 2)
            if on_cpu
            else pool_room(free, weights)
        )
        return replace(self.limits, num_blocks=max(1, min(self.limits.num_blocks, room // block)))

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
        return Limits(length, seqs, budget, block_size, config.num_blocks or seqs * -(-length // block_size))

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


def pool_room(free: int, weights: int) -> int:
    return int(0.9 * free) - weights


def _mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def _dtype(wanted: str, model_config: ModelConfig) -> np.dtype:
    if wanted == "auto":
        stored = model_config.values.get("dtype", model_config.values.get("torch_dtype"))
        wanted = "bfloat16" if stored in ("bfloat16", "float16") else "float32"
    return jnp.dtype(wanted)


def _backend(wanted: object, default: str, device: jax.Device) -> AttentionBackend:
    if isinstance(wanted, AttentionBackend) and not isinstance(wanted, type):
        return wanted
    config_check.choice(
        "attention_backend, unless it is a back-end object,", wanted, ["auto", "pallas", "xla", "reference"]
    )
    match default if wanted == "auto" else wanted:
        case "pallas":  # importing Pallas takes time, so only its users wait for it
            from tpullm.kernels.pallas import PallasAttention

            if device.platform == "tpu":
                return PallasAttention(interpret=False, device_kind=device.device_kind)
            return PallasAttention(interpret=True)
        case "xla":
            return XlaAttention()
    return ReferenceAttention()
