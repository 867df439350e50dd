"""Check a JSON Schema, dropping what only annotates and refusing by name what cannot be enforced."""

import difflib
import functools
import sys
from enum import Enum, auto
from typing import Any, NoReturn
from urllib.parse import unquote

from tpullm.errors import RequestError
from tpullm.text.grammar.patterns import Pattern
from tpullm.text.grammar.string_formats import FORMATS, UNSUPPORTED_FORMATS

MAX_SCHEMA_DEPTH = 32
MAX_SUBSCHEMAS = 2_000
MAX_COUNT = 10_000  # For minLength, minItems, maxItems and the like.
MAX_LENGTH = 1_000_000  # For maxLength, which costs little.

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
ROOT = "#"

Schema = dict[str, Any]
"""Checked keywords. Each inner schema is replaced by its JSON pointer, and "enum" holds only scalars."""


class Fit(Enum):
    """How a grammar fits a schema. No grammar allows exactly the texts that are valid."""

    STRICT = auto()
    """For a response format: valid values, as they are usually spelt. What it cannot enforce is refused."""
    NARROW = auto()
    """For a forced call: likewise, but in any order, and it passes over a keyword that it cannot enforce."""
    WIDE = auto()
    """For a call that the model chose to make: every valid value in every spelling, and few others."""


_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_OTHERS = ("type", "enum", "const", "required", "pattern", "format", "multipleOf", "$ref")
_KEYWORDS = (*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_COUNTS, *BOUNDS, *_OTHERS)
_UNSUPPORTED = frozenset(
    "not if contains uniqueItems additionalItems dependencies dependentRequired dependentSchemas "  # noqa: SIM905
    "unevaluatedItems unevaluatedProperties $id $dynamicRef $recursiveRef divisibleBy disallow extends "
    "x-guidance".split()
)
# Pydantic leaves the first four in the schema of a bounded union.
_MEANT = dict(zip(("ge", "gt", "le", "lt"), BOUNDS, strict=True)) | {key.lower(): key for key in _KEYWORDS}
# The first of each pair says which items or properties the second is not about.
_LEAVES_TO = {"prefixItems": "items", "patternProperties": "additionalProperties"}


class _TooLarge(RequestError):
    """A schema passes a limit, which no fit ignores."""


def read_schema(schema: object, fit: Fit) -> dict[str, Schema]:
    """Return the schema and all those inside it, checked, by JSON pointer."""
    reader = _SchemaReader(fit)
    reader.read(schema, ROOT, depth=0)
    for path, checked in reader.schemas.items():
        if (target := checked.get("$ref", ROOT)) not in reader.schemas:
            if fit is Fit.STRICT:
                refuse("$ref", path, f"points to {target!r}, which is not a schema inside this one")
            del checked["$ref"]
    return reader.schemas


class _SchemaReader:
    def __init__(self, fit: Fit) -> None:
        self.schemas: dict[str, Schema] = {}
        self._fit = fit
        self._count = 0

    def read(self, schema: object, path: str, depth: int) -> str:
        _check_depth(path, depth)
        self._count += 1
        if self._count > MAX_SUBSCHEMAS:
            raise _TooLarge(f"The JSON schema holds more than {MAX_SUBSCHEMAS:,} schemas. Make it smaller.")
        if isinstance(schema, bool):
            return self._add(path, {} if schema else {"type": []})
        if not isinstance(schema, dict):
            raise RequestError(f"The JSON schema has {schema!r:.80} at {path}. Write a schema object there.")
        checked = self._read_keywords(schema, path, depth)
        if constants := [checked.pop(keyword) for keyword in ("enum", "const") if keyword in checked]:
            checked["allOf"] = [*constants, *checked.get("allOf", ())]
        match schema:
            case {"oneOf": _, "discriminator": {"propertyName": str(tag)}}:
                checked["discriminator"] = [tag]  # Pydantic needs it, even where it has a default.
        return self._add(path, checked)

    def _add(self, path: str, schema: Schema) -> str:
        self.schemas[path] = schema
        return path

    def _read_keywords(self, schema: dict[str, Any], path: str, depth: int) -> Schema:
        checked: Schema = {}
        for keyword, value in schema.items():
            try:
                if _constrains(keyword, value, path):
                    checked[keyword] = self._read_keyword(keyword, value, path, depth)
            except RequestError as error:
                if self._fit is Fit.STRICT or isinstance(error, _TooLarge):
                    raise
            if self._fit is Fit.WIDE and keyword in _COUNTS and checked.get(keyword, value) != value:
                del checked[keyword]  # It was lowered.
        for first, second in _LEAVES_TO.items():
            if first in schema and first not in checked:
                checked.pop(second, None)
        return checked

    def _read_keyword(self, keyword: str, value: object, path: str, depth: int) -> object:
        inner = f"{path}/{keyword}"
        if keyword in _ONE_SCHEMA:
            if isinstance(value, list):
                refuse(keyword, path, 'is a list. Give one schema, or use "prefixItems" for a tuple')
            return self.read(value, inner, depth + 1)
        if keyword in _SCHEMA_LISTS:
            if not isinstance(value, list) or not value:
                refuse(keyword, path, "must be a non-empty list of schemas")
            return [self.read(item, f"{inner}/{index}", depth + 1) for index, item in enumerate(value)]
        if keyword in _SCHEMA_MAPS:
            if not isinstance(value, dict):
                refuse(keyword, path, "must be an object of schemas")
            read = {key: self.read(item, f"{inner}/{_escape(key)}", depth + 1) for key, item in value.items()}
            if keyword == "patternProperties":
                name = f'"{keyword}" at {path} of the JSON schema'
                patterns = {Pattern(key, name): pointer for key, pointer in read.items()}
                if self._fit is not Fit.STRICT:
                    for pattern in patterns:
                        pattern.for_text()  # A call's keys are matched in this form, which may be refused.
                return patterns
            return read
        match keyword, value:
            case ("const", _):
                return self._constants([value], inner, depth=0)
            case ("enum", list(values)) if values:
                return self._constants(values, inner, depth=0)
        return _read_assertion(keyword, value, path)

    def _constants(self, values: list[Any], path: str, depth: int) -> str:
        """Add a schema that allows just these values."""
        _check_depth(path, depth)
        scalars = [value for value in values if not isinstance(value, dict | list)]
        for value in scalars:
            if isinstance(value, int | float):
                _read_number("const", value, path)
        if len(scalars) == len(values):
            return self._add(path, {"enum": scalars})
        branches = [self._add(f"{path}/scalars", {"enum": scalars})] if scalars else []
        for index, value in enumerate(values):
            if isinstance(value, dict | list):
                branches.append(self._container(value, f"{path}/{index}", depth))
        return self._add(path, {"anyOf": branches})

    def _container(self, value: dict[str, Any] | list[Any], path: str, depth: int) -> str:
        items = enumerate(value.values() if isinstance(value, dict) else value)
        inner = [self._constants([item], f"{path}/{index}", depth + 1) for index, item in items]
        nothing = self._add(f"{path}/rest", {"type": []})
        if isinstance(value, list):
            array = {"type": ["array"], "prefixItems": inner, "minItems": len(inner), "items": nothing}
            return self._add(path, array)
        properties = dict(zip(value, inner, strict=True))
        closed = {"type": ["object"], "additionalProperties": nothing}
        return self._add(path, closed | {"properties": properties, "required": list(value)})


def _check_depth(path: str, depth: int) -> None:
    if depth > MAX_SCHEMA_DEPTH:
        raise _TooLarge(f"The JSON schema is nested more than {MAX_SCHEMA_DEPTH} deep at {path}. Use $defs.")


def _constrains(keyword: str, value: object, path: str) -> bool:
    """Say whether a keyword constrains. Unknown ones are skipped, unless they look like a slip."""
    if keyword == "format" and isinstance(value, str):
        return value in FORMATS or value in UNSUPPORTED_FORMATS
    if keyword in _KEYWORDS:
        return True
    if (keyword == "$id" and path == ROOT) or (keyword == "uniqueItems" and value is False):
        return False
    if keyword in _UNSUPPORTED:
        refuse(keyword, path, "is not supported. Remove it")
    if not keyword.startswith("x-") and (close := _meant(keyword)):
        refuse(keyword, path, f'is not a keyword. Write "{close}", or begin an annotation\'s name with "x-"')
    return False


@functools.lru_cache(1024)
def _meant(keyword: str) -> str | None:
    plain = keyword.lower().replace("_", "")
    close = difflib.get_close_matches(plain, _MEANT, n=1, cutoff=0.87)
    # "item", "types" and "definition" are words in their own right.
    if close and (close[0] == plain or close[0].rstrip("s") != plain.rstrip("s")):
        return _MEANT[close[0]]
    return None


def _read_assertion(keyword: str, value: object, path: str) -> object:
    """Check the value of a keyword that holds no schemas."""
    if keyword in _COUNTS:
        return _read_count(keyword, value, path)
    if keyword in BOUNDS:
        return _read_number(keyword, value, path)
    match keyword, value:
        case ("$ref", str(target)):
            return unquote(target)
        case ("type", str()) if value in TYPES:
            return [value]
        case ("type", list(names)) if names and all(name in TYPES for name in names):
            return value
        case ("type", _):
            refuse(keyword, path, f"is {value!r:.80}. Use one or a list of {', '.join(TYPES)}")
        case ("required", list(names)) if all(isinstance(name, str) for name in names):
            return value
        case ("pattern", str(pattern)):
            return Pattern(pattern, f'"pattern" at {path} of the JSON schema')
        case ("format", str()):
            if value not in FORMATS:
                refuse(keyword, path, f'is {value!r}, which cannot be enforced. Use a "pattern"')
            return value
        case ("multipleOf", _):
            # Validators divide in floating point, where 0.3 is no multiple of 0.1.
            return _read_count(keyword, value, path, least=1)
    refuse(keyword, path, f"cannot be {value!r:.80}")


def _read_count(keyword: str, value: object, path: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < least:
        refuse(keyword, path, f"is {value!r:.80}. Give a whole number of at least {least}")
    if value > MAX_COUNT and not keyword.startswith("max"):
        refuse(keyword, path, f"is {value}, and the limit is {MAX_COUNT:,}")
    # Lowering a maximum keeps the output valid, and schemas often use a huge one to mean none.
    return min(int(value), MAX_LENGTH if keyword == "maxLength" else MAX_COUNT)


def _read_number(keyword: str, value: object, path: str) -> float:
    if not isinstance(value, int | float) or (isinstance(value, bool) and keyword in BOUNDS):
        refuse(keyword, path, f"is {value!r:.80}. Give a number")
    if abs(value) > sys.float_info.max:
        refuse(keyword, path, "is too large for a 64-bit float")
    return value


def _escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def refuse(keyword: str, path: str, problem: str) -> NoReturn:
    raise RequestError(f'"{keyword}" at {path} of the JSON schema {problem}.')
