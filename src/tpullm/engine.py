"""The engine that users hold. `core.py` has the step itself."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from tpullm import vllm_names
from tpullm.arguments import config_check
from tpullm.arguments import request_check as check
from tpullm.auditor import Auditor, audit
from tpullm.beams import Beam, beam_search
from tpullm.config import EngineConfig
from tpullm.core import Core
from tpullm.displayed import Displayed
from tpullm.errors import ConfigError, RequestError, TpullmError
from tpullm.generation import place_orders, run_to_end, stream_text
from tpullm.inputs.prompts import Prompt, split_conversations, split_prompts
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.intake import Intake
from tpullm.model_source import ModelSource, Saver, Weights, load
from tpullm.outputs import RequestOutput, StepResult
from tpullm.params import SamplingParams
from tpullm.plan import StepPlan
from tpullm.request import Order
from tpullm.sched.policies import Policy, queue_key
from tpullm.sched.state import EngineState
from tpullm.scoring import Score, loglikelihood
from tpullm.stats import EngineStats
from tpullm.tracing.recorder import Recorder
from tpullm.tracing.trace import Trace

Conversation = Sequence[Mapping[str, object]]
ManyParams = SamplingParams | Sequence[SamplingParams | None] | None
ManyAdapters = str | Sequence[str | None] | None


class Engine(Displayed):
    """A model, its KV pool and a scheduler. Nothing happens between your calls.

    `model` is a hub id or a folder. docs/reference.md describes each option. An engine is for one
    thread at a time.
    """

    @config_check.keywords(vllm_names.ENGINE)
    def __init__(
        self,
        model: str | os.PathLike[str] | ModelSource,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        hf_overrides: Mapping[str, object] | None = None,
        skip_tokenizer_init: bool = False,
        load_format: Literal["auto", "dummy"] = "auto",
        dtype: Literal["auto", "float32", "bfloat16"] = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        enable_prefix_caching: bool = True,
        scheduling_policy: Literal["fcfs", "priority"] | Policy = "fcfs",
        attention_backend: object = "auto",
        tensor_parallel_size: int = 1,
        quantization: Literal["int8", "fp8"] | None = None,
        kv_cache_dtype: Literal["auto", "fp8"] = "auto",
        speculative_config: Mapping[str, object] | None = None,
        max_loras: int = 0,
        max_lora_rank: int = 16,
        max_logprobs: int = 20,
        mm_processor_kwargs: Mapping[str, object] | None = None,
        logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs",
        seed: int | None = None,
        deterministic: bool = False,
        check_invariants: bool = False,
        record: bool | str | os.PathLike[str] = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        config = EngineConfig.of(locals())
        queue_key(scheduling_policy)  # refused now, not after a long download
        config_check.flag("check_invariants", check_invariants)
        if not isinstance(record, (bool, str, os.PathLike)):
            raise config_check.refuse("record", record, "True, False or the path of a file")
        if clock is not None and not callable(clock):
            raise config_check.refuse("clock", clock, "a function that returns seconds")

        loaded = load(model, config)
        self._intake = Intake(loaded, config.max_logprobs)
        self._core = Core(
            loaded, config, scheduling_policy, (lambda: float(clock())) if clock else time.monotonic
        )
        self._recorder = None
        if record:
            self._recorder = Recorder(
                loaded, config, self._core.resume, scheduling_policy, None if record is True else record
            )
            self._core.observers.append(self._recorder)
        if check_invariants:
            self._core.observers.append(Auditor(self._core))

    # Stepping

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
        core = self._open()
        request = core.new_request(
            self._intake.order(prompt, sampling_params, lora),
            check.optional_text("request_id", request_id),
            check.integer("priority", priority),
            None if arrival_time is None else check.number("arrival_time", arrival_time),
            metadata,
        )
        core.add(request)
        return request.id

    def step(self) -> StepResult:
        """Plan, execute and commit one batch. If it raises, the engine steps on and loses no output."""
        return self._open().step()

    def has_unfinished_requests(self) -> bool:
        """True until `step` has returned every request's last output."""
        return bool(self._core.ledger.live or self._core.ledger.outbox)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Free these requests now. Their last outputs come with the next step. Unknown ids are ignored."""
        core = self._open()
        wanted = "a request id or a list of them"
        ids = (
            (request_ids,)
            if isinstance(request_ids, str)
            else check.items("request_ids", request_ids, wanted)
        )
        if not all(isinstance(id_, str) for id_ in ids):
            raise check.refuse("request_ids", request_ids, wanted)
        if requests := [core.ledger.live[id_] for id_ in dict.fromkeys(ids) if id_ in core.ledger.live]:
            core.abort(requests)

    # Running to the end

    @check.keywords(vllm_names.CALLS)
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ManyParams = None,
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> list[RequestOutput]:
        """Complete one prompt or many, and return their outputs in order.

        A prompt that is refused raises before anything runs, or with `on_error="return"` gets an output
        with `finish_reason="error"`, as a request that fails while it runs always does.
        """
        core = self._open()
        orders = place_orders(split_prompts(prompts), sampling_params, lora, on_error, self._intake.order)
        return run_to_end(core, orders, use_tqdm)

    @check.keywords(vllm_names.CALLS)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ManyParams = None,
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or many, through the model's chat template."""
        core = self._open()
        options = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }

        def order(conversation: object, params: object, adapter: object) -> Order:
            return self._intake.chat_order(conversation, params, adapter, options, chat_template_kwargs)

        return run_to_end(
            core,
            place_orders(split_conversations(messages), sampling_params, lora, on_error, order),
            use_tqdm,
        )

    @check.keywords(vllm_names.CALLS)
    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora: str | None = None
    ) -> Iterator[str]:
        """Yield one completion's text in pieces. It raises if the request fails, and aborts it if closed."""
        self._open()
        order = self._intake.order(prompt, sampling_params, lora)
        if order.params.n != 1 or order.rules.new_decoder is None:
            raise RequestError("stream yields one text, so it needs n=1, detokenize=True and a tokenizer")
        return stream_text(self._open, order)

    @check.keywords({"params": "pass beam_width, max_tokens and length_penalty by keyword"})
    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        beam_width: int = 4,
        max_tokens: int = 16,
        length_penalty: float = 1.0,
        ignore_eos: bool = False,
    ) -> list[list[Beam]]:
        """Each prompt's `beam_width` best continuations, best first."""
        return beam_search(
            self._open(),
            self._intake,
            split_prompts(prompts),
            check.integer("beam_width", beam_width, 1),
            check.integer("max_tokens", max_tokens, 1),
            check.number("length_penalty", length_penalty, -10, 10),
            check.flag("ignore_eos", ignore_eos),
        )

    @check.keywords(vllm_names.CALLS)
    def loglikelihood(
        self,
        contexts: Prompt | Iterable[Prompt],
        continuations: Prompt | Iterable[Prompt],
        *,
        lora: ManyAdapters = None,
    ) -> list[Score]:
        """How likely each continuation is after its context, or after the one context. Text or token ids."""
        return loglikelihood(self._open(), self._intake, contexts, continuations, lora)

    # Training

    @property
    def params(self) -> Any:
        """The weights, as a pytree. These are the engine's own arrays, so never donate them."""
        return self._weights().params

    @property
    def model(self) -> Any:
        """The model as pure functions of `params`. See docs/training.md."""
        return self._weights().model

    def update_weights(self, params: Any) -> None:
        """Run on these weights from now on. Caches are dropped, and live requests recompute."""
        self._open().update_weights(self._weights(), params)

    def add_lora(self, name: str, path_or_params: Any) -> None:
        """Name an adapter, from a PEFT folder or a pytree. Live requests keep the one that they came with."""
        weights = self._weights()
        if not isinstance(name, str) or not name:
            raise config_check.refuse("an adapter's name", name, "a string")
        if not self._core.model.limits.max_loras:
            raise ConfigError("this engine has no room for adapters; build it with max_loras=1 or more")
        self._intake.adapters[name] = weights.read_adapter(path_or_params)

    def remove_lora(self, name: str) -> None:
        self._intake.adapter(name or "")
        del self._intake.adapters[name]

    def save_checkpoint(self, path: str | os.PathLike[str], *, extra: object = None) -> None:
        """Save what `Engine(path)` opens, and a pytree for `tpullm.load_extra`."""
        self._saver().save(path, self._weights().module, self._core.resume, extra)

    def export_safetensors(self, path: str | os.PathLike[str]) -> None:
        """Write the current weights as a folder that transformers loads."""
        self._saver().export(path, self._weights().module)

    # Looking inside

    def plan(self) -> StepPlan:
        """What `step` would run now. Nothing changes."""
        core = self._open()
        return core.scheduler.plan(core.num_steps).plan

    def state(self) -> EngineState:
        core = self._open()
        return core.scheduler.state(core.num_steps)

    def stats(self) -> EngineStats:
        return self._core.tally.stats(self._core.model.instruments.num_compilations)

    def check_invariants(self) -> None:
        """Raise InvariantViolation if the engine's state breaks a rule of docs/invariants.md."""
        audit(self._open())

    @property
    def trace(self) -> Trace:
        """All that has happened so far, for `tpullm.testing.replay`."""
        if self._recorder is None:
            raise TpullmError("this engine keeps no trace; build it with record=True")
        if not self._core.closed:
            self._open()
        return self._recorder.trace()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._core.model.tokenizer

    @property
    def max_model_len(self) -> int:
        return self._core.model.limits.max_model_len

    @property
    def vocab_size(self) -> int:
        return self._core.model.vocabulary.size

    @property
    def clock(self) -> Callable[[], float]:
        """What `arrival_time` and every metric are read from."""
        return self._core.clock

    # Housekeeping

    def reset_prefix_cache(self) -> None:
        """Forget every cached block. Running requests keep their own."""
        self._open().reset_prefix_cache()

    def warmup(self) -> None:
        """Compile now all that any request could need, instead of on first use."""
        self._open().warmup()

    def close(self) -> None:
        """Give back the memory of the weights and the pool. Live requests are dropped."""
        self._core.close()
        self._intake.adapters.clear()

    def __repr__(self) -> str:
        """Unlike `str`, it never recovers the engine, so a debugger may call it in mid-step."""
        return (
            f"<Engine after {self._core.num_steps} steps, with {len(self._core.ledger.live)} live requests>"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Core:
        """The core, put right if the last call failed."""
        if self._core.closed:
            raise TpullmError("this engine has been closed; build a new one")
        self._core.recover()
        return self._core

    def _weights(self) -> Weights:
        if (weights := self._open().model.weights) is None:
            raise TpullmError("this engine runs no model, so it has no weights")
        return weights

    def _saver(self) -> Saver:
        if (saver := self._open().model.saver) is None:
            raise TpullmError("this engine runs no model, so it has nothing to save")
        return saver


def load_extra(path: str | os.PathLike[str], *, like: object = None) -> Any:
    """A checkpoint's `extra`, as dicts, lists and NumPy arrays, or in the classes and places of `like`."""
    from tpullm.training.extra import read_extra  # this imports JAX

    return read_extra(path, like)


def register_model(model_type: str, cls: type) -> None:
    """Open checkpoints of this `model_type` with `cls`, a subclass of `Decoder`. Provisional."""
    from tpullm.models.registry import register  # this imports JAX

    register(model_type, cls)
