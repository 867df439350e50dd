"""Write a tool's JSON Schema as a grammar, for models that do not write a call's arguments as JSON.

Each grammar is for the arguments alone, without brackets around them. `chat/` reads what they allow.
"""

import re
from collections.abc import Iterator
from typing import Any

from tpullm.chat.tools import argument_types
from tpullm.errors import RequestError
from tpullm.grammar import json_scalars as scalars
from tpullm.grammar.cases import Case, Pointers
from tpullm.grammar.formats import text_patterns
from tpullm.grammar.json_grammar import ANY_STRING, Writer
from tpullm.grammar.json_schema import ROOT, refuse
from tpullm.grammar.lark import escape, may_match, one_of
from tpullm.grammar.patterns import Pattern
from tpullm.grammar.vocabulary import GrammarVocabulary

_NAME = r"\w[\w.-]*"
_ANY_NAME = "/[A-Za-z_][A-Za-z0-9_]*/"
_ESCAPE_FREE = r'/[^"\\\x00-\x1f\x7f]*/'
_SINGLE_QUOTED = r"""/'(?:[^'\\\x00-\x1f\x7f]|\\[nrbtf'"\\])*'/"""
_SPACE = r"[ \t\n\r]*"
_LOOKS_LIKE = {
    "null": f"(null|None){_SPACE}",
    "boolean": f"(true|True|false|False){_SPACE}",
    **dict.fromkeys(["integer", "number"], f"-?[0-9][0-9.eE+-]*{_SPACE}"),
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class _Arguments(Writer):
    """While `_outermost`, the members that are written are the arguments themselves."""

    def __init__(self, schema: object, vocabulary: GrammarVocabulary) -> None:
        super().__init__(schema)
        self._given, self._vocabulary, self._outermost = schema, vocabulary, False

    def _start(self) -> str:
        self._outermost = True
        cases = [case for case in self._cases.of((ROOT,)) if "object" in case.types]
        start = self._rule(*(members or ['""'] for case in cases for members in self._members(case)))
        self._outermost = False
        return start

    def _bare_keys(self, case: Case) -> list[tuple[str, Pointers]]:
        """A terminal for the undeclared names, unless there can be none."""
        for keyword in ("patternProperties", "propertyNames"):
            if case.values(keyword):
                refuse(
                    keyword, next(iter(case.parts)), "cannot be enforced on names without quotes. Remove it"
                )
        pointers = self._cases.of_undeclared(case, ())
        names = f"{_ANY_NAME} & ~{one_of(case.names)}" if case.names else _ANY_NAME
        return [(names, pointers)] if self._cases.of(pointers) else []

    def _check_name(self, name: str, pattern: str) -> None:
        if not re.fullmatch(pattern, name):
            raise RequestError(
                f"An argument is named {name!r:.80}, which this model's calls cannot spell. Rename it."
            )

    def _unquoted(self, case: Case, closing: str, *more: str) -> str | None:
        """An expression for the case's strings, written as they are, which `closing` is not in."""
        if case.constants is not None:
            texts = [value for value in scalars.constants(case) if isinstance(value, str)]
            terms = [one_of(texts)] if texts else []
        else:
            least, most = case.least("Length"), case.most("Length")
            formats = [
                Pattern(source, "A format")
                for name in case.values("format")
                for source in text_patterns(name)
            ]
            terms = (
                [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
                if most is None or least <= most
                else []
            )
            terms += [pattern.for_text() for pattern in (*case.values("pattern"), *formats) if terms]
        if not terms or "string" not in case.types:
            return None
        expression = f"({' & '.join([*terms, f'~/(?s:.*){escape(closing)}(?s:.*)/', *more])})"
        return expression if may_match([expression])[0] else None


class _Python(_Arguments):
    """city="Oslo", exact=True"""

    def _pair(self, name: str, pointers: Pointers) -> list[str]:
        if not self._outermost:
            return [one_of(self._spellings(name)), *super()._pair(name, pointers)[1:]]
        self._check_name(name, _NAME)
        return [one_of([f"{name}="]), self._value(pointers)]

    def _other_members(self, case: Case, key_cases: list[Case]) -> list[list[str]]:
        if not self._outermost:
            members = super()._other_members(case, key_cases)
            is_open = not (case.names or case.values("patternProperties") or case.values("propertyNames"))
            return members + [
                [self._rules.terminal(_SINGLE_QUOTED), *rest] for _, *rest in members if is_open
            ]
        return [
            [self._rules.terminal(f'({keys}) "="'), self._value(at)] for keys, at in self._bare_keys(case)
        ]

    def _spellings(self, value: Any) -> list[str]:
        if value is None or isinstance(value, bool):
            return [repr(value)]
        is_plain = isinstance(value, str) and repr(value) == f"'{value}'"
        return super()._spellings(value) + [repr(value)] * is_plain

    def _strings(self, case: Case) -> Iterator[list[str]]:
        yield from super()._strings(case)
        if "string" in case.types and not scalars.restricts_strings(case):
            yield [self._rules.terminal(_SINGLE_QUOTED)]


class _Gemma(_Arguments):
    """city:<|"|>Oslo<|"|>,exact:true"""

    _QUOTE = '<|"|>'

    def _ordered(self, case: Case) -> list[str]:
        return sorted(case.names, key=str.lower)  # As its chat template has them.

    def _pair(self, name: str, pointers: Pointers) -> list[str]:
        self._check_name(name, _NAME)
        return [one_of([f"{name}:"]), self._value(pointers)]

    def _other_members(self, case: Case, key_cases: list[Case]) -> list[list[str]]:
        return [
            [self._rules.terminal(f'({keys}) ":"'), self._value(at)] for keys, at in self._bare_keys(case)
        ]

    def _spellings(self, value: Any) -> list[str]:
        return [] if isinstance(value, str) else super()._spellings(value)

    def _branches_of(self, case: Case) -> Iterator[list[str]]:
        yield from self._containers_and_numbers(case)
        if text := self._unquoted(case, self._QUOTE):
            (quote,) = self._vocabulary.pieces(self._QUOTE)
            if isinstance(quote, int):
                yield [f"<[{quote}]>", self._rules.terminal(text), f"<[{quote}]>"]
            else:
                yield [self._rules.terminal(f"{one_of([quote])} {text} {one_of([quote])}")]


class _Xml(_Arguments):
    """<parameter=city>\\nOslo\\n</parameter>\\n. A string has no quotes, and any other value is JSON."""

    _CLOSE = "</parameter>"

    def __init__(self, schema: object, vocabulary: GrammarVocabulary) -> None:
        super().__init__(schema, vocabulary)
        self._waiting: list[tuple[str, str | None, Pointers]] = []

    @property
    def _comma(self) -> str:
        return '""' if self._outermost else super()._comma

    def _start(self) -> str:
        start = super()._start()
        for rule, name, pointers in self._waiting:
            self._rules.branches[rule] = list(self._argument(name, pointers))
        return start

    def _pair(self, name: str, pointers: Pointers) -> list[str]:
        if not self._outermost:
            return super()._pair(name, pointers)
        self._check_name(name, r"[^<>\n]+")
        return [one_of([f"<parameter={name}>\n"]), self._later(name, pointers)]

    def _other_members(self, case: Case, key_cases: list[Case]) -> list[list[str]]:
        if not self._outermost:
            return super()._other_members(case, key_cases)
        return [
            [self._rules.terminal(f'"<parameter=" ({keys}) ">\\n"'), self._later(None, pointers)]
            for keys, pointers in self._bare_keys(case)
        ]

    def _later(self, name: str | None, pointers: Pointers) -> str:
        self._waiting.append((rule := self._rule(), name, pointers))
        return rule

    def _spellings(self, value: Any) -> list[str]:
        # A tag ends at its first close, even inside a string of JSON.
        return [text for text in super()._spellings(value) if self._CLOSE not in text]

    def _strings(self, case: Case) -> Iterator[list[str]]:
        if "string" in case.types and (text := self._unquoted(case, self._CLOSE, _ESCAPE_FREE)):
            yield [self._rules.terminal(f'"\\"" {text} "\\""')]
            if not scalars.restricts_strings(case):
                yield [self._rules.terminal(f"{ANY_STRING} & ~/.*{escape(self._CLOSE)}.*/")]

    def _argument(self, name: str | None, pointers: Pointers) -> Iterator[list[str]]:
        """A scalar and its close are one terminal, or the lexer would run on in a like string."""
        close = one_of([f"\n{self._CLOSE}\n"])
        others = sorted(_LOOKS_LIKE.keys() & argument_types(self._given, name))
        unlike = [f"~/{_SPACE}{_LOOKS_LIKE[kind]}/" for kind in others]
        for case in self._cases.of(pointers):
            if text := self._unquoted(case, self._CLOSE, *unlike):
                yield [self._rules.terminal(f"{text} {close}")]
            values = [value for value in self._constants(case) if not isinstance(value, str)]
            if words := [word for value in values for word in (*self._spellings(value), repr(value))]:
                yield [self._rules.terminal(f"{one_of(words)} {close}")]
            for branch in self._containers_and_numbers(case):
                is_terminal = len(branch) == 1 and not self._rules.needs(branch)
                yield [self._rules.terminal(f"{branch[0]} {close}")] if is_terminal else [*branch, close]


STYLES: dict[str, type[_Arguments]] = {"python": _Python, "gemma": _Gemma, "qwen_xml": _Xml}
