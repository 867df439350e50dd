"""The numbers, strings and constants that a case of a JSON Schema allows, and how each is spelt."""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from tpullm.errors import RequestError
from tpullm.text.grammar.json_schema import BOUNDS, Fit, refuse
from tpullm.text.grammar.lark import acceptor, escape, is_possible, is_tractable, quantifier
from tpullm.text.grammar.numbers import NumberRange, range_terminal
from tpullm.text.grammar.patterns import ANY_CHARACTER, Pattern
from tpullm.text.grammar.schema_cases import SchemaCase, type_of
from tpullm.text.grammar.string_formats import FORMATS, text_patterns

MAX_EXACT_NUMBER = 2**53 - 1  # llguidance holds bounds in floats.
MAX_STRING_PATTERNS = 12  # llguidance's time to intersect them can double with each, whatever its limits.

_COMPARISONS = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))
# With \u or \/, a declared key could be spelt another way and pass for an additional one.
_ALLOWED_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_TOO_HARD = 'combines with other patterns, "format" or lengths in a way too hard to check. Use fewer'
_HEX = "[0-9a-fA-F]"
_USUAL_ESCAPE = r'\\[nrbtf"\\]'
# A surrogate pair is one character.
_UNICODE_ESCAPE = rf"\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_JSON_ESCAPE = rf"{_USUAL_ESCAPE}|\\\x2f|{_UNICODE_ESCAPE}"
_PYTHON_ESCAPE = rf"\\(?:[^xuU]|x{_HEX}{{2}}|U{_HEX}{{8}}|[0-7]{{2,3}}|N\{{[^}}]+\}})|{_UNICODE_ESCAPE}"


def spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def number_terminal(case: SchemaCase, every_spelling: bool = False) -> str | None:
    return range_terminal(_range(case), "number" in case.types, every_spelling)


def constant_terminal(number: float) -> str | None:
    """Return a terminal for every spelling of one number."""
    only = NumberRange().above(number, exclusive=False).below(number, exclusive=False)
    return range_terminal(only, type_of(number) == "number", every_spelling=True)


def multiples_rule(case: SchemaCase) -> str | None:
    bounds, step = _range(case), math.lcm(*case.values("multipleOf"))
    low, high = max(bounds.min_integer, -MAX_EXACT_NUMBER), min(bounds.max_integer, MAX_EXACT_NUMBER)
    if high - high % step < low:
        return None
    return _embed({"type": "integer", "minimum": low, "maximum": high, "multipleOf": step})


def _range(case: SchemaCase) -> NumberRange:
    bounds = NumberRange()
    for keyword in BOUNDS:
        narrow = NumberRange.above if keyword.lower().endswith("minimum") else NumberRange.below
        for bound in case.values(keyword):
            bounds = narrow(bounds, bound, exclusive=keyword.startswith("exclusive"))
    return bounds


def _check_pattern_count(case: SchemaCase) -> None:
    if (count := len(case.values("pattern")) + len(case.values("format"))) > MAX_STRING_PATTERNS:
        problem = f"gives one string {count:,} patterns and formats, and the limit is {MAX_STRING_PATTERNS}"
        refuse("allOf", next(iter(case.parts)), problem)


def string_rule(case: SchemaCase, fit: Fit) -> str | None:
    _check_pattern_count(case)
    parts = [FORMATS[name] for name in case.values("format")]
    parts += [{"pattern": pattern.for_strings()} for pattern in case.values("pattern")]
    least, most = case.counts("Length")
    if most is not None and least > most:
        return None
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
    while True:
        rule = _embed({"type": "string", "allOf": [*parts, lengths]})
        error = LLMatcher.validate_grammar(f"start: {rule}") if parts else ""
        if "Unable to determine if regex is empty" not in error:
            return None if "Unsatisfiable" in error else rule
        if fit is Fit.STRICT:
            refuse("pattern" if case.values("pattern") else "format", next(iter(case.parts)), _TOO_HARD)
        del parts[len(parts) // 2 :]  # a failed check is slow, so there must be few


def constants(case: SchemaCase, fit: Fit) -> list[Any]:
    """List the constants that also meet the case's other keywords."""
    strings = functools.cache(lambda: string_test(case, fit))

    def meets(value: Any) -> bool:
        kind = type_of(value)
        if kind in ("integer", "number") and not _in_range(case, value):
            return False
        return kind in case.types and (kind != "string" or strings()(value))

    return list(filter(meets, (case.constants or {}).values()))


def restricts_strings(case: SchemaCase) -> bool:
    return any(map(case.values, ("pattern", "format", "minLength", "maxLength")))


def string_test(case: SchemaCase, fit: Fit) -> Callable[[str], bool]:
    """Return a test of whether a string meets the case's pattern, format and lengths."""
    if not restricts_strings(case):
        return lambda text: True
    if (rule := string_rule(case, fit)) is None:
        return lambda text: False
    accepts = acceptor(f"start: {rule}")
    return lambda text: accepts(spell(text))


def _in_range(case: SchemaCase, number: float) -> bool:
    for keyword, compare in _COMPARISONS.items():
        if not all(compare(number, bound) for bound in case.values(keyword)):
            return False
    return not any(number % step for step in case.values("multipleOf"))


def _embed(schema: dict[str, Any]) -> str:
    return "%json " + spell(schema | {"x-guidance": _ALLOWED_ESCAPES | {"whitespace_flexible": False}})


@dataclass(frozen=True)
class Quotes:
    mark: str
    escaped: str = ""
    """The ASCII characters that cannot stand for themselves."""
    escape: str = ""
    """A regex for the escape of any one character."""

    def any_text(self) -> str:
        return f"/{self._spell(ANY_CHARACTER, escapes=True)}*/"

    def constants(self, texts: Iterable[str], fit: Fit) -> str:
        spelt = ("".join(self._constant(character, fit) for character in text) for text in texts)
        return f"/(?:{'|'.join(spelt)})/"

    def matching(self, pattern: Pattern, widest: bool) -> str:
        """Return a terminal for the texts that hold a pattern. If `widest`, any escape fits a class."""
        return f"/{pattern.for_text(lambda characters: self._spell(characters, widest), widest)}/"

    def texts(self, case: SchemaCase, fit: Fit) -> str | None:
        """Return a terminal for the strings of a case that has no constants, unless there are none."""
        if not restricts_strings(case):
            return self.any_text()
        _check_pattern_count(case)
        least, most = case.counts("Length")
        if most is not None and least > most:
            return None
        terms, widest = [], fit is Fit.WIDE
        sources = [source for name in case.values("format") for source in text_patterns(name, widest)]
        for pattern in (*case.values("pattern"), *(Pattern(source, "A format") for source in sources)):
            try:
                terms.append(self.matching(pattern, widest))
            except RequestError:
                if fit is Fit.STRICT:
                    raise
        if least or most is not None or not terms:
            terms.append(f"/{self._spell(ANY_CHARACTER, escapes=True)}{quantifier(least, most)}/")
        while fit is not Fit.STRICT and len(terms) > 1 and not is_tractable(" & ".join(terms)):
            terms.pop()
        terminal = f"({' & '.join(terms)})"
        return terminal if is_possible(terminal) else None

    def _spell(self, characters: str, escapes: bool) -> str:
        plain = f"[{characters}&&[^{escape(self.escaped)}]]" if self.escaped else characters
        return f"(?:{plain}|{self.escape})" if self.escape and escapes else plain

    def _constant(self, character: str, fit: Fit) -> str:
        """Return a regex for the ways to write one character."""
        if not self.escape:
            return escape(character)
        usual = f"\\{character}" if character == self.mark else spell(character)[1:-1]
        if fit is not Fit.WIDE:
            return escape(usual if character in self.escaped else character)
        units = character.encode("utf-16-be").hex(" ", 2).split()
        ways = ["".join(rf"\\u{_either_case(unit)}" for unit in units)]
        if character not in self.escaped:
            ways.append(escape(character))
        if character in "/'\"":
            ways.append(escape(f"\\{character}"))
        elif usual != character:
            ways.append(escape(usual))
        if self.escape == _PYTHON_ESCAPE and not (character.isascii() and character.isprintable()):
            ways.append(escape(ascii(character)[1:-1]))
        return f"(?:{'|'.join(ways)})"


def _either_case(digits: str) -> str:
    return "".join(digit if digit.isdigit() else f"[{digit}{digit.upper()}]" for digit in digits)


_CONTROLS = "".join(map(chr, range(32)))
UNQUOTED = Quotes("")
USUAL_DOUBLE = Quotes('"', f'"\\{_CONTROLS}\x7f', _USUAL_ESCAPE)
JSON_DOUBLE = Quotes('"', f'"\\{_CONTROLS}', _JSON_ESCAPE)
USUAL_PYTHON = USUAL_DOUBLE, Quotes("'", f"'\\{_CONTROLS}\x7f", rf"{_USUAL_ESCAPE}|\\'")
WIDE_PYTHON = Quotes('"', '"\\\n\r', _PYTHON_ESCAPE), Quotes("'", "'\\\n\r", _PYTHON_ESCAPE)
