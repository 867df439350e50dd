"""Find what a template would leave out of a conversation, by rendering a copy that has numbers planted in it.

Templates skip what they do not expect, without a word. Reasoning, and what an assistant says beside its
calls, they drop on purpose.
"""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tpullm.text.chat.messages import (
    IMAGE,
    TOOL_ROLES,
    Message,
    function_of,
    has_data,
    has_parts,
    json_object,
)

_FIRST = 731_059_510_000_000  # A number, so that it can stand for a tool's number as well as end a text.
_FOUND = re.compile(r"(73105951\d{7})(?=(.?.?))")


@dataclass(frozen=True)
class Loss:
    what: str
    is_grave: bool = True
    """If not, a form that avoids it is better, but the chat may go ahead."""


class Traced:
    """A conversation with a tracer in each thing that must reach the prompt."""

    def __init__(self, messages: list[Message], first: int) -> None:
        """The messages before `first` need not reach it, and the others are numbered from there."""
        self._tracers: dict[str, tuple[Loss, tuple[str, ...]]] = {}
        self.messages = [*messages[:first], *map(copy.deepcopy, messages[first:])]
        for index, message in enumerate(self.messages[first:]):
            self._trace_content(message, index)
            for number, call in enumerate(message.get("tool_calls", ())):
                self._trace_call(function_of(call), f"messages[{index}]['tool_calls'][{number}]")

    def __bool__(self) -> bool:
        return bool(self._tracers)

    def losses(self, text: str) -> list[Loss]:
        """What is missing from `text`, or shows there only as a dump of its form."""
        endings = defaultdict(set)
        for tracer, ending in _FOUND.findall(text):
            endings[tracer].add(ending)
        return [
            loss
            for tracer, (loss, dumped) in self._tracers.items()
            if not endings[tracer] or endings[tracer].intersection(dumped)
        ]

    def _trace_content(self, message: Message, index: int) -> None:
        role, content = message["role"], message.get("content")
        loss = Loss(f"messages[{index}], whose role is {role!r}", is_grave="tool_calls" not in message)
        if has_data(message):
            message["content"] = _planted(content, self._new(loss))
        elif has_parts(message):
            for part in message["content"]:
                if part != IMAGE:
                    part["text"] += self._new(loss, dumped=("'}", '"}'))
        elif content or (content == "" and role in TOOL_ROLES):
            tracer = self._new(loss)
            # A template may take reasoning out of an assistant's text, at either end.
            message["content"] = f"{tracer if role == 'assistant' else ''}{content}{tracer}"

    def _trace_call(self, function: Message, place: str) -> None:
        match function.get("arguments"):
            case dict(arguments):
                tracer = self._new(Loss(place), dumped=("'}",))
                function["arguments"] = _planted(arguments, tracer) | {tracer: tracer}
            case None:
                function["name"] = f"{function.get('name')}{self._new(Loss(place))}"
            case str(text):
                malformed = Loss(f"{place}, whose arguments are not a JSON object")
                tracer = self._new(malformed if json_object(text) is None else Loss(place), dumped=('\\"',))
                function["arguments"] = f'{{"a": "{tracer}"}}'

    def _new(self, loss: Loss, dumped: tuple[str, ...] = ()) -> str:
        """`dumped` is what follows the tracer where a template has printed a repr, or encoded it twice."""
        tracer = str(_FIRST + len(self._tracers))
        self._tracers[tracer] = loss, dumped
        return tracer


def _planted(value: Any, tracer: str) -> Any:
    """A value of the same shape, with the tracer in every leaf."""
    match value:
        case dict():
            return {key: _planted(item, tracer) for key, item in (value or {"a": ""}).items()}
        case list():
            return [_planted(item, tracer) for item in value or [""]]
        case str():
            return value + tracer
    return int(tracer)
