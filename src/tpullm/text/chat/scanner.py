"""Read the values that models write, without evaluating any: JSON, its dialects, and Python's literals."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

MAX_DEPTH = 100
GUARD = "\udfff"
"""Breaks up text that only spells a special token, so that it is no marker. No decoded text has it."""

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
            return self._braced(depth + 1)
        if self._python and self._takes("("):
            return self._tuple(depth + 1)
        # A whole text such as +1555 or 1_000 is more likely a string than Python.
        if number := self.match(_PYTHON_NUMBER if self._python and depth else _NUMBER):
            return self._number(number[0])
        word = (self.match(_WORD) or self.fail())[0]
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
            return key, self.value(depth=1)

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

    def _tuple(self, depth: int) -> list[Any]:
        """Without a comma, (1) is no tuple."""
        if self._takes(")"):
            return []
        first = self.value(depth)
        self._expect(",")
        return [first, *self._items(")", lambda: self.value(depth))]

    def _braced(self, depth: int) -> dict[str, Any] | list[Any]:
        """An object, or the items of a Python set."""

        def member() -> tuple[Any, ...]:
            key = self.value(depth) if self._python else self._key()
            return (key, self.value(depth)) if self._takes(":") else (key,)

        members = self._items("}", member)
        if all(len(each) == 2 and type(each[0]) in (str, int) for each in members):
            return {str(key): value for key, value in members}
        if self._python and all(len(each) == 1 for each in members):
            return [item for (item,) in members]
        self.fail()

    def _key(self) -> str:
        if (key := self._string()) is not None:
            return key
        found = self._bare_keys and self.match(_BARE_KEY)
        return unguarded(found[0]).rstrip() if found else self.fail()

    def _name(self) -> str:
        return unguarded((self.match(_NAME) or self.fail())[0])

    def _number(self, number: str) -> float:
        try:
            value = float(number) if any(mark in number for mark in ".eE") else int(number)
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
        if not (opened := self.match(_PYTHON_QUOTE if self._python else _JSON_QUOTE)):
            return None
        quote = opened["quote"]
        body = unguarded((self.match(_STRING_BODY[quote]) or self.fail())[0])
        if not self.text.startswith(quote, self.at):
            self.fail()
        self.at += len(quote)
        return body if opened["raw"] else self._unescaped(body)

    def _unescaped(self, body: str) -> str:
        try:
            string = _PYTHON_ESCAPE.sub(_character, body) if self._python else json.loads(f'"{body}"')
            # This joins the halves of a surrogate pair, and refuses a half alone, which no prompt can hold.
            return string.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, KeyError, OverflowError):
            self.fail()

    def _takes(self, mark: str) -> bool:
        self.at = self.after_space()
        found = self.text.startswith(mark, self.at)
        self.at += len(mark) * found
        return found

    def _expect(self, mark: str) -> None:
        if not self._takes(mark):
            self.fail()


def _character(escape: re.Match[str]) -> str:
    """What one of Python's escapes stands for. One that it does not know, such as \\d, stands for itself."""
    hexadecimal, octal, name, other = escape.groups()
    if hexadecimal or octal:
        return chr(int(hexadecimal[1:], 16) if hexadecimal else int(octal, 8))
    return unicodedata.lookup(name) if name else _ESCAPED.get(other, escape[0])


def whole(scanner: Scanner, read: Callable[[Scanner], T] = Scanner.value) -> T:
    """What `read` finds, if it is all of the text."""
    value = read(scanner)
    return value if scanner.after_space() == len(scanner.text) else scanner.fail()
