"""An engine's options, checked, and the limits that they settle into once a model is known."""

import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from operator import gt
from typing import Any, TypeVar

import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.base.arguments import refuse_misspelt
from tpullm.errors import ConfigError

GIB = 2**30
LIMIT_OPTIONS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks")
DTYPE_OPTIONS = ("dtype", "quantization", "kv_cache_dtype")
FILE_OPTIONS = ("revision", "hf_overrides", "load_format", "mm_processor_kwargs")
Position = TypeVar("Position", int, np.ndarray)
_METHODS = {
    "ngram": ["prompt_lookup_min", "prompt_lookup_max"],
    **dict.fromkeys(["draft_model", "eagle3", "dflash"], ("model", "quantization")),
    "mtp": ["quantization"],
}
"""The ways to draft, with the keys that each takes."""
_QUANTIZATIONS = (None, "int8", "int4", "fp8")


@dataclass(frozen=True)
class ModelVocabulary:
    size: int
    """The width of the logits."""
    num_tokens: int
    """Ids from here up are padding, and are never sampled."""
    eos_token_ids: tuple[int, ...]
    """The main one comes first."""


@dataclass(frozen=True)
class ModelShape:
    num_layers: int
    hidden_size: int
    needs_token_ids: bool = False
    """Its layers have embeddings of their own, so a prompt's embeddings cannot stand in for its ids."""


@dataclass(frozen=True)
class Resume:
    """What a checkpoint keeps of its engine, so that unseeded requests go on as they would have."""

    seed: int = 0
    num_arrivals: int = 0
    weight_version: int = 0


@dataclass(frozen=True)
class CacheGroup:
    """Layers that see equally far back. A sample has a block table for each group."""

    window: int | None = None
    chunk: int | None = None
    pool: int = 0
    """Where its blocks come from. Groups share a pool if their pages have one shape."""

    @property
    def lookback(self) -> int | None:
        return self.window or self.chunk

    def first_visible(self, position: Position) -> Position:
        if self.window:
            return (position - self.window + 1) * (position >= self.window)
        return position - position % self.chunk if self.chunk else position * 0

    def first_block(self, position: int, block_size: int) -> int:
        """Return the first block that `position` sees. Earlier ones are freed, and a hit needs none."""
        return self.first_visible(position) // block_size


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    max_loras: int = 0
    """How many distinct adapters may run at once."""
    encoder_budget: int = 2048
    """The most tokens whose features a step may have the encoder make."""
    encoder_cache: int = 8192
    """The most tokens whose features are kept when no running sample needs them."""
    token_sizes: tuple[int, ...] = ()
    """The sizes that the executor pads a step's tokens to, if it does."""
    pool_shares: tuple[int, ...] = (1,)
    """The pools divide `num_blocks` in these proportions."""
    num_states: int = 0
    """The slots for recurrent states: two for each sample that may run, and some for snapshots."""
    drops_blocks: bool = False
    """The policy may drop a sample's blocks, so a text may be longer than the pool."""
    ranks_snapshots: bool = False
    """Snapshots are evicted as `sched/recurrent.py` ranks them. A trace without it used plain LRU."""
    windows_span_gaps: bool = True
    """Attention can measure the model's windows and chunks across blocks that were dropped."""
    copies_blocks: bool = True
    """The executor can copy a block."""
    offload_bytes: int = 0
    """The size of the tier in the host's memory."""
    page_bytes: tuple[int, ...] = ()
    """If there is a tier, what a block of each pool takes there."""
    state_bytes: int = 0

    @cached_property
    def pools(self) -> list[range]:
        """The ids of each pool's blocks."""
        shares = accumulate(self.pool_shares, initial=0)
        return list(starmap(range, pairwise(self.num_blocks * n // sum(self.pool_shares) for n in shares)))

    @property
    def max_rows(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @cached_property
    def pool_capacity(self) -> int:
        """The most tokens that a sample can compute with the pools to itself, if it drops no block."""

        def overflows(num_tokens: int) -> bool:
            return any(map(gt, self.peak_blocks_by_pool(num_tokens), map(len, self.pools)))

        return bisect_left(range(1, self.max_model_len + 1), True, key=overflows)

    @property
    def capacity(self) -> int:
        """The most tokens that a request may ask to have computed."""
        return self.max_model_len if self.drops_blocks else self.pool_capacity

    @property
    def max_blocks_per_row(self) -> int:
        return max(1, self.blocks_for(self.pool_capacity))

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def with_room_to_encode(self, num_tokens: int) -> "Limits":
        budget = max(self.encoder_budget, min(num_tokens, self.max_model_len))
        return replace(self, encoder_budget=budget, encoder_cache=max(self.encoder_cache, budget))

    def padded(self, num_tokens: int) -> int:
        """Count the tokens that the executor computes for a step. A long step takes several passes."""
        if not self.token_sizes:
            return num_tokens
        rest = num_tokens % self.token_sizes[-1]
        return num_tokens - rest + (rest and self.token_sizes[bisect_left(self.token_sizes, rest)])

    def peak_blocks_by_pool(self, num_tokens: int) -> list[int]:
        """Count the most blocks of each pool that a sample holds at once on its way to this length."""
        counts = [0] * (1 + max(group.pool for group in self.groups))
        for group in self.groups:
            peak = self.blocks_for(num_tokens)
            if group.lookback:
                peak = min(peak, self.blocks_for(group.lookback - 1 + self.max_num_batched_tokens) + 1)
            counts[group.pool] += peak
        return counts

    def with_pools(self, sizes: Sequence[int]) -> "Limits":
        return replace(self, num_blocks=sum(sizes), pool_shares=tuple(sizes) if sizes[1:] else (1,))


@dataclass(frozen=True)
class Speculation:
    method: object
    """A key of `_METHODS`, or a user's drafter."""
    num_speculative_tokens: int = 4
    model: str | os.PathLike[str] | None = None
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 6
    adaptive: bool = True
    quantization: str | None = "auto"
    """That of the draft model or head. "auto" is the engine's."""

    @property
    def has_head(self) -> bool:
        return self.method in ("mtp", "eagle3", "dflash")

    @property
    def has_pool(self) -> bool:
        return self.has_head or self.model is not None

    @classmethod
    def parse(cls, options: object) -> "Speculation":
        if not isinstance(options, Mapping):
            raise check.refuse("speculative_config", options, 'a dict such as {"method": "ngram"}')
        method = options.get("method", "draft_model" if "model" in options else None)
        if method is None or isinstance(method, str):
            check.choice("speculative_config's method, unless it is a drafter,", method, list(_METHODS))
        elif not callable(getattr(method, "propose", None)) or isinstance(method, type):
            raise check.refuse("speculative_config's method", method, "a name, or an object with propose()")
        else:
            refuse_misspelt(method, attributes=["hidden_layers"])
        method_keys = _METHODS[method] if isinstance(method, str) else []
        known = ["method", "num_speculative_tokens", "adaptive", *method_keys]
        check.names("this speculative_config", options, known, {})
        if "model" in known and not isinstance(options.get("model"), (str, os.PathLike)):
            raise check.refuse("speculative_config's model", options.get("model"), "a hub id or a folder")
        count_names = [
            name for name in options if name not in ("method", "model", "adaptive", "quantization")
        ]
        counts = {name: check.integer(name, options[name], 1, 64) for name in count_names}
        default_high = max(cls.prompt_lookup_max, counts.get("prompt_lookup_min", 0))
        high = counts.setdefault("prompt_lookup_max", default_high)
        low = counts.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, high))
        check.integer("prompt_lookup_min", low, 1, high)
        adaptive = check.flag("adaptive", options.get("adaptive", True))
        quantization = options.get("quantization", cls.quantization)
        check.choice("speculative_config's quantization", quantization, [cls.quantization, *_QUANTIZATIONS])
        return cls(method, model=options.get("model"), adaptive=adaptive, quantization=quantization, **counts)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `Engine`. A limit that is None is left to the model and the device."""

    tokenizer: str | os.PathLike[str] | None = None
    revision: str | None = None
    hf_overrides: Mapping[str, object] | None = field(default=None, hash=False)
    skip_tokenizer_init: bool = False
    language_model_only: bool = False
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    gpu_memory_utilization: float | None = None
    enable_prefix_caching: bool = True
    attention_backend: object = field(default="auto", hash=False)
    kernels: str = "auto"
    devices: Sequence[Any] | None = None
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    speculation: Speculation | None = None
    num_scheduler_steps: int = 1
    max_loras: int = 0
    max_lora_rank: int = 16
    max_logprobs: int = 20
    mm_processor_kwargs: Mapping[str, object] | None = field(default=None, hash=False)
    logprobs_mode: str = "raw_logprobs"
    seed: int | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        for name in LIMIT_OPTIONS:
            if getattr(self, name) is not None:
                self._keep_integer(name, 2 if name == "max_model_len" else 1)
        if self.gpu_memory_utilization is not None:
            share = check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
            object.__setattr__(self, "gpu_memory_utilization", share)
        self._keep_integer("tensor_parallel_size", 1)
        self._keep_integer("data_parallel_size", 1, 1024)
        self._keep_integer("max_logprobs", 0)
        self._keep_integer("max_loras", 0)
        self._keep_integer("max_lora_rank", 1)
        self._keep_integer("num_scheduler_steps", 1, 64)
        self.refuse_steps_with("speculative_config", self.speculation)
        if self.seed is not None:
            object.__setattr__(self, "seed", check.integer("seed", self.seed))
        for name in ("deterministic", "skip_tokenizer_init", "language_model_only", "enable_prefix_caching"):
            check.flag(name, getattr(self, name))
        check.choice("logprobs_mode", self.logprobs_mode, ["raw_logprobs", "processed_logprobs"])
        check.choice("load_format", self.load_format, ["auto", "dummy"])
        check.choice("dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
        check.choice("quantization", self.quantization, _QUANTIZATIONS)
        check.choice("kernels", self.kernels, ["auto", "native", "cuda", "pallas", "xla"])
        check.choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "fp8"])
        for name, kind, wanted in (
            ("tokenizer", (str, os.PathLike), "a hub id or a folder"),
            ("revision", str, "a branch, a tag or a commit, as a string"),
            ("hf_overrides", Mapping, "a dict of config.json's keys"),
            ("mm_processor_kwargs", Mapping, "a dict of the image processor's settings"),
        ):
            if not isinstance(getattr(self, name), (kind, type(None))):
                raise check.refuse(name, getattr(self, name), wanted)
        if self.devices is not None:
            devices = check.items("devices", self.devices, "a list of jax.Device")
            object.__setattr__(self, "devices", devices)
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise ConfigError("tokenizer was given, but skip_tokenizer_init=True would never load it")

    def refuse_steps_with(self, obstacle: str, applies: object) -> None:
        if applies and self.num_scheduler_steps > 1:
            raise ConfigError(
                f"num_scheduler_steps={self.num_scheduler_steps} cannot be used with {obstacle}; leave it out"
            )

    def _keep_integer(self, name: str, low: int, high: int = 2**31 - 1) -> None:
        object.__setattr__(self, name, check.integer(name, getattr(self, name), low, high))
