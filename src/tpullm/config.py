"""An engine's options, checked, and the limits that they settle into once a model is known."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from tpullm.arguments import config_check as check
from tpullm.errors import ConfigError


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int

    @property
    def max_rows(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def max_blocks_per_row(self) -> int:
        return min(self.blocks_for(self.max_model_len), self.num_blocks)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


@dataclass(frozen=True)
class Speculation:
    method: object
    """"ngram", "draft_model", or a user's drafter."""
    num_speculative_tokens: int = 4
    model: str | os.PathLike[str] | None = None
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 6

    @classmethod
    def parse(cls, given: object) -> "Speculation":
        if not isinstance(given, Mapping):
            raise check.refuse("speculative_config", given, 'a dict such as {"method": "ngram"}')
        method = given.get("method", "draft_model" if "model" in given else None)
        own = {"ngram": ["prompt_lookup_min", "prompt_lookup_max"], "draft_model": ["model"]}
        if method is None or isinstance(method, str):
            check.choice("speculative_config's method, unless it is a drafter,", method, list(own))
        known = ["method", "num_speculative_tokens", *(own[method] if isinstance(method, str) else [])]
        check.names("this speculative_config", given, known, {})
        if method == "draft_model" and not isinstance(given.get("model"), (str, os.PathLike)):
            raise check.refuse("speculative_config's model", given.get("model"), "a hub id or a folder")
        counts = {
            name: check.integer(name, value, 1, 64)
            for name, value in given.items()
            if name not in ("method", "model")
        }
        high = counts.setdefault(
            "prompt_lookup_max", max(cls.prompt_lookup_max, counts.get("prompt_lookup_min", 0))
        )
        low = counts.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, high))
        check.integer("prompt_lookup_min", low, 1, high)
        return cls(method, model=given.get("model"), **counts)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `Engine`. A limit that is None is left to the model and the device."""

    tokenizer: str | os.PathLike[str] | None
    revision: str | None
    hf_overrides: Mapping[str, object] | None
    skip_tokenizer_init: bool
    load_format: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    block_size: int | None
    num_blocks: int | None
    enable_prefix_caching: bool
    attention_backend: object
    tensor_parallel_size: int
    speculation: Speculation | None
    max_logprobs: int
    seed: int

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks"):
            if getattr(self, name) is not None:
                self._keep_integer(name, 2 if name == "max_model_len" else 1)
        self._keep_integer("tensor_parallel_size", 1)
        self._keep_integer("max_logprobs", 0)
        object.__setattr__(self, "seed", check.integer("seed", self.seed))
        check.flag("skip_tokenizer_init", self.skip_tokenizer_init)
        check.flag("enable_prefix_caching", self.enable_prefix_caching)
        check.choice("load_format", self.load_format, ["auto", "dummy"])
        check.choice("dtype", self.dtype, ["auto", "float32", "bfloat16"])
        check.choice("quantization", self.quantization, [None, "int8", "fp8"])
        check.choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "fp8"])
        for name, kind, wanted in (
            ("tokenizer", (str, os.PathLike), "a hub id or a folder"),
            ("revision", str, "a branch, a tag or a commit, as a string"),
            ("hf_overrides", Mapping, "a dict of config.json's keys"),
        ):
            if not isinstance(getattr(self, name), (kind, type(None))):
                raise check.refuse(name, getattr(self, name), wanted)
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise ConfigError("tokenizer was given, but skip_tokenizer_init=True would never load it")

    def _keep_integer(self, name: str, low: int) -> None:
        object.__setattr__(self, name, check.integer(name, getattr(self, name), low, 2**31 - 1))
