"""Multiply out a JSON Schema's "$ref", "allOf", "anyOf" and "oneOf" into cases, which have none of them."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tpullm.errors import RequestError
from tpullm.text.grammar.json_schema import TYPES, Fit, Schema, refuse
from tpullm.text.grammar.lark import acceptor
from tpullm.text.grammar.patterns import Pattern

MAX_WORK = 300_000  # Cases made and compared.
_PROOF_DEPTH = 3  # How far into objects to look for what tells two branches apart.

Pointers = tuple[str, ...]
"""Schemas that one value must meet together."""


@dataclass(frozen=True, eq=False)
class SchemaCase:
    """One way to meet a schema: by meeting the plain keywords of all these parts."""

    parts: dict[str, Schema]
    tags: frozenset[str] = frozenset()
    """Properties that output must have if they are declared, to tell the branches of a "oneOf" apart."""

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts.values() if keyword in part]

    def counts(self, counted: str) -> tuple[int, int | None]:
        """Return the least and the most "Length", "Items" or "Properties" that it allows."""
        return max(self.values(f"min{counted}"), default=0), min(self.values(f"max{counted}"), default=None)

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(itertools.chain(*self.values("required")))

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """The declared properties, in order."""
        return dict.fromkeys(itertools.chain(*self.values("properties"), self.required))

    @property
    def needed(self) -> set[str]:
        """The properties that output must have: the required ones, and the declared tags."""
        return self.required.keys() | (self.tags & self.names.keys())

    @property
    def key_patterns(self) -> list[Pattern]:
        return list(itertools.chain(*self.values("patternProperties")))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """The types that it allows, with "integer" wherever there is "number"."""
        listed = [[*names, "integer"] if "number" in names else names for names in self.values("type")]
        listed += [list(map(type_of, values)) for values in self.values("enum")]
        return frozenset(TYPES).intersection(*listed)

    @functools.cached_property
    def constants(self) -> dict[tuple[str, object], Any] | None:
        """The values that every "enum" has, under keys that tell true from 1."""
        enums = [{(type_of(value), value): value for value in values} for values in self.values("enum")]
        if not enums:
            return None
        return {key: value for key, value in enums[0].items() if all(key in enum for enum in enums)}


def type_of(scalar: object) -> str:
    if isinstance(scalar, float):
        return "number" if scalar % 1 else "integer"
    return {type(None): "null", bool: "boolean", int: "integer", str: "string"}[type(scalar)]


class CaseExpander:
    def __init__(self, schemas: dict[str, Schema], fit: Fit) -> None:
        self._schemas, self._fit = schemas, fit
        self._work = 0
        self._expanded: dict[tuple[str, bool], list[SchemaCase] | None] = {}
        self._searches: dict[str, Callable[[str], bool]] = {}
        # All that a validator might allow for a property.
        self._widest = functools.cache(lambda case, name: self.of(self.of_name(case, name, False), False))

    def of(self, pointers: Pointers, exact: bool = True) -> list[SchemaCase]:
        """List the ways to meet all these schemas. Unless `exact`, "oneOf" is read as the wider "anyOf"."""
        exact = exact and self._fit is not Fit.WIDE
        if len(pointers) == 1:
            return self._expand(pointers[0], exact)
        return self._product([self._expand(pointer, exact) for pointer in pointers])

    def of_item(self, case: SchemaCase, index: int) -> Pointers:
        pointers = []
        for part in case.parts.values():
            prefix = part.get("prefixItems", ())
            pointers.append(prefix[index] if index < len(prefix) else part.get("items"))
        return tuple(filter(None, pointers))

    def of_undeclared(self, case: SchemaCase, matched: tuple[Pattern, ...]) -> Pointers:
        return self._of_property(case, None, lambda pattern, widest: pattern in matched)

    def _of_property(
        self, case: SchemaCase, name: str | None, matches: Callable[[Pattern, bool], bool]
    ) -> Pointers:
        """Return what a property must meet. `matches(pattern, widest)` says whether a pattern has its key."""
        pointers = []
        for part in case.parts.values():
            patterns, declared = part.get("patternProperties", {}), part.get("properties", {}).get(name)
            pointers.append(declared)
            pointers += [pointer for pattern, pointer in patterns.items() if matches(pattern, True)]
            if not declared and not any(matches(pattern, False) for pattern in patterns):
                pointers.append(part.get("additionalProperties"))
        return tuple(filter(None, pointers))

    def of_name(self, case: SchemaCase, name: str, exact: bool = True) -> Pointers:
        """Return what a property must meet in any dialect of regexes or, unless `exact`, in all of them."""
        exact = exact and self._fit is not Fit.WIDE

        def matches(pattern: Pattern, widest: bool) -> bool:
            regex = pattern.for_strings(widest == exact)
            if regex not in self._searches:
                schema = json.dumps({"type": "string", "pattern": regex})
                self._searches[regex] = acceptor(f"start: %json {schema}")
            self.spend(1)
            return self._searches[regex](json.dumps(name, ensure_ascii=False))

        return self._of_property(case, name, matches)

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise RequestError(
                f'The JSON schema takes more than {MAX_WORK:,} steps to multiply out. Use fewer "anyOf", '
                '"oneOf" and "patternProperties".'
            )

    def _expand(self, pointer: str, exact: bool) -> list[SchemaCase]:
        if (pointer, exact) not in self._expanded:
            self._expanded[pointer, exact] = None
            self._expanded[pointer, exact] = self._multiply(pointer, exact)
        if (cases := self._expanded[pointer, exact]) is None:
            refuse("$ref", pointer, "leads straight back to itself")
        return cases

    def _multiply(self, pointer: str, exact: bool) -> list[SchemaCase]:
        schema = self._schemas[pointer]
        factors: list[list[SchemaCase]] = []  # In the keywords' order, which becomes the properties'.
        branches: list[list[SchemaCase]] = []
        position = 0
        keywords: Schema = schema if "properties" in schema else {"properties": {}} | schema
        for keyword, value in keywords.items():
            if keyword == "properties":
                tags = () if self._fit is Fit.WIDE else schema.get("discriminator", ())
                factors.append([SchemaCase({pointer: schema}, frozenset(tags))])
            elif keyword == "$ref":
                factors.append(self._expand(value, exact))
            elif keyword == "allOf":
                factors += [self._expand(inner, exact) for inner in value]
            elif keyword == "oneOf" and exact:
                position, branches = len(factors), [self._expand(inner, exact) for inner in value]
            elif keyword in ("anyOf", "oneOf"):
                factors.append([case for inner in value for case in self._expand(inner, exact)])
        if not branches:
            return self._product(factors)
        before, after = factors[:position], factors[position:]
        return self._separate([self._product([*before, branch, *after]) for branch in branches], pointer)

    def _product(self, factors: Iterable[list[SchemaCase]]) -> list[SchemaCase]:
        cases = [SchemaCase({})]
        for factor in factors:
            self.spend(len(cases) * len(factor))
            merged = (SchemaCase(a.parts | b.parts, a.tags | b.tags) for a in cases for b in factor)
            cases = [case for case in merged if case.types]
        return cases

    def _separate(self, branches: list[list[SchemaCase]], pointer: str) -> list[SchemaCase]:
        """Return the cases of a "oneOf", once it is proved that output can match only one of its branches."""
        tags = {case: set(case.tags) for branch in branches for case in branch}
        for first, second in itertools.combinations(branches, 2):
            for a, b in itertools.product(first, second):
                if self._disjoint(a, b, depth=1):
                    continue
                if (tag := self._difference(a, b, self._optional_tags(a, b), depth=0)) is not None:
                    tags[a].add(tag)
                    tags[b].add(tag)
                elif self._fit is Fit.STRICT and not self._disjoint(a, b, _PROOF_DEPTH):
                    advice = 'Use "anyOf", or give them distinct types or constants'
                    refuse("oneOf", pointer, f"has branches that may overlap. {advice}")
        return [replace(case, tags=frozenset(names)) for case, names in tags.items()]

    def _optional_tags(self, a: SchemaCase, b: SchemaCase) -> list[str]:
        """List the properties that both cases declare, and that neither forbids."""
        shared = [name for name in a.names if name in b.names]
        return [name for name in shared if self._widest(a, name) and self._widest(b, name)]

    def _disjoint(self, a: SchemaCase, b: SchemaCase, depth: int) -> bool:
        self.spend(1)
        if a.constants is not None and b.constants is not None:
            return a.constants.keys().isdisjoint(b.constants.keys())
        shared = a.types & b.types
        if shared == {"object"} and depth:
            return self._difference(a, b, a.required | b.required, depth - 1) is not None
        return not shared

    def _difference(self, a: SchemaCase, b: SchemaCase, names: Iterable[str], depth: int) -> str | None:
        """Find a property for which two kinds of object allow no value in common."""
        for name in names if a.types & b.types == {"object"} else ():
            pairs = itertools.product(self._widest(a, name), self._widest(b, name))
            if all(self._disjoint(x, y, depth) for x, y in pairs):
                return name
        return None
