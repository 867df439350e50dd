"""OpenAI's three kinds of request. Each turns a body into the engine's requests, and their outputs back."""

import json
import reprlib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from tpullm.base.arguments import request_check as check
from tpullm.engine.drivers.pooling import Embedding, embedder
from tpullm.engine.model import LoadedModel
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from tpullm.params import MAX_SAMPLES, SamplingParams, StructuredOutputsParams
from tpullm.text.chat.messages import Message, function_of
from tpullm.text.chat.tools import Tools, read_tools
from tpullm.text.chat_prompts import Chat
from tpullm.text.prompts import ParsedPrompt, split_prompts
from tpullm.text.replies import Reply
from tpullm.text.tokenizers.tokenizer import Detokenizer, Tokenizer
from tpullm.tools.openai_api.fields import AS_IN_SAMPLING_PARAMS, CHAT, EMBEDDINGS, read_fields

Body = dict[str, Any]

_ALLOWED_TOOLS = '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
_BESIDE_SCHEMA = {"description", "strict"}

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The template of gpt-oss prints any word, but the model was trained on these.
_HARMONY_MARK, _HARMONY_EFFORTS = "<|channel|>analysis", ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")  # The first is Qwen's and Gemma's, and the second DeepSeek's.
_GREETING = [{"role": "user", "content": "Hello"}]


class ChatRequest:
    def __init__(self, body: Body, defaults: SamplingParams, validator: RequestValidator) -> None:
        count = check.integer("top_logprobs", body.get("top_logprobs", 0), 0)
        if not (is_scored := _flag(body, "logprobs")) and count:
            raise RequestError("top_logprobs needs logprobs to be true")
        self._params = replace(_sampling_params(body, defaults), logprobs=count if is_scored else None)
        prompt = _chat_prompt(body, validator)
        assert prompt.turn
        self._tokenizer = prompt.turn.dialect.tokenizer
        self._several_calls = _flag(body, "parallel_tool_calls", default=True)
        self._with_ids = _flag(body, "return_token_ids")
        self.specs = [validator.spec(prompt, self._params)]

    def respond(self, outputs: Sequence[RequestOutput]) -> Body:
        choices, num_top = [], self._params.logprobs
        for sample in outputs[0].outputs:
            message, ending = dict(sample.message), _ending(outputs[0], sample, self._with_ids)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = list(map(_openai_call, calls if self._several_calls else calls[:1]))
                message["content"] = message["content"] or None
                if sample.finish_reason == "stop":
                    ending["finish_reason"] = "tool_calls"
            scores = None if num_top is None else chat_logprobs(self._tokenizer, sample, num_top)
            choices.append({"index": sample.index, "message": message, "logprobs": scores, **ending})
        return {"object": "chat.completion", "choices": choices, "usage": _usage(outputs)}


class CompletionRequest:
    def __init__(
        self, body: Body, defaults: SamplingParams, model: LoadedModel, validator: RequestValidator
    ) -> None:
        self._tokenizer, self._echo, count = model.tokenizer, _flag(body, "echo"), body.get("logprobs")
        params = _sampling_params(body, defaults)
        self._params = params = replace(params, logprobs=count, prompt_logprobs=count if self._echo else None)
        best_of = check.integer("best_of", body.get("best_of", params.n), params.n, MAX_SAMPLES)
        if best_of > params.n:  # Candidates are ranked by logprobs, whether or not the response shows them.
            params = replace(params, n=best_of, logprobs=count or 0)
        salt = check.optional_text("cache_salt", body.get("cache_salt"))
        prompts = map(validator.read, _prompts("prompt", body))
        self.specs = [validator.spec(replace(prompt, cache_salt=salt), params) for prompt in prompts]
        self._with_ids = _flag(body, "return_token_ids") or model.tokenizer is None

    def respond(self, outputs: Sequence[RequestOutput]) -> Body:
        """Return `n` choices for each prompt: the likeliest, if `best_of` had more sampled."""
        tokenizer, params = self._tokenizer, self._params
        choices: list[Body] = []
        for output in outputs:
            echoed = None
            if self._echo:
                echoed = output.prompt or (tokenizer.decode(output.prompt_token_ids) if tokenizer else "")
            samples = output.outputs
            if len(samples) > params.n:
                samples = sorted(samples, key=_mean_logprob, reverse=True)[: params.n]
            for sample in samples:
                choice = {"index": len(choices), "text": (echoed or "") + sample.text, "logprobs": None}
                if params.logprobs is not None:
                    skips_special = params.skip_special_tokens
                    choice["logprobs"] = completion_logprobs(tokenizer, output, sample, echoed, skips_special)
                choices.append(choice | _ending(output, sample, self._with_ids))
        return {"object": "text_completion", "choices": choices, "usage": _usage(outputs)}


class EmbeddingRequest:
    def __init__(self, body: Body, model: LoadedModel, validator: RequestValidator) -> None:
        self._encoding = body.get("encoding_format", "float")
        check.choice("encoding_format", self._encoding, ["float", "base64"])
        prompt_name = check.optional_text("prompt_name", body.get("prompt_name"))
        self._pooler = embedder(model, None, None, body.get("dimensions"), prompt_name=prompt_name)
        self.specs = [self._pooler.spec(validator, prompt, None, None) for prompt in _prompts("input", body)]

    def respond(self, outputs: Sequence[RequestOutput]) -> Body:
        data = []
        for index, result in enumerate(map(self._pooler.result, outputs)):
            if not isinstance(result.outputs, Embedding):
                raise RequestError(result.error)
            vector = np.array(result.outputs.embedding, "<f4")
            values = vector.tolist() if self._encoding == "float" else b64encode(vector.tobytes()).decode()
            data.append({"index": index, "object": "embedding", "embedding": values})
        return {"object": "list", "data": data, "usage": _usage(outputs)}


OpenAIRequest = ChatRequest | CompletionRequest | EmbeddingRequest


def read_request(
    url: object, body: object, defaults: SamplingParams, model: LoadedModel, validator: RequestValidator
) -> OpenAIRequest:
    """Return the request that a body makes, or raise RequestError. A null counts as absent."""
    fields = read_fields(url, body)
    if url == CHAT:
        return ChatRequest(fields, defaults, validator)
    if url == EMBEDDINGS:
        return EmbeddingRequest(fields, model, validator)
    return CompletionRequest(fields, defaults, model, validator)


def _chat_prompt(body: Body, validator: RequestValidator) -> ParsedPrompt:
    tools, template = read_tools(body.get("tools")) or [], body.get("chat_template")
    if any(tool.get("type") == "custom" for tool in tools):
        raise RequestError('a tool of type "custom" takes free text; make it a function of one string')
    allowed, choice = _allowed_tools(tools, body.get("tool_choice", "auto"))
    chat = validator.chats.chat(tools, choice, template, body.get("chat_template_kwargs"))
    if "reasoning_effort" in body:
        chat = _with_reasoning_effort(chat, body["reasoning_effort"])
    prompt = chat.prompt(
        body["messages"],
        add_generation_prompt=_flag(body, "add_generation_prompt", default=True),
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


def _prompts(key: str, body: Body) -> Sequence[object]:
    """Return texts and lists of ids, and never dicts, which could name a file to read."""
    prompts = split_prompts(body[key])
    if not prompts or not all(isinstance(prompt, (str, list)) for prompt in prompts):
        raise check.refuse(key, body[key], "a text, a list of token ids, or a list of either")
    return prompts


def _flag(body: Body, key: str, default: bool = False) -> bool:
    return check.flag(key, body.get(key, default))


def _sampling_params(body: Body, defaults: SamplingParams) -> SamplingParams:
    fields = {key: body[key] for key in AS_IN_SAMPLING_PARAMS if key in body}
    if "max_completion_tokens" in body:
        fields["max_tokens"] = body["max_completion_tokens"]
    if type(body.get("top_p")) is int and body["top_p"] == 0:  # The smallest nucleus is the likeliest token.
        fields |= {"top_p": 1, "top_k": 1}
    if isinstance(bias := body.get("logit_bias"), Mapping):
        bias = {int(key) if key.isdecimal() and len(key) < 10 else key: value for key, value in bias.items()}
    return replace(defaults, **fields, logit_bias=bias, structured_outputs=_structured_outputs(body))


def _structured_outputs(body: Body) -> StructuredOutputsParams | None:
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


def _openai_call(call: Body) -> Body:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _ending(output: RequestOutput, sample: CompletionOutput, with_ids: bool) -> Body:
    ids = {"prompt_token_ids": output.prompt_token_ids, "token_ids": sample.token_ids} if with_ids else {}
    return {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason, **ids}


def _mean_logprob(sample: CompletionOutput) -> float:
    return (sample.cumulative_logprob or 0.0) / max(1, len(sample.token_ids))


def _usage(outputs: Sequence[RequestOutput]) -> Body:
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    completion = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _with_reasoning_effort(chat: Chat, effort: object) -> Chat:
    """Set the effort in whichever variables the template reads, or raise RequestError if that does nothing.

    A model that has no levels of effort reasons at any but "none".
    """
    source = chat.turn.dialect.chat_template
    check.choice("reasoning_effort", effort, _HARMONY_EFFORTS if _HARMONY_MARK in source else _EFFORTS)
    should_reason = effort != "none"
    settings = {"reasoning_effort": effort, **dict.fromkeys(_SWITCHES, should_reason)}
    for name, value in settings.items():
        if chat.variables.get(name, value) != value:
            raise RequestError(
                f"reasoning_effort={effort!r} contradicts {name} in chat_template_kwargs; give only one"
            )
    chat = replace(chat, variables={**chat.variables, **settings})

    prompt = _first_turn(chat, should_reason)
    is_heeded = "reasoning_effort" in source or prompt.text != _first_turn(chat, not should_reason).text
    pending = Reply(prompt.turn or chat.turn, prompt.layout.token_ids).pending_reasoning()
    reasons = should_reason if is_heeded else pending is not None
    if reasons != should_reason:
        cause = "cannot turn reasoning off" if reasons else "shows no reasoning"
        raise RequestError(
            f"reasoning_effort={effort!r} would do nothing, since the chat template {cause}; leave it out"
        )
    return chat


def _first_turn(chat: Chat, switched_on: bool) -> ParsedPrompt:
    """Return the prompt of a first turn, with the template's switches for reasoning on or off."""
    variables = {**chat.variables, **dict.fromkeys(_SWITCHES, switched_on)}
    return replace(chat, variables=variables).prompt(_GREETING)


# Logprobs in OpenAI's two forms: a list of tokens for a chat, and columns for a completion

_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for -inf, which JSON lacks."""
_MOST_COMPOSED = 4
"""How many characters of a prompt a tokenizer's normalization may make into one."""


def chat_logprobs(tokenizer: Tokenizer, sample: CompletionOutput, num_top: int) -> dict[str, Any]:
    def described(token_id: int, entry: Logprobs) -> dict[str, Any]:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": _finite(entry[token_id]), "bytes": list(data)}

    content = []
    for token_id, entry in zip(sample.token_ids, sample.logprobs or (), strict=True):
        top = [described(other, entry) for other in _best_first(entry)[:num_top]]
        content.append({**described(token_id, entry), "top_logprobs": top})
    return {"content": content}


def completion_logprobs(
    tokenizer: Tokenizer | None,
    output: RequestOutput,
    sample: CompletionOutput,
    echoed: str | None,
    skip_special_tokens: bool,
) -> dict[str, Any]:
    """Return the columns of a sample, after those of its prompt if that is `echoed` as this text."""
    prompt_ids = [] if echoed is None else output.prompt_token_ids
    token_ids = prompt_ids + sample.token_ids
    entries = [*(output.prompt_logprobs or ()), *(sample.logprobs or ())]
    offsets = [0] * len(token_ids)
    if tokenizer:
        pieces = _pieces(tokenizer, output.prompt_token_ids, sample.token_ids, skip_special_tokens)
        starts = list(accumulate(map(len, pieces), initial=0))[:-1]
        offsets = _offsets_in_prompt(_pieces(tokenizer, [], prompt_ids, False), echoed or "")
        # A stop string is cut from the text, and its tokens are kept.
        offsets += [len(echoed or "") + min(start, len(sample.text)) for start in starts]
    scored = zip(token_ids, entries, strict=True)
    return {
        "tokens": [_spelling(tokenizer, token_id) for token_id in token_ids],
        "token_logprobs": [entry and _finite(entry[token_id]) for token_id, entry in scored],
        "top_logprobs": [entry and _by_spelling(tokenizer, entry) for entry in entries],
        "text_offset": offsets,
    }


def _spelling(tokenizer: Tokenizer | None, token_id: int) -> str:
    """Return a token's text, or as OpenAI does its bytes, if they are only a part of a character."""
    if tokenizer is None:
        return f"token_id:{token_id}"
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _by_spelling(tokenizer: Tokenizer | None, entry: Logprobs) -> dict[str, float]:
    """Key logprobs by spelling. Of tokens with the same bytes, all but the likeliest go by their ids."""
    logprobs: dict[str, float] = {}
    for token_id in _best_first(entry):
        spelling = _spelling(tokenizer, token_id)
        logprobs[_spelling(None, token_id) if spelling in logprobs else spelling] = _finite(entry[token_id])
    return logprobs


def _pieces(
    tokenizer: Tokenizer, before: Sequence[int], token_ids: Sequence[int], skip_special_tokens: bool
) -> list[str]:
    """Return the text that each token adds. A split character belongs to the token that ends it."""
    decoder = Detokenizer(tokenizer, before, skip_special_tokens)
    pieces: list[str] = []
    for token_id in token_ids:
        data = b"" if decoder.skipped_text(token_id) else tokenizer.token_bytes(token_id)
        begins_character = data and not 0x80 <= data[0] < 0xC0
        if pieces and begins_character:
            pieces[-1] += decoder.flush()  # The character before it was never finished.
        pieces.append(decoder.push(token_id))
    return pieces


def _offsets_in_prompt(pieces: Sequence[str], prompt: str) -> list[int]:
    """Find each piece in the prompt. A tokenizer may have added a BOS and a space, or normalized it."""
    offsets, end, slack = [], 0, 0
    for piece in pieces:
        has_added_space = end == 0 and not prompt.startswith(piece)
        wanted = piece.removeprefix(" ") if has_added_space else piece
        start = prompt.find(wanted, end, end + slack + len(wanted))
        offsets.append(max(start, end))
        if start < 0:
            slack += _MOST_COMPOSED * len(wanted)
        elif wanted:
            end, slack = start + len(wanted), 0
    return offsets


def _best_first(entry: Logprobs) -> list[int]:
    return sorted(entry, key=lambda token_id: entry[token_id].rank)


def _finite(score: Logprob) -> float:
    return max(score.logprob, _IMPOSSIBLE)
