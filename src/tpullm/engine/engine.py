"""The engine that users hold. Start with `Engine.step`."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self

from tpullm.base import vllm_names
from tpullm.base.arguments import config_check
from tpullm.base.arguments import request_check as check
from tpullm.base.display import Displayed, Panel
from tpullm.base.forking import refuse_inherited_jax
from tpullm.batch.plan import StepPlan
from tpullm.config import EngineConfig, Speculation
from tpullm.engine.assembly import OwnModule, build_core
from tpullm.engine.auditor import audit
from tpullm.engine.forks import fork
from tpullm.engine.model import ModelSource, WeightStore
from tpullm.engine.offline import OfflineInference, Prompt
from tpullm.engine.policies import Policies
from tpullm.engine.recorder import Recorder
from tpullm.engine.resolved_config import ResolvedConfig, plain_copy
from tpullm.engine.routing import RoutingPolicy
from tpullm.engine.stats import EngineStats, engine_panel
from tpullm.engine.step import EngineStep
from tpullm.engine.trace import Trace
from tpullm.engine.validation import RequestValidator
from tpullm.errors import ConfigError, TpullmError
from tpullm.outputs import StepResult
from tpullm.params import SamplingParams
from tpullm.sched.eviction import EvictionPolicy
from tpullm.sched.policies import Policy
from tpullm.sched.state import EngineState
from tpullm.text.chat.call_formats import PARSERS
from tpullm.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:  # for completion in editors and notebooks
    from tpullm.dense.model import Model


class Engine(OfflineInference, Displayed):
    """A model, its KV pool and a scheduler. Nothing happens between your calls.

    `model` is a hub id or a folder. docs/reference.md describes each option. Threads may share
    an engine, and a callback may look at it. `generate`, `chat` and the like are in offline.py.
    """

    def step(self, *, return_outputs: bool = True) -> StepResult:
        """Run one batch. After an exception you can call it again, and no output is lost.

        With `return_outputs=False`, the outputs and events wait for a later step.
        """
        core = self.core
        step = EngineStep(core)
        try:
            with core.guard.call("step"):
                core.require_idle()
                core.require_pool()
                with core.model.instruments.step(core.num_steps + 1):
                    # Spend the token budget: choose the rows, their blocks and whom to preempt.
                    # This changes nothing.
                    decisions = step.plan()

                    # Admit, preempt and allocate as planned, and lay the rows out as arrays.
                    # This is never undone, as a failed execution may have written to the blocks.
                    inputs = step.reserve(decisions)

                    # Queue the forward pass and the sampler on the device, without waiting.
                    launched = step.execute(inputs)

                    # Wait for the tokens and append them. Cache full blocks, free finished samples,
                    # and draft for the next step.
                    step.commit(launched)
                return step.finish(decisions, return_outputs)
        except BaseException:
            step.abandon()
            raise

    @config_check.keywords(vllm_names.ENGINE)
    def __init__(
        self,
        model: str | os.PathLike[str] | ModelSource,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        hf_overrides: Mapping[str, object] | None = None,
        skip_tokenizer_init: bool = False,
        language_model_only: bool = False,
        load_format: Literal["auto", "dummy"] = "auto",
        dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        scheduling_policy: Literal["fcfs", "priority"] | Policy = "fcfs",
        prefix_eviction: Literal["lru", "lfu"] | EvictionPolicy = "lru",
        kv_offload_bytes: int = 0,
        routing_policy: Literal["prefix", "round_robin"] | RoutingPolicy = "prefix",
        attention_backend: object = "auto",
        kernels: Literal["auto", "native", "cuda", "pallas", "xla"] = "auto",
        devices: Sequence[Any] | None = None,
        tensor_parallel_size: int = 1,
        data_parallel_size: int = 1,
        quantization: Literal["int8", "int4", "fp8"] | None = None,
        kv_cache_dtype: Literal["auto", "fp8"] = "auto",
        speculative_config: Mapping[str, object] | None = None,
        num_scheduler_steps: int = 1,
        max_loras: int = 0,
        max_lora_rank: int = 16,
        max_logprobs: int = 20,
        mm_processor_kwargs: Mapping[str, object] | None = None,
        tool_call_parser: str = "auto",
        logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs",
        seed: int | None = None,
        deterministic: bool = False,
        check_invariants: bool = False,
        record: bool | str | os.PathLike[str] = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        arguments = dict(locals())  # most are fields of the config, under the same names
        options = {name: arguments[name] for name in arguments.keys() & EngineConfig.__annotations__}
        speculation = None if speculative_config is None else Speculation.parse(speculative_config)
        config = EngineConfig(**options, speculation=speculation)
        config_check.choice("tool_call_parser", tool_call_parser, PARSERS)
        policies = Policies(scheduling_policy, prefix_eviction, routing_policy)
        self.core = build_core(model, config, policies, kv_offload_bytes, check_invariants, record, clock)
        self.validator = RequestValidator(self.core.model, config.max_logprobs, tool_call_parser)
        del arguments["self"], arguments["model"]  # an engine that held itself would be freed late
        self._options = plain_copy(arguments)

    @classmethod
    def from_module(
        cls,
        decoder: Callable[[Any], object],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Serve the `Decoder` that `decoder(loader)` builds from `tpullm.layers`. See docs/extending.md.

        Its weights are fresh, from `seed`, or those that such an engine saved in `checkpoint`.
        """
        return cls(OwnModule(decoder, checkpoint), tokenizer=tokenizer, **options)

    # Requests

    @vllm_names.with_id_first
    @check.keywords(vllm_names.CALLS)
    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        priority: int = 0,
        lora: str | None = None,
        arrival_time: float | None = None,
        metadata: object = None,
    ) -> str:
        """Queue a request and return its id. One that could never run raises RequestError."""
        with self.core.guard.call("add_request"):
            self.core.require_can_add()
            request = self.core.new_request(
                self.validator.spec(prompt, sampling_params, lora),
                check.optional_text("request_id", request_id),
                check.integer("priority", priority),
                None if arrival_time is None else check.number("arrival_time", arrival_time),
                metadata,
            )
            self.core.add(request)
            return request.id

    @check.keywords(vllm_names.CALLS)
    def fork(
        self, request_id: str, *, sample_index: int = 0, sampling_params: SamplingParams | None = None
    ) -> str:
        """Queue a request whose prompt is a live sample's tokens so far, and which starts from its KV."""
        with self.core.guard.call("fork"):
            self.core.require_can_add()
            return fork(self.core, self.validator, request_id, sample_index, sampling_params)

    def has_unfinished_requests(self) -> bool:
        """Return True until `step` has returned every request's last output."""
        with self.core.guard.call("has_unfinished_requests"):
            self.core.catch_up()
            return bool(self.core.ledger.live or self.core.ledger.outbox.requests)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Free these requests now. Their last outputs come with the next step. Unknown ids are ignored."""
        with self.core.guard.call("abort_request"):
            self.core.require_not_closed()
            wanted, live = "a request id or a list of them", self.core.ledger.live
            listed = [request_ids] if isinstance(request_ids, str) else request_ids
            ids = check.items("request_ids", listed, wanted)
            if not all(isinstance(id_, str) for id_ in ids):
                raise check.refuse("request_ids", request_ids, wanted)
            self.core.abort([live[id_] for id_ in dict.fromkeys(ids) if id_ in live])

    # Training

    @property
    def params(self) -> Any:
        """The weights, as a pytree. The engine may share these arrays, so never donate them."""
        with self.core.guard.call("params"):
            return self._weights().params

    @property
    def model(self) -> "Model":
        """The model as pure functions of `params`. See docs/training.md."""
        with self.core.guard.call("model"):
            if not self.core.model.has_head:
                raise TpullmError("engine.model gives logits, and this model has no LM head")
            return self._weights().model

    def update_weights(self, params: Any, *, keep_kv: bool = False) -> None:
        """Run on these weights from now on: a tree like `params`, or tensors by the checkpoint's names.

        Live requests recompute their KV, or with `keep_kv` go on from it. New ones never see it.
        """
        with self.core.guard.call("update_weights"):
            self.core.require_idle()
            self._weights()  # a simulated model may have none
            self.core.update_weights(params, config_check.flag("keep_kv", keep_kv))

    def released_pool(self) -> AbstractContextManager[None]:
        """Free the KV pool for a `with` block, in which nothing can run. Live requests then recompute."""

        def borrow() -> Generator[None, None, None]:
            with self.core.guard.call("released_pool"):
                self.core.require_idle()
                self.core.release_pool(itself())  # type: ignore[arg-type]
            yield

        borrower = borrow()
        itself = weakref.ref(borrower)  # a block that is abandoned gives the pool back too
        return contextmanager(lambda: borrower)()

    def add_lora(self, name: str, path_or_params: Any) -> None:
        """Name an adapter, from a PEFT folder or a pytree. Live requests keep the one that they came with."""
        with self.core.guard.call("add_lora"):
            weights = self._weights()
            if not isinstance(name, str) or not name:
                raise config_check.refuse("an adapter's name", name, "a string")
            if not self.core.model.limits.max_loras:
                raise ConfigError("this engine has no room for adapters; build it with max_loras=1 or more")
            self.validator.name_adapter(name, weights.read_adapter(path_or_params))

    def remove_lora(self, name: str) -> None:
        self.validator.adapter(name or "")
        del self.validator.adapters[name]

    def save_checkpoint(self, path: str | os.PathLike[str], *, extra: object = None) -> None:
        """Save what `Engine(path)` opens, and a pytree for `tpullm.load_extra`."""
        with self.core.guard.call("save_checkpoint"):
            self._weights().save(path, self.core.resume, extra)

    def export_safetensors(self, path: str | os.PathLike[str], *, lora: str | None = None) -> None:
        """Write the current weights as a folder that transformers loads, with the adapter `lora` merged."""
        with self.core.guard.call("export_safetensors"):
            self._weights().export(path, self.validator.adapter(lora))

    def export_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write an adapter as a folder that PEFT loads."""
        with self.core.guard.call("export_lora"):
            weights = self._weights()
            if (adapter := self.validator.adapter(name)) is None:
                raise config_check.refuse("an adapter's name", name, "a string")
            weights.export_adapter(path, adapter)

    # Looking inside

    def plan(self) -> StepPlan:
        """Return what `step` would run now. Nothing changes."""
        with self.core.guard.call("plan"):
            self.core.require_consistent()
            return self.core.plan()

    def state(self) -> EngineState:
        with self.core.guard.call("state"):
            self.core.require_not_closed()
            return self.core.state()

    def stats(self) -> EngineStats:
        with self.core.guard.call("stats"):
            return self.core.stats.snapshot(self.core.model.instruments.num_compilations)

    def check_invariants(self) -> None:
        """Raise InvariantViolation if the engine's state breaks a rule of docs/invariants.md."""
        with self.core.guard.call("check_invariants"):
            self.core.require_consistent()
            audit(self.core, self.core.replicas)

    @property
    def trace(self) -> Trace:
        """All that has happened so far, for `tpullm.testing.replay`."""
        with self.core.guard.call("trace"):
            self.core.catch_up()
            for observer in self.core.observers:
                if isinstance(observer, Recorder):
                    return observer.trace()
            raise TpullmError("this engine keeps no trace; build it with record=True")

    @property
    def config(self) -> ResolvedConfig:
        """The options, with the values that the model and the device settled on. See docs/reference.md."""
        return ResolvedConfig(self._options, self.core, self.validator.max_logprobs)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.core.model.tokenizer

    def get_tokenizer(self) -> Tokenizer | None:
        """Return `tokenizer`. This is vLLM's spelling."""
        return self.tokenizer

    @property
    def num_layers(self) -> int:
        return self.core.model.shape.num_layers

    @property
    def hidden_size(self) -> int:
        return self.core.model.shape.hidden_size

    @property
    def max_model_len(self) -> int:
        return self.core.model.limits.max_model_len

    @property
    def vocab_size(self) -> int:
        return self.core.model.vocabulary.size

    @property
    def kernels(self) -> str:
        """What the steps run on. It begins with "native", "cuda", "pallas" or "xla"."""
        return self.core.model.kernels

    @property
    def clock(self) -> Callable[[], float]:
        """What `arrival_time` and every metric are read from."""
        return self.core.clock

    # Housekeeping

    def reset_prefix_cache(self) -> None:
        """Forget every cached block. Running requests keep their own."""
        with self.core.guard.call("reset_prefix_cache"):
            self.core.require_not_closed()
            self.core.reset_prefix_cache()

    def warmup(self) -> None:
        """Compile now all that any request could need, instead of on first use."""
        with self.core.guard.call("warmup"):
            self.core.require_idle()
            self.core.warmup()

    def close(self) -> None:
        """Give back the memory of the weights and the pool. Live requests are dropped."""
        with self.core.guard.call("close"):
            self.core.close()
            self.validator.adapters.clear()

    def __repr__(self) -> str:
        """Unlike `str`, this waits for no other thread and recovers from nothing."""
        core = self.core
        return f"<Engine after {core.num_steps} steps, with {len(core.ledger.live)} live requests>"

    def _panel(self) -> Panel:
        with self.core.guard.call("_panel"):
            self.core.catch_up()
            state = None if self.core.is_closed else self.state()
            return engine_panel(self.stats(), state, self.max_model_len)

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattr__(self, name: str) -> object:
            if name in vllm_names.ATTRIBUTES:
                raise AttributeError(f"an Engine has no {name!r}: {vllm_names.ATTRIBUTES[name]}")
            return object.__getattribute__(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _weights(self) -> WeightStore:
        self.core.require_not_closed()
        if (weights := self.core.model.weights) is None:
            raise TpullmError("this engine runs no model, so it has no weights")
        return weights


def load_extra(path: str | os.PathLike[str], *, like: object = None) -> Any:
    """Read a checkpoint's `extra` as dicts, lists and arrays, or in the classes and places of `like`."""
    refuse_inherited_jax("load_extra()")
    from tpullm.weights.extra import read_extra  # this imports JAX

    return read_extra(path, like)


def register_model(model_type: str, cls: type) -> None:
    """Open checkpoints of this `model_type` with `cls`, a subclass of `Decoder`. Provisional."""
    from tpullm.models.registry import register  # this imports JAX

    register(model_type, cls)
