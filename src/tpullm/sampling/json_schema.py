"""Reduce a JSON Schema to keywords that llguidance enforces exactly, refusing any other by name.

llguidance itself skips keywords that it does not know, and rounds large numbers.
"""

import difflib
import math
import re
from typing import Any, NoReturn
from urllib.parse import unquote

from tpullm.errors import RequestError
from tpullm.sampling.patterns import narrow_pattern
from tpullm.sampling.schema_graph import Schema, endless_targets, open_tagged_unions

MAX_SCHEMA_DEPTH = 32
MAX_SUBSCHEMAS = 2_000
MAX_REFERENCE_DEPTH = 400  # llguidance follows references on the stack, and an overflow ends the process.
MAX_COUNT = 10_000  # For minLength, minItems, maxItems and the like.
MAX_LENGTH = 1_000_000  # For maxLength, which costs little.
MAX_EXACT_NUMBER = 2**53 - 1
MIN_BOUND_MAGNITUDE = 1e-15
EXCLUSIVE_MARGIN = 1e-9  # How far output stays from an exclusive bound.

_ANNOTATIONS = frozenset(
    "$schema $comment title description default examples example deprecated readOnly writeOnly "  # noqa: SIM905
    "discriminator contentEncoding contentMediaType contentSchema".split()
)
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_OTHERS = ("type", "enum", "const", "required", "pattern", "format", "multipleOf", "$ref")
_KEYWORDS = (*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_COUNTS, *_BOUNDS, *_OTHERS)
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = "[0-9:]{6}[0-5]"
# llguidance's formats allow the year 0, 29 February in any year and a 60th second, which parsers reject.
_FORMAT_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}", "date-time": f"^{_DATE}T{_TIME}"}


def strict_schema(schema: object) -> dict[str, Any]:
    """A copy without annotations, such that whatever llguidance lets through satisfies `schema`."""
    reader = _Reader()
    root = reader.read(schema, "#", depth=0)
    for path, target in reader.references:
        if target not in reader.schemas:
            _refuse("$ref", path, f"points to {target!r}, which is not a schema inside this one")
    targets = {target for _, target in reader.references}
    # A chain of references passes through each target at most once.
    if (depth := sum(reader.reference_depths.get(target, 0) for target in targets)) > MAX_REFERENCE_DEPTH:
        _refuse("$ref", "#", f"may lead {depth} schemas deep, and the limit is {MAX_REFERENCE_DEPTH}")
    endless = endless_targets(targets, reader.schemas)
    for path, target in reader.references:
        if target in endless:
            _refuse("$ref", path, f"leads to {target}, which always holds itself. Make that optional")
    if isinstance(root, bool):
        return {"allOf": [root]}
    open_tagged_unions(root, reader.schemas)
    return root


class _Reader:
    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}  # By JSON pointer.
        self.references: list[tuple[str, str]] = []  # From where, to where.
        self.reference_depths: dict[str, int] = {}  # How far below each schema its deepest reference lies.
        self._depths: list[int] = []  # Of each reference.

    def read(self, schema: object, path: str, depth: int) -> Schema:
        if depth > MAX_SCHEMA_DEPTH:
            raise RequestError(
                f"The JSON schema is nested more than {MAX_SCHEMA_DEPTH} deep at {path}. Use $defs."
            )
        if len(self.schemas) >= MAX_SUBSCHEMAS:
            raise RequestError(
                f"The JSON schema holds more than {MAX_SUBSCHEMAS:,} schemas. Make it smaller."
            )
        if isinstance(schema, bool):
            self.schemas[path] = schema
            return schema
        if not isinstance(schema, dict):
            raise RequestError(f"The JSON schema has {schema!r:.80} at {path}. Write a schema object there.")
        first_reference = len(self._depths)
        strict: dict[str, Any] = {
            keyword: self._read_keyword(keyword, value, path, depth)
            for keyword, value in schema.items()
            if not _constrains_nothing(keyword, value, path)
        }
        if strict.get("minProperties", 0) > max(1, len(set(strict.get("required", ())))):
            _refuse("minProperties", path, 'could be met by repeating a key. List the keys in "required"')
        if pattern := _FORMAT_PATTERNS.get(strict.get("format", "")):
            strict["allOf"] = [*strict.get("allOf", ()), {"pattern": pattern}]
        self.schemas[path] = strict
        self.reference_depths[path] = max(self._depths[first_reference:], default=depth - 1) - depth + 1
        return strict

    def _read_keyword(self, keyword: str, value: object, path: str, depth: int) -> object:
        inner = f"{path}/{keyword}"
        if keyword in _ONE_SCHEMA:
            if isinstance(value, list):
                _refuse(keyword, path, 'is a list. Give one schema, or use "prefixItems" for a tuple')
            return self.read(value, inner, depth + 1)
        if keyword in _SCHEMA_LISTS:
            if not isinstance(value, list) or not value:
                _refuse(keyword, path, "must be a non-empty list of schemas")
            return [self.read(item, f"{inner}/{index}", depth + 1) for index, item in enumerate(value)]
        if keyword in _SCHEMA_MAPS:
            if not isinstance(value, dict):
                _refuse(keyword, path, "must be an object of schemas")
            for pattern in value if keyword == "patternProperties" else ():
                if narrow_pattern(pattern, f'"patternProperties" at {path}') != pattern:
                    # Narrowing would hand the keys that it leaves out to "additionalProperties".
                    _refuse(
                        keyword, path, f"has {pattern!r}, which dialects read differently. Use [0-9] and such"
                    )
            return {key: self.read(item, f"{inner}/{_escape(key)}", depth + 1) for key, item in value.items()}
        if keyword == "$ref" and isinstance(value, str):
            self.references.append((path, unquote(value)))
            self._depths.append(depth)
            return value
        return _read_assertion(keyword, value, path)


def _constrains_nothing(keyword: str, value: object, path: str) -> bool:
    return (
        keyword in _ANNOTATIONS
        or (keyword.startswith("x-") and keyword != "x-guidance")
        or (keyword == "$id" and path == "#")
        or (keyword == "uniqueItems" and value is False)
    )


def _read_assertion(keyword: str, value: object, path: str) -> object:
    """The value of a keyword that holds no schemas."""
    if keyword in _COUNTS:
        return _read_count(keyword, value, path)
    if keyword in _BOUNDS:
        return _read_bound(keyword, value, path)
    match keyword, value:
        case ("type", str()) if value in _TYPES:
            return value
        case ("type", list(names)) if names and all(name in _TYPES for name in names):
            return value
        case ("type", _):
            _refuse(keyword, path, f"is {value!r:.80}. Use one or a list of {', '.join(_TYPES)}")
        case ("enum", [_, *_]) | ("const", _):
            _check_constant(keyword, value, path, depth=0)
            return value
        case ("required", list(names)) if all(isinstance(name, str) for name in names):
            return value
        case ("pattern", str(pattern)):
            return narrow_pattern(pattern, f'"pattern" at {path} of the JSON schema')
        case ("format", _):
            if value not in _FORMATS:
                _refuse(keyword, path, f'is {value!r:.80}. Use a "pattern", or one of {", ".join(_FORMATS)}')
            return value
        case ("multipleOf", _):
            # Validators divide in floating point, where 0.3 is no multiple of 0.1.
            return _read_count(keyword, value, path, least=1)
    if keyword in _KEYWORDS:
        _refuse(keyword, path, f"cannot be {value!r:.80}")
    close = difflib.get_close_matches(keyword, _KEYWORDS, n=1, cutoff=0.85)
    _refuse(
        keyword, path, "is not supported. " + (f'Write "{close[0]}", or remove it' if close else "Remove it")
    )


def _read_count(keyword: str, value: object, path: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < least:
        _refuse(keyword, path, f"is {value!r:.80}. Give a whole number of at least {least}")
    if value > MAX_COUNT and not keyword.startswith("max"):
        _refuse(keyword, path, f"is {value}, and the limit is {MAX_COUNT:,}")
    # Lowering a maximum keeps the output valid, and schemas often use a huge one to mean none.
    return min(int(value), MAX_LENGTH if keyword == "maxLength" else MAX_COUNT)


def _read_bound(keyword: str, value: object, path: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        _refuse(keyword, path, f"is {value!r:.80}. Give a number")
    if 0 < abs(value) < MIN_BOUND_MAGNITUDE:
        _refuse(keyword, path, f"is {value}, nearer to 0 than the limit of {MIN_BOUND_MAGNITUDE}. Use 0")
    inwards = -1 if keyword.lower().endswith("maximum") else 1
    if abs(value) <= MAX_EXACT_NUMBER:
        if not keyword.startswith("exclusive"):
            return value
        # llguidance lets 0 into 0 < x < 0.5, and 0.99999999999999999999 is read back as 1.
        return round(value + inwards * max(EXCLUSIVE_MARGIN, math.ulp(value)), 15)
    if value * inwards > 0:
        _refuse(keyword, path, f"is {value}, and numbers are exact only up to {MAX_EXACT_NUMBER:,}")
    return MAX_EXACT_NUMBER if value > 0 else -MAX_EXACT_NUMBER  # Tighter, as for the bounds of an int64.


def _check_constant(keyword: str, value: object, path: str, depth: int) -> None:
    if depth > MAX_SCHEMA_DEPTH:
        _refuse(keyword, path, f"is nested more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_constant(keyword, item, path, depth + 1)
    elif isinstance(value, str) and (control := re.search(r"[\x00-\x07\x0b\x0e-\x1f\x7f]", value)):
        _refuse(keyword, path, f"has the control character {control[0]!a}, which output never holds")
    elif isinstance(value, int | float) and abs(value) > MAX_EXACT_NUMBER:
        _refuse(keyword, path, f"has {value}, and numbers are exact only up to {MAX_EXACT_NUMBER:,}")


def _escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _refuse(keyword: str, path: str, problem: str) -> NoReturn:
    raise RequestError(f'"{keyword}" at {path} of the JSON schema {problem}.')
