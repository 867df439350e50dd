"""A sample's text as it grows, and the stop strings that may end it."""

from collections.abc import Sequence
from typing import Protocol

_FIRST_MARK = 0xD800  # Surrogates are in no decoded text.


class TextDecoder(Protocol):
    def push(self, token_id: int) -> str: ...

    def push_all(self, token_ids: Sequence[int]) -> str: ...

    def skipped_text(self, token_id: int) -> str: ...

    def flush(self) -> str: ...


class Text:
    """Text that may begin a stop string is held back, so that `pieces` is never taken back.

    A skipped special token is seen only if a stop string spells all of it. It then stands in the pending text
    as a mark of one character, so that no other stop string can match a part of its name.
    """

    def __init__(self, decoder: TextDecoder, stops: Sequence[str], include_stop: bool) -> None:
        self.pieces: list[str] = []
        self._decoder, self._include_stop = decoder, include_stop
        self._stops = {stop: stop for stop in stops}  # From each way to write one, with marks or without.
        self._marks: dict[str, str] = {}
        self._pending = ""

    def push(self, token_id: int, may_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, after which nothing may follow."""
        new = self._decoder.push(token_id)
        if not self._stops:
            self.pieces.append(new)
            return None
        text = self._pending + new + self._mark(token_id)
        if may_stop and (match := self._first_stop(text)):
            end, start = match
            stop = self._stops[text[start:end]]
            self._release(text[:start] + stop if self._include_stop else text[:start])
            return stop
        release = min(_start_of_partial(text, stop) for stop in self._stops)
        self._release(text[:release])
        self._pending = text[release:]
        return None

    def push_all(self, token_ids: Sequence[int]) -> None:
        """Add several tokens at once. There must be no stop strings."""
        self.pieces.append(self._decoder.push_all(token_ids))

    def flush(self) -> None:
        self._release(self._pending + self._decoder.flush())

    def _mark(self, token_id: int) -> str:
        name = self._decoder.skipped_text(token_id)
        if name and name not in self._marks and any(name in stop for stop in self._stops):
            mark = self._marks[name] = chr(_FIRST_MARK + len(self._marks))
            self._stops |= {form.replace(name, mark): stop for form, stop in self._stops.items()}
        return self._marks.get(name, "")

    def _release(self, text: str) -> None:
        for mark in self._marks.values():
            text = text.replace(mark, "")
        self.pieces.append(text)

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """Return the end and start of the match that ends first, however the text is tokenized."""
        starts = ((text.find(stop, max(0, len(self._pending) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)


def _start_of_partial(text: str, stop: str) -> int:
    """Find where the longest ending of `text` begins that could grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
