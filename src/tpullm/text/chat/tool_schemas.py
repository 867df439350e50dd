"""What a tool's schema means, and whether a call fits it. Grammars go by the same schema."""

import functools
import json
import re
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import islice, product, starmap
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from tpullm.errors import RequestError
from tpullm.text.chat.messages import Message

Schema = dict[str, Any]  # JSON data.
Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]
"""jsonschema calls a keyword with the validator, the keyword's value, the instance and the schema."""

MAX_DEPTH = 32
MAX_PATTERN_SIZE = 20_000

_HOLD_SCHEMAS = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "items", "prefixItems", "contains"),
    *("unevaluatedItems", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_MAY_ADD_ARGUMENTS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"),
    *("allOf", "anyOf", "oneOf", "if", "dependentSchemas", "$ref"),
}
_ESCAPE_OR_CLASS = r"\\.|\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\\\]])*+\]?"
_PATTERN_ITEM = re.compile(rf"{_ESCAPE_OR_CLASS}|\{{(\d+)(?:,\d*)?\}}[?+]?|[*+?][?+]?|.", re.DOTALL)

MAX_SECONDS = 1.0  # For checking the calls of one reply.
_SECONDS_A_CHARACTER = 5e-5
_MAX_NESTED_KEYWORDS = 150  # References may go round.
_MAX_MIXES = 256
_FORMATS = FormatChecker(())
_FORMATS.checkers = {
    name: Draft202012Validator.FORMAT_CHECKER.checkers[name]
    for name in ("date", "time", "date-time", "email", "ipv4", "ipv6", "uuid")
}
_STANDARD_KEYWORDS = Draft202012Validator.VALIDATORS
_FOR_ONE_ARGUMENT = {"properties", "patternProperties", "additionalProperties", "allOf", "anyOf", "$ref"}
"""The keywords that can rule out an argument whatever the others are. "oneOf" then means "anyOf"."""


def arguments_schema(name: str, parameters: object) -> Schema:
    """Return the checked JSON Schema 2020-12 of a tool's arguments, or raise RequestError."""
    try:
        return _arguments_schema(json.dumps(parameters, allow_nan=False))
    except SchemaError as error:
        problem = f"at {error.json_path:.200}, {error.message:.300}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise RequestError(f"The tool {name!r:.80} has an invalid schema: {problem}. Correct its parameters.")


@functools.lru_cache(maxsize=1024)  # A check takes milliseconds, and most requests bring the same tools.
def _arguments_schema(text: str) -> Schema:
    schema = json.loads(text)
    if schema is None or schema == {}:
        schema = {"properties": {}}
    if not isinstance(schema, dict):
        raise ValueError(f"it is {schema!r:.80}, not a dict")
    _upgrade_and_check(schema)
    if "object" not in schema.get("type", "object"):
        raise ValueError(f'its type is {schema["type"]!r}, and arguments are an "object"')
    for key in schema.keys() - {*Draft202012Validator.VALIDATORS, *_HOLD_SCHEMAS, *_HOLD_NAMED_SCHEMAS}:
        if "properties" not in schema and isinstance(schema[key], dict) and "type" in schema[key]:
            raise ValueError(f'{key!r:.80} is not a keyword, and arguments belong under "properties"')
    schema["type"] = "object"
    # A function takes the arguments that it declares and no others, unless its schema says more.
    if "properties" in schema and not _MAY_ADD_ARGUMENTS & schema.keys():
        schema["additionalProperties"] = not schema["properties"].keys() >= set(schema.get("required", ()))
    return schema


def _upgrade_and_check(root: Schema) -> None:
    """Upgrade and check a schema, and the target of each reference, which may be under any key."""
    schemas = _checked(root)
    seen = set(map(id, schemas))
    # The registry has this schema alone, and no means to fetch another.
    resolver = Registry().with_resource("", DRAFT202012.create_resource(root)).crawl().resolver()
    for schema in schemas:  # The list grows.
        for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
            compile_pattern(pattern)
        for reference in (schema[key] for key in ("$ref", "$dynamicRef") if key in schema):
            try:
                target = resolver.lookup(reference).contents
            except (Unresolvable, ValueError, TypeError):
                problem = f"the reference {reference!r:.80} leads to nothing inside it, and none is fetched"
                raise ValueError(problem) from None
            new_schemas = [] if id(target) in seen else _checked(target)
            schemas += new_schemas
            seen.update(map(id, new_schemas))
    # jsonschema would run these patterns itself, with no limit on their time.
    if {"unevaluatedProperties", "patternProperties"} <= {key for schema in schemas for key in schema}:
        raise ValueError('"unevaluatedProperties" cannot be checked beside "patternProperties"')


def _checked(top: Any) -> list[Schema]:
    """Return the schema and those inside it, upgraded. Raises SchemaError."""
    schemas = list(_upgraded(top, depth=0))
    Draft202012Validator.check_schema(top, format_checker=FormatChecker(()))
    return schemas


def _upgraded(schema: object, depth: int) -> Iterator[Schema]:
    """Yield the schema and those inside it, each rewritten in place. What is malformed is left as it is."""
    if not isinstance(schema, dict):
        return
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    _upgrade(schema)
    yield schema
    inner: list[object] = []
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            inner += value.values()
        elif key in _HOLD_SCHEMAS:
            inner += value if isinstance(value, list) else [value]
    for child in inner:
        yield from _upgraded(child, depth + 1)


def _upgrade(schema: Schema) -> None:
    """Rewrite the keywords of OpenAPI and of older drafts, in which many tools come, as those of 2020-12."""
    unset = [key for key, value in schema.items() if value is None and key not in ("const", "default")]
    for key in ("$schema", "$id", *unset):
        schema.pop(key, None)
    if schema.pop("nullable", False) is True:
        if isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"]]
        for key, null in (("type", "null"), ("enum", None)):
            if isinstance(schema.get(key), list) and null not in schema[key]:
                schema[key].append(null)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items") or [schema.get("additionalItems", True)]
        schema["items"] = schema.pop("additionalItems", True)
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/items/(?=\d+(?:/|$))", "/prefixItems/", schema["$ref"])
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        schema["dependentSchemas"] = {
            name: {"required": needed} if isinstance(needed, list) else needed
            for name, needed in schema.pop("dependencies").items()
        }


@functools.lru_cache(maxsize=128)
def compile_pattern(source: str) -> regex.Pattern[str]:
    """Compile a schema's pattern with `regex`, whose searches can have a time limit. Raises ValueError."""
    plain = source
    if source.startswith("(?x)"):
        plain = re.sub(rf"(?s)({_ESCAPE_OR_CLASS})|#[^\n]*|\s", r"\1", source.removeprefix("(?x)"))
    # These change how the rest is read, so that its size could not be told.
    if re.search(r"\(\?(?:#|[a-zA-Z0-9-]*[xV])", plain):
        raise ValueError(f"the pattern {source!r:.80} has a comment or a flag that needs (?x) at its start")
    if _unrolled_size(plain) > MAX_PATTERN_SIZE:
        raise ValueError(f"the pattern {source!r:.80} repeats more than {MAX_PATTERN_SIZE:,} items")
    try:
        return regex.compile(plain, cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise ValueError(f"the pattern {source!r:.80} is not a regular expression ({error})") from None


def _unrolled_size(pattern: str) -> int:
    """Count a pattern's items as `regex` compiles them, with a copy for each repetition that is required."""
    groups, last = [0], 0  # The size so far of each open group, and that of the item before.
    for item in _PATTERN_ITEM.finditer(pattern):
        if item[0] == "(":
            groups.append(0)
            added = last = 0
        elif item[0] == ")" and groups[1:]:
            added = last = groups.pop() + 1
        elif item[1] or item[0][0] in "*+?":
            copies = int(item[1]) if item[1] else item[0].startswith("+")
            added = min(last * copies, MAX_PATTERN_SIZE + 1)
        else:
            added = last = 1
        groups[-1] += added
    return sum(groups)


class _OneArgument(dict[str, Any]):
    """An argument apart from the rest of its call."""


class CallValidator:
    """Validates the calls of one reply, which share a limit on this thread's CPU time."""

    def __init__(self, schemas: Mapping[str, Schema], num_characters: int) -> None:
        self._schemas, self._depth = schemas, 0
        self._integers: set[int] = set()  # The ids of a call's floats that are valid as integers.
        self._deadline = time.thread_time() + MAX_SECONDS + _SECONDS_A_CHARACTER * num_characters
        # jsonschema's own may take exponential or quadratic time, and its 19.99 is no multiple of 0.01.
        self._keywords: dict[str, Keyword] = {
            **_STANDARD_KEYWORDS,
            "type": self._type,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "uniqueItems": _unique_items,
            "multipleOf": _multiple_of,
        }
        limited = {keyword: functools.partial(self._apply, keyword) for keyword in self._keywords}
        self._validator_class = validators.extend(Draft202012Validator, limited)

    def arguments(self, name: str, readings: Mapping[str, list[Any]]) -> Message | None:
        """Choose one of each argument's `readings`, the likeliest first, so that the call is valid."""
        if name not in self._schemas:
            return None
        validator = self._validator_class(self._schemas[name], registry=Registry(), format_checker=_FORMATS)
        self._integers.clear()

        def possible(key: str, values: list[Any]) -> list[Any]:
            if len(values) == 1:
                return values
            return [value for value in values if validator.is_valid(_OneArgument({key: value}))]

        try:
            for mix in islice(product(*starmap(possible, readings.items())), _MAX_MIXES):
                if validator.is_valid(arguments := dict(zip(readings, mix, strict=True))):
                    return self._with_integers(arguments)
        except (TimeoutError, MemoryError, RecursionError):
            warnings.warn(
                f"A call to {name!r:.80} stays in the content, since checking it against its schema passed "
                "the limit on time or depth. Simplify the schema's patterns and references.",
                stacklevel=2,
            )
        return None

    def _with_integers(self, value: Any) -> Any:
        """Turn 5.0 into 5 where the schema asks for an integer, as Python's functions need."""
        if isinstance(value, dict):
            return {key: self._with_integers(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._with_integers, value))
        return int(value) if id(value) in self._integers else value

    def _apply(self, keyword: str, validator: Any, value: Any, instance: Any, schema: Schema) -> Errors:
        self._seconds_left()
        if self._depth >= _MAX_NESTED_KEYWORDS:
            raise RecursionError
        if isinstance(instance, _OneArgument):
            keyword = "anyOf" if keyword == "oneOf" else keyword
            if keyword not in _FOR_ONE_ARGUMENT:
                return
        self._depth += 1
        try:
            errors = list(islice(self._keywords[keyword](validator, value, instance, schema) or (), 1))
        finally:
            self._depth -= 1
        yield from errors

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return compile_pattern(pattern).search(text, timeout=self._seconds_left()) is not None

    def _type(self, validator: Any, types: str | list[str], instance: Any, schema: Schema) -> Errors:
        is_whole_float = isinstance(instance, float) and instance.is_integer()
        if is_whole_float and "integer" in types and "number" not in types:
            self._integers.add(id(instance))
        yield from _STANDARD_KEYWORDS["type"](validator, types, instance, schema)

    def _pattern(self, validator: Any, pattern: str, instance: Any, schema: Schema) -> Errors:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield ValidationError("It does not match the pattern.")

    def _pattern_properties(self, validator: Any, patterns: Schema, instance: Any, schema: Schema) -> Errors:
        for key in instance if isinstance(instance, dict) else ():
            for pattern, inner in patterns.items():
                if self._matches(pattern, key):
                    yield from validator.descend(instance[key], inner)

    def _additional_properties(self, validator: Any, inner: Any, instance: Any, schema: Schema) -> Errors:
        declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in instance if isinstance(instance, dict) else ():
            if key not in declared and not any(self._matches(pattern, key) for pattern in patterns):
                yield from validator.descend(instance[key], inner)


def _unique_items(validator: Any, is_asked: bool, instance: Any, schema: Schema) -> Errors:
    if is_asked and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
        yield ValidationError("Two items are equal.")


def _hashable(value: Any) -> Hashable:
    """Return a key that compares as JSON does, where 1 equals 1.0 and does not equal true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _multiple_of(validator: Any, step: float, instance: Any, schema: Schema) -> Errors:
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("It is not a multiple.")
