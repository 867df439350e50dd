"""Read the values that models write, without evaluating any: JSON, its dialects, and Python's literals."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

MAX_DEPTH = 100
GUARD = "\udfff"
"""Breaks up text that only spells a special token, so that it is no marker. No decoded text has it."""

_SPACE = re.compile(r"[ \t\n\r]*+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(\.[0-9]++)?([eE][+-]?[0-9]++)?")
_NAME = re.compile(r"\w[\w.-]*+")
_STRING_BODY = {quote: re.compile(rf"(?:[^{quote}\\\n\r]++|\\.)*+") for quote in "\"'"}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = _JSON_WORDS | {"True": True, "False": False, "None": None}
_AS_JSON = {'"': '\\"', "\\'": "'"}


class Malformed(ValueError):
    """`at` is how far the text was read. Whoever goes on from there reads nothing twice."""

    def __init__(self, at: int = 0) -> None:
        self.at = at


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")


class Scanner:
    """Reads from `at`, and leaves it after what was read."""

    def __init__(
        self,
        text: str,
        at: int = 0,
        *,
        python: bool = False,
        bare_keys: bool = False,
        quotes: Sequence[Sequence[str]] = (),
    ) -> None:
        """`quotes` are pairs of marks around strings that have no escapes."""
        self.text, self.at = text, at
        self._python, self._bare_keys, self._quotes = python, bare_keys, quotes
        self._words = _PYTHON_WORDS if python or bare_keys else _JSON_WORDS

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            self.fail()
        if (string := self._string()) is not None:
            return string
        if self._takes("["):
            return self._items("]", lambda: self.value(depth + 1))
        if self._takes("{"):
            return dict(self._items("}", lambda: (self._key(), self.value(depth + 1))))
        if number := self.match(_NUMBER):
            return self._number(number)
        word = self._name()
        return self._words[word] if word in self._words else self.fail()

    def calls(self) -> list[dict[str, Any]]:
        """A list such as [f(x=1), g()]."""
        self._expect("[")
        return self._items("]", self._call)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Takes what `pattern` matches here, or after some space."""
        found = pattern.match(self.text, self.at) or pattern.match(self.text, self.after_space())
        if found:
            self.at = found.end()
        return found

    def after_space(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at

    def fail(self) -> NoReturn:
        raise Malformed(self.at)

    def _call(self) -> dict[str, Any]:
        def argument() -> tuple[str, Any]:
            key = self._name()
            self._expect("=")
            return key, self.value()

        name = self._name()
        self._expect("(")
        return {"name": name, "arguments": dict(self._items(")", argument))}

    def _items(self, close: str, item: Callable[[], T]) -> list[T]:
        items: list[T] = []
        while not self._takes(close):
            if items:
                self._expect(",")
                if self._python and self._takes(close):
                    break
            items.append(item())
        return items

    def _key(self) -> str:
        if (key := self._string()) is None:
            key = self._name() if self._bare_keys else self.fail()
        self._expect(":")
        return key

    def _name(self) -> str:
        return (self.match(_NAME) or self.fail())[0]

    def _number(self, number: re.Match[str]) -> float:
        try:
            value = float(number[0]) if number.lastindex else int(number[0])
        except ValueError:  # Python reads only so many digits.
            self.fail()
        return self.fail() if value in (math.inf, -math.inf) else value

    def _string(self) -> str | None:
        for opening, closing in self._quotes:
            if self._takes(opening):
                start, end = self.at, self.text.find(closing, self.at)
                if end < 0:
                    raise Malformed(len(self.text))
                self.at = end + len(closing)
                return unguarded(self.text[start:end])
        for quote in "\"'" if self._python else '"':
            if self._takes(quote):
                body = unguarded((self.match(_STRING_BODY[quote]) or self.fail())[0])
                if not self.text.startswith(quote, self.at):
                    self.fail()
                self.at += 1
                return self._unescaped(body)
        return None

    def _unescaped(self, body: str) -> str:
        if self._python:
            body = re.sub(r'\\.|"', lambda found: _AS_JSON.get(found[0], found[0]), body)
        try:
            string: str = json.loads(f'"{body}"', strict=not self._python)
            string.encode()  # An escape may give half of a surrogate pair, which no prompt can hold.
        except ValueError:
            self.fail()
        return string

    def _takes(self, mark: str) -> bool:
        self.at = self.after_space()
        found = self.text.startswith(mark, self.at)
        self.at += len(mark) * found
        return found

    def _expect(self, mark: str) -> None:
        if not self._takes(mark):
            self.fail()


def whole(scanner: Scanner, read: Callable[[Scanner], T] = Scanner.value) -> T:
    """What `read` finds, if it is all of the text."""
    value = read(scanner)
    return value if scanner.after_space() == len(scanner.text) else scanner.fail()
