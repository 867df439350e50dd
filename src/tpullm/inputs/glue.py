"""Find what a chat template writes between a turn that was sampled and the next one.

Templates rewrite earlier turns, so two renderings need not share a prefix. Instead, the last sampled turn is
rendered as a mark, and the glue is what follows that turn's text.
"""

from collections.abc import Sequence
from itertools import takewhile

from tpullm.chat.call_formats import ENDINGS
from tpullm.chat.messages import TOOL_ROLES, Message
from tpullm.errors import RequestError
from tpullm.inputs.chats import Chat
from tpullm.inputs.prompts import refuse_if_far_too_long
from tpullm.inputs.tokenizer import Tokenizer

_MARK = "TPULLM_END_OF_SAMPLED_TURN"


def stand_in(message: Message, chat: Chat, text: str = "...") -> Message:
    """A sampled message for the template: the same kind of turn, with no text that it could object to."""
    if "tool_calls" not in message or "tool_calls" not in chat.turn.voice.chat_template:
        return {"role": "assistant", "content": text}
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": {"a": text}}}
        for call in message["tool_calls"]
    ]
    syntax = chat.turn.voice.format.syntax
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": calls[:1] if syntax and syntax.between is None else calls,
    }


def answering(message: Message, new: Sequence[Message]) -> list[Message]:
    """The new messages, where a tool's result that names no call answers the first that is still open."""
    named = [each.get("tool_call_id") for each in new]
    waiting = (call for call in message.get("tool_calls", ()) if call["id"] not in named)
    filled = []
    for each in new:
        call = next(waiting, None) if each.get("role") in TOOL_ROLES and "tool_call_id" not in each else None
        filled.append({"tool_call_id": call["id"], **each} if call else each)
    return filled


def glue_ids(
    chat: Chat, history: Sequence[Message], message: Message, sampled: Sequence[int], new: Sequence[Message]
) -> tuple[int, ...]:
    """The ids that follow `sampled`, up to where the assistant speaks again. A picture is one id."""
    tokenizer = chat.turn.voice.tokenizer
    glue = _after_turn(chat, history, message, new)
    refuse_if_far_too_long(glue, tokenizer, chat.target.max_model_len)
    said = tokenizer.decode(sampled[-16:])
    for ending in chat.turn.voice.endings:
        alike = next((group for group in ENDINGS if ending in group), (ending,))
        if glue.lstrip().startswith(ending) and said.endswith(alike):
            return _encode_after(tokenizer, ending, glue.lstrip().removeprefix(ending))
    return _encode_after(tokenizer, "", glue)


def _after_turn(chat: Chat, history: Sequence[Message], message: Message, new: Sequence[Message]) -> str:
    mark, others = _MARK, repr([history, new, chat.turn.tools and chat.turn.tools.given])
    while mark in others:
        mark += str(len(others))
    marked = stand_in(message, chat, mark)

    def after_mark(*messages: Message) -> str:
        text, _ = chat.render([*history, marked, *messages], add_generation_prompt=bool(messages))
        if mark not in text:
            raise RequestError(
                "The chat template leaves out the assistant's turn once messages follow it, so they cannot "
                "be appended. Pass a chat_template that keeps it."
            )
        return text.rpartition(mark)[2]

    after = after_mark(*new)
    if "tool_calls" not in marked:
        return after
    # The rest of the call comes first. It is written alike whether or not messages follow.
    pairs = zip(after, after_mark(), strict=False)
    closing = "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    ends = [at for ending in chat.turn.voice.endings if (at := closing.find(ending)) >= 0]
    return after[min(ends, default=len(closing.rstrip())) :]


def _encode_after(tokenizer: Tokenizer, ending: str, text: str) -> tuple[int, ...]:
    """SentencePiece puts a space before a text, unless something comes first."""
    alone = tokenizer.encode(text, add_special_tokens=False)
    if ending or b"".join(map(tokenizer.token_bytes, alone)) != text.encode():
        lead, ids = (
            tokenizer.encode((ending or "\n") + rest, add_special_tokens=False) for rest in ("", text)
        )
        if ids[: len(lead)] == lead:
            return tuple(ids[len(lead) :])
    return tuple(alone)
