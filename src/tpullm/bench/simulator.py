"""The real engine on an executor that computes nothing, with a clock that a step-time model drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.batch.compression import NoEntries
from tpullm.batch.executor import Executor
from tpullm.batch.inputs import Batch
from tpullm.batch.media import Features, Pixels
from tpullm.batch.plan import StepPlan, Transfer
from tpullm.batch.results import origins
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata
from tpullm.config import LIMIT_OPTIONS, EngineConfig, Limits, ModelVocabulary
from tpullm.engine.changes import Observer
from tpullm.engine.engine import Engine
from tpullm.engine.model import LoadedModel
from tpullm.errors import ConfigError
from tpullm.testing.toy import VirtualClock
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate
from tpullm.weights.layout import TOKENIZER_FILES

_SCHEDULING_OPTIONS = (
    "num_scheduler_steps",
    "enable_prefix_caching",
    "scheduling_policy",
    "prefix_eviction",
    "kv_offload_bytes",
    "data_parallel_size",
    "routing_policy",
)
_OPTIONS = (*LIMIT_OPTIONS, *_SCHEDULING_OPTIONS, "tokenizer", "check_invariants", "record")
_ADVICE = {"speculative_config": "it has no model, so it cannot tell which drafts would be accepted"}
_ROOMY = Limits(
    max_model_len=131_072, max_num_seqs=256, max_num_batched_tokens=2048, block_size=16, num_blocks=65_536
)
_VOCAB_SIZE = 2**18


@dataclass(frozen=True, repr=False)
class StepTime(ABC):
    """A step-time model that also knows the engine that it stands for."""

    limits: Limits
    basis: str
    """This line heads its reports."""

    @abstractmethod
    def __call__(self, plan: StepPlan) -> float:
        """Return the seconds that a step of this plan takes."""


class Simulator(Engine):
    """An engine whose steps take `step_time(plan)` seconds on its clock, and whose every token is 0.

    It takes `Engine`'s scheduling options. A fitted or roofline model brings the limits of the engine that
    it stands for. `tokenizer`, a hub id or a folder, lets it count the tokens of text prompts.

    With `data_parallel_size`, each replica has those limits, and `step_time` is given each one's plan. The
    engine waits for all its replicas in every step, so a step takes as long as the slowest.

    `kv_offload_bytes` needs `kv_bytes_per_token`, and `transfer_time`, which gives the seconds that each of
    a plan's transfers adds to its step. A model with recurrent layers needs `state_bytes` too.
    """

    def __init__(
        self,
        step_time: Callable[[StepPlan], float],
        *,
        kv_bytes_per_token: int = 0,
        state_bytes: int = 0,
        transfer_time: Callable[[Transfer], float] | None = None,
        **engine_options: Any,
    ) -> None:
        if not callable(step_time):
            raise check.refuse("step_time", step_time, "a function from a plan to seconds")
        check.names("the simulator", engine_options, _OPTIONS, _ADVICE)
        limits, self.basis = _ROOMY, "Simulated with a given step time; nothing was measured"
        if isinstance(step_time, StepTime):
            limits, self.basis = step_time.limits, step_time.basis
        if engine_options.get("kv_offload_bytes"):
            check.integer("with kv_offload_bytes, kv_bytes_per_token", kv_bytes_per_token, 1)
            check.integer("with kv_offload_bytes, state_bytes", state_bytes, int(limits.num_states > 0))
            if not callable(transfer_time):
                raise check.refuse("transfer_time", transfer_time, "a function from a transfer to seconds")
        elif kv_bytes_per_token or state_bytes or transfer_time:
            raise ConfigError("kv_bytes_per_token, state_bytes and transfer_time need kv_offload_bytes")
        clock = VirtualClock(
            partial(_with_transfers, step_time, transfer_time) if transfer_time else step_time
        )
        model = _NoModel(limits, clock, kv_bytes_per_token, state_bytes)
        super().__init__(model, clock=clock, max_logprobs=0, **engine_options)
        if isinstance(step_time, StepTime) and (count := len(self.core.replicas)) > 1:
            self.basis += f"; {count} such replicas"


def _with_transfers(
    step_time: Callable[[StepPlan], float], transfer_time: Callable[[Transfer], float], plan: StepPlan
) -> float:
    """The engine makes a plan's transfers before it computes, so they overlap nothing."""
    seconds = [check.number("what transfer_time returns", transfer_time(one), 0) for one in plan.transfers]
    return check.number("what step_time returns", step_time(plan), 0) + sum(seconds)


@dataclass(frozen=True)
class _NoModel(NoEntries, Executor[Batch]):
    """A model source that is its own executor."""

    limits: Limits
    clock: Observer
    kv_bytes_per_token: int
    state_bytes: int

    def load(self, config: EngineConfig) -> LoadedModel:
        chosen = {name: value for name in LIMIT_OPTIONS if (value := getattr(config, name))}
        limits = replace(self.limits, **chosen)
        if not config.num_blocks:  # other blocks would be cut from the same memory
            slots = self.limits.num_blocks * self.limits.block_size
            limits = replace(limits, num_blocks=max(1, slots // limits.block_size))
        if limits.num_states:
            limits = replace(limits, num_states=max(limits.num_states, 2 * limits.max_num_seqs + 2))
        tokenizer = None
        if config.tokenizer is not None:
            tokenizer = load_tokenizer(locate(config.tokenizer, weights=False, files=TOKENIZER_FILES))
        size = tokenizer.vocab_size if tokenizer else _VOCAB_SIZE
        executor = replace(self, limits=limits)
        model = LoadedModel(
            executor, limits, ModelVocabulary(size, size, ()), tokenizer, observers=(self.clock,)
        )
        return replace(model, others=(model,) * (config.data_parallel_size - 1))

    def page_bytes(self, pool: int | None) -> int:
        """The cache groups are taken to have equal shares of a token's KV."""
        if pool is None:
            return self.state_bytes
        return -(-self.kv_bytes_per_token * self.limits.block_size // len(self.limits.groups))

    def encode(self, pixels: Pixels) -> Features:
        raise AssertionError("the simulator reads no images, so its validator refuses them")

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> Batch:
        if sampling.num_logprobs is not None:
            raise check.refuse("logprobs on the simulator", sampling.num_logprobs, "None")
        return batch

    def collect(self, batch: Batch) -> SamplerOutput:
        count = len(origins(batch))
        return SamplerOutput(batch.logits_indices, np.zeros(count, np.int32), np.ones(count, bool))
