"""Bound the text that a regex or grammar can force.

llguidance spells forced text out in full before each mask, so `a{1000}{1000}{1000}` would stall a step.
"""

import functools
import re
from collections.abc import Callable, Iterable

from tpullm.errors import RequestError

MAX_FORCED_CHARACTERS = 50_000

# Closing marks are optional here, so that malformed text is scanned once; llguidance reports it later.
CHARACTER_CLASS = r"\[\^?\]?(?:\\.|\[:\^?[a-z]+:\]|[^\\\]])*\]?"
LARK_TEXT = r'"(?:\\.|[^"\\\n])*"?|<[^<>\s]+>|(?://|#)[^\n]*|/(?:\\.|[^/\\\n])*/?'
_COUNT = r"\{\s*\d+[\s\d,]*\}"
_REGEX_ITEM = re.compile(rf"\\[xpPuU]\{{\w*\}}|\\.|{CHARACTER_CLASS}|\(\?\w*:|{_COUNT}|[^*+?]", re.DOTALL)
_LARK_ITEM = re.compile(rf"{LARK_TEXT}|{_COUNT}|~\s*\d+|[\w-]+|[()|\[\]]")
_LARK_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.\d+)?(?:\[[^\[\]\n]*\])?[ \t]*:", re.MULTILINE)


def check_regex_size(pattern: str, name: str) -> None:
    _check(_regex_length(pattern), name)


def check_lark_size(source: str) -> None:
    _, *parts = _LARK_DEFINITION.split(source)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))

    @functools.cache
    def item_length(item: str) -> int:
        if item.startswith(("//", "#")):
            return 0
        if item.startswith("/"):
            return _regex_length(item[1:-1])
        if item.startswith('"'):
            return len(item) - 2
        # Taking the body out makes a rule count for nothing inside itself.
        return _length(_LARK_ITEM.findall(bodies.pop(item, "")), item_length)

    try:
        _check(item_length("start"), "The grammar")
    except RecursionError:
        raise RequestError("The grammar's rules refer to each other too deeply. Merge some.") from None


def _regex_length(pattern: str) -> int:
    return _length(_REGEX_ITEM.findall(pattern), lambda item: 1)


def _length(items: Iterable[str], item_length: Callable[[str], int]) -> int:
    """Measure the longest branch, with every repetition taken as few times as it allows, or once."""
    outer: list[tuple[int, int]] = []
    longest = branch = last = 0
    for item in items:
        if item == "[" or item.startswith("("):
            outer.append((longest, branch))
            longest = branch = last = 0
        elif item in (")", "]") and outer:
            last = max(longest, branch)
            longest, branch = outer.pop()
            branch += last
        elif item == "|":
            longest, branch, last = max(longest, branch), 0, 0
        elif count := re.match(r"[{~]\s*0*(\d{1,9})", item):
            repeated = min(last * max(1, int(count[1])), MAX_FORCED_CHARACTERS + 1)
            branch, last = branch - last + repeated, repeated
        else:
            last = item_length(item)
            branch += last
    return max(longest, branch)


def _check(length: int, name: str) -> None:
    if length > MAX_FORCED_CHARACTERS:
        raise RequestError(
            f"{name} has a branch that needs more than the limit of {MAX_FORCED_CHARACTERS:,} characters. "
            "Lower its repetition counts."
        )
