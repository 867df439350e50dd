"""A reply's reasoning and content in pieces, while it is being sampled."""

import functools
import re
from collections.abc import Sequence

import regex

from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput
from tpullm.text.chat.parsing import parse_message
from tpullm.text.chat.response_template import TemplateField
from tpullm.text.replies import Reply, ReplyText

_TEXT_KEYS = ("reasoning_content", "content")
_LEAST_GROWTH = 1 / 256
"""A reply is read again only once it has grown by this share, so that reading it all takes linear time."""


class MessageDeltas:
    """Gives the part of one sample's message that no later token can change.

    The pieces join to the final message, except that content may begin with spaces which that has lost.
    """

    def __init__(self, reply: Reply, stops: Sequence[str]) -> None:
        self._reply, self._text = reply, ReplyText(reply)
        self._text.extend(reply.sampled_ids)
        self._longest_partial_stop = max(map(len, stops), default=1) - 1
        self._num_read = 0
        self._sent = dict.fromkeys(_TEXT_KEYS, "")

    def take(self, sample: CompletionOutput) -> dict[str, str]:
        """Return the new text of each field that has any."""
        if sample.finish:
            texts = {key: sample.message.get(key) or "" for key in _TEXT_KEYS}
        elif len(sample.token_ids) > self._num_read * (1 + _LEAST_GROWTH):
            texts = self._settled(sample.token_ids)
        else:
            return {}
        deltas = {}
        for key, text in texts.items():
            sent, whole = self._sent[key], text.lstrip()
            if whole.startswith(sent):
                deltas[key], self._sent[key] = whole[len(sent) :] if sent else text, whole
            elif sample.finish:
                raise RequestError(f"the end of the reply changed {key} that was sent; ask without stream")
        return {key: text for key, text in deltas.items() if text}

    def _settled(self, token_ids: Sequence[int]) -> dict[str, str]:
        reply, format = self._reply, self._reply.turn.dialect.format
        text = self._text.extend(token_ids[self._num_read :])
        self._num_read = len(token_ids)
        text = reply.begun + text[: max(0, len(text) - self._longest_partial_stop)]
        fields = [field for field in format.template.fields if reply.with_calls or field.key != "tool_calls"]
        end = min((_first_doubt(field, text) for field in fields), default=len(text))
        message = parse_message(format, text[:end], with_calls=False, state="running")
        return {key: (message.get(key) or "").rstrip() for key in _TEXT_KEYS}


def _first_doubt(field: TemplateField, text: str) -> int:
    """Find where the text begins whose place in the message is not yet known, because of this field."""
    is_plain_text = field.spec.get("content", "text") == "text" and "transform" not in field.spec
    if not is_plain_text or field.key == "tool_calls":  # It is content after all if it proves malformed.
        return _mark_start(field.open, text, even_if_whole=True) if field.open else 0
    return min((_mark_start(mark, text) for mark in (field.open, field.close) if mark), default=len(text))


def _mark_start(mark: re.Pattern[str], text: str, even_if_whole: bool = False) -> int:
    """Find where a mark begins that the text ends in the middle of."""
    matches = _with_partial_matches(mark).finditer(text, partial=True)
    return next((match.start() for match in matches if even_if_whole or match.partial), len(text))


@functools.lru_cache(256)
def _with_partial_matches(mark: re.Pattern[str]) -> regex.Pattern[str]:
    return regex.compile(mark.pattern, regex.DOTALL)
