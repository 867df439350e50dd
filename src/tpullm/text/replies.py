"""Read what a model says after a prompt as an assistant's message."""

import hashlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Self

from tpullm.errors import RequestError
from tpullm.outputs import Finish
from tpullm.text.chat.call_formats import ENDINGS, PLAIN, PendingReasoning, ReplyFormat
from tpullm.text.chat.messages import Message
from tpullm.text.chat.parsing import ReplyState, parse_message
from tpullm.text.chat.response_template import ResponseTemplate
from tpullm.text.chat.scanner import GUARD
from tpullm.text.chat.tools import Tools
from tpullm.text.tokenizers.detokenizer import Detokenizer
from tpullm.text.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class ChatDialect:
    """How one model writes its turns under one chat template."""

    tokenizer: Tokenizer
    eos_token_ids: tuple[int, ...]
    format: ReplyFormat
    chat_template: str
    """The template's source, or "" if there is none."""

    @cached_property
    def endings(self) -> list[str]:
        """The texts that may end a turn, the model's own EOS tokens first."""
        special = self.tokenizer.special_token_ids
        eos = [self.tokenizer.token_text(id_) for id_ in self.eos_token_ids if id_ in special]
        return list(dict.fromkeys(filter(None, [*eos, *ENDINGS])))

    @cached_property
    def markers(self) -> dict[int, str]:
        """The special tokens that mean something to the format."""
        spelt = {id_: self.tokenizer.token_text(id_) for id_ in self.tokenizer.special_token_ids}
        mentions = self.format.template.mentions
        return {id_: text for id_, text in spelt.items() if len(text) > 1 and mentions(text)}

    def guarded(self, text: str) -> str:
        """Break up any marker that ordinary tokens spell, so that it is read as text."""
        for marker in self.markers.values():
            text = text.replace(marker, marker[0] + GUARD + marker[1:])
        return text

    def parse(self, text: str, tools: Tools | None) -> Message:
        """Parse a message from text, which may have the turn's opening and ending, or begin in reasoning."""
        format = self.format
        if format.template.anchor and (opening := format.template.anchor.match(text)):
            text = text[opening.end() :]
        end = self._start_of_ending(text)

        def parse(body: str) -> Message:
            salt = hashlib.sha256(body.encode(errors="replace")).digest()
            return parse_message(format, body, ending=text[end:], tools=tools, salt=salt)

        message = parse(text[:end])
        for marks in format.reasoning:
            before, close, _ = text.partition(marks.close)
            is_unopened = close and not marks.resume and marks.open not in before
            if is_unopened and close in message["content"]:
                return parse(marks.open + text[:end])
        return message

    def _start_of_ending(self, text: str) -> int:
        """Find where the endings, and the spaces between them, begin at the end of a text."""
        start = position = len(text)
        while position:
            if ending := next((mark for mark in self.endings if text.endswith(mark, 0, position)), None):
                start = position = position - len(ending)
            elif text[position - 1].isspace():
                position -= 1
            else:
                break
        return start


@dataclass(frozen=True, eq=False)
class Turn:
    """What a chat asks of the assistant's next turn."""

    dialect: ChatDialect
    tools: Tools | None = None
    choice: str | tuple[str] = "auto"
    is_new: bool = False
    """Whether the prompt is known to end where the turn begins."""
    begun: str | None = None
    """What the prompt has of the turn. A replay is told, since it cannot spell its prompts."""
    start: int | None = None
    """Where the reply begins in the prompt's tokens, if a cut turn or a fork's parent sampled the rest."""
    continued: str = ""
    """The text of the message that is continued, with which the prompt ends, or its tokens before `start`."""
    calls_alone: bool = False
    """Whether the reply is either calls or an answer, so that what looks like a call in an answer is none."""


@dataclass(frozen=True, eq=False)
class Reply:
    """Reads the samples of one prompt as messages. Nothing is worked out until it is asked for."""

    turn: Turn
    prompt_ids: tuple[int, ...]
    skip_special_tokens: bool = True
    with_calls: bool = True

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def sampled_ids(self) -> tuple[int, ...]:
        """The prompt's last tokens, if they were sampled as the beginning of this reply."""
        return self.prompt_ids[len(self.written_ids) :]

    @property
    def message_start(self) -> int | None:
        """The position in the prompt at which the message begins, if a chat opened the turn."""
        return len(self.written_ids) if self.turn.is_new else None

    @property
    def written_ids(self) -> tuple[int, ...]:
        """The prompt's tokens before `sampled_ids`."""
        return self.prompt_ids[: self.turn.start]

    @property
    def begun(self) -> str:
        """The text that the prompt has of the reply before `sampled_ids`, such as a <think>."""
        return self._begun or ""

    @cached_property
    def _begun(self) -> str | None:
        """The same as `begun`, or None if the prompt shows no turn that is under way."""
        turn, dialect = self.turn, self.turn.dialect
        if turn.begun is not None:
            return turn.begun
        prompt = dialect.tokenizer.decode(self.written_ids)
        # The template may have trimmed the message, or rewritten it.
        continued = next(filter(prompt.endswith, (turn.continued, turn.continued.strip())), "")
        opening = self._opening(prompt.removesuffix(continued))
        return (opening or "") + continued if continued else opening

    def _opening(self, prompt: str) -> str | None:
        dialect, anchor = self.turn.dialect, self.turn.dialect.format.template.anchor
        if starts := [match.end() for match in anchor.finditer(prompt)] if anchor else []:
            begun = prompt[starts[-1] :]
            # A new turn has only the template's words. Otherwise a message has spelt the anchor.
            is_spelt = self.turn.is_new and not all(word in dialect.chat_template for word in begun.split())
            if not is_spelt and not any(ending in begun for ending in dialect.endings):
                return begun
        for reasoning in dialect.format.reasoning:
            block = rf"{re.escape(reasoning.open)}\s*+(?:{re.escape(reasoning.close)}\s*+)?\Z"
            if match := re.search(block, prompt):
                return match[0]
        return "" if self.turn.is_new else None

    def record(self) -> dict[str, Any] | None:
        """Return what a trace must keep for `recorded_turn`, if anything."""
        format, tools = self.turn.dialect.format, self.turn.tools
        if format is PLAIN and not self.begun and not self.sampled_ids:
            return None
        return {
            "template": format.template.spec,
            "marked": format.marked,
            "is_built_in": format.is_built_in,
            "tools": tools and tools.definitions,
            "with_calls": self.with_calls,
            "begun": self.begun,
            **({"start": self.turn.start} if self.sampled_ids else {}),
            **({"calls_alone": True} if self.turn.calls_alone else {}),
        }

    def pending_reasoning(self) -> PendingReasoning | None:
        """Return the reasoning that was open, or that the model could open, when the reply began."""
        dialect, begun = self.turn.dialect, self.begun.removesuffix(self.turn.continued).lstrip()
        is_in_turn = self._begun is not None or bool(self.turn.continued)
        for marks in dialect.format.reasoning:
            if begun.startswith((marks.open.strip(), marks.close)):
                return None if marks.close in begun else PendingReasoning(marks, has_begun=True)
            # A model may reason if its chat template knows how.
            if is_in_turn and not begun and marks.close in dialect.chat_template:
                return PendingReasoning(marks, has_begun=False)
        return None

    def message(self, token_ids: Sequence[int], finish: Finish | None) -> Message:
        dialect, tools = self.turn.dialect, self.turn.tools
        if tools and self.with_calls and not dialect.format.template.field("tool_calls"):
            warnings.warn(
                "The chat template shows no format of calls that tpullm knows, so any call stays in the "
                "content. Pass tool_call_parser to Engine.",
                stacklevel=4,
            )
        text, ending = self._text([*self.sampled_ids, *token_ids], finish)
        state: ReplyState = "running"
        if finish:
            state = "whole" if finish.reason == "stop" else "cut"
        text, salt = self.begun + text, repr(self.written_ids).encode()
        parse = partial(
            parse_message, dialect.format, text, ending=ending, tools=tools, state=state, salt=salt
        )
        message = parse(with_calls=self.with_calls)
        is_answer = self.turn.calls_alone and message["content"] and "tool_calls" in message
        return parse(with_calls=False) if is_answer else message

    def _text(self, token_ids: Sequence[int], finish: Finish | None) -> tuple[str, str]:
        """Return the reply's text, and the stop string or token that came after it."""
        tokenizer, spelt = self.turn.dialect.tokenizer, ReplyText(self)
        stop = finish.stop_reason if finish and finish.reason == "stop" else ""
        if not isinstance(stop, str):
            return spelt.extend(token_ids[:-1], is_whole=True), tokenizer.token_text(token_ids[-1]) or " "
        text = spelt.extend(token_ids, is_whole=finish is not None)
        if stop:  # The last token completed it.
            last_token_start = len(text) - len(tokenizer.token_text(token_ids[-1]))
            if (start := text.find(stop, max(0, last_token_start - len(stop) + 1))) >= 0:
                return text[:start], stop
        return text, ""


class ReplyText:
    """A reply as the parser reads it: with the format's markers, and with their look-alikes guarded."""

    def __init__(self, reply: Reply) -> None:
        self._dialect = dialect = reply.turn.dialect
        skips_special = reply.skip_special_tokens and dialect.format.is_built_in
        self._decoder = Detokenizer(dialect.tokenizer, reply.written_ids, skips_special)
        self._to_last_marker: list[str] = []
        self._since_marker = ""

    def extend(self, token_ids: Sequence[int], is_whole: bool = False) -> str:
        """Add these tokens, and return all of the text so far."""
        dialect, decoder = self._dialect, self._decoder
        for is_marker, run in groupby(token_ids, dialect.markers.__contains__):
            if is_marker:
                markers = [dialect.markers[id_] for id_ in run]
                self._to_last_marker += [dialect.guarded(self._since_marker), decoder.flush(), *markers]
                self._since_marker = ""
            else:
                self._since_marker += decoder.push_all(list(run))
        if is_whole:
            self._since_marker += decoder.flush()
        return "".join([*self._to_last_marker, dialect.guarded(self._since_marker)])


def recorded_turn(tokenizer: Tokenizer, record: dict[str, Any] | None) -> Turn:
    """Return a turn that reads replies as the recorded request did, and constrains none."""
    if record is None:
        return Turn(ChatDialect(tokenizer, (), PLAIN, ""), begun="")
    template = ResponseTemplate(record["template"])
    format = ReplyFormat(template, None, (), record["marked"], record["is_built_in"])
    try:
        tools = Tools.of(record["tools"])
    except RequestError:  # A trace may hold tools that were never checked.
        tools = None
    return Turn(
        ChatDialect(tokenizer, (), format, ""),
        tools,
        "auto" if record["with_calls"] else "none",
        begun=record["begun"],
        start=record.get("start"),
        calls_alone=record.get("calls_alone", False),
    )
