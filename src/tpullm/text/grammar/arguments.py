"""Write a tool's JSON Schema as a grammar for a call's arguments, in each notation that `chat/` reads."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from tpullm.errors import RequestError
from tpullm.text.chat.call_formats import ARGUMENT_TAGS, ArgumentTags
from tpullm.text.chat.scanner import BARE_KEY, NAME_CHARACTER
from tpullm.text.grammar import scalars
from tpullm.text.grammar.json_grammar import SchemaWriter
from tpullm.text.grammar.json_schema import BOUNDS, ROOT, Fit
from tpullm.text.grammar.lark import MAX_TRACKED, LarkRules, any_order, escape, is_possible, one_of
from tpullm.text.grammar.scalars import JSON_DOUBLE, UNQUOTED, USUAL_DOUBLE, USUAL_PYTHON, WIDE_PYTHON, Quotes
from tpullm.text.grammar.schema_cases import Pointers, SchemaCase
from tpullm.text.grammar.vocabulary import GrammarVocabulary

SPACE = r"[ \t\n\r]{0,100}"
"""Enough for any indentation. Without a bound, a model that is denied its next token could loop on it."""
# Python's raw strings and those in triple quotes, in which no keyword is enforced.
_RARE_STRINGS = " | ".join(
    rf"/[rR]{q}(?:[^{q}\\\n]|\\.)*{q}|[rR]?{q * 3}(?:{q}{{0,2}}(?:[^{q}\\]|\\(?s:.)))*{q * 3}/" for q in "\"'"
)


def unspellable(what: str, name: str) -> RequestError:
    return RequestError(f"{what} is named {name!r:.80}, which this model's calls cannot spell. Rename it.")


class KeyStyle(NamedTuple):
    """One way to write a key."""

    quotes: Quotes
    after: str
    """A regex for what follows it, such as a colon."""
    bare: str = ""
    """Without quotes, a regex for the keys that can be written."""
    declared: str = ""
    """A wider regex for a key that is declared, if there is one. It is for `re`, not for llguidance."""


class JsonArguments(SchemaWriter):
    """Writes arguments such as {"city": "Oslo", "exact": true}."""

    _USUAL_QUOTES: Sequence[Quotes] = (USUAL_DOUBLE,)
    _WIDE_QUOTES: Sequence[Quotes] = (JSON_DOUBLE,)

    def __init__(self, schema: object, rules: LarkRules, fit: Fit, vocabulary: GrammarVocabulary) -> None:
        super().__init__(schema, rules, fit)
        self._vocabulary, self._is_wide = vocabulary, fit is Fit.WIDE
        self._quotes = self._WIDE_QUOTES if self._is_wide else self._USUAL_QUOTES
        self._comma = f"/{self._spaced(',')}/"

    def may_be_empty(self) -> bool:
        return any(not case.required for case in self._cases.of((ROOT,)))

    def _key_styles(self) -> Sequence[KeyStyle]:
        return [KeyStyle(quotes, self._spaced(":")) for quotes in self._quotes]

    def _spaced(self, mark: str) -> str:
        return f"{SPACE}{mark}{SPACE}" if self._is_wide else f"{mark} ?"

    def _words(self, value: bool | None) -> list[str]:
        return [scalars.spell(value)]

    def _quoted(self, quotes: Quotes, text: str, after: str = "") -> list[str]:
        """Return the symbols for a terminal between its quotes, and before the regex `after`."""
        mark = escape(quotes.mark)
        opening, closing = (f"/{regex}/" if regex else "" for regex in (mark, mark + after))
        return [self._rules.terminal(f"{opening} ({text}) {closing}")]

    def _enclosed(self, brackets: str, symbols: list[str]) -> Iterator[list[str]]:
        space = SPACE if self._is_wide else ""
        yield [f"/{escape(brackets[0])}{space}/", *symbols, f"/{space}{escape(brackets[1])}/"]

    def _literals(self, values: list[Any]) -> Iterator[list[str]]:
        if texts := [value for value in values if isinstance(value, str)]:
            yield from (self._quoted(quotes, quotes.constants(texts, self._fit)) for quotes in self._quotes)
        constants = [value for value in values if value is None or isinstance(value, bool)]
        if words := [word for value in constants for word in self._words(value)]:
            yield [self._rules.terminal(one_of(words))]
        numbers = [value for value in values if type(value) in (int, float)]
        if not self._is_wide:
            yield from super()._literals(numbers)
        elif terminals := list(filter(None, map(scalars.constant_terminal, numbers))):
            yield [self._rules.terminal(" | ".join(terminals))]

    def _strings(self, case: SchemaCase) -> Iterator[list[str]]:
        for quotes in self._quotes:
            if quotes == USUAL_DOUBLE and self._fit is Fit.NARROW and scalars.restricts_strings(case):
                yield from super()._strings(case)  # It knows which escapes fit a pattern.
            elif text := quotes.texts(case, self._fit):
                yield self._quoted(quotes, text)

    def _numbers(self, case: SchemaCase) -> Iterator[list[str]]:
        if not self._is_wide:
            yield from super()._numbers(case)
        elif "integer" in case.types and (terminal := scalars.number_terminal(case, every_spelling=True)):
            # Nearly any digits begin a multiple if an exponent may follow, so "multipleOf" is passed over.
            yield [self._rules.terminal(terminal)]

    def _members(self, case: SchemaCase) -> list[list[str]]:
        if self._fit is Fit.STRICT or (self._fit is Fit.NARROW and len(case.names) > MAX_TRACKED):
            return super()._members(case)
        needed = case.needed
        least, most = case.counts("Properties")
        fewest = max(0, least - len(needed))
        spare = None if most is None else most - len(needed)
        if spare is not None and spare < fewest:
            return []
        key_cases = self._key_cases(case)
        members = {name: self._member(case, name, key_cases) for name in case.names}
        written = [name for name, rule in members.items() if self._rules.branches[rule]]
        possible = [name for name in written if self._may_have(case, name)]
        required = [rule for name, rule in members.items() if name in needed]
        optional = [members[name] for name in possible if name not in needed and spare != 0]
        others = self._other_members(case, key_cases) if spare != 0 else []
        repeatable = [self._rule(*others)] if others else []
        if not repeatable and len(optional) < fewest:
            return []
        if required or optional:
            filled = [[any_order(self._rules, self._comma, required, optional, repeatable, fewest, spare)]]
        else:
            filled = [[self._several(other, max(fewest, 1), spare)] for other in repeatable]
        return filled if required or fewest else [*filled, []]

    def _may_have(self, case: SchemaCase, name: str) -> bool:
        return bool(self._cases.of(self._cases.of_name(case, name)))

    def _member(self, case: SchemaCase, name: str, key_cases: list[SchemaCase]) -> str:
        if name in case.required and not self._keys(name):
            raise unspellable("An argument", name)
        return super()._member(case, name, key_cases)

    def _pair(self, name: str, pointers: Pointers) -> list[str]:
        return [self._rule(*self._keys(name)), self._value(pointers)]

    def _keys(self, name: str) -> list[list[str]]:
        return [
            self._quoted(quotes, quotes.constants([name], self._fit), after)
            for quotes, after, bare, declared in self._key_styles()
            if not bare or re.fullmatch(declared or bare, name)
        ]

    def _other_members(self, case: SchemaCase, key_cases: list[SchemaCase]) -> list[list[str]]:
        members: list[list[str]] = []
        for key_case in key_cases:
            if key_case.constants is None:
                for style in self._key_styles():
                    members.extend(self._unlisted(case, key_case, style))
            else:
                names = [name for name in scalars.constants(key_case, self._fit) if isinstance(name, str)]
                undeclared = [name for name in names if name not in case.names and self._may_have(case, name)]
                members += [[self._member(case, name, key_cases)] for name in undeclared]
        return members

    def _unlisted(self, case: SchemaCase, key_case: SchemaCase, style: KeyStyle) -> Iterator[list[str]]:
        """Yield the branches for a member whose key is of this kind and style, and is not declared."""
        quotes, patterns = style.quotes, case.key_patterns
        if not (patterns or self._cases.of(self._cases.of_undeclared(case, ()))):
            return
        if (keys := quotes.texts(key_case, self._fit)) is None:
            return
        keys += f" & /{style.bare}/" if style.bare else ""
        keys += f" & ~{quotes.constants(case.names, Fit.WIDE)}" if case.names else ""
        if scalars.restricts_strings(key_case) and not is_possible(keys):
            return
        for group, matched in self._split_keys(keys, patterns, quotes.matching):
            if self._cases.of(pointers := self._cases.of_undeclared(case, matched)):
                yield [*self._quoted(quotes, group, style.after), self._value(pointers)]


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

    _WIDE_QUOTES = WIDE_PYTHON

    def _key_styles(self) -> Sequence[KeyStyle]:
        integers = KeyStyle(UNQUOTED, self._spaced(":"), bare="-?[0-9]+")
        return [*super()._key_styles(), integers] if self._is_wide else super()._key_styles()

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

    _USUAL_QUOTES = USUAL_PYTHON

    def _start(self) -> str:
        start = super()._start()
        return self._rule([start, f"{self._comma}?"]) if self._is_wide else start

    def _key_styles(self) -> Sequence[KeyStyle]:
        if not self._outermost:
            return super()._key_styles()
        return [KeyStyle(UNQUOTED, self._spaced("=") if self._is_wide else "=", bare=f"{NAME_CHARACTER}+")]

    def _words(self, value: bool | None) -> list[str]:
        return [scalars.spell(value), repr(value)]  # LFM2 writes a dict as JSON.


class _Gemma(_Unbracketed):
    """Writes arguments such as city:<|"|>Oslo<|"|>,exact:true."""

    _QUOTES = Quotes('<|"|>')
    _USUAL_QUOTES, _WIDE_QUOTES = (_QUOTES,), (_QUOTES, JSON_DOUBLE)
    # A colon is part of a key where no value begins with the letter after it.
    _BARE_KEY = r'[^\s:,{}\[\]<>"](?:[^:,{}\[\]<>"\n]|:[a-zA-Z&&[^tfnTFN]])*'

    def _key_styles(self) -> Sequence[KeyStyle]:
        colon = self._spaced(":") if self._is_wide else ":"
        bare = KeyStyle(UNQUOTED, colon, bare=self._BARE_KEY, declared=BARE_KEY)
        return [bare, *(KeyStyle(quotes, colon) for quotes in self._quotes)]

    def _quoted(self, quotes: Quotes, text: str, after: str = "") -> list[str]:
        if quotes != self._QUOTES:
            return super()._quoted(quotes, text, after)
        (mark,) = self._vocabulary.pieces(quotes.mark)
        if isinstance(mark, str):
            return super()._quoted(quotes, f"{text} & {_without(mark)}", after)
        quote = self._leaf(f"<[{mark}]>")  # Each mention of a token would be a symbol of its own.
        return [quote, self._rules.terminal(text), quote, *([f"/{after}/"] if after else [])]


_Piece = str | int
"""Part of a terminal, or the id of a special token."""


class _Xml(_PythonValues):
    """Writes arguments such as <parameter=city>\\nOslo\\n</parameter>\\n. All but strings are JSON."""

    def __init__(
        self, tags: ArgumentTags, schema: object, rules: LarkRules, fit: Fit, vocabulary: GrammarVocabulary
    ) -> None:
        super().__init__(schema, rules, fit, vocabulary)
        self._tags = tags
        self._arguments: dict[Pointers, str] = {}  # Their rules are written once `_outermost` is over.

    def _start(self) -> str:
        comma_in_values = self._comma
        self._comma = '""'  # Nothing comes between two tags.
        start = super()._start()
        self._comma = comma_in_values
        for pointers, rule in self._arguments.items():
            self._rules.branches[rule] = list(self._argument(pointers))
        return start

    def _key_styles(self) -> Sequence[KeyStyle]:
        return [KeyStyle(UNQUOTED, "", bare=self._tags.key)] if self._outermost else super()._key_styles()

    def _quoted(self, quotes: Quotes, text: str, after: str = "") -> list[str]:
        if self._outermost:
            middle = self._tags.middle + ("" if self._is_wide else self._tags.padding)
            return self._symbols(*self._mark(self._tags.open), f"({text})", *self._mark(middle))
        if not self._is_wide:  # A tag ends at its first close, even inside a string or a key of JSON.
            text = f"({text}) & {_without(self._tags.close)}"
        return super()._quoted(quotes, text, after)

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
            yield self._quoted(USUAL_DOUBLE, text)

    def _literals(self, values: list[Any]) -> Iterator[list[str]]:
        return super()._literals([value for value in values if self._tags.close not in str(value)])

    def _argument(self, pointers: Pointers) -> Iterator[list[str]]:
        """Yield a value's branches. A scalar and its close are one terminal, lest the lexer run on."""
        tags = self._tags
        before_text, before = map(self._mark, tags.kinds)
        if self._is_wide:
            space, padding = f"/{SPACE}/", [f"/{escape(tags.padding)}?/"] if tags.padding else []
            before, after = [*before, space], [space, *self._mark(tags.close), space]
            before_text, after_text = [*before_text, *padding], [*padding, *after[1:]]
        else:
            after = after_text = self._mark(tags.padding + tags.close + tags.after)
        cases = self._cases.of(pointers)
        open_cases = [case for case in cases if case.constants is None]
        containers = [branch for case in open_cases for branch in self._containers(case)]
        yield from ([*self._symbols(*before), *branch, *self._symbols(*after)] for branch in containers)
        for case in cases:
            if text := self._text(case, beside_containers=bool(containers) and not any(tags.kinds)):
                yield self._symbols(*before_text, text, *after_text)
            values = [value for value in self._constants(case) if not isinstance(value, str)]
            words = [[one_of(map(repr, values))]] if values else []
            numbers = self._numbers(case) if case.constants is None else ()
            for (symbol,) in (*words, *self._literals(values), *numbers):
                if self._rules.needs([symbol]):
                    yield [*self._symbols(*before), symbol, *self._symbols(*after)]
                else:
                    yield self._symbols(*before, symbol, *after)

    def _text(self, case: SchemaCase, beside_containers: bool) -> str | None:
        """Return a terminal for a string, unless the case has none."""
        if "string" not in case.types:
            return None
        text: str | None
        if self._is_wide and beside_containers:
            # The lexer does not go back from a string that turns out to be a list.
            text = UNQUOTED.any_text()
        elif case.constants is None:
            text = UNQUOTED.texts(case, self._fit)
        else:
            texts = [value for value in scalars.constants(case, self._fit) if isinstance(value, str)]
            text = UNQUOTED.constants(texts, self._fit) if texts else None
        if text is None or not is_possible(text := f"({text} & {_without(self._tags.close)})"):
            return None
        return text

    def _mark(self, text: str) -> list[_Piece]:
        """Return the pieces of fixed text. Under the wide fit, any space may come between two tags."""
        if self._is_wide and (joint := re.search(r"(?<=>)\n?(?=<)", text)):
            return [*self._mark(text[: joint.start()]), f"/{SPACE}/", *self._mark(text[joint.end() :])]
        pieces = self._vocabulary.pieces(text)
        return [piece if isinstance(piece, int) else one_of([piece]) for piece in pieces]

    def _symbols(self, *pieces: _Piece) -> list[str]:
        """Join the pieces into as few terminals as the special tokens among them allow."""
        symbols: list[str] = []
        for is_token, run in groupby(pieces, lambda piece: isinstance(piece, int)):
            if is_token:
                symbols += [self._leaf(f"<[{token_id}]>") for token_id in run]
            else:
                symbols.append(self._rules.terminal(" ".join(map(str, run))))
        return symbols


NOTATIONS: dict[str, Callable[[object, LarkRules, Fit, GrammarVocabulary], JsonArguments]] = {
    "json": JsonArguments,
    "python": _Python,
    "gemma": _Gemma,
    **{style: partial(_Xml, tags) for style, tags in ARGUMENT_TAGS.items()},
}
"""The writer for each `style` of a CallSyntax."""
