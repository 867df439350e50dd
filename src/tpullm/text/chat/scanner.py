"""Read the values that models write, without evaluating any: JSON, its dialects, and Python's literals."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

MAX_DEPTH = 100
GUARD = "\udfff"
"""A character that no decoded text has. Put inside the spelling of a marker, it makes that plain text."""

NAME_CHARACTER = r"""[^\s=,(){}\[\]<>'"]"""
"""What a tool's name or a keyword argument may have, where it is written without quotes."""
TOOL_NAME = NAME_CHARACTER + "{1,256}"
_SCALAR = r"(?:[0-9][0-9.eE+-]*+|true|false|null|True|False|None)\s*+[,}]"
BARE_KEY = rf"""[^\s:,{{}}\[\]<>"](?:[^:,{{}}\[\]<>"\n]++|:++(?=\w)(?!{_SCALAR}))*+"""
"""An object's key without quotes. It ends at the first colon that a value follows, so xml:lang is one."""

_SPACE = re.compile(r"[ \t\n\r]*+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?")
_PYTHON_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9_]*+)(?:\.[0-9_]*+)?|\.[0-9_]++)(?:[eE][+-]?[0-9]++)?")
_WORD, _NAME, _BARE_KEY = map(re.compile, (r"\w++", f"{NAME_CHARACTER}++", BARE_KEY))
_JSON_QUOTE = re.compile('(?P<raw>)(?P<quote>")')
_PYTHON_QUOTE = re.compile("""(?P<raw>[rR]?)(?P<quote>"{3}|'{3}|"|')""")
_STRING_BODY = {
    **{quote: re.compile(rf"(?s)(?:[^{quote}\\\n\r]++|\\.)*+") for quote in "\"'"},
    **{quote * 3: re.compile(rf"(?s)(?:[^{quote}\\]++|\\.|{quote}(?!{quote * 2}))*+") for quote in "\"'"},
}
_PYTHON_ESCAPE = re.compile(r"(?s)\\(?:(x\w{2}|u\w{4}|U\w{8})|([0-7]{1,3})|N\{([\w -]++)\}|(.))")
# Models mix the two languages, so JSON's \/ is here too.
_ESCAPED = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = _JSON_WORDS | {"True": True, "False": False, "None": None}


class Malformed(ValueError):
    """A text cannot be read. `position` is how far it was, so that whoever goes on reads nothing twice."""

    def __init__(self, position: int = 0) -> None:
        self.position = position


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")


@dataclass
class Scanner:
    """Reads values from `position`, and moves it past what was read."""

    text: str
    position: int = 0
    python: bool = False
    bare_keys: bool = False
    quotes: Sequence[Sequence[str]] = ()
    """Pairs of marks around strings that have no escapes."""

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            self.fail()
        if (string := self._string()) is not None:
            return string
        if self._takes("["):
            return self._items("]", lambda: self.value(depth + 1))
        if self._takes("{"):
            return self._braced(depth + 1)
        if self.python and self._takes("("):
            return self._tuple(depth + 1)
        # A whole text such as +1555 or 1_000 is more likely a string than Python.
        if number := self.match(_PYTHON_NUMBER if self.python and depth else _NUMBER):
            return self._number(number[0])
        word = (self.match(_WORD) or self.fail())[0]
        words = _PYTHON_WORDS if self.python or self.bare_keys else _JSON_WORDS
        return words[word] if word in words else self.fail()

    def calls(self) -> list[dict[str, Any]]:
        """Read a list such as [f(x=1), g()]."""
        self._expect("[")
        return self._items("]", self._call)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Take what `pattern` matches here, or after some space."""
        match = pattern.match(self.text, self.position) or pattern.match(self.text, self.after_space())
        if match:
            self.position = match.end()
        return match

    def after_space(self) -> int:
        space = _SPACE.match(self.text, self.position)
        return space.end() if space else self.position

    def fail(self) -> NoReturn:
        raise Malformed(self.position)

    def _call(self) -> dict[str, Any]:
        def argument() -> tuple[str, Any]:
            key = self._name()
            self._expect("=")
            return key, self.value(depth=1)

        name = self._name()
        self._expect("(")
        return {"name": name, "arguments": dict(self._items(")", argument))}

    def _items(self, close: str, item: Callable[[], T]) -> list[T]:
        items: list[T] = []
        while not self._takes(close):
            if items:
                self._expect(",")
                if self.python and self._takes(close):
                    break
            items.append(item())
        return items

    def _tuple(self, depth: int) -> list[Any]:
        """Read a tuple as a list. Without a comma, (1) is no tuple."""
        if self._takes(")"):
            return []
        first = self.value(depth)
        self._expect(",")
        return [first, *self._items(")", lambda: self.value(depth))]

    def _braced(self, depth: int) -> dict[str, Any] | list[Any]:
        """Read an object, or the items of a Python set."""

        def read_entry() -> tuple[Any, ...]:
            key = self.value(depth) if self.python else self._key()
            return (key, self.value(depth)) if self._takes(":") else (key,)

        members = self._items("}", read_entry)
        if all(len(entry) == 2 and type(entry[0]) in (str, int) for entry in members):
            return {str(key): value for key, value in members}
        if self.python and all(len(entry) == 1 for entry in members):
            return [item for (item,) in members]
        self.fail()

    def _key(self) -> str:
        if (key := self._string()) is not None:
            return key
        match = self.bare_keys and self.match(_BARE_KEY)
        return unguarded(match[0]).rstrip() if match else self.fail()

    def _name(self) -> str:
        return unguarded((self.match(_NAME) or self.fail())[0])

    def _number(self, number: str) -> float:
        try:
            value = float(number) if any(mark in number for mark in ".eE") else int(number)
        except ValueError:  # Python reads only so many digits.
            self.fail()
        return self.fail() if value in (math.inf, -math.inf) else value

    def _string(self) -> str | None:
        for opening, closing in self.quotes:
            if self._takes(opening):
                start, end = self.position, self.text.find(closing, self.position)
                if end < 0:
                    raise Malformed(len(self.text))
                self.position = end + len(closing)
                return unguarded(self.text[start:end])
        if not (opened := self.match(_PYTHON_QUOTE if self.python else _JSON_QUOTE)):
            return None
        quote = opened["quote"]
        body = unguarded((self.match(_STRING_BODY[quote]) or self.fail())[0])
        if not self.text.startswith(quote, self.position):
            self.fail()
        self.position += len(quote)
        return body if opened["raw"] else self._unescaped(body)

    def _unescaped(self, body: str) -> str:
        try:
            string = _PYTHON_ESCAPE.sub(_character, body) if self.python else json.loads(f'"{body}"')
            # This joins the halves of a surrogate pair, and refuses a half alone, which no prompt can hold.
            return string.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, KeyError, OverflowError):
            self.fail()

    def _takes(self, mark: str) -> bool:
        self.position = self.after_space()
        if is_next := self.text.startswith(mark, self.position):
            self.position += len(mark)
        return is_next

    def _expect(self, mark: str) -> None:
        if not self._takes(mark):
            self.fail()


def _character(escape: re.Match[str]) -> str:
    """Return what one of Python's escapes stands for. An unknown one, such as \\d, stands for itself."""
    hexadecimal, octal, name, other = escape.groups()
    if hexadecimal or octal:
        return chr(int(hexadecimal[1:], 16) if hexadecimal else int(octal, 8))
    return unicodedata.lookup(name) if name else _ESCAPED.get(other, escape[0])


def read_whole(scanner: Scanner, read: Callable[[Scanner], T] = Scanner.value) -> T:
    """Return what `read` finds, and fail unless that is all of the text."""
    value = read(scanner)
    return value if scanner.after_space() == len(scanner.text) else scanner.fail()
