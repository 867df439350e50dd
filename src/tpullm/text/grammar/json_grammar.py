"""Write a JSON Schema as a Lark grammar.

llguidance's own translation has no way to correct its numbers, and knows no "propertyNames".
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any, NoReturn

from tpullm.errors import RequestError
from tpullm.text.grammar import scalars
from tpullm.text.grammar.json_schema import ROOT, Fit, read_schema, refuse
from tpullm.text.grammar.lark import LarkRules, may_match, one_of, quantifier
from tpullm.text.grammar.numbers import MAX_DIGITS
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.schema_cases import CaseExpander, Pointers, SchemaCase

MAX_RULE_DEPTH = 1_200  # llguidance follows rules on the stack, and an overflow ends the process.

# At most one space after a comma or colon, and none elsewhere: free whitespace lets a model loop on it.
_COMMA, _COLON = "/, ?/", "/: ?/"
_PLAIN = r'[^"\\\x00-\x1f\x7f]'
_ANY_STRING = rf'/"(?:{_PLAIN}|\\[nrbtf"\\])*"/'
_WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_RULE_WORK, _KEY_WORK = 5, 15

_Member = tuple[str, bool]
"""A rule for one or more of an object's members, and whether it is required."""
_Keys = tuple[str, tuple[Pattern, ...]]
"""A terminal for some keys, and the "patternProperties" that they match."""


def schema_to_lark(schema: object) -> str:
    rules = LarkRules()
    return rules.lark(SchemaWriter(schema, rules).write())


class SchemaWriter:
    """Writes the rules for one schema. `arguments.py` has a subclass for the arguments of calls."""

    def __init__(self, schema: object, rules: LarkRules, fit: Fit = Fit.STRICT) -> None:
        self._schemas = read_schema(schema, fit)
        self._cases = CaseExpander(self._schemas, fit)
        self._rules, self._fit = rules, fit
        self._comma = _COMMA
        self._names: dict[Pointers, str] = {}
        self._pending: list[Pointers] = []
        self._leaf = functools.cache(lambda definition: self._rules.rule([definition]))

    def write(self) -> str:
        """Add the schema's rules, and return the one to start from."""
        try:
            start = self._start()
            for pointers in self._pending:
                self._rules.branches[self._names[pointers]] = list(self._branches(pointers))
        except RecursionError:
            refuse("$ref", ROOT, "leads through too long a chain of references. Merge some")
        if start not in (finite := self._rules.finite()):
            self._refuse_unsatisfiable(start, finite)
        self._rules.prune(finite)
        if (depth := self._rules.depth(start)) > MAX_RULE_DEPTH:
            raise RequestError(
                f'The JSON schema\'s "$ref" and "prefixItems" make rules {depth:,} deep, and the limit is '
                f"{MAX_RULE_DEPTH:,}. Shorten the longest chain of them."
            )
        return start

    def _start(self) -> str:
        return self._value((ROOT,))

    def _pair(self, name: str, pointers: Pointers) -> list[str]:
        return [one_of([scalars.spell(name)]), _COLON, self._value(pointers)]

    def _rule(self, *branches: list[str]) -> str:
        self._cases.spend(_RULE_WORK)
        return self._rules.rule(*branches)

    def _value(self, pointers: Pointers) -> str:
        """Name the rule for a value of these schemas. It is written later, so it may hold itself."""
        pointers = tuple(dict.fromkeys(pointers))
        if pointers not in self._names:
            self._names[pointers] = self._rule()
            self._pending.append(pointers)
        return self._names[pointers]

    def _branches(self, pointers: Pointers) -> Iterator[list[str]]:
        constants = []
        for case in self._cases.of(pointers):
            constants += self._constants(case)
            if case.constants is None:
                yield from self._numbers(case)
                yield from self._containers(case)
                if "string" in case.types:
                    yield from self._strings(case)
        yield from self._literals(constants)

    def _constants(self, case: SchemaCase) -> list[Any]:
        if case.constants is None:
            return [value for name, listed in _WORDS.items() if name in case.types for value in listed]
        return scalars.constants(case, self._fit)

    def _literals(self, values: list[Any]) -> Iterator[list[str]]:
        words = [scalars.spell(value) for value in values]
        words += [str(int(value)) for value in values if isinstance(value, float) and value.is_integer()]
        if words:
            yield [self._rules.terminal(one_of(words))]

    def _strings(self, case: SchemaCase) -> Iterator[list[str]]:
        if rule := scalars.string_rule(case, self._fit):
            yield [self._leaf(rule)]

    def _numbers(self, case: SchemaCase) -> Iterator[list[str]]:
        if "integer" in case.types and case.values("multipleOf"):
            if rule := scalars.multiples_rule(case):
                yield [self._leaf(rule)]
        elif "integer" in case.types and (terminal := scalars.number_terminal(case)):
            yield [self._rules.terminal(terminal)]

    def _containers(self, case: SchemaCase) -> Iterator[list[str]]:
        if "array" in case.types:
            yield from (branch for items in self._items(case) for branch in self._enclosed("[]", items))
        if "object" in case.types:
            yield from (branch for members in self._members(case) for branch in self._enclosed("{}", members))

    def _enclosed(self, brackets: str, symbols: list[str]) -> Iterator[list[str]]:
        yield [f'"{brackets[0]}"', *symbols, f'"{brackets[1]}"']

    def _items(self, case: SchemaCase) -> list[list[str]]:
        least, most = case.counts("Items")
        if most is not None and least > most:
            return []
        fixed = max(map(len, case.values("prefixItems")), default=0)
        head = [self._value(self._cases.of_item(case, index)) for index in range(fixed)][:most]
        if most is None or most > fixed:
            item = self._value(self._cases.of_item(case, fixed))
            head.append(self._several(item, max(least - fixed, 1), None if most is None else most - fixed))
        # An optional item may come only after the one before it.
        while len(head) > max(least, 1):
            tail = head.pop()
            head[-1] = self._rule([head[-1]], [head[-1], self._comma, tail])
        filled = [[symbol for item in head for symbol in (self._comma, item)][1:]] if head else []
        return filled if least else [*filled, []]

    def _several(self, item: str, least: int, most: int | None) -> str:
        if most == 1:
            return item
        more = self._rule([self._comma, item]) + quantifier(max(least - 1, 1), most - 1 if most else None)
        return self._rule([item, more], [item]) if least == 1 else self._rule([item, more])

    def _members(self, case: SchemaCase) -> list[list[str]]:
        required, path = case.needed, next(iter(case.parts), ROOT)
        least, most = case.counts("Properties")
        if least > max(1, len(required)):
            refuse("minProperties", path, 'could be met by repeating a key. List the keys in "required"')
        spare = None if most is None else most - len(required)
        key_cases = self._key_cases(case)
        declared = [(self._member(case, name, key_cases), name in required) for name in case.names]
        others = self._other_members(case, key_cases) if spare is None or spare > 0 else []
        rest = [(self._several(self._rule(*others), 1, spare), False)] if others else []
        optional = [rule for rule, needed in declared + rest if not needed]
        if spare is None or (len(optional) <= 1 <= spare if rest else len(optional) <= spare):
            orders = [declared + rest]
        elif spare < 0:
            return []  # It requires more members than it allows.
        elif spare <= 1:  # The required members come alone, or with one more.
            orders = []
            for extra in [None, *optional] if spare else [None]:
                orders.append([(rule, True) for rule, needed in declared + rest if needed or rule == extra])
        else:
            refuse("maxProperties", path, 'cannot count optional properties. List them in "required"')
        filled = [[self._in_order(members)[0]] for members in orders if members]
        return filled if required or least else [*filled, []]

    def _in_order(self, members: list[_Member]) -> _Member:
        """Add a rule for one or more members, with all that are required. Halving keeps the rules shallow."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        left, needs_left = self._in_order(members[:half])
        right, needs_right = self._in_order(members[half:])
        branches = [[left, self._comma, right]]
        if not needs_right:
            branches.append([left])
        if not needs_left:
            branches.append([right])
        return self._rule(*branches), needs_left or needs_right

    def _key_cases(self, case: SchemaCase) -> list[SchemaCase]:
        pointers = tuple(case.values("propertyNames"))
        cases = self._cases.of(pointers)
        strings = [key_case for key_case in cases if "string" in key_case.types]
        if cases and not strings and self._fit is Fit.STRICT:
            path = pointers[0].removesuffix("/propertyNames")
            refuse("propertyNames", path, "allows no string, and JSON's keys are strings")
        return strings

    def _member(self, case: SchemaCase, name: str, key_cases: list[SchemaCase]) -> str:
        possible = (key for key in key_cases if key.constants is None or ("string", name) in key.constants)
        if not any(scalars.string_test(key, self._fit)(name) for key in possible):
            return self._rule()
        return self._rule(self._pair(name, self._cases.of_name(case, name)))

    def _other_members(self, case: SchemaCase, key_cases: list[SchemaCase]) -> list[list[str]]:
        """Return the branches for a member whose key is not declared."""
        keys: list[tuple[str, Pointers]] = []
        for key_case in key_cases:
            if key_case.constants is not None:
                names = defaultdict(list)
                for name in scalars.constants(key_case, self._fit):
                    if isinstance(name, str) and name not in case.names:
                        names[self._cases.of_name(case, name)].append(scalars.spell(name))
                keys += [(one_of(texts), pointers) for pointers, texts in names.items()]
            elif case.names or case.values("patternProperties"):
                keys += self._keys_by_pattern(case, key_case)
            elif rule := scalars.string_rule(key_case, self._fit):
                keys.append((self._leaf(rule), self._cases.of_undeclared(case, ())))
        return [[key, _COLON, self._value(pointers)] for key, pointers in keys if self._cases.of(pointers)]

    def _keys_by_pattern(self, case: SchemaCase, key_case: SchemaCase) -> Iterator[tuple[str, Pointers]]:
        """Yield terminals for the undeclared keys, sorted by which "patternProperties" they match."""
        if key_case.values("format"):
            path = next(iter(key_case.parts))
            refuse("format", path, 'cannot restrict keys beside declared ones. Use "pattern"')
        patterns = case.key_patterns
        terms = [pattern.for_keys() for pattern in key_case.values("pattern")]
        least, most = key_case.counts("Length")
        if most is not None and least > most:
            return
        restricted = bool(patterns or terms or least or most is not None)
        terms.append(f'/"{_PLAIN}{quantifier(least, most)}"/' if restricted else _ANY_STRING)
        if case.names:
            terms.append(f"~{one_of(map(scalars.spell, case.names))}")
        groups = self._split_keys(" & ".join(terms), patterns, Pattern.for_keys)
        for keys, matched in self._nonempty(groups) if restricted else groups:
            yield self._rules.terminal(keys), self._cases.of_undeclared(case, matched)

    def _split_keys(
        self, every_key: str, patterns: Iterable[Pattern], matching: Callable[[Pattern, bool], str]
    ) -> list[_Keys]:
        """Sort keys by the patterns that they match. `matching(pattern, widest)` is a terminal for those."""
        groups: list[_Keys] = [(every_key, ())]
        is_wide = self._fit is Fit.WIDE
        for pattern in patterns:
            inside, outside = matching(pattern, is_wide), matching(pattern, not is_wide)
            groups = self._nonempty(
                [(f"{keys} & {inside}", (*matched, pattern)) for keys, matched in groups]
                + [(f"{keys} & ~{outside}", matched) for keys, matched in groups]
            )
        return groups

    def _nonempty(self, groups: list[_Keys]) -> list[_Keys]:
        self._cases.spend(_KEY_WORK * sum(keys.count(" & ") + 1 for keys, _ in groups))
        return list(compress(groups, may_match([keys for keys, _ in groups])))

    def _refuse_unsatisfiable(self, rule: str, finite: set[str]) -> NoReturn:
        """Follow the rules that match nothing down to the cause."""
        places, seen = {name: pointers for pointers, name in self._names.items()}, set()
        pointers: Pointers = (ROOT,)
        while rule not in seen:
            seen.add(rule)
            pointers = places.get(rule, pointers)
            if not (branches := self._rules.branches[rule]):
                keywords = [f'"{keyword}"' for pointer in pointers for keyword in self._schemas[pointer]]
                is_bounded = any("imum" in keyword for keyword in keywords)
                note = f" Integers have at most {MAX_DIGITS} digits." if is_bounded else ""
                raise RequestError(
                    f"The JSON schema is unsatisfiable at {' and '.join(pointers)}: no value meets "
                    f"{', '.join(keywords)}.{note}"
                )
            rule = next(name for name in self._rules.needs(branches[0]) if name not in finite)
        refuse("$ref", pointers[0], "always holds itself. Make that optional")
