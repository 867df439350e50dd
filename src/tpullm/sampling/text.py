"""A sample's text as it grows, and the stop strings that may end it."""

from collections.abc import Sequence
from typing import Protocol


class Decoder(Protocol):
    def push(self, token_id: int) -> str: ...

    def flush(self) -> str: ...


class Text:
    """Text that may begin a stop string is held back, so that `pieces` is never taken back."""

    def __init__(self, decoder: Decoder, stops: Sequence[str], include_stop: bool) -> None:
        self.pieces: list[str] = []
        self._decoder, self._stops, self._include_stop = decoder, stops, include_stop
        self._held = ""

    def push(self, token_id: int, may_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, after which nothing may follow."""
        new = self._decoder.push(token_id)
        if not self._stops:
            self.pieces.append(new)
            return None
        text = self._held + new
        if may_stop and (found := self._first_stop(text)):
            end, start = found
            self.pieces.append(text[: end if self._include_stop else start])
            return text[start:end]
        release = min(_start_of_partial(text, stop) for stop in self._stops)
        self.pieces.append(text[:release])
        self._held = text[release:]
        return None

    def flush(self) -> None:
        self.pieces.append(self._held + self._decoder.flush())

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the match that ends first, which is the same however the text is tokenized."""
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
