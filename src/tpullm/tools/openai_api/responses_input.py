"""The body of a request to Responses, rewritten as that of a chat completion."""

from collections.abc import Mapping
from itertools import groupby

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.text.chat.messages import Message
from tpullm.tools.openai_api.request import Body

_LOGPROBS = "message.output_text.logprobs"
_INCLUDABLE = (_LOGPROBS, "reasoning.encrypted_content")  # Reasoning always comes back, in the clear.
_REWRITTEN = ("input", "instructions", "max_output_tokens", "reasoning", "text", "include")
_ITEM = "a message, a function_call, a function_call_output or a reasoning item, given whole"


def as_chat(body: Body) -> Body:
    chat = {key: value for key, value in body.items() if key not in _REWRITTEN}
    system = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    chat["messages"] = system + _messages(body["input"])
    if "max_output_tokens" in body:
        chat["max_tokens"] = check.integer("max_output_tokens", body["max_output_tokens"], 0)

    included = check.items("include", body.get("include", []), "a list")
    for name in included:
        check.choice("each of include", name, _INCLUDABLE)
    chat["logprobs"] = _LOGPROBS in included or bool(body.get("top_logprobs"))

    reasoning = _settings(body, "reasoning", "effort", {"summary": "auto", "context": "auto"})
    if "effort" in reasoning:
        chat["reasoning_effort"] = reasoning["effort"]
    match _settings(body, "text", "format", {"verbosity": "medium"}):
        case {"format": {"type": "json_schema", **described}}:
            chat["response_format"] = {"type": "json_schema", "json_schema": described}
        case {"format": form}:
            chat["response_format"] = form

    for index, tool in enumerate(check.items("tools", body.get("tools", []), "a list")):
        if not isinstance(tool, Mapping) or tool.get("type") != "function":
            raise check.refuse(
                f"tools[{index}]", tool, 'of type "function", since tpullm runs no tool itself'
            )
    match body.get("tool_choice"):
        case {"type": "allowed_tools", **allowed}:
            chat["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    return chat


def _settings(body: Body, key: str, followed: str, defaults: Mapping[str, str]) -> Body:
    """Return a group of settings. All but the one that is `followed` must have their defaults."""
    group = body.get(key, {})
    if not isinstance(group, Mapping):
        raise check.refuse(key, group, "an object")
    asking = {name: value for name, value in group.items() if value not in (None, defaults.get(name))}
    check.names(
        key, asking, [followed], {name: f"it can only be {value!r}" for name, value in defaults.items()}
    )
    return asking


def _messages(items: object) -> list[Message]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    listed = check.items("input", items, "a text or a list of items")
    parts = [_message(item, f"input[{index}]") for index, item in enumerate(listed)]
    messages = []
    for is_assistants, run in groupby(parts, lambda message: message["role"] == "assistant"):
        neighbours = list(run)
        messages += [_one_turn(neighbours)] if is_assistants else neighbours
    return messages


def _one_turn(parts: list[Message]) -> Message:
    """Join an assistant's reasoning, text and calls, which are items of their own."""
    turn: Message = {"role": "assistant", "content": ""}
    for key in ("reasoning_content", "content"):
        if texts := [_text_of(part[key]) for part in parts if part.get(key)]:
            turn[key] = "\n".join(texts)
    return turn | {"tool_calls": [call for part in parts for call in part.get("tool_calls", ())]}


def _text_of(content: str | list[Body]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise RequestError("an assistant's message in input may have only text")
    return "".join(part["text"] for part in content)


def _message(item: object, where: str) -> Message:
    match item:
        case {"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}:
            call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": id_, "output": output}:
            return {"role": "tool", "tool_call_id": id_, "content": _content(output, f"{where}['output']")}
        case {"type": "reasoning", **fields}:
            reasoning = fields.get("content") or fields.get("summary") or ""
            return {"role": "assistant", "reasoning_content": _content(reasoning, where)}
        case {"role": role, "content": content, **others} if others.get("type") in (None, "message"):
            return {"role": role, "content": _content(content, f"{where}['content']")}
    raise check.refuse(where, item, _ITEM)


def _content(content: object, where: str) -> str | list[Body]:
    if isinstance(content, str):
        return content
    listed = check.items(where, content, "a text or a list of parts")
    parts = [_part(part, f"{where}[{index}]") for index, part in enumerate(listed)]
    if len(parts) == 1 and parts[0]["type"] == "text":
        return parts[0]["text"]
    return parts


def _part(part: object, where: str) -> Body:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    raise check.refuse(where, part, "an input_text, an output_text, or an input_image with a data URL")
