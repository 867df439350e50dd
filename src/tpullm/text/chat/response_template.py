"""transformers' `response_template`: which stretches of a reply are which fields of its message."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpullm.text.chat.contents import Content, compile_pattern, content_reader
from tpullm.text.chat.messages import REASONING

_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
}
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


@dataclass(frozen=True, eq=False)
class Field:
    key: str
    """Where it goes in a message. Several fields may hold calls, or reasoning."""
    open: re.Pattern[str] | None
    """None for the field that gets the text between the others."""
    close: re.Pattern[str] | None
    content: Content
    given: Mapping[str, Any]

    def shaped(self, value: Any, groups: Mapping[str, str]) -> Any:
        """After its transform. Raises LookupError or TypeError where the value lacks what that names."""
        shape = self.given.get("transform")
        if shape is None:
            return value
        if self.given.get("transform_each"):
            if not isinstance(value, list):
                raise TypeError
            return [_filled(shape, {**groups, **item}) for item in value]
        return _filled(shape, {**groups, "content": value})


class ResponseTemplate:
    def __init__(self, given: Any) -> None:
        """Raises ValueError, which says what cannot be obeyed."""
        try:
            _check_keys(given, _KEYS)
            if given.get("version", 1) != 1:
                raise ValueError(f"its version is {given['version']!r}, not 1")
            self.given: Mapping[str, Any] = given
            self.defaults = dict(given.get("defaults", {}))
            self.anchor = _pattern(given, "start_anchor")
            self.fields = [_field(name, field) for name, field in given["fields"].items()]
        except (TypeError, LookupError, AttributeError, RecursionError, OverflowError, re.error) as error:
            raise ValueError(f"it is malformed ({type(error).__name__}: {error})") from error
        unopened = [field for field in self.fields if field.open is None]
        self.rest = unopened[0] if unopened else None
        if unopened[1:] or not self.fields:
            raise ValueError("it needs fields, and all but one of them need an opening")
        self._spelling = json.dumps(given["fields"], ensure_ascii=False).replace("\\", "")

    def mentions(self, marker: str) -> bool:
        return marker.replace("\\", "") in self._spelling

    def field(self, key: str) -> Field | None:
        return next((field for field in self.fields if field.key == key), None)


def _field(name: str, given: Mapping[str, Any]) -> Field:
    _check_keys(given, _FIELD_KEYS)
    if not isinstance(given.get("join") or "", str):
        raise ValueError(f"the join of {name!r} is not a string")
    key = (
        "reasoning_content" if name in REASONING else "tool_calls" if name.startswith("tool_calls") else name
    )
    content = content_reader(given.get("content", "text"), dict(given.get("content_args", {})))
    return Field(key, _pattern(given, "open"), _pattern(given, "close"), content, given)


def _check_keys(given: Mapping[str, Any], known: set[str]) -> None:
    if unknown := given.keys() - known:
        raise ValueError(f"the key {min(unknown)!r} is unknown")


def _pattern(given: Mapping[str, Any], key: str) -> re.Pattern[str] | None:
    if key in given:
        marks = [given[key]] if isinstance(given[key], str) else given[key]
        if not marks or not all(marks) or f"{key}_pattern" in given:
            raise ValueError(f"{key} must be text, or a list of texts, and have no pattern beside it")
        return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
    if f"{key}_pattern" in given:
        return compile_pattern(given[f"{key}_pattern"])
    return None


def _filled(shape: Any, scope: Mapping[str, Any]) -> Any:
    match shape:
        case dict():
            return {key: _filled(item, scope) for key, item in shape.items()}
        case list():
            return [_filled(item, scope) for item in shape]
        case str() if placeholder := _PLACEHOLDER.fullmatch(shape):
            value: Any = scope
            for key in placeholder[1].split("."):
                value = value[key]
            return value
    return shape
