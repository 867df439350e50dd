"""Puts a model, its KV pool and its programs on a set of devices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, Mesh

from tpullm.config import GIB, EngineConfig, Limits
from tpullm.errors import ConfigError
from tpullm.executor.deterministic import require_batch_invariance
from tpullm.executor.devices import device_of
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.paged import CacheLayout, Pools, paging_for
from tpullm.executor.sizes import bytes_in, modules_in
from tpullm.executor.trial import trusted_backend
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionSpec, block_axis
from tpullm.kernels.cpu.backend import NativeAttention, NativeBackend
from tpullm.kernels.cuda.cards import Card
from tpullm.kernels.indexing import IndexedSpec
from tpullm.kernels.selector import backends_to_try
from tpullm.kernels.xla.indexed import IndexedAttention
from tpullm.layers.decoder import Decoder
from tpullm.layers.linear import Linear
from tpullm.layers.norms import WeightlessRMSNorm
from tpullm.layers.rope import REQUESTED_LENGTH
from tpullm.layers.sharding import TENSOR, UnevenSplit
from tpullm.models.registry import Family, build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors, Tensors

_STATE_ROOMS = 4
"""On a CPU, recurrent states may take this many times the KV pool's memory."""
_USEFUL_TOKENS = 4096
"""A pool must hold a sequence this long, unless `max_model_len` is less or `num_blocks` is given."""
_STREAMS_IN_A_PASS, _LOGITS_IN_SAMPLING = 12, 4
"""A step's scratch, in float32 arrays of each kind. docs/accelerators.md has the compiler's figures."""


@dataclass(frozen=True)
class _Budget:
    """The bytes of one device."""

    free: int
    total: int
    reserved: int
    """These are kept for the arrays of a step."""
    share: float | None

    @property
    def usable(self) -> int:
        """The most that the weights, the pools and the states may take."""
        return min(self.free - self.reserved, int((self.share or 1) * self.total))

    @property
    def is_limited_by_share(self) -> bool:
        return self.share is not None and self.usable < self.free - self.reserved

    def __str__(self) -> str:
        if self.is_limited_by_share:
            return f"gpu_memory_utilization={self.share} allows only {self.usable / GIB:.1f} GiB"
        step = f", of which a step needs {self.reserved / GIB:.1f} GiB" if self.reserved else ""
        return f"only {self.free / GIB:.1f} GiB are free{step}"


class ModelSetup:
    """All that config.json and the engine's options decide, checked before any weight is read."""

    def __init__(
        self,
        model_config: ModelConfig,
        config: EngineConfig,
        mesh: Mesh,
        family: Family | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        """An abstract mesh will do for a model that is only lowered. `family` overrides the `model_type`."""
        self._model_config = model_config.with_defaults({REQUESTED_LENGTH: config.max_model_len})
        self._config, self.mesh, self._family = config, mesh, family
        self._is_draft = is_draft
        device = device_of(mesh)
        self.dtype = compute_dtype(config.dtype, model_config, device)
        self.kv_dtype = jnp.dtype("float8_e4m3fn") if config.kv_cache_dtype == "fp8" else self.dtype
        backends = backends_to_try(config.kernels, config.attention_backend, device)
        self.backend = backends[0]
        _require_dtype(self.dtype, self.backend, device)
        self.is_quantized = bool(config.quantization) or "quantization_config" in model_config
        self.shapes = self._abstract_model()
        first_choice = self.backend
        if any(isinstance(layer.cache_spec, IndexedSpec) for layer in self.shapes.layers):
            backends = _with_indexed_attention(backends, config, device)
        self.backend = trusted_backend(backends, self.shapes, (self.dtype, self.kv_dtype), config, mesh)
        if self.backend is not first_choice:  # the layers hold their backend
            self.shapes = self._abstract_model()
        self.weight_bytes = bytes_in(self.shapes)
        """The bytes that the weights take on each device."""
        if config.deterministic:
            self.backend = self.backend.deterministic
            require_batch_invariance(self.shapes, self.backend, config)
        self.backend = replace(self.backend, tuning=self.backend.tuning.for_depth(len(self.shapes.layers)))
        specs = self._cache_specs = [layer.cache_spec for layer in self.shapes.layers]
        drafted = config.speculation is not None and config.speculation.has_pool
        max_model_len = config.max_model_len or self.shapes.max_length
        self.layout = CacheLayout.of(specs, max_model_len, free_windows=not is_draft, drafted=drafted)
        self.limits = self._within_attention(self._limits())
        config.refuse_steps_with("deterministic=True on these kernels", self.backend.tuning.fixed_shapes)

    def on(self, mesh: Mesh) -> "ModelSetup":
        return ModelSetup(self._model_config, self._config, mesh, self._family, is_draft=self._is_draft)

    @property
    def page_bytes(self) -> list[int]:
        """The bytes that one block of each pool takes on each device."""

        def of_cache(spec: AttentionSpec) -> int:
            cache = self.backend.attention.cache_type(spec, paging_for(self.limits, self.kv_dtype, 1))
            return cache.size * cache.dtype.itemsize

        return self.layout.page_bytes(of_cache)

    def model(self, tensors: Tensors, mesh: Mesh | None = None, *, packed: bool = False) -> Decoder:
        """Build the model, `packed` for the engine's backend or else laid out as in `engine.params`."""
        backend = self.backend if packed else self.backend.unpacked
        quantization, fp8_cache = self._config.quantization, self._config.kv_cache_dtype == "fp8"
        mesh, config = mesh or self.mesh, self._model_config
        model = build_model(config, tensors, mesh, self.dtype, quantization, fp8_cache, backend, self._family)
        if self._config.deterministic:
            for norm in modules_in(model, WeightlessRMSNorm):  # it has no loader to bring it the backend
                norm.use(backend)
        return model

    def pools(self, limits: Limits) -> Pools:
        return Pools(self.layout, self.backend, limits, self.kv_dtype, self.mesh)

    def executor(self, model: Decoder, limits: Limits, num_valid_ids: int) -> JaxExecutor:
        return JaxExecutor(model, self.pools(limits), num_valid_ids, self._config)

    @property
    def step_bytes(self) -> int:
        """An estimate of what the largest step needs on each device, besides the weights and the pool."""
        tokens = self.limits.max_num_batched_tokens
        rows = min(tokens, self.backend.tuning.logits_sizes[-1])
        stream, logits = tokens * self.shapes.hidden_size, rows * self.shapes.vocab_size // self.mesh.size
        linears = [linear for layer in self.shapes.layers for linear in modules_in(layer, Linear)]
        product = max((self.backend.matmul_bytes(linear.form, tokens) for linear in linears), default=0)
        selecting = 0
        if isinstance(attention := self.backend.attention, IndexedAttention):
            specs = [spec for spec in self._cache_specs if isinstance(spec, IndexedSpec)]
            selecting = max((attention.scratch_bytes(spec, tokens) for spec in specs), default=0)
        return max(4 * _STREAMS_IN_A_PASS * stream + product + selecting, 4 * _LOGITS_IN_SAMPLING * logits)

    def fit_pool(self, free: int, draft: "ModelSetup | None" = None, total: int | None = None) -> Limits:
        """Return the limits, with pools that fit beside the weights in `free` bytes a device.

        `gpu_memory_utilization` is a share of `total`, which by default is all free.
        """
        config, is_cpu = self._config, device_of(self.mesh).platform == "cpu"
        weights, pages = self.weight_bytes + (draft.weight_bytes if draft else 0), self.page_bytes
        pages[0] += draft.page_bytes[0] if draft else 0
        slot_bytes = self.layout.slot_bytes + (draft.layout.slot_bytes if draft else 0)
        reserved = 0 if is_cpu or config.num_blocks else self.step_bytes
        budget = _Budget(free, total or free, reserved, config.gpu_memory_utilization)
        least_seqs = config.max_num_seqs or 1
        room, extra_room = self._room(budget, weights, 2 * least_seqs * slot_bytes)

        shortest = 1 if is_cpu and budget.share is None else min(self.limits.max_model_len, _USEFUL_TOKENS)
        most = [len(blocks) for blocks in self.limits.pools]
        least = most if config.num_blocks else self.limits.peak_blocks_by_pool(shortest)
        needed = int(np.dot(pages, least))
        limits = _with_states_in(room, slot_bytes, self.limits, least_seqs, extra_room)
        if slot_bytes:  # snapshots give way to the blocks that are needed
            spare = min(int(0.9 * free), budget.usable) - weights - needed
            limits = replace(
                limits, num_states=min(limits.num_states, max(2 * limits.max_num_seqs, spare // slot_bytes))
            )
        states = limits.num_states * slot_bytes
        if weights + states + needed > budget.usable:
            recurrent = (
                f", {limits.num_states} recurrent states take {states / GIB:.1f} GiB" if states else ""
            )
            pool = f"{sum(least)} KV blocks" if config.num_blocks else f"the KV blocks of {shortest:,} tokens"
            remedies = self._remedies(budget, weights + states, pages)
            raise ConfigError(
                f"the weights take {weights / GIB:.1f} GiB a device{recurrent} and {pool} take "
                f"{needed / GIB:.1f} GiB, but {budget}; use {', '.join(remedies[:-1])} or {remedies[-1]}"
            )
        sizes = pool_sizes_in(room - max(0, states - extra_room), pages, limits)
        return limits.with_pools(np.clip(sizes, least, most).tolist())

    def _room(self, budget: "_Budget", weights: int, least_states: int) -> tuple[int, int]:
        """Return the bytes for the pools and states together, and those besides for states alone."""
        if budget.share is not None:
            return budget.usable - weights, 0
        spare = (budget.free - weights) // 2  # the other half is for gradients, new weights and other engines
        if device_of(self.mesh).platform != "cpu":
            return min(spare + least_states // 2, budget.usable - weights), 0
        room = min(max(GIB // 2 // self.mesh.size, weights), spare)  # a CPU's memory is everyone's
        # A state is as large as the KV of a thousand tokens or more, so a conversation needs more for its
        # snapshots than for its blocks. It gets that where unused slots cost nothing.
        return room, min(_STATE_ROOMS * room, spare - room) if self.backend.lazy_states else 0

    def _remedies(self, budget: "_Budget", taken: int, pages: Sequence[int]) -> list[str]:
        """List what could make the model fit, when `taken` bytes leave too few for its pools."""
        config, limits = self._config, self.limits
        fitting = [
            length
            for length in (_USEFUL_TOKENS >> halvings for halvings in range(1, 5))
            if taken + np.dot(pages, limits.peak_blocks_by_pool(length)) <= budget.usable
        ]
        has_room = taken < budget.usable
        offers = {
            "a higher gpu_memory_utilization": budget.is_limited_by_share,
            "quantization": not self.is_quantized,
            "a larger tensor_parallel_size": True,
            "fewer max_num_seqs": self.layout.states,
            "fewer num_blocks": config.num_blocks and has_room,
            "kv_cache_dtype='fp8'": config.kv_cache_dtype != "fp8" and has_room,
            f"max_model_len={max(fitting, default=0)}": fitting and not config.num_blocks,
            "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 in the environment (by default JAX takes 75% of a card)": (
                device_of(self.mesh).platform == "gpu"
            ),
        }
        return [*(offer for offer, applies in offers.items() if applies), "a device with more free memory"]

    def _limits(self) -> Limits:
        """Resolve the options. A pool of no given size is as large as could ever be used."""
        config, tuning, longest = self._config, self.backend.tuning, self.shapes.max_length
        if config.max_model_len and config.max_model_len > longest:
            excess = f"max_model_len={config.max_model_len} is more than the {longest} positions"
            if self._family:
                raise ConfigError(f"{excess} of the Decoder's max_length")
            advice = "lower it, or change that with hf_overrides"
            raise ConfigError(f"{excess} that config.json gives the model; {advice}")
        length, block_size = config.max_model_len or longest, config.block_size or tuning.block_size
        seqs = config.max_num_seqs or tuning.max_num_seqs
        budget = min(config.max_num_batched_tokens or max(tuning.max_num_batched_tokens, seqs), seqs * length)
        groups, encoder_budget = self.layout.groups, max(budget, block_size)
        limits = Limits(length, seqs, budget, block_size, 1, groups, config.max_loras, encoder_budget)
        # A sample could use two slots of recurrent state, and a snapshot for each of its blocks.
        num_states = seqs * (2 + limits.blocks_for(length)) if self.layout.states else 0
        if not config.enable_prefix_caching:
            num_states = min(num_states, 2 * seqs)
        elif config.num_blocks:  # a snapshot is of no use without its block
            num_states = min(num_states, 2 * seqs + config.num_blocks)
        limits = replace(limits, num_states=num_states)
        return limits.with_pools([config.num_blocks or seqs * n for n in limits.peak_blocks_by_pool(length)])

    def _within_attention(self, limits: Limits) -> Limits:
        """Tell the planner what the attention back end cannot do, and refuse a model that it cannot run."""
        attention, paging = self.backend.attention, paging_for(limits, self.kv_dtype, len(limits.pools[0]))
        specs = {spec for spec in self._cache_specs if isinstance(spec, AttentionSpec)}
        if any(spec.latent for spec in specs) and not self.backend.serves("latent"):
            raise ConfigError(
                f"this model has latent attention, and the attention_backend {type(attention).__name__} does "
                "not list 'latent' among its extensions; use one of the built-in back ends"
            )
        has_windows = any(spec.window or spec.chunk for spec in specs)
        spans_gaps = self.backend.serves("gaps") or not has_windows
        copies_blocks = all(block_axis(attention, spec, paging) is not None for spec in specs)
        return replace(limits, windows_span_gaps=spans_gaps, copies_blocks=copies_blocks)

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


def compute_dtype(wanted: str, model_config: ModelConfig, device: jax.Device | AbstractDevice) -> np.dtype:
    if wanted == "auto":
        stored = model_config.values.get("dtype", model_config.values.get("torch_dtype"))
        narrow = stored in ("bfloat16", "float16") or (not stored and "quantization_config" in model_config)
        card = None if isinstance(device, AbstractDevice) else Card.of(device)
        half = "float16" if card and not card.has_bfloat16 else "bfloat16"
        wanted = half if narrow else "float32"
    return jnp.dtype(wanted)


def _require_dtype(dtype: np.dtype, backend: Backend, device: jax.Device | AbstractDevice) -> None:
    if dtype != jnp.float16:
        return
    if device.platform == "tpu":
        raise ConfigError("a TPU has no arithmetic for dtype='float16'; use dtype='bfloat16'")
    if isinstance(backend, NativeBackend) or isinstance(backend.attention, NativeAttention):
        raise ConfigError(
            "the native CPU kernels have no dtype='float16'; use dtype='bfloat16', or run it with "
            "kernels='xla' and that backend's attention"
        )


def _with_indexed_attention(
    backends: Sequence[Backend], config: EngineConfig, device: jax.Device | AbstractDevice
) -> list[Backend]:
    """No kernel attends to selected entries, so each backend keeps all but its attention."""
    if (wanted := config.attention_backend) not in ("auto", "xla"):
        name = repr(wanted) if isinstance(wanted, str) else type(wanted).__name__
        raise ConfigError(
            f"this model has indexed attention, which attention_backend={name} cannot run; leave that out"
        )
    if config.deterministic:
        raise ConfigError(
            "deterministic=True cannot be used with indexed attention, whose rounding may depend on the batch"
        )
    return [backend.with_attention(IndexedAttention.on(device.platform)) for backend in backends]


def pool_sizes_in(room: int, page_bytes: Sequence[int], limits: Limits) -> list[int]:
    """Divide `room` bytes into blocks for each pool.

    Short samples need as many blocks in a window's pool as in the first, and long ones far fewer. So a later
    pool gets no more blocks than the first, and no more than an equal part of the bytes.
    """
    even, part = room // sum(page_bytes), room // len(page_bytes)
    for_one = limits.peak_blocks_by_pool(limits.max_model_len)
    later = [
        min(even, max(part // size, one), limits.max_num_seqs * one)
        for size, one in zip(page_bytes[1:], for_one[1:], strict=True)
    ]
    left = room - sum(count * size for count, size in zip(later, page_bytes[1:], strict=True))
    return [left // page_bytes[0], *later]


def _with_states_in(room: int, slot_bytes: int, limits: Limits, least_seqs: int, extra_room: int) -> Limits:
    """Give recurrent states half of `room` and all of `extra_room`. Each running sample needs two slots."""
    if not slot_bytes:
        return limits
    num_slots = (room // 2 + extra_room) // slot_bytes
    seqs = min(max(least_seqs, num_slots // 2 - 1), limits.max_num_seqs)
    num_states = min(max(2 * seqs + 2, num_slots), limits.num_states)
    return replace(limits, max_num_seqs=seqs, num_states=num_states, ranks_snapshots=True)
