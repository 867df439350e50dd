"""The other forms in which a template may want the same message. Each returns a copy, or the message."""

import itertools
import json
from collections.abc import Callable, Iterator

from tpullm.text.chat.messages import IMAGE, REASONING, Message, function_of, has_data, has_parts

Form = Callable[[Message], Message]


def forms_of(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation as it is, and then with each mix of the changes that bear on it."""
    choices = [
        [None, *(form for form in forms if any(form(message) is not message for message in messages))]
        for forms in _CHOICES
    ]
    for mix in itertools.product(*choices):
        changed = messages
        for form in filter(None, mix):
            changed = [form(message) for message in changed]
        yield changed


def parts_as_text(message: Message) -> Message:
    if not has_parts(message) or IMAGE in message["content"]:
        return message
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


def _others_parts_as_text(message: Message) -> Message:
    """Some templates that take a user's parts take only a str, or one part, from the other roles."""
    return message if message["role"] == "user" else parts_as_text(message)


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _no_content_as_text(message: Message) -> Message:
    return message if "content" in message else message | {"content": ""}


def _no_content_as_null(message: Message) -> Message:
    """Some templates show calls only where the content is None."""
    if "tool_calls" in message and not message.get("content"):
        return message | {"content": None}
    return _no_content_as_text(message)


def _arguments_as_text(message: Message) -> Message:
    def changed(call: Message) -> Message:
        function = function_of(call)
        if not isinstance(function.get("arguments"), dict):
            return call
        written = function | {"arguments": _json(function["arguments"])}
        return written if function is call else call | {"function": written}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [changed(call) for call in message["tool_calls"]]}


def _data_as_text(message: Message) -> Message:
    return message | {"content": _json(message["content"])} if has_data(message) else message


def _preamble_as_reasoning(message: Message) -> Message:
    """gpt-oss has one place for what is said before a call, and objects to two things for it."""
    if "tool_calls" not in message or not all(
        isinstance(message.get(key), str) for key in ("content", "thinking")
    ):
        return message
    said = f"{message['thinking']}\n\n{message['content']}"
    return message | dict.fromkeys(REASONING[:2], said) | {"content": ""} if message["content"] else message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_CHOICES: tuple[tuple[Form, ...], ...] = (
    (_preamble_as_reasoning,),
    (_developer_as_system,),
    (_no_content_as_text, _no_content_as_null),
    (_arguments_as_text,),
    (_data_as_text,),
    (_others_parts_as_text, parts_as_text),
)
