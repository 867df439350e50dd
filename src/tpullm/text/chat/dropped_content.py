"""Find what a template would leave out of a conversation, by rendering a copy with tracer numbers in it.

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

_FIRST_TRACER = (
    731_059_510_000_000  # A number, so that it can stand for a tool's number as well as end a text.
)
_TRACER = re.compile(r"(73105951\d{7})(?=(.?.?))")


@dataclass(frozen=True)
class Omission:
    what: str
    is_grave: bool = True
    """If it is not, a variant that avoids it is better, but the chat may go ahead."""


class TracedMessages:
    """A conversation with a tracer in each thing that must reach the prompt."""

    def __init__(self, messages: list[Message], first: int) -> None:
        """Trace the messages from `first` on, and number them from there."""
        self._tracers: dict[str, tuple[Omission, tuple[str, ...]]] = {}
        self.messages = [*messages[:first], *map(copy.deepcopy, messages[first:])]
        for index, message in enumerate(self.messages[first:]):
            self._trace_content(message, index)
            for number, call in enumerate(message.get("tool_calls", ())):
                self._trace_call(function_of(call), f"messages[{index}]['tool_calls'][{number}]")

    def __bool__(self) -> bool:
        return bool(self._tracers)

    def omissions(self, text: str) -> list[Omission]:
        """List what is missing from `text`, or shows there only as a dump of its structure."""
        endings = defaultdict(set)
        for tracer, ending in _TRACER.findall(text):
            endings[tracer].add(ending)
        return [
            omission
            for tracer, (omission, dumped) in self._tracers.items()
            if not endings[tracer] or endings[tracer].intersection(dumped)
        ]

    def _trace_content(self, message: Message, index: int) -> None:
        role, content = message["role"], message.get("content")
        omission = Omission(
            f"messages[{index}], whose role is {role!r}", is_grave="tool_calls" not in message
        )
        if has_data(message):
            message["content"] = _planted(content, self._new_tracer(omission))
        elif has_parts(message):
            for part in message["content"]:
                if part != IMAGE:
                    part["text"] += self._new_tracer(omission, dumped=("'}", '"}'))
        elif content or (content == "" and role in TOOL_ROLES):
            tracer = self._new_tracer(omission)
            # A template may take reasoning out of an assistant's text, at either end.
            message["content"] = f"{tracer if role == 'assistant' else ''}{content}{tracer}"

    def _trace_call(self, function: Message, place: str) -> None:
        match function.get("arguments"):
            case dict(arguments):
                tracer = self._new_tracer(Omission(place), dumped=("'}",))
                function["arguments"] = _planted(arguments, tracer) | {tracer: tracer}
            case None:
                function["name"] = f"{function.get('name')}{self._new_tracer(Omission(place))}"
            case str(text):
                malformed = Omission(f"{place}, whose arguments are not a JSON object")
                tracer = self._new_tracer(
                    malformed if json_object(text) is None else Omission(place), dumped=('\\"',)
                )
                function["arguments"] = f'{{"a": "{tracer}"}}'

    def _new_tracer(self, omission: Omission, dumped: tuple[str, ...] = ()) -> str:
        """Make a tracer. `dumped` is what follows it where a template prints a repr, or encodes it twice."""
        tracer = str(_FIRST_TRACER + len(self._tracers))
        self._tracers[tracer] = omission, dumped
        return tracer


def _planted(value: Any, tracer: str) -> Any:
    """Return a value of the same shape, with the tracer in every leaf."""
    match value:
        case dict():
            return {key: _planted(item, tracer) for key, item in (value or {"a": ""}).items()}
        case list():
            return [_planted(item, tracer) for item in value or [""]]
        case str():
            return value + tracer
    return int(tracer)
