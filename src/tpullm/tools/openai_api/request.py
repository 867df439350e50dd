"""What OpenAI's kinds of request have in common: their sampling fields, and the parts of a response."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpullm.base.arguments import request_check as check
from tpullm.engine.model import LoadedModel
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.params import SamplingParams, StructuredOutputsParams
from tpullm.sched.request import RequestSpec
from tpullm.text.prompts import split_prompts
from tpullm.tools.openai_api.fields import AS_IN_SAMPLING_PARAMS

Body = dict[str, Any]

COMPLETION_TOKENS = 16
"""OpenAI's default for the `max_tokens` of a completion."""
_BESIDE_SCHEMA = {"description", "strict"}


@dataclass(frozen=True)
class Target:
    """What a body is read against."""

    model: LoadedModel
    validator: RequestValidator
    defaults: SamplingParams
    """The settings that a body leaves out."""
    lora: str | None = None
    may_name_files: bool = False
    """Whether a picture may be a path, as it may in a file of the user's own."""


class Heading(NamedTuple):
    """The fields that a response begins with."""

    id: str
    created: int
    model: str


class OpenAIRequest(ABC):
    """Turns a body into the engine's requests, and their outputs back."""

    specs: list[RequestSpec]

    @abstractmethod
    def respond(self, heading: Heading, outputs: Sequence[RequestOutput]) -> Body:
        """Return the response to the finished outputs of `specs`."""

    def stream(self, heading: Heading, options: Body) -> "Stream":
        raise RequestError("this kind of request cannot stream; leave stream out")


class Stream(ABC):
    """Turns outputs into the events of a stream as they grow. What an event says is never taken back."""

    last_bytes = b""
    """What follows the last event."""

    @abstractmethod
    def events(self, outputs: Sequence[RequestOutput]) -> Iterator[Body]:
        """Yield what is new since the last call. The call whose outputs are all finished is the last."""

    def failure(self, error: Body) -> Body:
        """Return the event that ends the stream with this error."""
        return {"error": error}


class Choice(ABC):
    """One sample of a chat or a completion, as it grows."""

    @abstractmethod
    def news(self, output: RequestOutput, sample: CompletionOutput) -> Body | None:
        """Return the fields of a choice that tell what is new since the last call, if anything is."""


class ChunkStream(Stream):
    """The stream of a chat or a completion. It has a `Choice` for each sample of each prompt."""

    last_bytes = b"data: [DONE]\n\n"

    def __init__(self, head: Body, choices: Sequence[Choice], options: Body) -> None:
        self._head, self._unfinished = head, dict(enumerate(choices))
        self._with_usage = flag(options, "include_usage")

    def events(self, outputs: Sequence[RequestOutput]) -> Iterator[Body]:
        samples = [(output, sample) for output in outputs for sample in output.outputs]
        for index, choice in list(self._unfinished.items()):
            output, sample = samples[index]
            if sample.token_ids or sample.finish:
                if news := choice.news(output, sample):
                    yield {**self._head, "choices": [{"index": index, **news}]}
                if sample.finish:
                    del self._unfinished[index]
        if self._with_usage and not self._unfinished:
            yield {**self._head, "choices": [], "usage": usage(outputs)}


def prompts_of(key: str, body: Body) -> Sequence[object]:
    """Return texts and lists of ids, and never dicts, which could name a file to read."""
    prompts = split_prompts(body[key])
    if not prompts or not all(isinstance(prompt, (str, list)) for prompt in prompts):
        raise check.refuse(key, body[key], "a text, a list of token ids, or a list of either")
    return prompts


def flag(body: Body, key: str, default: bool = False) -> bool:
    return check.flag(key, body.get(key, default))


def sampling_params(body: Body, defaults: SamplingParams) -> SamplingParams:
    fields = {key: body[key] for key in AS_IN_SAMPLING_PARAMS if key in body}
    if "max_completion_tokens" in body:
        fields["max_tokens"] = body["max_completion_tokens"]
    if type(body.get("top_p")) is int and body["top_p"] == 0:  # The smallest nucleus is the likeliest token.
        fields |= {"top_p": 1, "top_k": 1}
    if isinstance(bias := body.get("logit_bias"), Mapping):
        bias = {int(key) if key.isdecimal() and len(key) < 10 else key: value for key, value in bias.items()}
    if "logit_bias" in body:
        fields["logit_bias"] = bias
    if "response_format" in body or "structured_outputs" in body:
        fields["structured_outputs"] = _structured_outputs(body)
    return replace(defaults, **fields)


def _structured_outputs(body: Body) -> StructuredOutputsParams | None:
    if "structured_outputs" in body:
        if "response_format" in body or not isinstance(form := body["structured_outputs"], Mapping):
            raise RequestError("structured_outputs must be an object, and takes the place of response_format")
        check.names("structured_outputs", form, list(StructuredOutputsParams.__annotations__), {})
        return StructuredOutputsParams(**form)
    match body["response_format"]:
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


def ending(output: RequestOutput, sample: CompletionOutput, with_ids: bool) -> Body:
    """Return how a sample ended, if it has, and with that the ids, if they are wanted."""
    fields: Body = {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}
    if with_ids and sample.finish:
        fields |= {"prompt_token_ids": output.prompt_token_ids, "token_ids": sample.token_ids}
    return fields


def usage(outputs: Sequence[RequestOutput]) -> Body:
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    completion = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def first_error(outputs: Sequence[RequestOutput]) -> str | None:
    return next((sample.error for output in outputs for sample in output.outputs if sample.error), None)
