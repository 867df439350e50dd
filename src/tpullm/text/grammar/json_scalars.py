"""The numbers, strings and constants that a case of a JSON Schema allows."""

import functools
import json
import math
import operator
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from tpullm.text.grammar.json_schema import BOUNDS, refuse
from tpullm.text.grammar.lark import acceptor
from tpullm.text.grammar.numbers import NumberRange
from tpullm.text.grammar.schema_cases import SchemaCase, type_of
from tpullm.text.grammar.string_formats import FORMATS

MAX_EXACT_NUMBER = 2**53 - 1  # llguidance holds bounds in floats.

_COMPARISONS = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))
# With \u or \/, a declared key could be spelt another way and pass for an additional one.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


def spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def number_terminal(case: SchemaCase, every_spelling: bool = False) -> str | None:
    return _number_terminal(_range(case), "number" in case.types, every_spelling)


def constant_terminal(number: float) -> str | None:
    """Return a terminal for every spelling of one number."""
    only = NumberRange().above(number, exclusive=False).below(number, exclusive=False)
    return _number_terminal(only, type_of(number) == "number", every_spelling=True)


@functools.lru_cache(256)
def _number_terminal(bounds: NumberRange, floats: bool, every_spelling: bool) -> str | None:
    patterns = bounds.every_spelling(floats) if every_spelling else bounds.patterns(floats)
    return f"/{'|'.join(patterns)}/" if patterns else None


def multiples_rule(case: SchemaCase) -> str | None:
    bounds, step = _range(case), math.lcm(*case.values("multipleOf"))
    low, high = max(bounds.least_integer, -MAX_EXACT_NUMBER), min(bounds.greatest_integer, MAX_EXACT_NUMBER)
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


def string_rule(case: SchemaCase) -> str | None:
    parts = [FORMATS[name] for name in case.values("format")]
    parts += [{"pattern": pattern.for_strings()} for pattern in case.values("pattern")]
    least, most = case.counts("Length")
    if most is not None and least > most:
        return None
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
    rule = _embed({"type": "string", "allOf": [*parts, lengths]})
    error = LLMatcher.validate_grammar(f"start: {rule}") if parts else ""
    if "Unable to determine if regex is empty" in error:
        problem = 'combines with other patterns, "format" or lengths in a way too hard to check. Use fewer'
        refuse("pattern" if case.values("pattern") else "format", next(iter(case.parts)), problem)
    return None if "Unsatisfiable" in error else rule


def constants(case: SchemaCase) -> list[Any]:
    """List the constants that also meet the case's other keywords."""
    strings = functools.cache(lambda: string_test(case))

    def meets(value: Any) -> bool:
        kind = type_of(value)
        if kind in ("integer", "number") and not _in_range(case, value):
            return False
        return kind in case.types and (kind != "string" or strings()(value))

    return list(filter(meets, (case.constants or {}).values()))


def restricts_strings(case: SchemaCase) -> bool:
    return any(map(case.values, ("pattern", "format", "minLength", "maxLength")))


def string_test(case: SchemaCase) -> Callable[[str], bool]:
    """Return a test of whether a string meets the case's pattern, format and lengths."""
    if not restricts_strings(case):
        return lambda text: True
    if (rule := string_rule(case)) is None:
        return lambda text: False
    accepts = acceptor(f"start: {rule}")
    return lambda text: accepts(spell(text))


def _in_range(case: SchemaCase, number: float) -> bool:
    for keyword, compare in _COMPARISONS.items():
        if not all(compare(number, bound) for bound in case.values(keyword)):
            return False
    return not any(number % step for step in case.values("multipleOf"))


def _embed(schema: dict[str, Any]) -> str:
    return "%json " + spell(schema | {"x-guidance": _ESCAPES | {"whitespace_flexible": False}})
