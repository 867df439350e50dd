"""transformers' `response_template`: which stretches of a reply are which fields of its message."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpullm.text.chat.messages import REASONING
from tpullm.text.chat.scanner import TOOL_NAME, Malformed, Scanner, read_whole, unguarded

_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
}
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
Options = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class TemplateField:
    key: str
    """The key that it fills in a message. Several fields may hold calls, reasoning or content."""
    open: re.Pattern[str] | None
    """None for the field that gets the text between the others."""
    close: re.Pattern[str] | None
    content: "ContentParser"
    spec: Mapping[str, Any]

    def shaped(self, value: Any, groups: Mapping[str, str]) -> Any:
        """Apply the field's transform. Raises LookupError or TypeError if the value lacks what that names."""
        shape = self.spec.get("transform")
        if shape is None:
            return value
        if self.spec.get("transform_each"):
            if not isinstance(value, list):
                raise TypeError
            return [_filled(shape, {**groups, **item}) for item in value]
        return _filled(shape, {**groups, "content": value})


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        """Check a template's JSON, or raise a ValueError that says what cannot be obeyed."""
        try:
            _check_keys(spec, _KEYS)
            if spec.get("version", 1) != 1:
                raise ValueError(f"its version is {spec['version']!r}, not 1")
            self.spec: Mapping[str, Any] = spec
            self.defaults = dict(spec.get("defaults", {}))
            self.anchor = _pattern(spec, "start_anchor")
            self.fields = [_field(name, field) for name, field in spec["fields"].items()]
        except (TypeError, LookupError, AttributeError, RecursionError, OverflowError, re.error) as error:
            raise ValueError(f"it is malformed ({type(error).__name__}: {error})") from error
        unopened = [field for field in self.fields if field.open is None]
        self.rest = unopened[0] if unopened else None
        if unopened[1:] or not self.fields:
            raise ValueError("it needs fields, and all but one of them need an opening")
        self._spelling = json.dumps(spec["fields"], ensure_ascii=False).replace("\\", "")

    def mentions(self, marker: str) -> bool:
        return marker.replace("\\", "") in self._spelling

    def field(self, key: str) -> TemplateField | None:
        return next((field for field in self.fields if field.key == key), None)


def _field(name: str, spec: Options) -> TemplateField:
    _check_keys(spec, _FIELD_KEYS)
    if not isinstance(spec.get("join") or "", str):
        raise ValueError(f"the join of {name!r} is not a string")
    key = "tool_calls" if name.startswith("tool_calls") else name
    if name in REASONING:
        key = "reasoning_content"
    elif re.fullmatch(r"content\d", name):
        key = "content"
    content = _content_parser(spec.get("content", "text"), dict(spec.get("content_args", {})))
    return TemplateField(key, _pattern(spec, "open"), _pattern(spec, "close"), content, spec)


def _check_keys(spec: Mapping[str, Any], known: set[str]) -> None:
    if unknown := spec.keys() - known:
        raise ValueError(f"the key {min(unknown)!r} is unknown")


def _pattern(spec: Mapping[str, Any], key: str) -> re.Pattern[str] | None:
    if key in spec:
        marks = [spec[key]] if isinstance(spec[key], str) else spec[key]
        if not marks or not all(marks) or f"{key}_pattern" in spec:
            raise ValueError(f"{key} must be text, or a list of texts, and have no pattern beside it")
        return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
    return _compile(spec[f"{key}_pattern"]) if f"{key}_pattern" in spec else None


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


@dataclass(frozen=True)
class ContentParser:
    parse: Callable[[str], Any]
    """Parses a field's whole text, or raises ValueError."""
    scan: Callable[[str, int], tuple[Any, int]] | None = None
    """Parses content that shows its own end, so that a string in it may hold the field's closing mark."""
    quoted: bool = False
    """Whether the content tells a string from a number by itself."""


def _compile(source: str) -> re.Pattern[str]:
    # Published patterns have \s* where it would be tried from each space of a run. Once is enough.
    source = re.sub(r"(?:^|(?<=\.\*\?\)))\\s\*(?![+?])", lambda _: r"(?:(?<!\s)\s*)?", source)
    # They also take a tool's name for a word, which would lose get-time and files/read.
    name_as_word = r"(\(\?P?<name>)(?:\\w|\[(?:\\w|a-z|A-Z|0-9|\\?[_.-])+\])\+\)"
    source = re.sub(name_as_word, lambda match: f"{match[1]}{TOOL_NAME})", source)
    # The standard's regex library has a second way to name a group.
    return re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", source), re.DOTALL)


def _content_parser(name: str, options: Options) -> ContentParser:
    """Return the parser for a kind of content. Raises ValueError, or another error for a wrong type."""

    def text(body: str) -> str:
        return unguarded(body.strip() if options.get("strip", True) is True else body)

    match name:
        case "text":
            return ContentParser(text)
        case "int":
            return ContentParser(lambda body: int(text(body)))
        case "float":
            return ContentParser(lambda body: float(text(body)))
        case "bool":
            return ContentParser(lambda body: text(body).lower() in ("true", "1"))
        case "json":
            return _json_parser(options, text)
        case "python-call-list":
            return _scanning_parser(partial(Scanner, python=True), Scanner.calls)
        case "xml-inline":
            return _tag_parser(options)
        case "kv-lines":
            return _line_parser(options, text)
    raise ValueError(f"the content {name!r} is unknown")


def _scanning_parser(
    start: Callable[[str, int], Scanner], read: Callable[[Scanner], Any], quoted: bool = True
) -> ContentParser:
    def scan(text: str, position: int) -> tuple[Any, int]:
        scanner = start(text, position)
        return read(scanner), scanner.position

    return ContentParser(lambda body: read_whole(start(body, 0), read), scan, quoted)


def _json_parser(options: Options, text: Callable[[str], str]) -> ContentParser:
    quotes = [(str(opening), str(closing)) for opening, closing in options.get("string_delims", ())]
    start = partial(Scanner, bare_keys=bool(options.get("unquoted_keys")), quotes=quotes)
    strict = _scanning_parser(start, Scanner.value)

    def or_text(body: str) -> Any:
        try:
            return strict.parse(body)
        except Malformed:
            return text(body)

    return ContentParser(or_text, quoted=True) if options.get("allow_non_json") else strict


def _tag_parser(options: Options) -> ContentParser:
    """Parse XML-like tags. With "adjacent", which is not standard, only space may come between them."""
    tag = _compile(options["tag_pattern"])
    close = re.fullmatch(r"(?s)[^|]*(</\w+>)", options["tag_pattern"])
    choice = options.get("value_parser_by") or {"group": "key", "parsers": {}}
    if missing := {"key", choice["group"]} - tag.groupindex.keys():
        raise ValueError(f"tag_pattern has no group named {missing.pop()!r}")
    chosen = {label: _value_parser(parser) for label, parser in choice["parsers"].items()}
    usual, quoted = _value_parser(options.get("value_parser")), "value_parser_by" in options

    def gather(tags: Iterable[re.Match[str]]) -> dict[str, Any]:
        values: dict[str, list[Any]] = {}
        for match in tags:
            parse = chosen.get(match[choice["group"]], usual)
            value = parse(match.groupdict().get("value") or "")
            values.setdefault(unguarded(match["key"] or ""), []).append(value)
        merges = options.get("merge_duplicates")
        return {key: repeats if merges and repeats[1:] else repeats[-1] for key, repeats in values.items()}

    def adjacent(scanner: Scanner) -> dict[str, Any]:
        tags = []
        while (match := scanner.match(tag)) and match[0]:
            # The pattern runs to the end of the text where a tag is not closed.
            tags.append(match if match.groupdict().get("cut") is None else scanner.fail())
        return gather(tags)

    if options.get("adjacent"):
        return _scanning_parser(Scanner, adjacent, quoted)

    def anywhere(body: str) -> dict[str, Any]:
        # Each tag that opens after the last close would be searched to the end.
        end = body.rfind(close[1]) + len(close[1]) if close else len(body)
        return gather(tag.finditer(body, 0, end))

    return ContentParser(anywhere, quoted=quoted)


def _line_parser(options: Options, text: Callable[[str], str]) -> ContentParser:
    between_lines, after_key = str(options.get("line_sep", "\n")), str(options.get("kv_sep", ":"))
    parse = _value_parser(options.get("value_parser"))

    def read(body: str) -> dict[str, Any]:
        pairs = (text(line).partition(after_key) for line in body.split(between_lines))
        return {text(key): parse(text(value)) for key, separator, value in pairs if separator}

    return ContentParser(read)


def _value_parser(parser: Options | None) -> Callable[[str], Any]:
    if parser is None:
        return unguarded
    return _content_parser(parser.get("name", "text"), parser.get("args", {})).parse
