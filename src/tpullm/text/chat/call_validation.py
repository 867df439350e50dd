"""Check a reply's calls against their tools' schemas, in bounded time."""

import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from itertools import islice, product, starmap
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from tpullm.text.chat.messages import Message
from tpullm.text.chat.tool_schemas import Schema, compile_pattern

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]
"""jsonschema calls a keyword with the validator, the keyword's value, the instance and the schema."""

MAX_SECONDS = 1.0
_SECONDS_A_CHARACTER = 5e-5
_MAX_NESTED_KEYWORDS = 150  # References may go round.
_MAX_MIXES = 256
_FORMATS = FormatChecker(())
_FORMATS.checkers = {
    name: Draft202012Validator.FORMAT_CHECKER.checkers[name]
    for name in ("date", "time", "date-time", "email", "ipv4", "ipv6", "uuid")
}
_LIBRARY = Draft202012Validator.VALIDATORS
_FOR_ONE_ARGUMENT = {"properties", "patternProperties", "additionalProperties", "allOf", "anyOf", "$ref"}
"""The keywords that can rule out an argument whatever the others are. "oneOf" then means "anyOf"."""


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
            **_LIBRARY,
            "type": self._type,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "uniqueItems": _unique_items,
            "multipleOf": _multiple_of,
        }
        limited = {keyword: partial(self._apply, keyword) for keyword in self._keywords}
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
        yield from _LIBRARY["type"](validator, types, instance, schema)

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
