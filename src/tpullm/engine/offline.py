"""The methods of `Engine` that run whole requests, as vLLM's `LLM` does. Each is a loop over `step`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from tpullm.base import vllm_names
from tpullm.base.arguments import request_check as check
from tpullm.engine.drivers.beams import Beam, beam_search
from tpullm.engine.drivers.generation import (
    Steppable,
    as_completed,
    check_lazily,
    check_requests,
    run_to_end,
    stream_text,
)
from tpullm.engine.drivers.pooling import PoolingOutput, classifier, embedder, pool_all
from tpullm.engine.drivers.scoring import Score, loglikelihood
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec
from tpullm.text.chat.messages import Messages, is_chat
from tpullm.text.conversation import Conversation, start_conversation
from tpullm.text.prompts import Prompt as PlainPrompt
from tpullm.text.prompts import split_conversations, split_prompts

Prompt = PlainPrompt | Conversation
ToolDefinitions = Sequence[Mapping[str, object]]
ManyPrompts = Prompt | Iterable[Prompt]
ManyParams = SamplingParams | Sequence[SamplingParams | None] | None
ManyAdapters = str | Sequence[str | None] | None


class OfflineInference(Steppable):
    @check.keywords(vllm_names.CALLS)
    def generate(
        self,
        prompts: ManyPrompts,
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
        self._require_idle("generate")
        specs = check_requests(split_prompts(prompts), sampling_params, lora, on_error, self.validator.spec)
        return run_to_end(self, specs, use_tqdm)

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
        self._require_idle("as_completed")
        if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
            raise check.refuse("prompts", prompts, "an iterable of prompts")
        specs = check_lazily(prompts, sampling_params, lora, on_error, self.validator.spec)
        return as_completed(self, enumerate(specs))

    @check.keywords(vllm_names.CALLS)
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ManyParams = None,
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
        tools: ToolDefinitions | None = None,
        tool_choice: str | Mapping[str, object] = "auto",
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> list[RequestOutput]:
        """Complete one conversation or many, through the model's chat template, as `generate` does."""
        self._require_idle("chat")

        def spec(conversation: object, params: object, adapter: object) -> RequestSpec:
            chat = self.validator.chats.chat(tools, tool_choice, chat_template, chat_template_kwargs)
            prompt = chat.prompt(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            return self.validator.spec(prompt, params, adapter)

        specs = check_requests(split_conversations(messages), sampling_params, lora, on_error, spec)
        return run_to_end(self, specs, use_tqdm)

    @check.keywords(vllm_names.CALLS)
    def conversation(
        self,
        messages: Messages,
        tools: ToolDefinitions | None = None,
        *,
        tool_choice: str | Mapping[str, object] = "auto",
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> Conversation:
        """Start a prompt that grows turn by turn, and keeps sampled ids as they are. See docs/rl.md."""
        chat = self.validator.chats.chat(tools, tool_choice, chat_template, chat_template_kwargs)
        return start_conversation(chat, messages)

    def parse_message(
        self, text: str, tools: ToolDefinitions | None = None, *, chat_template: str | None = None
    ) -> dict[str, Any]:
        """Return what `completion.message` would be, for a reply's text with its special tokens."""
        return self.validator.chats.parse(text, tools, chat_template)

    @check.keywords(vllm_names.CALLS)
    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        tools: ToolDefinitions | None = None,
        tool_choice: str | Mapping[str, object] = "auto",
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> Iterator[str]:
        """Yield one completion's text in pieces. It raises if the request fails, and aborts it if closed.

        The prompt may be a list of messages, for which the keywords from `tools` on are those of `chat`.
        """
        with self.core.guard.call("stream"):
            self.core.require_not_closed()
        if is_chat(prompt):
            chat = self.validator.chats.chat(tools, tool_choice, chat_template, chat_template_kwargs)
            prompt = chat.prompt(
                prompt,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
        else:
            _refuse_without_messages(
                tools=tools is not None,
                tool_choice=tool_choice != "auto",
                chat_template=chat_template is not None,
                chat_template_kwargs=chat_template_kwargs is not None,
                add_generation_prompt=not add_generation_prompt,
                continue_final_message=bool(continue_final_message),
            )
        spec = self.validator.spec(prompt, sampling_params, lora)
        if spec.params.n != 1 or spec.rules.new_decoder is None:
            raise RequestError("stream yields one text, so it needs n=1, detokenize=True and a tokenizer")
        return stream_text(self, spec)

    @check.keywords({"params": "pass beam_width, max_tokens and length_penalty by keyword"})
    def beam_search(
        self,
        prompts: ManyPrompts,
        *,
        beam_width: int = 4,
        max_tokens: int = 16,
        length_penalty: float = 1.0,
        ignore_eos: bool = False,
    ) -> list[list[Beam]]:
        """Return each prompt's `beam_width` best continuations, best first."""
        self._require_idle("beam_search")
        return beam_search(
            self,
            split_prompts(prompts),
            check.integer("beam_width", beam_width, 1),
            check.integer("max_tokens", max_tokens, 1),
            check.number("length_penalty", length_penalty, -10, 10),
            check.flag("ignore_eos", ignore_eos),
        )

    @check.keywords(vllm_names.CALLS)
    def loglikelihood(
        self,
        contexts: ManyPrompts,
        continuations: ManyPrompts,
        *,
        lora: ManyAdapters = None,
        edit: Mapping[str, Callable] | None = None,
    ) -> list[Score]:
        """Score each continuation after its context, or after the one context. Both are text or ids.

        `edit` changes activations, as in `SamplingParams`.
        """
        self._require_idle("loglikelihood")
        return loglikelihood(self, contexts, continuations, lora, edit)

    @check.keywords(vllm_names.CALLS)
    def embed(
        self,
        prompts: ManyPrompts,
        *,
        pooling: Literal["last", "mean"] | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> list[PoolingOutput]:
        """Embed each prompt, as `outputs.embedding`. An argument that is None is left to the checkpoint."""
        self._require_idle("embed")
        pooler = embedder(self.core.model, pooling, normalize, None, prompt_name, instruction)
        return pool_all(self, pooler, prompts, lora, on_error, use_tqdm)

    @check.keywords(vllm_names.CALLS)
    def classify(
        self,
        prompts: ManyPrompts,
        *,
        use_tqdm: bool = True,
        lora: ManyAdapters = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> list[PoolingOutput]:
        """Score each prompt, as `outputs.probs` and `outputs.logits`. A reward is the one logit."""
        self._require_idle("classify")
        return pool_all(self, classifier(self.core.model), prompts, lora, on_error, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what `sampling_params=None` means: the checkpoint's generation_config.json."""
        return self.core.model.default_params

    def _require_idle(self, name: str) -> None:
        with self.core.guard.call(name):
            self.core.require_idle()


def _refuse_without_messages(**is_given: bool) -> None:
    if name := next(filter(is_given.get, is_given), None):
        raise RequestError(f"stream takes {name} only if its prompt is a list of messages")
