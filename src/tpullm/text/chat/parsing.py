"""Turn a reply's text into an assistant's message. What cannot be read stays in its content."""

import copy
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal

from tpullm.base.resources import without_full_collections
from tpullm.text.chat.call_formats import ReplyFormat
from tpullm.text.chat.messages import Message, json_object
from tpullm.text.chat.response_template import TemplateField
from tpullm.text.chat.scanner import Malformed, Scanner, read_whole, unguarded
from tpullm.text.chat.tools import Tools

ReplyState = Literal["running", "cut", "whole"]
"""Whether a reply is still being written, was cut off, or has ended."""

_Mark = tuple[re.Match[str], TemplateField]
_Value = tuple[TemplateField | None, Any]  # Text that belongs to no field comes with None.
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
_CALL_KEYS = {"type", "id", "name", "arguments", "parameters"}
_ID_LENGTH = 9  # Mistral's templates take no other.


@without_full_collections()
def parse_message(
    format: ReplyFormat,
    text: str,
    *,
    ending: str = "",
    tools: Tools | None = None,
    with_calls: bool = True,
    state: ReplyState = "whole",
    salt: bytes = b"",
) -> Message:
    """Parse a reply. `ending` stopped it and comes after `text`: it may close a field, and is in none.

    If there are `tools`, a call must name one and fit its schema. `salt` goes into the calls' ids.
    """
    parser = _ReplyParser(format, text, ending, tools)
    by_field: dict[TemplateField | None, list[Any]] = defaultdict(list)
    calls: list[Message] = []
    for field, value in parser.values(with_calls, state):
        if field and field.key == "tool_calls":
            calls += value
        else:
            by_field[field].append(value)
    message = copy.deepcopy(format.template.defaults) | {"role": "assistant", "content": ""}
    for field, values in by_field.items():
        key, value = field.key if field else "content", _merged(field, values)
        if value not in ("", [], {}, None):
            message[key] = f"{message[key]}\n{value}" if key == "content" and message[key] else value
    for key in ("content", "reasoning_content"):  # Templates take these as text.
        if not isinstance(message.get(key) or "", str):
            message[key] = json.dumps(message[key], ensure_ascii=False)
    if calls:
        message["tool_calls"] = [_with_id(call, index, salt) for index, call in enumerate(calls)]
    return message


class _ReplyParser:
    """Makes one pass over a text. No stretch is searched twice by one pattern, or read twice."""

    def __init__(self, format: ReplyFormat, text: str, ending: str, tools: Tools | None) -> None:
        self._template, self._tools, self._marked = format.template, tools, format.marked
        self._text, self._limit, self._ended = text + ending, len(text), bool(ending)
        self._ahead: dict[re.Pattern[str], re.Match[str] | None] = {}
        self._call_fields = [field for field in format.template.fields if field.key == "tool_calls"]

    def values(self, with_calls: bool, state: ReplyState) -> Iterator[_Value]:
        rest = self._template.rest
        fields = [field for field in self._template.fields if with_calls or field not in self._call_fields]
        start = position = 0  # Text from `start` on is in no field so far.
        while mark := self._next_mark(fields, position):
            match, field = mark
            try:
                value, end = (None, match.end()) if field is rest else self._region(field, match)
            except Malformed as error:
                position = max(error.position, match.end(), match.start() + 1)
                if rest is None:
                    yield None, unguarded(self._slice(match.start(), self._close_after(field, position)))
                continue
            yield from self._between(start, match.start(), alone=match.start() >= self._limit and not start)
            if with_calls and state != "running" and self._is_open_reasoning(field, match):
                yield from self._calls_in_reasoning(field, match.end(), state) or [(field, value)]
            elif field is not rest:
                yield field, value
            start, position = end, max(end, match.start() + 1)
        yield from self._between(start, self._limit, alone=not start)

    def _next_mark(self, fields: list[TemplateField], position: int) -> _Mark | None:
        """Find the first opening of one of these fields, or the close of the one that has no opening."""
        matches = ((self._next(field.open or field.close, position), field) for field in fields)
        ahead = [(match, field) for match, field in matches if match]
        return min(ahead, key=lambda pair: (pair[0].start(), -pair[0].end(), not pair[1].open), default=None)

    def _is_open_reasoning(self, field: TemplateField, opening: re.Match[str]) -> bool:
        if field.key != "reasoning_content" or not (field.open and field.close) or field.content.scan:
            return False
        return self._next(field.close, opening.end()) is None

    def _calls_in_reasoning(self, reasoning: TemplateField, start: int, state: ReplyState) -> list[_Value]:
        """Return the calls in reasoning that the model forgot to close, with the reasoning around them."""
        values: list[_Value] = []
        position = start
        while mark := self._next_mark([field for field in self._call_fields if field.open], position):
            match, field = mark
            try:
                calls, end = self._region(field, match)
            except Malformed as error:
                position = max(error.position, match.end(), match.start() + 1)
                continue
            values += [(reasoning, unguarded(self._slice(start, match.start())).strip()), (field, calls)]
            start, position = end, max(end, match.start() + 1)
        after = unguarded(self._slice(start, self._limit)).strip()
        # Reasoning that went on after a call until it was cut off was only drafting that call.
        return [*values, (reasoning, after)] if values and not (after and state == "cut") else []

    def _between(self, start: int, end: int, alone: bool) -> Iterator[_Value]:
        rest, text = self._template.rest, self._slice(start, end)
        if rest is None or not text:
            return
        if not alone and rest.spec.get("content_args", {}).get("strip") == "beside_fields":
            text = text.strip()
        try:
            yield rest, self._value(rest, rest.content.parse(text), {})
        except _UNREADABLE:
            yield None, unguarded(text)

    def _region(self, field: TemplateField, opening: re.Match[str]) -> tuple[Any, int]:
        """Return the value of the field that opens here, and where the field ends."""
        start, closing = opening.end(), None
        if field.content.scan:
            value, end = field.content.scan(self._text, start)
            scanner = Scanner(self._text, end)
            closing = field.close and scanner.match(field.close)
            if field.close and not closing and scanner.after_space() < self._limit:
                raise Malformed(end)
        else:
            closing = self._next(field.close, start)
            end = closing.start() if closing else len(self._text)
        after = closing.end() if closing else end
        if field.key == "tool_calls" and field.close and not closing and not self._ended:
            raise Malformed(after)
        named = [*opening.groupdict().items(), *(closing.groupdict().items() if closing else ())]
        groups = {name: unguarded(text) for name, text in named if text is not None}
        try:
            if not field.content.scan:
                value = field.content.parse(self._slice(start, end))
            return self._value(field, value, groups), after
        except _UNREADABLE:
            raise Malformed(after) from None

    def _value(self, field: TemplateField, value: Any, groups: dict[str, str]) -> Any:
        value = field.shaped(value, groups)
        if field.key != "tool_calls":
            return value
        calls = list(self._calls(value, None, field.content.quoted))
        if not calls:
            raise Malformed
        return calls

    def _calls(self, value: Any, id_: object, quoted: bool) -> Iterator[Message]:
        match value:
            case list():
                for item in value:
                    yield from self._calls(item, None, quoted)
            case {"function": dict() | list() as inner}:
                yield from self._calls(inner, value.get("id"), quoted)
            case {"name": str(name)} if name:
                arguments = self._checked(name, self._arguments(value), quoted)
                json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()  # It can go back.
                yield {"id": value.get("id", id_), "name": name, "arguments": arguments}
            case _:
                raise Malformed

    def _arguments(self, call: Message) -> Message:
        """Return a call's arguments. It may leave them out, unless it has another key that may hold them."""
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None and call.keys() <= _CALL_KEYS and (self._marked or self._tools):
            return {}
        arguments = json_object(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise Malformed
        return arguments

    def _checked(self, name: str, written: Message, quoted: bool) -> Message:
        readings = {key: _readings(value, quoted) for key, value in written.items()}
        if self._tools is None:
            return {key: values[0] for key, values in readings.items()}
        if (arguments := self._choose_arguments(name, readings)) is None:
            raise Malformed
        return arguments

    @cached_property
    def _choose_arguments(self) -> Callable[[str, dict[str, list[Any]]], Message | None]:
        from tpullm.text.chat.tool_schemas import CallValidator

        assert self._tools
        return CallValidator(self._tools.schemas, len(self._text)).arguments

    def _close_after(self, field: TemplateField, position: int) -> int:
        """Find where a malformed field ends: after its close, or else where another like it opens."""
        closing, opening = self._next(field.close, position), self._next(field.open, position)
        return min(closing.end() if closing else self._limit, opening.start() if opening else self._limit)

    def _next(self, pattern: re.Pattern[str] | None, position: int) -> re.Match[str] | None:
        if pattern is None or position > len(self._text):
            return None
        if pattern not in self._ahead or ((match := self._ahead[pattern]) and match.start() < position):
            self._ahead[pattern] = pattern.search(self._text, position)
        return self._ahead[pattern]

    def _slice(self, start: int, end: int) -> str:
        return self._text[start : min(end, self._limit)]


def _readings(value: Any, quoted: bool) -> list[Any]:
    """List what an argument may stand for, the likeliest first. Models also put quotes around numbers."""
    if isinstance(value, list) and not quoted:  # These are the values of a tag that was repeated.
        return [[_readings(item, quoted)[0] for item in value], value]
    if not isinstance(value, str):
        return [value]
    try:
        read: Any = read_whole(Scanner(value, python=True))
    except Malformed:
        return [value]
    if isinstance(read, str):
        return [value]
    as_boolean = [bool(read)] if value.strip() in ("0", "1") else []
    return [value, read, *as_boolean] if quoted else [read, value, *as_boolean]


def _merged(field: TemplateField | None, values: list[Any]) -> Any:
    """Join a field's values. The standard keeps only the last unless it repeats, which would lose text."""
    spec = field.spec if field else {}
    is_text = field is None or field.key in ("content", "reasoning_content")
    if (is_text or spec.get("join") is not None) and all(isinstance(value, str) for value in values):
        return "\n".join(filter(None, values)) if spec.get("join") is None else spec["join"].join(values)
    return values if spec.get("repeats") else values[-1]


def _with_id(call: Message, index: int, salt: bytes) -> Message:
    """Give a call an id that depends only on the prompt and the call, so that a seeded run repeats."""
    id_ = call.pop("id")
    if not isinstance(id_, str) or not id_:
        id_ = hashlib.sha256(salt + json.dumps([index, call]).encode()).hexdigest()[:_ID_LENGTH]
    return {"id": id_, "type": "function", "function": call}
