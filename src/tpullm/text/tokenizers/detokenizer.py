"""Token ids to text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tpullm.text.tokenizers.tokenizer import Tokenizer

_MAX_PARTIAL = 3  # The most bytes that an unfinished UTF-8 character can have.


class Detokenizer:
    """Decodes one sample's output incrementally. A piece of text is never taken back.

    A character that the prompt began belongs to the prompt, so the bytes that finish it give no text.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._partial = b""
        tail = b"".join([tokenizer.token_bytes(id_) for id_ in prompt_token_ids[-_MAX_PARTIAL:]])
        self._owed_to_prompt = _bytes_missing(tail)

    def push(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if token_id in self._skipped:
            return ""
        data = self._token_bytes(token_id)
        if self._owed_to_prompt:
            data = self._finish_prompt(data)
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def push_all(self, token_ids: Sequence[int]) -> str:
        if self._owed_to_prompt or not self._skipped.isdisjoint(token_ids):
            return "".join(map(self.push, token_ids))
        data = self._partial + b"".join(map(self._token_bytes, token_ids))
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def skipped_text(self, token_id: int) -> str:
        """Return the text of a token that `push` leaves out, and nothing for any other."""
        return self._token_bytes(token_id).decode(errors="replace") if token_id in self._skipped else ""

    def flush(self) -> str:
        """Return what is left when the output ends: U+FFFD for an unfinished character, or nothing."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")

    def _finish_prompt(self, data: bytes) -> bytes:
        while data and self._owed_to_prompt and 0x80 <= data[0] < 0xC0:
            data = data[1:]
            self._owed_to_prompt -= 1
        if data:
            self._owed_to_prompt = 0
        return data


def _bytes_missing(data: bytes) -> int:
    """Count the bytes that the last character still needs."""
    partial = data[utf_8_decode(data, "replace", False)[1] :]
    if not partial:
        return 0
    return (2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4) - len(partial)
