"""A conversation that is kept in tokens, so that what was sampled is never tokenized again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout
from tpullm.batch.sampling import Choices
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, RequestOutput
from tpullm.text.chat.control_tokens import common_start
from tpullm.text.chat.format_detection import prefills_last_turn
from tpullm.text.chat.messages import (
    Message,
    Messages,
    SampledMark,
    read_messages,
    split_images,
    without_objects,
)
from tpullm.text.chat_prompts import Chat, ChatFactory, SavedChat
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.replies import ChatDialect, Reply

_OPENS_RESULT = "<|tool_response>"  # Gemma 4 stops here after a call, in the middle of its turn.
_MARK = "TPULLM_END_OF_SAMPLED_TURN"
_ANY_QUESTION: Message = {"role": "user", "content": "..."}


@dataclass(frozen=True)
class _SampledTurn:
    """One of the assistant's turns."""

    start: int
    logprobs: tuple[float, ...]
    message: Message
    is_cut: bool
    choices: Choices | None
    """The choices of this turn and all before it, unless one of them recorded none."""

    @property
    def end(self) -> int:
        return self.start + len(self.logprobs)


@dataclass(frozen=True, eq=False, repr=False)
class Conversation:
    """An immutable chat in tokens, made by `engine.conversation`. It is a prompt for `generate`."""

    _source: Chat | SavedChat
    """A SavedChat if the conversation was unpickled."""
    _layout: Layout
    _written: tuple[tuple[Message, ...], ...]
    """The caller's messages: those before each sampled turn, and those after the last."""
    _turns: tuple[_SampledTurn, ...] = ()

    @property
    def messages(self) -> list[Message]:
        """A copy of the messages, in the form that `chat` takes."""
        messages = list(self._written[0])
        for turn, after in zip(self._turns, self._written[1:], strict=True):
            messages += [turn.message, *after]
        return _copied(messages)

    @property
    def token_ids(self) -> list[int]:
        """All the tokens. After messages, they end with the opening of the assistant's turn."""
        return list(self._layout.token_ids)

    @property
    def layout(self) -> Layout:
        """The tokens as the model reads them, with their pictures, for a trainer."""
        return self._layout

    @property
    def loss_mask(self) -> list[int]:
        """1 for each token that was sampled, and 0 for the others."""
        mask = [0] * len(self._layout.token_ids)
        for turn in self._turns:
            mask[turn.start : turn.end] = [1] * len(turn.logprobs)
        return mask

    @property
    def logprobs(self) -> list[float]:
        """Each sampled token's logprob, or NaN if its request asked for none. The others have 0."""
        logprobs = [0.0] * len(self._layout.token_ids)
        for turn in self._turns:
            logprobs[turn.start : turn.end] = turn.logprobs
        return logprobs

    @property
    def choices(self) -> Choices | None:
        """The input of `engine.model.choices`, if every turn was sampled with `record_choices=True`."""
        latest = self._turns[-1].choices if self._turns else None
        return latest and replace(latest, num_tokens=len(self._layout.token_ids))

    def with_output(self, completion: CompletionOutput) -> "Conversation":
        """Add a sample of this conversation, with its ids as they are. It continues a turn that was cut."""
        before = self._layout.token_ids
        _check_completion(completion, before)
        ids, entries = completion.token_ids, completion.logprobs
        logprobs = [math.nan] * len(ids)
        if entries:
            logprobs = [entry[id_].logprob for id_, entry in zip(ids, entries, strict=True)]
        layout = Layout.joined([self._layout, Layout(tuple(ids))])
        written, turns, start = (*self._written, ()), self._turns, len(before)
        if self._is_cut:
            written, turns, start = self._written, turns[:-1], turns[-1].start
            logprobs = [*self._turns[-1].logprobs, *logprobs]
        if completion.message_start == start:
            message = _copied(completion.message)
        else:  # It was sampled from bare ids, so it was read without the chat's template and tools.
            turn = replace(self._chat.turn, is_new=True)
            reply = Reply(turn, before[:start], with_calls=turn.choice != "none")
            message = reply.message(layout.token_ids[start:], completion.finish)
        choices = completion.choices
        if self._turns and choices:
            choices = self.choices and self.choices.then(choices)
        is_cut = completion.finish_reason != "stop"
        sampled = _SampledTurn(start, tuple(logprobs), message, is_cut, choices)
        return Conversation(self._chat, layout, written, (*turns, sampled))

    def with_messages(self, messages: Messages) -> "Conversation":
        """Add a tool's results or a user's words, and open the assistant's next turn."""
        written = (*self._written[:-1], (*self._written[-1], *_checked(messages)))
        chat = self._chat
        if not self._turns:
            return start_conversation(chat, written[0])
        history = list(written[0])
        for turn, after in zip(self._turns[:-1], written[1:], strict=False):
            history += [_stand_in(turn.message, chat), *after]
        history, _ = chat.split_images(history)
        new, images = chat.split_images(written[-1])
        last = self._turns[-1]
        kept = _until(self._layout, last.end)
        ending, text = _text_after_turn(chat, history, last.message, kept.token_ids[last.start :], new)
        added = chat.lay_out(text, images, last.end, after=ending)
        return Conversation(chat, Layout.joined([kept, added]), written, self._turns)

    def with_tool_choice(self, tool_choice: str | Mapping[str, object]) -> "Conversation":
        """Return the same tokens, with another `tool_choice` for the turns to come."""
        return replace(self, _source=self._chat.with_tool_choice(tool_choice))

    def as_prompt(self, chats: ChatFactory | None = None) -> ParsedPrompt:
        """Return the prompt for the engine that has these `chats`, unless its tokenizer is another."""
        chat = chats.adopt(self._source) if chats else self._chat
        start = self._turns[-1].start if self._is_cut else None
        turn = replace(chat.turn, is_new=bool(self._written[-1]) or self._is_cut, start=start)
        num_routed = self.choices.num_routed if self.choices else 0
        return ParsedPrompt(self._layout, turn=turn, num_routed=num_routed)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        source = self._source.saved() if isinstance(self._source, Chat) else self._source
        return type(self), (source, self._layout, self._written, self._turns)

    @cached_property
    def _chat(self) -> Chat:
        return self._source if isinstance(self._source, Chat) else self._source.reopen()

    @property
    def _is_cut(self) -> bool:
        return not self._written[-1] and self._turns[-1].is_cut

    def __repr__(self) -> str:
        size = f"{len(self.messages)} messages in {len(self._layout.token_ids)} tokens"
        return f"<Conversation of {size}, {sum(self.loss_mask)} of them sampled>"


def start_conversation(chat: Chat, messages: object) -> Conversation:
    written = _checked(messages)
    return Conversation(chat, chat.prompt(written).layout, (written,))


def _checked(messages: Any) -> tuple[Message, ...]:
    read_messages(split_images(messages)[0])
    return tuple(_copied(without_objects(message)) for message in messages)


def _copied(value: Any) -> Any:
    """Copy the dicts and lists in a value. Texts and pictures are shared."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value


def _check_completion(completion: object, prompt_ids: tuple[int, ...]) -> None:
    if not isinstance(completion, CompletionOutput):
        wanted = "one of its .outputs" if isinstance(completion, RequestOutput) else "a CompletionOutput"
        raise check.refuse("completion", completion, wanted)
    if completion.finish_reason in (None, "error"):
        problem = f"failed: {completion.error}" if completion.error else "is unfinished"
        raise RequestError(f"the completion {problem}")
    if completion.sampled_after not in (None, prompt_ids):
        raise RequestError(
            "the completion was sampled after other tokens than this conversation's, so its logprobs would "
            "be wrong here; add it to the conversation that was its prompt"
        )


def _until(layout: Layout, end: int) -> Layout:
    spans = tuple(span for span in layout.spans if span.start < end)
    positions = layout.positions[:, :end] if spans and layout.positions is not None else None
    return Layout(layout.token_ids[:end], spans, positions)


def _stand_in(message: Message, chat: Chat, text: str = "...") -> Message:
    """Return a turn of the same kind as a sampled message, with no text that a template could object to."""
    dialect = chat.turn.dialect
    if "tool_calls" not in message or "tool_calls" not in dialect.chat_template:
        return {"role": "assistant", "content": text}
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": {"a": text}}}
        for call in message["tool_calls"]
    ]
    takes_one_call = dialect.format.syntax and dialect.format.syntax.between is None
    return {"role": "assistant", "content": "", "tool_calls": calls[:1] if takes_one_call else calls}


def _text_after_turn(
    chat: Chat, history: list[Message], message: Message, sampled_ids: Sequence[int], new: list[Message]
) -> tuple[str, str]:
    """Return the template's ending that the sampled ids already stand for, if any, and the text after it.

    Templates rewrite earlier turns, so two renderings need not share a prefix. Instead, the last sampled turn
    is rendered as a mark, and the text is what follows that mark.
    """
    mark, others = _MARK, repr([history, new, chat.turn.tools and chat.turn.tools.definitions])
    while mark in others:
        mark += str(len(others))
    marked, sampled = _stand_in(message, chat, mark), SampledMark(len(history), mark)

    def after_mark(*messages: Message) -> str:
        conversation = [*history, marked, *messages]
        return chat.render(conversation, add_generation_prompt=bool(messages), sampled=sampled)

    def closed() -> str:
        return after_mark(_ANY_QUESTION) if prefills_last_turn(dialect.chat_template) else after_mark()

    dialect = chat.turn.dialect
    text, endings = after_mark(*new), dialect.endings
    if "tool_calls" in marked:
        # The rest of the call comes first. It is written alike whether or not messages follow.
        closing = common_start(text, closed())
        ends = [closing.index(ending) for ending in endings if ending in closing]
        text = text[min(ends, default=len(closing.rstrip())) :]
    written = next((ending for ending in endings if text.lstrip().startswith(ending)), "")
    said = _sampled_ending(sampled_ids, dialect)
    # A turn ends once, as the model ended it. GLM's template closes no turn, and its endings open the next.
    takes_its_place = _OPENS_RESULT not in (said, written)
    if said and written and (said == written or (takes_its_place and closed().strip())):
        return written, text.lstrip().removeprefix(written)
    return "", text


def _sampled_ending(sampled_ids: Sequence[int], dialect: ChatDialect) -> str:
    """Return the ending that the model sampled. Ordinary tokens that only spell one end no turn."""
    added, text = dialect.tokenizer.added_token_ids, dialect.tokenizer.decode(sampled_ids[-16:])
    for ending in dialect.endings:
        if text.endswith(ending) and (ending not in added or added[ending] == sampled_ids[-1]):
            return ending
    return ""
