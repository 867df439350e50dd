"""Chat completions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.text.chat.messages import Message, function_of, split_images
from tpullm.text.chat.tools import Tools, read_tools
from tpullm.text.deltas import MessageDeltas
from tpullm.text.prompts import ParsedPrompt
from tpullm.tools.openai_api.effort import with_reasoning_effort
from tpullm.tools.openai_api.logprobs import chat_logprobs
from tpullm.tools.openai_api.request import (
    Body,
    Choice,
    ChunkStream,
    Heading,
    OpenAIRequest,
    Stream,
    Target,
    ending,
    flag,
    sampling_params,
    usage,
)

_ALLOWED_TOOLS = '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'


class ChatRequest(OpenAIRequest):
    def __init__(self, body: Body, target: Target) -> None:
        self._num_top = check.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        self._is_scored = flag(body, "logprobs")
        params = sampling_params(body, target.defaults)
        if self._is_scored:
            params = replace(params, logprobs=max(self._num_top, params.logprobs or 0))
        elif self._num_top:
            raise RequestError("top_logprobs needs logprobs to be true")
        prompt = _chat_prompt(body, target)
        assert prompt.turn
        self.tokenizer = prompt.turn.dialect.tokenizer
        self._several_calls = flag(body, "parallel_tool_calls", default=True)
        self._with_ids = flag(body, "return_token_ids")
        self.specs = [target.validator.spec(prompt, params, target.lora)]

    def respond(self, heading: Heading, outputs: Sequence[RequestOutput]) -> Body:
        choices = []
        for sample in outputs[0].outputs:
            message = dict(sample.message)
            if calls := self.calls(sample):
                message |= {"tool_calls": calls, "content": message["content"] or None}
            choices.append({"index": sample.index, "message": message, **self.details(outputs[0], sample)})
        return {**heading._asdict(), "object": "chat.completion", "choices": choices, "usage": usage(outputs)}

    def stream(self, heading: Heading, options: Body) -> Stream:
        choices = [ChatChoice(self) for _ in range(self.specs[0].params.n)]
        return ChunkStream({**heading._asdict(), "object": "chat.completion.chunk"}, choices, options)

    def calls(self, sample: CompletionOutput) -> list[Body]:
        """Return a sample's calls once it has ended, since until then one may turn out to be text."""
        calls = sample.message.get("tool_calls", []) if sample.finish else []
        return [_openai_call(call) for call in (calls if self._several_calls else calls[:1])]

    def details(self, output: RequestOutput, sample: CompletionOutput, first_token: int = 0) -> Body:
        """Return what a choice has beside its message."""
        fields = {"logprobs": None, **ending(output, sample, self._with_ids)}
        if self._is_scored:
            fields["logprobs"] = {
                "content": chat_logprobs(self.tokenizer, sample, self._num_top, first_token)
            }
        if sample.finish_reason == "stop" and "tool_calls" in sample.message:
            fields["finish_reason"] = "tool_calls"
        return fields


class ChatChoice(Choice):
    def __init__(self, request: ChatRequest) -> None:
        (spec,) = request.specs
        assert spec.rules.reply
        self._request, self._deltas = request, MessageDeltas(spec.rules.reply, spec.params.stop or ())
        self._num_tokens_sent: int | None = None

    def news(self, output: RequestOutput, sample: CompletionOutput) -> Body | None:
        delta: Body = dict(self._deltas.take(sample))
        if self._num_tokens_sent is None:
            delta["role"] = "assistant"
        if calls := self._request.calls(sample):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        elif sample.finish:
            delta.setdefault("content", "")  # An empty reply is "", and not null.
        if not delta:
            return None
        first_token, self._num_tokens_sent = self._num_tokens_sent or 0, len(sample.token_ids)
        return {"delta": delta, **self._request.details(output, sample, first_token)}


def _chat_prompt(body: Body, target: Target) -> ParsedPrompt:
    if not target.may_name_files:
        _refuse_paths(body["messages"])
    tools, template = read_tools(body.get("tools")) or [], body.get("chat_template")
    if any(tool.get("type") == "custom" for tool in tools):
        raise RequestError('a tool of type "custom" takes free text; make it a function of one string')
    allowed, choice = _allowed_tools(tools, body.get("tool_choice", "auto"))
    chat = target.validator.chats.chat(tools, choice, template, body.get("chat_template_kwargs"))
    if "reasoning_effort" in body:
        chat = with_reasoning_effort(chat, body["reasoning_effort"])
    prompt = chat.prompt(
        body["messages"],
        add_generation_prompt=flag(body, "add_generation_prompt", default=True),
        continue_final_message=body.get("continue_final_message", False),
    )
    if allowed and prompt.turn:  # The model is shown every tool, and may call only these.
        prompt = replace(prompt, turn=replace(prompt.turn, tools=Tools(allowed)))
    return replace(prompt, cache_salt=check.optional_text("cache_salt", body.get("cache_salt")))


def _allowed_tools(tools: Sequence[Message], tool_choice: object) -> tuple[list[Message], object]:
    """Split a choice of type "allowed_tools" into those tools and its mode. Any other names no tools."""
    if not isinstance(tool_choice, Mapping) or tool_choice.get("type") != "allowed_tools":
        return [], tool_choice
    match tool_choice:
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": listed}}:
            names = [function_of(tool).get("name") for tool in read_tools(listed) or ()]
        case _:
            raise check.refuse("tool_choice", tool_choice, _ALLOWED_TOOLS)
    offered = [function_of(tool).get("name") for tool in tools]
    if unknown := [name for name in names if name not in offered]:
        raise RequestError(f"allowed_tools names {unknown[0]!r:.80}, and the tools are {offered!s:.300}")
    if not names and mode == "required":
        raise RequestError('allowed_tools requires a call, and allows no tool; name one, or use "auto"')
    allowed = [tool for tool, name in zip(tools, offered, strict=True) if name in names]
    return allowed, mode if allowed else "none"


def _refuse_paths(messages: object) -> None:
    for image in split_images(messages)[1]:
        if not (isinstance(image, str) and image[:5].lower() == "data:"):
            raise check.refuse("a picture", image, "a data URL, since a request may name no file or address")


def _openai_call(call: Body) -> Body:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
