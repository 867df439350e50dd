"""Check chat messages, and copy them into the plain data that templates see."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tpullm.base.files import parse_object
from tpullm.errors import RequestError

Message = dict[str, Any]  # JSON data.

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_IMAGE = '{"type": "image", "image": picture}'
_PART_NOTES = ("annotations", "cache_control", "prompt_cache_breakpoint")
IMAGE = {"type": "image"}  # A picture's place, once it has been taken out.
TOOL_ROLES = ("tool", "ipython", "tool_results", "function")
# Templates read an assistant's reasoning under one of the first two names.
REASONING = ("reasoning_content", "thinking", "reasoning")


@runtime_checkable
class Dumpable(Protocol):
    """A Pydantic object, as the messages and calls of the `openai` package are."""

    def model_dump(self) -> dict[str, Any]: ...


Messages = Sequence[Mapping[str, object] | Dumpable]


class SampledMark(NamedTuple):
    """The last turn that is already in tokens. Its message has `mark` for its text."""

    position: int
    mark: str


def read_messages(messages: object) -> list[Message]:
    """Return checked copies, whose content, if any, is a str, a list of parts, or a tool's data."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a non-empty list such as [{_EXAMPLE}], not {messages!r:.80}.")
    copies = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    _match_results_to_calls(copies)
    return copies


def is_chat(prompt: object) -> bool:
    """Tell a list of messages from the other forms of a prompt."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping | Dumpable)


def without_objects(message: Any) -> Any:
    """Return a message with dicts in place of OpenAI's objects, which may be the message or its calls."""
    if not isinstance(message, Mapping):
        if not isinstance(message, Dumpable) or isinstance(message, type):
            return message
        dump = message.model_dump()
        fields = {key: value for key, value in dump.items() if value not in (None, []) or key == "content"}
        fields.pop("parsed", None)  # The client made it from the content.
        if isinstance(fields.get("tool_calls"), list):
            fields["tool_calls"] = list(map(_as_sent, fields["tool_calls"]))
        return fields
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        dumped = [_as_sent(call.model_dump()) if isinstance(call, Dumpable) else call for call in calls]
        return {**message, "tool_calls": dumped}
    return message


def _as_sent(call: object) -> object:
    """Undo the client's order of keys, and drop those that it adds. Some templates print a call whole."""
    match call:
        case {"id": id_, "function": {"name": name, "arguments": arguments}}:
            return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return call


def split_images(messages: object) -> tuple[Any, list[object]]:
    """Return the conversation with a bare {"type": "image"} for each picture, and the pictures in order.

    Whatever else is wrong with it is left for `read_messages` to name.
    """
    if not isinstance(messages, list | tuple):
        return messages, []
    kept: list[object] = []
    images: list[object] = []
    for index, message in enumerate(map(without_objects, messages)):
        if not isinstance(message, Mapping) or not has_parts(message):
            kept.append(message)
            continue
        parts = list(message["content"])
        for i, part in enumerate(parts):
            if (image := _image_of(part, f"messages[{index}]['content'][{i}]")) is not None:
                images.append(image)
                parts[i] = dict(IMAGE)
        kept.append({**message, "content": parts})
    return kept, images


def has_data(message: Mapping[str, Any]) -> bool:
    """Say whether a message holds what a tool returned, as a value that is neither text nor parts."""
    content = message.get("content")
    if message.get("role") not in TOOL_ROLES or content is None or isinstance(content, str):
        return False
    if not isinstance(content, list | tuple) or not content:
        return True
    return not any(map(_is_media, content)) and not all(map(_is_text_part, content))


def has_parts(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), list | tuple) and not has_data(message)


def function_of(call: Message) -> Message:
    """Return the part of a call that has its name and arguments. OpenAI nests it, and others do not."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def json_object(text: str) -> Message | None:
    """Return the object that `text` spells, if it does. A call without arguments may give no text."""
    return parse_object(text.strip() or "{}")


def as_json(value: object, where: str) -> Any:
    """Copy a value in JSON's types. A template comes from a stranger, and may call any object's methods."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} must hold only JSON values: {error}.") from None


def _read_message(message: object, where: str) -> Message:
    message = without_objects(message)
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} is a {type(message).__name__}. Give a dict such as {_EXAMPLE}.")
    fields = {key: value for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str) or not fields["role"]:
        raise RequestError(f'{where} has the role {fields.get("role")!r}. Give a str, such as "user".')
    reasoning = next((fields[key] for key in REASONING if key in fields), None)
    if reasoning is not None:
        fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
    if "content" not in fields and isinstance(fields.get("refusal"), str):
        fields["content"] = fields.pop("refusal")
    content = fields.get("content")
    if has_parts(fields):
        parts = enumerate(fields["content"])
        fields["content"] = [_read_part(part, f"{where}['content'][{i}]") for i, part in parts]
    elif content is None:
        may_be_null = fields["role"] in ("assistant", *TOOL_ROLES) and "function_call" not in fields
        if not (fields.get("tool_calls") or reasoning is not None or ("content" in message and may_be_null)):
            raise RequestError(f'{where} has no "content", only {list(fields)}. Give one such as {_EXAMPLE}.')
    elif not isinstance(content, str) and not has_data(fields):
        kind = type(content).__name__
        raise RequestError(f"{where}['content'] is a {kind}. Give a str or a list of parts.")
    if type(content) is str:  # It may be huge, and needs no copy.
        copied = as_json(fields | {"content": ""}, where) | {"content": content}
    else:
        copied = as_json(fields, where)
    # Templates take even [] for a call.
    if copied.get("tool_calls"):
        _read_calls(copied["tool_calls"], f"{where}['tool_calls']")
    else:
        copied.pop("tool_calls", None)
    return copied


def _read_calls(calls: object, where: str) -> None:
    """Parse in place the arguments that OpenAI gives as JSON text, since most templates write that text."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(
            f"{where} is {calls!r:.80}. Give a list of dicts such as "
            '{"type": "function", "function": {"name": ..., "arguments": ...}}.'
        )
    for function in map(function_of, calls):
        # A malformed call stays as it is, since some templates can show one.
        if isinstance(text := function.get("arguments"), str) and (parsed := json_object(text)) is not None:
            function["arguments"] = parsed


def _match_results_to_calls(messages: list[Message]) -> None:
    """Give each result that names no call the id of the first call that is still open."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for start, end in pairwise([*starts, len(messages)]):
        results = [message for message in messages[start:end] if message["role"] in TOOL_ROLES]
        answered = {str(result["tool_call_id"]) for result in results if "tool_call_id" in result}
        calls = messages[start].get("tool_calls", ())
        open_ids = [call["id"] for call in calls if call.get("id") and str(call["id"]) not in answered]
        unnamed = [result for result in results if "tool_call_id" not in result]
        for result, call_id in zip(unnamed, open_ids, strict=False):
            result["tool_call_id"] = call_id


def _is_media(item: object) -> bool:
    match item:
        case {"type": "image" | "image_url"}:
            return True
        case {"type": str(kind), **others} if kind in others:
            return "audio" in kind or "video" in kind
    return False


def _is_text_part(item: object) -> bool:
    match item:
        case {"type": "text", "text": str(), **others}:
            return all(value is None or key in _PART_NOTES for key, value in others.items())
    return False


def _image_of(part: object, where: str) -> object | None:
    match part:
        case {"type": "image", "image": image} if image is not None:
            return image
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            # Such parts often come straight from someone else, who must not get to name a local file.
            if url[:5].lower() != "data:":
                raise RequestError(
                    f"{where} has the URL {url!r:.80}, and tpullm fetches no URLs. "
                    f"Give a data URL, or {_IMAGE}."
                )
            return url
        case {"type": str(kind), **others} if "image" in kind:
            raise RequestError(
                f"{where} is of type {kind!r} and its other keys are {list(others)}. Give {_IMAGE}, or "
                '{"type": "image_url", "image_url": {"url": data_url}}.'
            )
    return None


def _read_part(part: object, where: str) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)} | str(text):
            return {"type": "text", "text": text}
        case {"type": "image" | "image_url"}:
            return IMAGE
        case {"type": str(kind)} if "audio" in kind or "video" in kind:
            raise RequestError(
                f"{where} is of type {kind!r}, and tpullm takes only text and images. Remove the part."
            )
    raise RequestError(f'{where} is {part!r:.80}. Give a part such as {{"type": "text", "text": "Hello"}}.')
