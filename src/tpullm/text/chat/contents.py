"""The kinds of content that a field of a `response_template` may have."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpullm.text.chat.scanner import TOOL_NAME, Malformed, Scanner, unguarded, whole

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Content:
    parse: Callable[[str], Any]
    """Reads a field's whole text, or raises ValueError."""
    scan: Callable[[str, int], tuple[Any, int]] | None = None
    """For content that shows its own end, so that a string in it may hold the field's closing mark."""
    quoted: bool = False
    """Whether it tells a string from a number by itself."""


def compile_pattern(source: str) -> re.Pattern[str]:
    """Published patterns have \\s* where it would be tried from each space of a run. Once is enough."""
    source = re.sub(r"(?:^|(?<=\.\*\?\)))\\s\*(?![+?])", lambda _: r"(?:(?<!\s)\s*)?", source)
    # They also take a tool's name for a word, which would lose get-time and files/read.
    source = re.sub(
        r"(\(\?P?<name>)(?:\\w|\[(?:\\w|a-z|A-Z|0-9|\\?[_.-])+\])\+\)",
        lambda found: f"{found[1]}{TOOL_NAME})",
        source,
    )
    # The standard's regex library has a second way to name a group.
    return re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", source), re.DOTALL)


def content_reader(name: str, options: Options) -> Content:
    """Raises ValueError, or whatever a value of the wrong type leads to."""

    def text(body: str) -> str:
        return unguarded(body.strip() if options.get("strip", True) is True else body)

    match name:
        case "text":
            return Content(text)
        case "int":
            return Content(lambda body: int(text(body)))
        case "float":
            return Content(lambda body: float(text(body)))
        case "bool":
            return Content(lambda body: text(body).lower() in ("true", "1"))
        case "json":
            return _json(options, text)
        case "python-call-list":
            return _scanned(partial(Scanner, python=True), Scanner.calls)
        case "xml-inline":
            return _tags(options)
        case "kv-lines":
            return _lines(options, text)
    raise ValueError(f"the content {name!r} is unknown")


def _scanned(
    start: Callable[[str, int], Scanner], read: Callable[[Scanner], Any], quoted: bool = True
) -> Content:
    def scan(text: str, at: int) -> tuple[Any, int]:
        scanner = start(text, at)
        return read(scanner), scanner.at

    return Content(lambda body: whole(start(body, 0), read), scan, quoted)


def _json(options: Options, text: Callable[[str], str]) -> Content:
    quotes = [(str(opening), str(closing)) for opening, closing in options.get("string_delims", ())]
    strict = _scanned(
        partial(Scanner, bare_keys=bool(options.get("unquoted_keys")), quotes=quotes), Scanner.value
    )

    def or_text(body: str) -> Any:
        try:
            return strict.parse(body)
        except Malformed:
            return text(body)

    return Content(or_text, quoted=True) if options.get("allow_non_json") else strict


def _tags(options: Options) -> Content:
    """With "adjacent", which is not in the standard, nothing but space may come between the tags."""
    tag = compile_pattern(options["tag_pattern"])
    last = re.fullmatch(r"(?s)[^|]*(</\w+>)", options["tag_pattern"])
    choice = options.get("value_parser_by") or {"group": "key", "parsers": {}}
    if missing := {"key", choice["group"]} - tag.groupindex.keys():
        raise ValueError(f"tag_pattern has no group named {missing.pop()!r}")
    chosen = {label: _inner(parser) for label, parser in choice["parsers"].items()}
    usual = _inner(options.get("value_parser"))

    def gather(tags: Iterable[re.Match[str]]) -> dict[str, Any]:
        values: dict[str, list[Any]] = {}
        for found in tags:
            parse = chosen.get(found[choice["group"]], usual)
            values.setdefault(unguarded(found["key"] or ""), []).append(
                parse(found.groupdict().get("value") or "")
            )
        merges = options.get("merge_duplicates")
        return {key: each if merges and each[1:] else each[-1] for key, each in values.items()}

    def adjacent(scanner: Scanner) -> dict[str, Any]:
        tags = []
        while (found := scanner.match(tag)) and found[0]:
            # The pattern runs to the end of the text where a tag is not closed.
            tags.append(found if found.groupdict().get("cut") is None else scanner.fail())
        return gather(tags)

    if options.get("adjacent"):
        return _scanned(Scanner, adjacent, quoted=False)

    def anywhere(body: str) -> dict[str, Any]:
        # Each tag that opens after the last close would be searched to the end.
        return gather(tag.finditer(body, 0, body.rfind(last[1]) + len(last[1]) if last else len(body)))

    return Content(anywhere, quoted="value_parser_by" in options)


def _lines(options: Options, text: Callable[[str], str]) -> Content:
    between_lines, after_key = str(options.get("line_sep", "\n")), str(options.get("kv_sep", ":"))
    parse = _inner(options.get("value_parser"))

    def read(body: str) -> dict[str, Any]:
        pairs = (text(line).partition(after_key) for line in body.split(between_lines))
        return {text(key): parse(text(value)) for key, found, value in pairs if found}

    return Content(read)


def _inner(parser: Options | None) -> Callable[[str], Any]:
    if parser is None:
        return unguarded
    return content_reader(parser.get("name", "text"), parser.get("args", {})).parse
