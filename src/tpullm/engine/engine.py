"""The engine that users hold. `engine/core.py` has the step itself."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from tpullm.base import vllm_names
from tpullm.base.arguments import config_check
from tpullm.base.arguments import request_check as check
from tpullm.base.display import Displayed
from tpullm.base.display.parts import Panel
from tpullm.base.forking import refuse_inherited_jax
from tpullm.batch.plan import StepPlan
from tpullm.engine.assembly import assemble
from tpullm.engine.auditor import audit
from tpullm.engine.core import Core
from tpullm.engine.drivers.beams import Beam, beam_search
from tpullm.engine.drivers.completion import as_completed
from tpullm.engine.drivers.generation import check_lazily, check_requests, run_to_end, stream_text
from tpullm.engine.drivers.pooling import PoolingOutput, classifier, embedder, pool_all
from tpullm.engine.drivers.scoring import Score, loglikelihood
from tpullm.engine.forks import fork
from tpullm.engine.loading import OwnModule
from tpullm.engine.model import ModelSource, Saver, WeightStore
from tpullm.engine.stats import EngineStats, engine_panel
from tpullm.engine.tracing.trace import Trace
from tpullm.errors import ConfigError, RequestError, TpullmError
from tpullm.outputs import RequestOutput, StepResult
from tpullm.params import SamplingParams
from tpullm.sched.policies import Policy
from tpullm.sched.request import RequestSpec
from tpullm.sched.state import EngineState
from tpullm.text.conversation import Conversation, start_conversation
from tpullm.text.prompts import Prompt as PlainPrompt
from tpullm.text.prompts import split_conversations, split_prompts
from tpullm.text.tokenizers.tokenizer import Tokenizer

Prompt = PlainPrompt | Conversation
Messages = Sequence[Mapping[str, object]]
ManyParams = SamplingParams | Sequence[SamplingParams | None] | None
ManyAdapters = str | Sequence[str | None] | None
Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    """No other thread's call or step runs meanwhile. The method tells the core what it needs."""

    @wraps(method)
    def in_turn(self: "Engine", /, *arguments: object, **keywords: object) -> object:
        return self._core.call(method.__name__, partial(method, self, *arguments, **keywords))

    return cast(Method, in_turn)


class Engine(Displayed):
    """A model, its KV pool and a scheduler. Nothing happens between your calls.

    `model` is a hub id or a folder. docs/reference.md describes each option. Threads that share
    an engine take turns, and a callback may look at it.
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
        language_model_only: bool = False,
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
        kernels: Literal["auto", "native", "pallas", "xla"] = "auto",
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
        self._core, self._validator, self._recorder = assemble(locals())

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

    # Stepping

    @vllm_names.with_id_first
    @check.keywords(vllm_names.CALLS)
    @_in_turn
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
        core = self._core.open()
        request = core.new_request(
            self._validator.spec(prompt, sampling_params, lora),
            check.optional_text("request_id", request_id),
            check.integer("priority", priority),
            None if arrival_time is None else check.number("arrival_time", arrival_time),
            metadata,
        )
        core.add(request)
        return request.id

    @check.keywords(vllm_names.CALLS)
    @_in_turn
    def fork(
        self, request_id: str, *, sample_index: int = 0, sampling_params: SamplingParams | None = None
    ) -> str:
        """Queue a request whose prompt is a live sample's tokens so far, and which starts from its KV."""
        return fork(self._core.open(), self._validator, request_id, sample_index, sampling_params)

    def step(self) -> StepResult:
        """Plan, execute and commit one batch. If it raises, the engine steps on and loses no output."""
        return self._core.step()

    @_in_turn
    def has_unfinished_requests(self) -> bool:
        """True until `step` has returned every request's last output."""
        self._core.catch_up()
        return bool(self._core.ledger.live or self._core.ledger.outbox)

    @_in_turn
    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Free these requests now. Their last outputs come with the next step. Unknown ids are ignored."""
        core, wanted = self._core.visible(), "a request id or a list of them"
        ids = (
            [request_ids] if isinstance(request_ids, str) else check.items("request_ids", request_ids, wanted)
        )
        if not all(isinstance(id_, str) for id_ in ids):
            raise check.refuse("request_ids", request_ids, wanted)
        core.abort([core.ledger.live[id_] for id_ in dict.fromkeys(ids) if id_ in core.ledger.live])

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
        core = self._between_steps("generate")
        specs = check_requests(split_prompts(prompts), sampling_params, lora, on_error, self._validator.spec)
        return run_to_end(core, specs, use_tqdm)

    @check.keywords(vllm_names.CALLS)
    def as_completed(
        self,
        prompts: Iterable[Prompt],
        sampling_params: SamplingParams | Iterable[SamplingParams | None] | None = None,
        *,
        lora: str | Iterable[str | None] | None = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Yield each prompt's index and output as it ends. The iterables are read only as there is room.

        Closing or dropping the iterator aborts the requests that it had begun.
        """
        core = self._between_steps("as_completed")
        if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
            raise check.refuse("prompts", prompts, "an iterable of prompts")
        specs = check_lazily(prompts, sampling_params, lora, on_error, self._validator.spec)
        return as_completed(core, enumerate(specs))

    @check.keywords(vllm_names.CALLS)
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ManyParams = None,
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
        tools: Sequence[Mapping[str, object]] | None = None,
        tool_choice: str | Mapping[str, object] = "auto",
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or many, through the model's chat template."""
        core = self._between_steps("chat")

        def spec(conversation: object, params: object, adapter: object) -> RequestSpec:
            prompt = self._validator.chats.chat(
                tools, tool_choice, chat_template, chat_template_kwargs
            ).prompt(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            return self._validator.spec(prompt, params, adapter)

        return run_to_end(
            core,
            check_requests(split_conversations(messages), sampling_params, lora, on_error, spec),
            use_tqdm,
        )

    @check.keywords(vllm_names.CALLS)
    def conversation(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, object]] | None = None,
        *,
        tool_choice: str | Mapping[str, object] = "auto",
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> Conversation:
        """A prompt that grows turn by turn, and keeps sampled ids as they are. See docs/tools.md."""
        chat = self._validator.chats.chat(tools, tool_choice, chat_template, chat_template_kwargs)
        return start_conversation(chat, messages)

    def parse_message(
        self,
        text: str,
        tools: Sequence[Mapping[str, object]] | None = None,
        *,
        chat_template: str | None = None,
    ) -> dict[str, Any]:
        """What `completion.message` would be, for a reply's text with its special tokens."""
        return self._validator.chats.parse(text, tools, chat_template)

    @check.keywords(vllm_names.CALLS)
    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora: str | None = None
    ) -> Iterator[str]:
        """Yield one completion's text in pieces. It raises if the request fails, and aborts it if closed."""
        self._core.call("stream", self._core.visible)
        spec = self._validator.spec(prompt, sampling_params, lora)
        if spec.params.n != 1 or spec.rules.new_decoder is None:
            raise RequestError("stream yields one text, so it needs n=1, detokenize=True and a tokenizer")
        return stream_text(self._core, spec)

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
            self._between_steps("beam_search"),
            self._validator,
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
        return loglikelihood(
            self._between_steps("loglikelihood"), self._validator, contexts, continuations, lora
        )

    @check.keywords(vllm_names.CALLS)
    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling: Literal["last", "mean"] | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> list[PoolingOutput]:
        """Each has `outputs.embedding`. An argument that is None is left to the checkpoint."""
        core = self._between_steps("embed")
        pooler = embedder(core.model, pooling, normalize, prompt_name=prompt_name, instruction=instruction)
        specs = check_requests(
            split_prompts(prompts), None, lora, on_error, partial(pooler.spec, self._validator)
        )
        return pool_all(core, pooler, specs, use_tqdm)

    @check.keywords(vllm_names.CALLS)
    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> list[PoolingOutput]:
        """Each has `outputs.probs` and `outputs.logits`. A reward model's reward is its one logit."""
        core = self._between_steps("classify")
        pooler = classifier(core.model)
        specs = check_requests(
            split_prompts(prompts), None, lora, on_error, partial(pooler.spec, self._validator)
        )
        return pool_all(core, pooler, specs, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the checkpoint's generation_config.json."""
        return self._core.model.default_params

    # Training

    @property
    @_in_turn
    def params(self) -> Any:
        """The weights, as a pytree. The engine may share these arrays, so never donate them."""
        return self._weights().params

    @property
    @_in_turn
    def model(self) -> Any:
        """The model as pure functions of `params`. See docs/training.md."""
        if not self._core.model.has_head:
            raise TpullmError("engine.model gives logits, and this model has no LM head")
        return self._weights().model

    @_in_turn
    def update_weights(self, params: Any, *, keep_kv: bool = False) -> None:
        """Run on these weights from now on: a tree like `params`, or tensors by the checkpoint's names.

        Live requests recompute their KV, or with `keep_kv` go on from it. New ones never see it.
        """
        core = self._core.ready()
        self._weights()  # a simulated model may have none
        core.update_weights(params, config_check.flag("keep_kv", keep_kv))

    def released_pool(self) -> AbstractContextManager[None]:
        """In this block the KV pool's memory is free, and nothing can run. Live requests then recompute."""

        def borrow() -> Generator[None, None, None]:
            self._core.call("released_pool", lambda: self._core.ready().release_pool(itself()))  # type: ignore[arg-type]
            yield

        borrower = borrow()
        itself = weakref.ref(borrower)  # a block that is abandoned gives the pool back too
        return contextmanager(lambda: borrower)()

    @_in_turn
    def add_lora(self, name: str, path_or_params: Any) -> None:
        """Name an adapter, from a PEFT folder or a pytree. Live requests keep the one that they came with."""
        weights = self._weights()
        if not isinstance(name, str) or not name:
            raise config_check.refuse("an adapter's name", name, "a string")
        if not self._core.model.limits.max_loras:
            raise ConfigError("this engine has no room for adapters; build it with max_loras=1 or more")
        self._validator.name_adapter(name, weights.read_adapter(path_or_params))

    def remove_lora(self, name: str) -> None:
        self._validator.adapter(name or "")
        del self._validator.adapters[name]

    @_in_turn
    def save_checkpoint(self, path: str | os.PathLike[str], *, extra: object = None) -> None:
        """Save what `Engine(path)` opens, and a pytree for `tpullm.load_extra`."""
        self._saver().save(path, self._weights().module, self._core.resume, extra)

    @_in_turn
    def export_safetensors(self, path: str | os.PathLike[str]) -> None:
        """Write the current weights as a folder that transformers loads."""
        self._saver().export(path, self._weights().module)

    # Looking inside

    @_in_turn
    def plan(self) -> StepPlan:
        """What `step` would run now. Nothing changes."""
        return self._core.steady().plan()

    @_in_turn
    def state(self) -> EngineState:
        return self._core.visible().state()

    @_in_turn
    def stats(self) -> EngineStats:
        return self._core.tally.stats(self._core.model.instruments.num_compilations)

    @_in_turn
    def check_invariants(self) -> None:
        """Raise InvariantViolation if the engine's state breaks a rule of docs/invariants.md."""
        audit(self._core.steady())

    @property
    @_in_turn
    def trace(self) -> Trace:
        """All that has happened so far, for `tpullm.testing.replay`."""
        if self._recorder is None:
            raise TpullmError("this engine keeps no trace; build it with record=True")
        self._core.catch_up()
        return self._recorder.trace()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._core.model.tokenizer

    def get_tokenizer(self) -> Tokenizer | None:
        """`tokenizer`, as vLLM spells it."""
        return self.tokenizer

    @property
    def num_layers(self) -> int:
        return self._core.model.shape.num_layers

    @property
    def hidden_size(self) -> int:
        return self._core.model.shape.hidden_size

    @property
    def max_model_len(self) -> int:
        return self._core.model.limits.max_model_len

    @property
    def vocab_size(self) -> int:
        return self._core.model.vocabulary.size

    @property
    def kernels(self) -> str:
        """What the steps run on. It begins with "native", "pallas" or "xla"."""
        return self._core.model.kernels

    @property
    def clock(self) -> Callable[[], float]:
        """What `arrival_time` and every metric are read from."""
        return self._core.clock

    # Housekeeping

    @_in_turn
    def reset_prefix_cache(self) -> None:
        """Forget every cached block. Running requests keep their own."""
        self._core.visible().reset_prefix_cache()

    @_in_turn
    def warmup(self) -> None:
        """Compile now all that any request could need, instead of on first use."""
        self._core.ready().warmup()

    @_in_turn
    def close(self) -> None:
        """Give back the memory of the weights and the pool. Live requests are dropped."""
        self._core.close()
        self._validator.adapters.clear()

    def __repr__(self) -> str:
        """Unlike `str`, it waits for no other thread, and puts nothing right."""
        core = self._core
        return f"<Engine after {core.num_steps} steps, with {len(core.ledger.live)} live requests>"

    @_in_turn
    def _panel(self) -> Panel:
        self._core.catch_up()
        return engine_panel(self.stats(), None if self._core.closed else self.state(), self.max_model_len)

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattr__(self, name: str) -> object:
            if name in vllm_names.ATTRIBUTES:
                raise AttributeError(f"an Engine has no {name!r}: {vllm_names.ATTRIBUTES[name]}")
            return object.__getattribute__(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _between_steps(self, name: str) -> Core:
        return self._core.call(name, self._core.ready)

    def _weights(self) -> WeightStore:
        if (weights := self._core.visible().model.weights) is None:
            raise TpullmError("this engine runs no model, so it has no weights")
        return weights

    def _saver(self) -> Saver:
        if (saver := self._core.visible().model.saver) is None:
            raise TpullmError("this engine runs no model, so it has nothing to save")
        return saver


def load_extra(path: str | os.PathLike[str], *, like: object = None) -> Any:
    """A checkpoint's `extra`, as dicts, lists and NumPy arrays, or in the classes and places of `like`."""
    refuse_inherited_jax("load_extra()")
    from tpullm.training.extra import read_extra  # this imports JAX

    return read_extra(path, like)


def register_model(model_type: str, cls: type) -> None:
    """Open checkpoints of this `model_type` with `cls`, a subclass of `Decoder`. Provisional."""
    from tpullm.models.registry import register  # this imports JAX

    register(model_type, cls)
