"""Find what a chat template writes between a turn that was sampled and the next one.

Templates rewrite earlier turns, so two renderings need not share a prefix. Instead, the last sampled turn is
rendered as a mark, and the glue is what follows that turn's text.
"""

from collections.abc import Sequence

from tpullm.text.chat.control_tokens import common_start
from tpullm.text.chat.messages import Message, Sampled
from tpullm.text.chats import Chat
from tpullm.text.replies import Voice

_OPENS_RESULT = "<|tool_response>"  # Gemma 4 stops here after a call, in the middle of its turn.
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


def glue(
    chat: Chat,
    history: Sequence[Message],
    message: Message,
    sampled: Sequence[int],
    new: Sequence[Message],
) -> tuple[str, str]:
    """Return the template's ending that the sampled ids already stand for, if any, and the text after it."""
    mark, others = _MARK, repr([history, new, chat.turn.tools and chat.turn.tools.given])
    while mark in others:
        mark += str(len(others))
    marked = stand_in(message, chat, mark)

    def after_mark(*messages: Message) -> str:
        return chat.render(
            [*history, marked, *messages],
            add_generation_prompt=bool(messages),
            sampled=Sampled(len(history), mark),
        )

    text, endings = after_mark(*new), chat.turn.voice.endings
    if "tool_calls" in marked:
        text = text[_end_of_calls(text, after_mark(), endings) :]
    written = next((ending for ending in endings if text.lstrip().startswith(ending)), "")
    said = _ending_of(sampled, chat.turn.voice)
    # A turn ends once, as the model ended it. GLM's template closes no turn, and its endings open the next.
    takes_its_place = _OPENS_RESULT not in (said, written)
    if said and written and (said == written or (takes_its_place and after_mark().strip())):
        return written, text.lstrip().removeprefix(written)
    return "", text


def _end_of_calls(text: str, when_last: str, endings: Sequence[str]) -> int:
    """The rest of the call comes first. It is written alike whether or not messages follow."""
    closing = common_start(text, when_last)
    ends = [at for ending in endings if (at := closing.find(ending)) >= 0]
    return min(ends, default=len(closing.rstrip()))


def _ending_of(sampled: Sequence[int], voice: Voice) -> str:
    """Ordinary tokens that only spell an added token end no turn."""
    added, text = voice.tokenizer.added_token_ids, voice.tokenizer.decode(sampled[-16:])
    for ending in voice.endings:
        if text.endswith(ending) and (ending not in added or added[ending] == sampled[-1]):
            return ending
    return ""
