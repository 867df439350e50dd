"""Turns the body of an OpenAI request into the engine's requests."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tpullm.base.arguments import request_check as check
from tpullm.engine.drivers.pooling import embedder
from tpullm.engine.model import LoadedModel
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import MAX_SAMPLES, SamplingParams, StructuredOutputsParams
from tpullm.sched.request import RequestSpec
from tpullm.text.chat.messages import Message, function_of
from tpullm.text.chat.tools import Tools, read_tools
from tpullm.text.prompts import ParsedPrompt, split_prompts
from tpullm.tools.batch_files.fields import AS_IN_SAMPLING_PARAMS, CHAT, EMBEDDINGS, read_fields
from tpullm.tools.batch_files.reasoning import with_reasoning_effort
from tpullm.tools.batch_files.responses import Body, chat_response, completion_response, embedding_response

_BESIDE_SCHEMA = {"description", "strict"}


@dataclass(frozen=True)
class Job:
    """The requests of one body, and what makes a response's body of their outputs."""

    specs: Sequence[RequestSpec]
    respond: Callable[[Sequence[RequestOutput]], Body]


@dataclass(frozen=True)
class BodyReader:
    model: LoadedModel
    validator: RequestValidator

    def job(self, url: object, given: object, defaults: SamplingParams) -> Job:
        """Return the job that a body asks for, or raise RequestError. A null counts as absent."""
        body = read_fields(url, given)
        if url == EMBEDDINGS:
            return self._embeddings(body)
        return self._chat(body, defaults) if url == CHAT else self._completions(body, defaults)

    def _chat(self, body: Mapping[str, Any], defaults: SamplingParams) -> Job:
        count = check.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        if not (scored := check.flag("logprobs", body.get("logprobs", False))) and count:
            raise RequestError("top_logprobs needs logprobs to be true")
        params = replace(_params(body, defaults), logprobs=count if scored else None)
        prompt = self._chat_prompt(body)
        assert self.model.tokenizer
        respond = partial(
            chat_response,
            tokenizer=self.model.tokenizer,
            params=params,
            several_calls=check.flag("parallel_tool_calls", body.get("parallel_tool_calls", True)),
            with_ids=_with_ids(body),
        )
        return Job([self.validator.spec(prompt, params)], respond)

    def _chat_prompt(self, body: Mapping[str, Any]) -> ParsedPrompt:
        tools, template = read_tools(body.get("tools")) or [], body.get("chat_template")
        if any(tool.get("type") == "custom" for tool in tools):
            raise RequestError('a tool of type "custom" takes free text; make it a function of one string')
        allowed, choice = _allowed_tools(tools, body.get("tool_choice", "auto"))
        chat = self.validator.chats.chat(tools, choice, template, body.get("chat_template_kwargs"))
        if "reasoning_effort" in body:
            chat = with_reasoning_effort(chat, body["reasoning_effort"])
        prompt = chat.prompt(
            body["messages"],
            add_generation_prompt=check.flag(
                "add_generation_prompt", body.get("add_generation_prompt", True)
            ),
            continue_final_message=body.get("continue_final_message", False),
        )
        if allowed and prompt.turn:  # The model is shown every tool, and may call only these.
            prompt = replace(prompt, turn=replace(prompt.turn, tools=Tools(allowed)))
        return replace(prompt, cache_salt=check.optional_text("cache_salt", body.get("cache_salt")))

    def _completions(self, body: Mapping[str, Any], defaults: SamplingParams) -> Job:
        echo, count = check.flag("echo", body.get("echo", False)), body.get("logprobs")
        params = replace(_params(body, defaults), logprobs=count, prompt_logprobs=count if echo else None)
        best_of = check.integer("best_of", body.get("best_of", params.n), params.n, MAX_SAMPLES)
        # Candidates are ranked by their logprobs, whether or not the response shows them.
        sampled = replace(params, n=best_of, logprobs=count or 0) if best_of > params.n else params
        salt, specs = check.optional_text("cache_salt", body.get("cache_salt")), []
        for prompt in _prompts("prompt", body):
            specs.append(self.validator.spec(replace(self.validator.read(prompt), cache_salt=salt), sampled))
        respond = partial(
            completion_response,
            tokenizer=self.model.tokenizer,
            params=params,
            echo=echo,
            with_ids=_with_ids(body),
        )
        return Job(specs, respond)

    def _embeddings(self, body: Mapping[str, Any]) -> Job:
        check.choice("encoding_format", encoding := body.get("encoding_format", "float"), ["float", "base64"])
        prompt_name = check.optional_text("prompt_name", body.get("prompt_name"))
        pooler = embedder(self.model, None, None, body.get("dimensions"), prompt_name=prompt_name)
        specs = [pooler.spec(self.validator, prompt, None, None) for prompt in _prompts("input", body)]
        return Job(specs, partial(embedding_response, pooler=pooler, encoding=encoding))


def _allowed_tools(tools: Sequence[Message], tool_choice: object) -> tuple[list[Message], object]:
    """Split a choice of type "allowed_tools" into those tools and its mode. Any other names no tools."""
    match tool_choice:
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": given},
        }:
            names = [function_of(tool).get("name") for tool in read_tools(given) or ()]
        case {"type": "allowed_tools"}:
            wanted = (
                '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
            )
            raise check.refuse("tool_choice", tool_choice, wanted)
        case _:
            return [], tool_choice
    offered = [function_of(tool).get("name") for tool in tools]
    if unknown := [name for name in names if name not in offered]:
        raise RequestError(f"allowed_tools names {unknown[0]!r:.80}, and the tools are {offered!s:.300}")
    if not names and mode == "required":
        raise RequestError('allowed_tools requires a call, and allows no tool; name one, or use "auto"')
    allowed = [tool for tool, name in zip(tools, offered, strict=True) if name in names]
    return allowed, mode if allowed else "none"


def _prompts(key: str, body: Mapping[str, Any]) -> Sequence[object]:
    """Return texts and lists of ids, and never dicts, which could name a file to read."""
    prompts = split_prompts(body[key])
    if not prompts or not all(isinstance(prompt, (str, list)) for prompt in prompts):
        raise check.refuse(key, body[key], "a text, a list of token ids, or a list of either")
    return prompts


def _with_ids(body: Mapping[str, Any]) -> bool:
    return check.flag("return_token_ids", body.get("return_token_ids", False))


def _params(body: Mapping[str, Any], defaults: SamplingParams) -> SamplingParams:
    fields = {key: body[key] for key in AS_IN_SAMPLING_PARAMS if key in body}
    if "max_completion_tokens" in body:
        fields["max_tokens"] = body["max_completion_tokens"]
    if type(body.get("top_p")) is int and body["top_p"] == 0:  # The smallest nucleus is the likeliest token.
        fields |= {"top_p": 1, "top_k": 1}
    if isinstance(bias := body.get("logit_bias"), Mapping):
        bias = {int(key) if key.isdecimal() and len(key) < 10 else key: value for key, value in bias.items()}
    return replace(defaults, **fields, logit_bias=bias, structured_outputs=_form(body))


def _form(body: Mapping[str, Any]) -> StructuredOutputsParams | None:
    if "structured_outputs" in body:
        if "response_format" in body or not isinstance(form := body["structured_outputs"], Mapping):
            raise RequestError("structured_outputs must be an object, and takes the place of response_format")
        check.names("structured_outputs", form, list(StructuredOutputsParams.__annotations__), {})
        return StructuredOutputsParams(**form)
    match body.get("response_format", {"type": "text"}):
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return StructuredOutputsParams(json=schema)
        case {"type": "json_object", "schema": schema} if schema:  # This is how llama.cpp takes one.
            return StructuredOutputsParams(json=schema)
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"name": _, **others}} if set(others) <= _BESIDE_SCHEMA:
            return StructuredOutputsParams(json_object=True)
        case {"type": "structural_tag"} as tag:
            return StructuredOutputsParams(structural_tag=tag)
    raise RequestError(
        'response_format must have the type "text", "json_object" or "structural_tag", or be '
        '{"type": "json_schema", "json_schema": {"schema": ...}}; '
        f"got {reprlib.repr(body['response_format'])}"
    )
