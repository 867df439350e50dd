"""Turns the body of an OpenAI request into the engine's requests."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tpullm.base.arguments import request_check as check
from tpullm.core.intake import Intake
from tpullm.core.model import LoadedModel
from tpullm.drivers.pooling import embedder
from tpullm.errors import RequestError
from tpullm.inputs.prompts import split_prompts
from tpullm.jobs.responses import Body, chat_response, completion_response, embedding_response
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams, StructuredOutputsParams
from tpullm.samples.request import RequestSpec

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

_AS_THEY_ARE = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens", "stop"),
    *("stop_token_ids", "ignore_eos", "include_stop_str_in_output", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "allowed_token_ids", "bad_words", "skip_special_tokens"),
)
_SAMPLING = (
    *_AS_THEY_ARE,
    *("max_completion_tokens", "logit_bias", "logprobs", "response_format", "structured_outputs"),
    *("return_token_ids", "cache_salt"),
)
_FOR_A_SERVER = ("model", "user", "store", "metadata", "service_tier", "stream", "prompt_cache_key")
KEYS = {
    CHAT: (
        *("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "reasoning_effort"),
        *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
        *_SAMPLING,
    ),
    COMPLETIONS: ("prompt", "echo", *_SAMPLING),
    EMBEDDINGS: ("input", "encoding_format", "dimensions"),
}


@dataclass(frozen=True)
class Job:
    """The requests of one line, and what makes a response's body of their outputs."""

    specs: Sequence[RequestSpec]
    respond: Callable[[Sequence[RequestOutput]], Body]


@dataclass(frozen=True)
class BodyReader:
    model: LoadedModel
    intake: Intake

    def job(self, url: object, given: object, defaults: SamplingParams) -> Job:
        """Raises RequestError. A null counts as absent."""
        check.choice("url", url, list(KEYS))
        if not isinstance(given, Mapping):
            raise check.refuse("body", given, "an object")
        body = {key: _whole(value) for key, value in given.items() if value is not None}
        check.names(f"the body of {url}", body, [*KEYS[str(url)], *_FOR_A_SERVER], {})
        if body.get("stream"):
            raise RequestError("a batch cannot stream; leave stream out")
        if (needed := KEYS[str(url)][0]) not in body:
            raise RequestError(f"the body of {url} lacks {needed!r}")
        if url == EMBEDDINGS:
            return self._embeddings(body)
        return self._chat(body, defaults) if url == CHAT else self._completions(body, defaults)

    def _chat(self, body: Mapping[str, Any], defaults: SamplingParams) -> Job:
        count = check.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        if not (scored := check.flag("logprobs", body.get("logprobs", False))) and count:
            raise RequestError("top_logprobs needs logprobs to be true")
        variables = body.get("chat_template_kwargs", {})
        if "reasoning_effort" in body and isinstance(variables, Mapping):
            variables = {"reasoning_effort": body["reasoning_effort"], **variables}
        chat = self.intake.chats.chat(
            body.get("tools"), body.get("tool_choice", "auto"), body.get("chat_template"), variables
        )
        prompt = chat.prompt(
            body["messages"],
            add_generation_prompt=check.flag(
                "add_generation_prompt", body.get("add_generation_prompt", True)
            ),
            continue_final_message=body.get("continue_final_message", False),
        )
        prompt = replace(prompt, cache_salt=check.optional_text("cache_salt", body.get("cache_salt")))
        params = replace(_params(body, defaults), logprobs=count if scored else None)
        several = check.flag("parallel_tool_calls", body.get("parallel_tool_calls", True))
        assert self.model.tokenizer
        respond = partial(chat_response, self.model.tokenizer, params.logprobs, several, _with_ids(body))
        return Job([self.intake.spec(prompt, params)], respond)

    def _completions(self, body: Mapping[str, Any], defaults: SamplingParams) -> Job:
        echo, count = check.flag("echo", body.get("echo", False)), body.get("logprobs")
        params = replace(_params(body, defaults), logprobs=count, prompt_logprobs=count if echo else None)
        salt, specs = check.optional_text("cache_salt", body.get("cache_salt")), []
        for prompt in _prompts("prompt", body):
            specs.append(self.intake.spec(replace(self.intake.read(prompt), cache_salt=salt), params))
        return Job(specs, partial(completion_response, self.model.tokenizer, echo, _with_ids(body)))

    def _embeddings(self, body: Mapping[str, Any]) -> Job:
        check.choice("encoding_format", encoding := body.get("encoding_format", "float"), ["float", "base64"])
        width = self.model.shape.hidden_size
        pooler = embedder(
            self.model, None, True, check.integer("dimensions", body.get("dimensions", width), 1, width)
        )
        specs = [pooler.spec(self.intake, prompt, None, None) for prompt in _prompts("input", body)]
        return Job(specs, partial(embedding_response, pooler, encoding))


def _whole(value: object) -> object:
    """A column of integers that has gaps is saved as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _prompts(key: str, body: Mapping[str, Any]) -> Sequence[object]:
    """Never dicts, which could name a file to read."""
    prompts = split_prompts(body[key])
    if not prompts or not all(isinstance(prompt, (str, list)) for prompt in prompts):
        raise check.refuse(key, body[key], "a text, a list of token ids, or a list of either")
    return prompts


def _with_ids(body: Mapping[str, Any]) -> bool:
    return check.flag("return_token_ids", body.get("return_token_ids", False))


def _params(body: Mapping[str, Any], defaults: SamplingParams) -> SamplingParams:
    fields = {key: body[key] for key in _AS_THEY_ARE if key in body}
    if "max_completion_tokens" in body:
        fields["max_tokens"] = body["max_completion_tokens"]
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
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return StructuredOutputsParams(json=schema)
        case {"type": "structural_tag"} as tag:
            return StructuredOutputsParams(structural_tag=tag)
    raise RequestError(
        'response_format must have the type "text", "json_object" or "structural_tag", or "json_schema" with '
        f"a schema in json_schema; got {reprlib.repr(body['response_format'])}"
    )
