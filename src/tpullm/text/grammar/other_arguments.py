"""Grammars for arguments that are not JSON. Each is for the arguments alone, without their brackets."""

from collections.abc import Iterator, Sequence
from typing import Any

from tpullm.text.chat.scanner import BARE_KEY, NAME_CHARACTER
from tpullm.text.grammar import json_scalars as scalars
from tpullm.text.grammar.json_arguments import SPACE, JsonArguments, KeyStyle
from tpullm.text.grammar.json_schema import BOUNDS, ROOT, Fit
from tpullm.text.grammar.lark import LarkRules, escape, is_possible, one_of
from tpullm.text.grammar.quoting import (
    JSON_DOUBLE,
    PYTHON_DOUBLE,
    PYTHON_SINGLE,
    UNQUOTED,
    USUAL_DOUBLE,
    USUAL_SINGLE,
    Quotes,
)
from tpullm.text.grammar.schema_cases import Pointers, SchemaCase
from tpullm.text.grammar.vocabulary import GrammarVocabulary

# Python's raw strings and those in triple quotes, in which no keyword is enforced.
_RARE_STRINGS = " | ".join(
    rf"/[rR]{q}(?:[^{q}\\\n]|\\.)*{q}|[rR]?{q * 3}(?:{q}{{0,2}}(?:[^{q}\\]|\\(?s:.)))*{q * 3}/" for q in "\"'"
)


def _without(mark: str) -> str:
    return f"~/(?s:.*){escape(mark)}(?s:.*)/"


class _Unbracketed(JsonArguments):
    """Writes arguments with no brackets around them. While `_outermost`, members are the arguments."""

    _outermost = False

    def _start(self) -> str:
        self._outermost = True
        cases = [case for case in self._cases.of((ROOT,)) if "object" in case.types]
        start = self._rule(*(members or ['""'] for case in cases for members in self._members(case)))
        self._outermost = False
        return start

    def _words(self, value: bool | None) -> list[str]:
        return [scalars.spell(value), repr(value)] if self._is_wide else [scalars.spell(value)]


class _PythonValues(_Unbracketed):
    """Writes values that, under the wide fit, may be any of Python's literals or of JSON's."""

    _WIDE_QUOTES = (PYTHON_DOUBLE, PYTHON_SINGLE)

    @property
    def _key_styles(self) -> Sequence[KeyStyle]:
        integers = KeyStyle(UNQUOTED, self._spaced(":"), bare="-?[0-9]+")
        return [*super()._key_styles, integers] if self._is_wide else super()._key_styles

    def _numbers(self, case: SchemaCase) -> Iterator[list[str]]:
        yield from super()._numbers(case)
        if self._is_wide and "integer" in case.types:
            # In a range, these would let any digits through, in the hope of a point or an underscore.
            is_bounded = any(map(case.values, BOUNDS))
            digits = "" if is_bounded else r"|-?[0-9]+(?:_[0-9_.]+|\.)"
            yield [self._rules.terminal(rf"/(?:[+-]?\.[0-9]+|\+[0-9][0-9.]*{digits})(?:[eE][+-]?[0-9]+)?/")]

    def _enclosed(self, brackets: str, symbols: list[str]) -> Iterator[list[str]]:
        if not self._is_wide:
            yield from super()._enclosed(brackets, symbols)
            return
        tuples_and_sets = ["()", "{}"] if symbols else ["()"]
        for pair in [brackets, *(tuples_and_sets if brackets == "[]" else [])]:
            yield from super()._enclosed(pair, [*symbols, f"{self._comma}?"] if symbols else [])

    def _strings(self, case: SchemaCase) -> Iterator[list[str]]:
        yield from super()._strings(case)
        if self._is_wide:
            yield [self._rules.terminal(_RARE_STRINGS)]


class _Python(_PythonValues):
    """Writes arguments such as city="Oslo", exact=True."""

    _USUAL_QUOTES = (USUAL_DOUBLE, USUAL_SINGLE)

    def _start(self) -> str:
        start = super()._start()
        return self._rule([start, f"{self._comma}?"]) if self._is_wide else start

    @property
    def _key_styles(self) -> Sequence[KeyStyle]:
        if not self._outermost:
            return super()._key_styles
        return [KeyStyle(UNQUOTED, self._spaced("=") if self._is_wide else "=", bare=f"{NAME_CHARACTER}+")]

    def _words(self, value: bool | None) -> list[str]:
        return super()._words(value) if self._is_wide else [repr(value)]


class _Gemma(_Unbracketed):
    """Writes arguments such as city:<|"|>Oslo<|"|>,exact:true."""

    _QUOTES = Quotes('<|"|>')
    _USUAL_QUOTES, _WIDE_QUOTES = (_QUOTES,), (_QUOTES, JSON_DOUBLE)
    # A colon is part of a key where no value begins with the letter after it.
    _BARE_KEY = r'[^\s:,{}\[\]<>"](?:[^:,{}\[\]<>"\n]|:[a-zA-Z&&[^tfnTFN]])*'

    @property
    def _key_styles(self) -> Sequence[KeyStyle]:
        colon = self._spaced(":") if self._is_wide else ":"
        bare = KeyStyle(UNQUOTED, colon, bare=self._BARE_KEY, declared=BARE_KEY)
        return [bare, *(KeyStyle(quotes, colon) for quotes in self._quotes)]

    def _quoted(self, quotes: Quotes, text: str, before: str = "", after: str = "") -> list[str]:
        if quotes != self._QUOTES:
            return super()._quoted(quotes, text, before, after)
        (mark,) = self._vocabulary.pieces(quotes.mark)
        if isinstance(mark, str):
            return super()._quoted(quotes, f"{text} & {_without(mark)}", before, after)
        quote = self._leaf(f"<[{mark}]>")  # Each mention of a token would be a symbol of its own.
        return [quote, self._rules.terminal(text), quote, *([f"/{after}/"] if after else [])]


class _Xml(_PythonValues):
    """Writes arguments such as <parameter=city>\\nOslo\\n</parameter>\\n. All but strings are JSON."""

    _CLOSE = "</parameter>"

    def __init__(self, schema: object, rules: LarkRules, fit: Fit, vocabulary: GrammarVocabulary) -> None:
        super().__init__(schema, rules, fit, vocabulary)
        self._arguments: dict[Pointers, str] = {}

    def _start(self) -> str:
        start = super()._start()
        for pointers, rule in self._arguments.items():
            self._rules.branches[rule] = list(self._argument(pointers))
        return start

    @property
    def _key_styles(self) -> Sequence[KeyStyle]:
        if not self._outermost:
            return super()._key_styles
        return [KeyStyle(UNQUOTED, ">" if self._is_wide else r">\n", "<parameter=", r"[^<>\n]+")]

    @property
    def _comma(self) -> str:
        return '""' if self._outermost else super()._comma

    def _value(self, pointers: Pointers) -> str:
        if not self._outermost:
            return super()._value(pointers)
        if pointers not in self._arguments:
            self._arguments[pointers] = self._rule()
        return self._arguments[pointers]

    def _strings(self, case: SchemaCase) -> Iterator[list[str]]:
        if self._is_wide:
            yield from super()._strings(case)
        elif text := USUAL_DOUBLE.texts(case, self._fit):
            # A tag ends at its first close, even inside a string of JSON.
            yield self._quoted(USUAL_DOUBLE, f"{text} & {_without(self._CLOSE)}")

    def _literals(self, values: list[Any]) -> Iterator[list[str]]:
        return super()._literals([value for value in values if self._CLOSE not in str(value)])

    def _argument(self, pointers: Pointers) -> Iterator[list[str]]:
        """Yield a value's branches. A scalar and its close are one terminal, lest the lexer run on."""
        if self._is_wide:
            space, close = f"/{SPACE}/", f"/{SPACE}{escape(self._CLOSE)}{SPACE}/"
        else:
            space, close = "", one_of([f"\n{self._CLOSE}\n"])
        cases = self._cases.of(pointers)
        open_cases = [case for case in cases if case.constants is None]
        containers = [branch for case in open_cases for branch in self._containers(case)]
        yield from ([space, *branch, close] for branch in containers)
        for case in cases:
            if text := self._text(case, beside_containers=bool(containers)):
                yield [self._rules.terminal(text)]
            values = [value for value in self._constants(case) if not isinstance(value, str)]
            words = [[one_of(map(repr, values))]] if values else []
            numbers = self._numbers(case) if case.constants is None else ()
            for (symbol,) in (*words, *self._literals(values), *numbers):
                if self._rules.needs([symbol]):
                    yield [space, symbol, close]
                else:
                    yield [self._rules.terminal(f"{space} {symbol} {close}")]

    def _text(self, case: SchemaCase, beside_containers: bool) -> str | None:
        """Return a terminal for a string and its close, unless the case has no string."""
        if "string" not in case.types:
            return None
        text: str | None
        if self._is_wide and beside_containers:
            # The lexer does not go back from a string that turns out to be a list.
            text = UNQUOTED.any_text()
        elif case.constants is None:
            text = UNQUOTED.texts(case, self._fit)
        else:
            texts = [value for value in scalars.constants(case) if isinstance(value, str)]
            text = UNQUOTED.constants(texts, self._fit) if texts else None
        if text is None or not is_possible(text := f"({text} & {_without(self._CLOSE)})"):
            return None
        if self._is_wide:
            return rf"/\n?/ {text} /\n?{escape(self._CLOSE)}{SPACE}/"
        return rf"{text} /\n{escape(self._CLOSE)}\n/"


NOTATIONS: dict[str, type[JsonArguments]] = {
    "json": JsonArguments,
    "python": _Python,
    "gemma": _Gemma,
    "qwen_xml": _Xml,
}
"""The writer for each `style` of a CallSyntax."""
