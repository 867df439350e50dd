"""Lay out a finished chat for supervised training, and find the tokens that the assistant would have sampled.

Templates rewrite earlier turns, so renderings of a chat's prefixes cannot be compared. Instead, the chat is
rendered again with a mark for what each turn says. The text that remains around the turns is then found in
the real prompt. The number of renderings does not grow with the chat.
"""

import re
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from tpullm.batch.media import Layout
from tpullm.errors import RequestError
from tpullm.text.chat.call_formats import ReasoningMarks
from tpullm.text.chat.format_detection import prefills_last_turn
from tpullm.text.chat.messages import REASONING, Message, SampledMark, function_of, has_parts, read_messages
from tpullm.text.chat_prompts import Chat

# They are random so that no text holds them.
_TURN_MARK, _PROMPT_MARK, _NEXT_MARK = (f"tpullm{uuid.uuid4().hex}x" for _ in range(3))


class _Frame(NamedTuple):
    """What the template writes around an assistant's turn that ends the chat."""

    header: str
    prefill: str
    """What the generation prompt has after the header, such as "<think>". History may leave it out."""
    marks: ReasoningMarks | None
    """The marks that the prefill is made of."""
    ending: str
    trailer: str
    """What follows the ending, such as a newline."""
    start: int
    """Where the turn begins in the text that `_after_prompt` returns."""
    is_ended_by_next: bool
    """Whether the template closes no turn, so that the ending is the token that opens the next message."""


def supervised(chat: Chat, messages: object) -> tuple[Layout, Bool[np.ndarray, " tokens"]]:
    """Return a chat's tokens, and a mask that is true on those that the assistant would have sampled.

    The text is the prompt that `engine.chat` makes for the last assistant's turn, and then that turn. So
    earlier turns are as the template shows them in history, and later messages are left out.
    """
    conversation = read_messages(chat.split_images(messages)[0])
    turns = [index for index, message in enumerate(conversation) if message["role"] == "assistant"]
    if not turns:
        raise RequestError("no message has the role 'assistant', so there is nothing to train on")
    if turns[0] == 0:
        raise RequestError("messages[0] is the assistant's, so it has no prompt; put a message before it")
    pictures = _pictures_before(chat, messages, turns)
    *earlier, last = turns
    frame = _frame(chat, conversation, last)
    prompt = chat.render(conversation[:last])
    if not prompt.endswith(frame.header + frame.prefill):
        raise _not_found(last, "the chat template's generation prompt changes with the messages' text")
    texts = _cut_history(chat, conversation[:last], earlier, prompt)
    texts.append(_last_turn(chat, conversation, last, frame))

    # Each text is tokenized alone, since no sampled token can merge with its prompt's last one.
    tokenizer, layouts, mask = chat.turn.dialect.tokenizer, list[Layout](), list[bool]()
    after: str | None = None
    for number, text in enumerate(texts):
        is_sampled = number % 2 == 1
        layouts.append(chat.lay_out(text, () if is_sampled else pictures[number // 2], len(mask), after))
        mask += [is_sampled] * len(layouts[-1].token_ids)
        token = "".join(map(tokenizer.token_text, layouts[-1].token_ids[-1:]))
        after = token if token in tokenizer.added_token_ids else ""
    return Layout.joined(layouts), np.array(mask)


def _pictures_before(chat: Chat, messages: object, turns: list[int]) -> list[list[object]]:
    """Return, for each assistant's turn, the pictures since the one before."""
    assert isinstance(messages, Sequence)
    for index in turns:
        if chat.split_images([messages[index]])[1]:
            raise RequestError(f"messages[{index}] has an image, which the assistant cannot have sampled")
    return [chat.split_images(messages[start:end])[1] for start, end in zip([0, *turns], turns, strict=False)]


def _cut_history(chat: Chat, conversation: list[Message], turns: list[int], prompt: str) -> list[str]:
    """Cut a prompt into given and sampled texts, which alternate. The first and the last are given."""
    if not turns:
        return [prompt]
    around = chat.render([_stand_in(message) for message in conversation]).split(_TURN_MARK)
    if len(around) != len(turns) + 1:
        raise _not_found(turns[0], "the chat template does not show each of the assistant's turns once")
    frames: list[_Frame] = []
    by_kind: dict[tuple[str, bool], _Frame] = {}
    for number, index in enumerate(turns):
        kind = conversation[index - 1]["role"], "tool_calls" in conversation[index]
        if kind not in by_kind:
            by_kind[kind] = _frame(chat, conversation, index)
        frames.append(frame := by_kind[kind])
        before, header, _ = around[number].rpartition(frame.header)
        if not header:
            raise _not_found(index, f"in history the chat template does not open it with {frame.header!r}")
        if frame.is_ended_by_next and conversation[index + 1]["role"] not in ("user", "tool"):
            raise _not_found(index, "the chat template ends it only with a user's message or a tool's result")
        around[number] = before + header
        around[number + 1] = around[number + 1][_ending(chat, around[number + 1], index).start() :]

    # What is left around the turns begins with a control token, which no message can spell.
    texts, position = [around[0]], len(around[0])
    for index, frame, following in zip(turns, frames, around[1:], strict=True):
        end = prompt.find(following, position)
        is_whole = index != turns[-1] or end + len(following) == len(prompt)
        if end < 0 or not is_whole or not prompt.startswith(around[0]):
            raise _not_found(index, "the chat template writes part of a turn outside it, as after a result")
        start = position + _num_prefilled(prompt[position:end], frame, index)
        ending = _ending(chat, following, index)[0]
        # In history, gpt-oss ends an answer with a token that would not have stopped it.
        dialect = chat.turn.dialect
        stops = ending == frame.ending or dialect.tokenizer.added_token_ids[ending] in dialect.eos_token_ids
        stop, next_turn = end + len(ending) * stops, end + len(following)
        texts[-1] += prompt[position:start]
        texts += [prompt[start:stop], prompt[stop:next_turn]]
        position = next_turn
    return texts


def _last_turn(chat: Chat, conversation: list[Message], index: int, frame: _Frame) -> str:
    """Return what the model would have sampled after the whole generation prompt."""
    message, marks = conversation[index], frame.marks
    text = _written_turn(chat, conversation[:index], message)
    if frame.is_ended_by_next:
        text += frame.ending
    is_framed = text[: frame.start].endswith(frame.header) and text.endswith(frame.ending + frame.trailer)
    if not is_framed:
        raise _not_found(index, "how the chat template opens or ends it changes with its text")
    text = text[frame.start :].removesuffix(frame.trailer)
    said = text[_num_prefilled(text, frame, index) :]
    if not marks or marks.close in frame.prefill:
        return said
    if said.startswith(marks.close) and message.get("reasoning_content"):  # Kimi K2.5's template empties it.
        said = said.removeprefix(marks.close)
    elif text.startswith(frame.prefill) or marks.close in said:
        return said
    # The prompt opens reasoning that the template never shows, as DeepSeek R1's does.
    message = chat.controls.escape_message(message)
    content = message.get("content", "")
    if has_parts(message):
        content = "\n".join(part["text"] for part in content)
    inline = content.rpartition(marks.close)[0].lstrip().removeprefix(marks.open).lstrip()
    return f"{message.get('reasoning_content', inline)}{marks.close}{said}"


def _num_prefilled(turn: str, frame: _Frame, index: int) -> int:
    """Count the characters at a turn's start that a generation prompt writes, and the model does not."""
    if not frame.marks or turn.startswith(frame.prefill):
        return len(frame.prefill)
    block = re.match(_empty_reasoning(frame.marks), turn)
    assert block
    if frame.marks.close in frame.prefill and frame.marks.close in turn[block.end() :]:
        raise RequestError(
            f"messages[{index}] has reasoning, and the generation prompt turns reasoning off with "
            f"{frame.prefill!r}; turn it on in chat_template_kwargs, or remove it from the message"
        )
    return block.end()


def _frame(chat: Chat, conversation: list[Message], index: int) -> _Frame:
    """Compare the generation prompt for a turn with how the template writes a stand-in for that turn."""
    opening = _after_prompt(chat, conversation[:index])
    prefill, marks = "", None
    for known in chat.turn.dialect.format.reasoning:
        if (block := re.search(rf"{_empty_reasoning(known)}\s*\Z", opening)) and block[0].strip():
            opening, prefill, marks = opening[: block.start()], block[0], known
            break
    # Before its last control token, an opening may have what differs between turns, such as a call's id.
    header = opening[max([0, *map(opening.rfind, chat.controls.tokens)]) :]
    stand_in = _stand_in(conversation[index])
    text = _written_turn(chat, conversation[:index], stand_in)
    head, mark, closing = text.partition(_TURN_MARK)
    start = head.rfind(header) + len(header)
    # Hermes 3 puts more newlines after a result once a turn follows it.
    if not (header and mark and header in head) or "".join(head[:start].split()) != "".join(opening.split()):
        raise _not_found(index, f"the chat template does not write it after its prompt's {opening[-80:]!r}")
    if not _endings(chat).search(closing):
        followed = _until_next_message(chat, conversation[:index], stand_in).partition(_TURN_MARK)[2]
        if opens_next := re.match(rf"\s*(?:{_endings(chat).pattern})", followed.removeprefix(closing)):
            return _Frame(header, prefill, marks, opens_next[0], "", start, is_ended_by_next=True)
    ending = _ending(chat, closing, index)
    return _Frame(header, prefill, marks, ending[0], closing[ending.end() :], start, is_ended_by_next=False)


def _written_turn(chat: Chat, history: list[Message], turn: Message) -> str:
    """Render what follows the text of the history's last message, to the end of this finished turn."""
    if prefills_last_turn(chat.turn.dialect.chat_template):
        return _until_next_message(chat, history, turn)
    return _after_prompt(chat, history, turn)


def _until_next_message(chat: Chat, history: list[Message], turn: Message) -> str:
    """Render a turn and what opens the message after it: a result of its calls, or else a user's."""
    following = {"role": "tool" if "tool_calls" in turn else "user", "content": _NEXT_MARK}
    return _after_prompt(chat, history, turn, following).partition(_NEXT_MARK)[0]


def _after_prompt(chat: Chat, history: list[Message], *turn: Message) -> str:
    """Render what follows the text of the history's last message: this turn, or else a generation prompt."""
    *earlier, previous = history
    content = previous["content"] if isinstance(previous.get("content"), str) else ""
    marked = [*earlier, previous | {"content": content + _PROMPT_MARK}, *turn]
    try:
        return chat.render(
            marked, add_generation_prompt=not turn, sampled=SampledMark(len(earlier), _PROMPT_MARK)
        )
    except RequestError as error:
        # Its messages are numbered from the mark, so let the chat as it is name the cause if it can.
        chat.render([*history, *turn], add_generation_prompt=not turn)
        raise _not_found(len(history), "the chat template hides the message before it") from error


def _stand_in(message: Message) -> Message:
    """Replace what the assistant says with the mark. Calls keep their names and ids, which results show."""
    if message["role"] != "assistant":
        return message
    bare = {key: value for key, value in message.items() if key not in REASONING}
    if "tool_calls" not in message:
        return bare | {"content": _TURN_MARK}
    calls = []
    for number, call in enumerate(message["tool_calls"]):
        function = function_of(call) | {"arguments": {"a": "" if number else _TURN_MARK}}
        calls.append(function if function_of(call) is call else call | {"function": function})
    return bare | {"content": "", "tool_calls": calls}


def _ending(chat: Chat, text: str, index: int) -> re.Match[str]:
    """Find the first token that ends a turn."""
    if match := _endings(chat).search(text):
        return match
    endings = _ending_tokens(chat)
    raise _not_found(index, f"the chat template ends it with none of the tokens that end a turn, {endings}")


def _endings(chat: Chat) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, _ending_tokens(chat))) or "(?!)")


def _ending_tokens(chat: Chat) -> list[str]:
    return [ending for ending in chat.turn.dialect.endings if ending in chat.controls.tokens]


def _empty_reasoning(marks: ReasoningMarks) -> str:
    """Return a regex for either mark, both or neither, with no reasoning between them."""
    return rf"(?:{re.escape(marks.open)}\s*)?(?:{re.escape(marks.close)})?"


def _not_found(index: int, cause: str) -> RequestError:
    return RequestError(
        f"the assistant's tokens in messages[{index}] cannot be found, because {cause}; "
        "change the message, or pass another chat_template"
    )
