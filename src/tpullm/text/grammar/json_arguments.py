"""Write a tool's JSON Schema as a grammar for the arguments of a call. `chat/` reads what it allows.

Here they are JSON. `other_arguments.py` has the other ways in which models write them.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tpullm.errors import RequestError
from tpullm.text.grammar import json_scalars as scalars
from tpullm.text.grammar.json_grammar import SchemaWriter
from tpullm.text.grammar.json_schema import ROOT, Fit
from tpullm.text.grammar.lark import MAX_TRACKED, LarkRules, any_order, escape, is_possible, one_of
from tpullm.text.grammar.quoting import JSON_DOUBLE, USUAL_DOUBLE, Quotes
from tpullm.text.grammar.schema_cases import Pointers, SchemaCase
from tpullm.text.grammar.vocabulary import GrammarVocabulary

SPACE = r"[ \t\n\r]{0,100}"
"""Enough for any indentation. Without a bound, a model that is denied its next token could loop on it."""


def unspellable(what: str, name: str) -> RequestError:
    return RequestError(f"{what} is named {name!r:.80}, which this model's calls cannot spell. Rename it.")


class KeyStyle(NamedTuple):
    """One way to write a key."""

    quotes: Quotes
    after: str
    """A regex for what follows it, such as a colon."""
    before: str = ""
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

    def may_be_empty(self) -> bool:
        return any(not case.required for case in self._cases.of((ROOT,)))

    @property
    def _key_styles(self) -> Sequence[KeyStyle]:
        return [KeyStyle(quotes, self._spaced(":")) for quotes in self._quotes]

    @property
    def _comma(self) -> str:
        return f"/{self._spaced(',')}/"

    def _spaced(self, mark: str) -> str:
        return f"{SPACE}{mark}{SPACE}" if self._is_wide else f"{mark} ?"

    def _words(self, value: bool | None) -> list[str]:
        return [scalars.spell(value)]

    def _quoted(self, quotes: Quotes, text: str, before: str = "", after: str = "") -> list[str]:
        """Return the symbols for a terminal between its quotes, and between two regexes."""
        mark = escape(quotes.mark)
        opening, closing = (f"/{regex}/" if regex else "" for regex in (before + mark, mark + after))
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
            self._quoted(quotes, quotes.constants([name], self._fit), before, after)
            for quotes, after, before, bare, declared in self._key_styles
            if not bare or re.fullmatch(declared or bare, name)
        ]

    def _other_members(self, case: SchemaCase, key_cases: list[SchemaCase]) -> list[list[str]]:
        members: list[list[str]] = []
        for key_case in key_cases:
            if key_case.constants is None:
                for style in self._key_styles:
                    members.extend(self._unlisted(case, key_case, style))
            else:
                names = [name for name in scalars.constants(key_case) if isinstance(name, str)]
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
                yield [*self._quoted(quotes, group, style.before, style.after), self._value(pointers)]
