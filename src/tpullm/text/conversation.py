"""A conversation that is kept in tokens, so that what was sampled is never tokenized again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tpullm.base.arguments import request_check as check
from tpullm.batch.choices import Choices
from tpullm.batch.media import Layout, Span
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.text.chat.messages import Message, read_messages, split_images
from tpullm.text.chats import Chat, Chats, SavedChat
from tpullm.text.glue import glue, stand_in
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.replies import Reply


@dataclass(frozen=True)
class _Sampled:
    """One of the assistant's turns."""

    start: int
    logprobs: tuple[float, ...]
    message: Message
    is_cut: bool
    choices: Choices | None
    """Of this turn and all before it, unless one of them recorded none."""

    @property
    def end(self) -> int:
        return self.start + len(self.logprobs)


@dataclass(frozen=True, eq=False, repr=False)
class Conversation:
    """Made by `engine.conversation`. It never changes, and is a prompt for `generate` and `add_request`."""

    _source: Chat | SavedChat
    """It is saved if the conversation was unpickled."""
    _layout: Layout
    _given: tuple[tuple[Message, ...], ...]
    """The caller's messages: those before each sampled turn, and those after the last."""
    _turns: tuple[_Sampled, ...] = ()

    @property
    def messages(self) -> list[Message]:
        """A copy, in the form that `chat` takes."""
        messages = list(self._given[0])
        for turn, after in zip(self._turns, self._given[1:], strict=True):
            messages += [turn.message, *after]
        return _copied(messages)

    @property
    def token_ids(self) -> list[int]:
        """After messages, they end with the opening of the assistant's turn."""
        return list(self._layout.token_ids)

    @property
    def loss_mask(self) -> list[int]:
        """1 for each token that was sampled, and 0 for the others."""
        mask = [0] * len(self._layout.token_ids)
        for turn in self._turns:
            mask[turn.start : turn.end] = [1] * len(turn.logprobs)
        return mask

    @property
    def logprobs(self) -> list[float]:
        """Each sampled token's, or NaN if its request asked for none. The others have 0."""
        logprobs = [0.0] * len(self._layout.token_ids)
        for turn in self._turns:
            logprobs[turn.start : turn.end] = turn.logprobs
        return logprobs

    @property
    def choices(self) -> Choices | None:
        """For `engine.model.choices`, if every turn was sampled with `record_choices=True`."""
        latest = self._turns[-1].choices if self._turns else None
        return latest and replace(latest, num_tokens=len(self._layout.token_ids))

    def with_output(self, completion: CompletionOutput) -> "Conversation":
        """Add a sample of this conversation, with its ids as they are. It continues a turn that was cut."""
        before = self._layout.token_ids
        _check_completion(completion, before)
        ids, entries = completion.token_ids, completion.logprobs
        logprobs = (
            [e[id_].logprob for id_, e in zip(ids, entries, strict=True)]
            if entries
            else [math.nan] * len(ids)
        )
        layout = _joined(self._layout, Layout(tuple(ids)))
        given, turns, start = (*self._given, ()), self._turns, len(before)
        if self._is_cut:
            given, turns, start = self._given, turns[:-1], turns[-1].start
            logprobs = [*self._turns[-1].logprobs, *logprobs]
        if completion.message_start == start:
            message = _copied(completion.message)
        else:  # It was sampled from bare ids, so it was read without the chat's template and tools.
            turn = replace(self._chat.turn, is_new=True)
            reply = Reply(turn, before[:start], with_calls=turn.choice != "none")
            message = reply.message(layout.token_ids[start:], completion.finish)
        sampled = _Sampled(
            start,
            tuple(logprobs),
            message,
            completion.finish_reason != "stop",
            self._with_choices(completion.choices),
        )
        return Conversation(self._chat, layout, given, (*turns, sampled))

    def with_messages(self, messages: Sequence[Mapping[str, object]]) -> "Conversation":
        """Add a tool's results or a user's words, and open the assistant's next turn."""
        given = (*self._given[:-1], (*self._given[-1], *_checked(messages)))
        chat = self._chat
        if not self._turns:
            return start_conversation(chat, given[0])
        history = list(given[0])
        for turn, after in zip(self._turns[:-1], given[1:], strict=False):
            history += [stand_in(turn.message, chat), *after]
        history, _ = chat.split_images(history)
        new, images = chat.split_images(given[-1])
        last = self._turns[-1]
        kept = _until(self._layout, last.end)
        ending, text = glue(chat, history, last.message, kept.token_ids[last.start :], new)
        added = chat.lay_out(text, images, last.end, after=ending)
        return Conversation(chat, _joined(kept, added), given, self._turns)

    def with_tool_choice(self, tool_choice: str | Mapping[str, object]) -> "Conversation":
        """The same tokens, with another `tool_choice` for the turns to come."""
        return replace(self, _source=self._chat.choosing(tool_choice))

    def as_prompt(self, chats: Chats | None = None) -> ParsedPrompt:
        """Return the prompt for the engine that has these `chats`, unless its tokenizer is another."""
        chat = chats.adopt(self._source) if chats else self._chat
        start = self._turns[-1].start if self._is_cut else None
        turn = replace(chat.turn, is_new=bool(self._given[-1]) or self._is_cut, start=start)
        num_routed = self.choices.num_routed if self.choices else 0
        return ParsedPrompt(self._layout, turn=turn, num_routed=num_routed)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        source = self._source.saved() if isinstance(self._source, Chat) else self._source
        return type(self), (source, self._layout, self._given, self._turns)

    @cached_property
    def _chat(self) -> Chat:
        return self._source if isinstance(self._source, Chat) else self._source.reopen()

    def _with_choices(self, later: Choices | None) -> Choices | None:
        if not self._turns or later is None:
            return later
        return self.choices and self.choices.then(later)

    @property
    def _is_cut(self) -> bool:
        return not self._given[-1] and self._turns[-1].is_cut

    def __repr__(self) -> str:
        counts = len(self.messages), len(self._layout.token_ids), sum(self.loss_mask)
        return "<Conversation of {} messages in {} tokens, {} of them sampled>".format(*counts)


def start_conversation(chat: Chat, messages: object) -> Conversation:
    given = _checked(messages)
    return Conversation(chat, chat.prompt(given).layout, (given,))


def _checked(messages: object) -> tuple[Message, ...]:
    read_messages(split_images(messages)[0])
    return tuple(_copied(messages))


def _copied(value: Any) -> Any:
    """Its dicts and lists. Texts and pictures are shared."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value


def _check_completion(completion: object, prompt_ids: tuple[int, ...]) -> None:
    if not isinstance(completion, CompletionOutput):
        wanted = "one of its .outputs" if isinstance(completion, RequestOutput) else "a CompletionOutput"
        raise check.refuse("completion", completion, wanted)
    if completion.finish_reason in (None, "error"):
        raise RequestError(
            f"the completion {f'failed: {completion.error}' if completion.error else 'is unfinished'}"
        )
    if completion.sampled_after not in (None, prompt_ids):
        raise RequestError(
            "the completion was sampled after other tokens than this conversation's, so its logprobs would "
            "be wrong here; add it to the conversation that was its prompt"
        )


def _until(layout: Layout, end: int) -> Layout:
    spans = tuple(span for span in layout.spans if span.start < end)
    positions = layout.positions[:, :end] if spans and layout.positions is not None else None
    return Layout(layout.token_ids[:end], spans, positions)


def _joined(first: Layout, second: Layout) -> Layout:
    shift, positions = len(first.token_ids), None
    if first.positions is not None or second.positions is not None:
        before, after = (
            np.tile(np.arange(len(part.token_ids), dtype=np.int32), (3, 1))
            if part.positions is None
            else part.positions
            for part in (first, second)
        )
        positions = np.concatenate([before, after + before.max() + 1], axis=1)
    spans = (*first.spans, *(Span(span.start + shift, span.input) for span in second.spans))
    return Layout(first.token_ids + second.token_ids, spans, positions)
