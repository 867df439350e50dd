"""Render a conversation with a chat template, in the variant of its messages that the template expects."""

import copy
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tpullm.base.resources import without_full_collections
from tpullm.errors import RequestError
from tpullm.text.chat.control_tokens import TemplateStructure
from tpullm.text.chat.messages import (
    IMAGE,
    REASONING,
    TOOL_ROLES,
    Message,
    SampledMark,
    function_of,
    has_data,
    has_parts,
    json_object,
)
from tpullm.text.chat.sandbox import Deadline, JinjaProgram, Objection, TemplateFailure

Rewrite = Callable[[Message], Message]
"""A rewrite returns a changed copy of a message, or the message itself if there is nothing to change."""

_SAMPLE_TEXT = "TPULLM_SAMPLE"
# A tracer is a number, so that it can stand for a tool's number as well as end a text.
_FIRST_TRACER = 731_059_510_000_000
_TRACER = re.compile(r"(73105951\d{7})(?=(.?.?))")


class ChatTemplate:
    """A compiled template, and what it makes of tools and of each form of content."""

    def __init__(self, source: str) -> None:
        self._program = JinjaProgram(source)
        self.variables = self._program.variables
        # Given the form that it does not expect, a template prints a list's repr, or nothing at all.
        self._takes_parts = self._shows([{"type": "text", "text": _SAMPLE_TEXT}])
        needs_parts = self._takes_parts and not self._shows(_SAMPLE_TEXT)
        self._adaptations: list[Rewrite] = [_text_as_part] if needs_parts else []
        if self._needs_reasoning_as_part():
            self._adaptations.append(_reasoning_as_part)
        granite_30_roles = {"assistant_tool_call", "tool_response"}
        if granite_30_roles <= self._program.literals:
            self._adaptations.append(_tool_as_tool_response)

    @without_full_collections()
    def render(
        self, messages: list[Message], variables: Mapping[str, object], sampled: SampledMark | None = None
    ) -> str:
        """Return the chat's text, or only what follows the `sampled` turn."""
        if not self._takes_parts:
            messages = [_parts_as_text(message) for message in messages]
            if any(map(has_parts, messages)):
                raise RequestError(
                    "A message has a part of type 'image', and the chat template takes only text."
                )
        deadline = Deadline(len(messages))

        def run(variant: list[Message]) -> str:
            text = self._program.run({**variables, "messages": self._adapted(variant)}, deadline)
            return _after_mark(text, sampled.mark) if sampled else text

        return _render_best_variant(messages, run, sampled.position + 1 if sampled else 0)

    def structure(self, named_tokens: Mapping[str, str]) -> TemplateStructure:
        """Find what the template writes by itself, by rendering a short chat."""

        def chat(content: object) -> str:
            messages: list[Message] = [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": _SAMPLE_TEXT},
                {"role": "user", "content": content},
            ]
            return self._try({**named_tokens, "messages": self._adapted(messages), "tools": []})

        plain = chat(_SAMPLE_TEXT)
        pictured = chat([IMAGE, {"type": "text", "text": _SAMPLE_TEXT}]) if self._takes_parts else plain
        between_turns = plain.partition(_SAMPLE_TEXT)[2].rpartition(_SAMPLE_TEXT)[0]
        between_turns += named_tokens.get("eos_token", "")
        return TemplateStructure(
            self._program.literals, plain, pictured, between_turns, self._program.deletions
        )

    def _adapted(self, messages: list[Message]) -> list[Message]:
        for adapt in self._adaptations:
            messages = list(map(adapt, messages))
        return messages

    def _needs_reasoning_as_part(self) -> bool:
        """Say whether reasoning is shown only as a part of the content, as Ministral 3's template does."""
        answer = {"role": "assistant", "content": "Hi", **dict.fromkeys(REASONING, _SAMPLE_TEXT)}

        def shown(message: Message) -> str:
            return self._try({"messages": [{"role": "user", "content": "Hi"}, message], "tools": None})

        if "[THINK]" not in self._program.literals or _SAMPLE_TEXT in shown(answer):
            return False
        return f"[THINK]{_SAMPLE_TEXT}" in shown(_reasoning_as_part(answer))

    def _shows(self, content: object) -> bool:
        """Say whether content of this form comes out as its bare text."""
        text = self._try({"messages": [{"role": "user", "content": content}], "tools": None})
        return _SAMPLE_TEXT in text and f"'{_SAMPLE_TEXT}'" not in text and f'"{_SAMPLE_TEXT}"' not in text

    @without_full_collections()
    def _try(self, variables: Mapping[str, object]) -> str:
        """Render a sample chat, and return nothing if the template refuses it."""
        try:
            return self._program.run({"bos_token": "", "eos_token": "", **variables}, Deadline())
        except TemplateFailure:
            return ""


compile_template = functools.lru_cache(maxsize=32)(ChatTemplate)


def _text_as_part(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _reasoning_as_part(message: Message) -> Message:
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, *(_text_as_part(message).get("content") or ())]}


def _tool_as_tool_response(message: Message) -> Message:
    return message | {"role": "tool_response"} if message["role"] == "tool" else message


def _after_mark(text: str, mark: str) -> str:
    if mark not in text:
        raise TemplateFailure(
            "The chat template leaves out the assistant's turn once messages follow it, so they cannot "
            "be appended. Pass a chat_template that keeps it."
        )
    return text.rpartition(mark)[2]


class _Omission(NamedTuple):
    what: str
    is_grave: bool = True
    """If it is not, a variant that avoids it is better, but the chat may go ahead."""


class _TracedMessages:
    """A conversation with a tracer in each thing that must reach the prompt.

    Templates skip what they do not expect, without a word. Reasoning, and what an assistant says beside its
    calls, they drop on purpose.
    """

    def __init__(self, messages: list[Message], first: int) -> None:
        """Trace the messages from `first` on, and number them from there."""
        self.tracers: dict[str, tuple[_Omission, tuple[str, ...]]] = {}
        self.messages = [*messages[:first], *map(copy.deepcopy, messages[first:])]
        for index, message in enumerate(self.messages[first:]):
            self._trace_content(message, index)
            for number, call in enumerate(message.get("tool_calls", ())):
                self._trace_call(function_of(call), f"messages[{index}]['tool_calls'][{number}]")

    def omissions(self, text: str) -> list[_Omission]:
        """List what is missing from `text`, or shows there only as a dump of its structure."""
        endings = defaultdict(set)
        for tracer, ending in _TRACER.findall(text):
            endings[tracer].add(ending)
        return [
            omission
            for tracer, (omission, dumped) in self.tracers.items()
            if not endings[tracer] or endings[tracer].intersection(dumped)
        ]

    def _trace_content(self, message: Message, index: int) -> None:
        role, content = message["role"], message.get("content")
        place = f"messages[{index}], whose role is {role!r}"
        omission = _Omission(place, is_grave="tool_calls" not in message)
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
                # Only the key tells of a dump, since LFM2.5 writes a nested value as Python does.
                tracer = self._new_tracer(_Omission(place), dumped=("':",))
                function["arguments"] = _planted(arguments, tracer) | {tracer: tracer}
            case None:
                function["name"] = f"{function.get('name')}{self._new_tracer(_Omission(place))}"
            case str(text):
                if json_object(text) is None:
                    place += ", whose arguments are not a JSON object"
                tracer = self._new_tracer(_Omission(place), dumped=('\\"',))
                function["arguments"] = f'{{"a": "{tracer}"}}'

    def _new_tracer(self, omission: _Omission, dumped: tuple[str, ...] = ()) -> str:
        """Make a tracer. `dumped` is what follows it where a template prints a repr, or encodes it twice."""
        tracer = str(_FIRST_TRACER + len(self.tracers))
        self.tracers[tracer] = omission, dumped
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


def _render_best_variant(messages: list[Message], run: Callable[[list[Message]], str], first: int) -> str:
    """Return the text of the first variant that omits nothing from `first` on, or else nothing grave."""
    results: list[tuple[str, list[_Omission]]] = []
    errors: list[TemplateFailure] = []
    for variant in _variants(messages):
        try:
            text = run(variant)
        except TemplateFailure as error:
            errors.append(error)
            continue
        omissions = _omissions(variant, run, first)
        if not omissions:
            return text
        results.append((text, omissions))
    if not results:
        clearest = next((error for error in errors if isinstance(error.__cause__, Objection)), errors[0])
        raise RequestError(*clearest.args) from clearest.__cause__
    text, omissions = min(results, key=lambda result: _severity(result[1]))
    if grave := next((omission for omission in omissions if omission.is_grave), None):
        where = " after the sampled turn" if first else ""
        raise RequestError(
            f"The chat template has no place for {grave.what}{where}, so the model would not see it. "
            "Put its text in another message, or pass a chat_template that shows it."
        )
    return text


def _severity(omissions: list[_Omission]) -> tuple[int, int]:
    return sum(omission.is_grave for omission in omissions), len(omissions)


def _omissions(variant: list[Message], run: Callable[[list[Message]], str], first: int) -> list[_Omission]:
    try:
        traced = _TracedMessages(variant, first)
        return traced.omissions(run(traced.messages)) if traced.tracers else []
    except RecursionError:
        raise RequestError("A message holds data that is nested too deeply. Give it as JSON text.") from None
    except TemplateFailure:  # It objects to a tracer, so it does read what holds one.
        return []


def _variants(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation as it is, and then with each mix of the rewrites that bear on it."""

    def applies(rewrite: Rewrite) -> bool:
        return any(rewrite(message) is not message for message in messages)

    choices = [[None, *filter(applies, rewrites)] for rewrites in _REWRITES]
    for mix in itertools.product(*choices):
        changed = messages
        for rewrite in filter(None, mix):
            changed = [rewrite(message) for message in changed]
        yield changed


def _parts_as_text(message: Message) -> Message:
    if not has_parts(message) or IMAGE in message["content"]:
        return message
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


def _others_parts_as_text(message: Message) -> Message:
    """Suit templates that take parts from a user, and only a str from the other roles."""
    return message if message["role"] == "user" else _parts_as_text(message)


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _no_content_as_text(message: Message) -> Message:
    return message if "content" in message else message | {"content": ""}


def _no_content_as_null(message: Message) -> Message:
    """Suit templates that show calls only where the content is None."""
    if "tool_calls" in message and not message.get("content"):
        return message | {"content": None}
    return _no_content_as_text(message)


def _arguments_as_text(message: Message) -> Message:
    def changed(call: Message) -> Message:
        function = function_of(call)
        if not isinstance(function.get("arguments"), dict):
            return call
        written = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return written if function is call else call | {"function": written}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [changed(call) for call in message["tool_calls"]]}


def _data_as_text(message: Message) -> Message:
    if has_data(message):
        return message | {"content": json.dumps(message["content"], ensure_ascii=False)}
    return message


def _preamble_as_reasoning(message: Message) -> Message:
    """Suit gpt-oss, which has one place for what is said before a call, and refuses two things for it."""
    match message:
        case {"tool_calls": _, "thinking": str(thinking), "content": str(content)} if content:
            return message | dict.fromkeys(REASONING[:2], f"{thinking}\n\n{content}") | {"content": ""}
    return message


_REWRITES: tuple[tuple[Rewrite, ...], ...] = (
    (_preamble_as_reasoning,),
    (_developer_as_system,),
    (_no_content_as_text, _no_content_as_null),
    (_arguments_as_text,),
    (_data_as_text,),
    (_others_parts_as_text, _parts_as_text),
)
