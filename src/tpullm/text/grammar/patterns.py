r"""Regular expressions, narrowed to what Python, JavaScript and llguidance all read alike.

The dialects disagree on whether \d, \w and \s reach beyond ASCII. Output has to match in whichever one the
user checks it with, so a class allows the characters that it has under both readings.
"""

import itertools
import re
from collections.abc import Callable, Iterator

import llguidance

from tpullm.errors import RequestError
from tpullm.text.grammar.lark import CHARACTER_CLASS, check_regex_size, escape
from tpullm.text.grammar.matcher import explain

MAX_PATTERN_CHARACTERS = 10_000
ANY_CHARACTER = r"[\x00-\x{10ffff}]"

_ASCII = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\x20\t\n\r\f\v"}
_UNICODE = {
    "d": r"\p{Nd}",
    "w": r"\p{Alphabetic}\p{N}\p{M}\p{Pc}\p{Join_Control}",
    "s": r"\p{White_Space}\x1c-\x1f\x{feff}",
}
_SHORTHAND = r"\\[dwsDWS]"
_ESCAPE = r"\\(?:[xuUpP]\{[^{}]*\}|x\w\w|u\w{4}|U\w{8}|[pP]\w|.)"
_MEMBER = re.compile(
    rf"({_SHORTHAND}|\[:\^?[a-z]+:\])|({_ESCAPE}|.)(?:-(?!{_SHORTHAND})({_ESCAPE}|.))?", re.DOTALL
)
# (\w|\W) is a class by another name.
_SHORTHANDS = rf"\((?:\?:)?{_SHORTHAND}(?:\|{_SHORTHAND})+\)"
_ITEM = re.compile(rf"{_SHORTHANDS}|{_ESCAPE}|{CHARACTER_CLASS}|\(\?P?<[^<>]*>|[*+?}}]\+|.", re.DOTALL)
# With these whole, whatever else is no operator stands for one character.
_PART = re.compile(rf"{_SHORTHANDS}|\(\?[a-zA-Z-]*[:)]|\{{[\d, ]+\}}|{_ITEM.pattern}", re.DOTALL)
_OPERATOR = re.compile(r"[()|*+?]|\(\?(?!:\\).*|\{[\d, ]+\}")
_VERBOSE_FLAG = r"\(\?[a-zA-Z]*x[a-zA-Z-]*"
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")


class Pattern:
    """A checked regex. `name` says where it came from, should it be refused."""

    def __init__(self, source: str, name: str) -> None:
        if len(source) > MAX_PATTERN_CHARACTERS:
            raise RequestError(
                f"{name} has {len(source):,} characters; the limit is {MAX_PATTERN_CHARACTERS:,}. Shorten it."
            )
        self._name = name
        self._items: list[str] = _ITEM.findall(self._without_layout(source))
        check_regex_size("".join(self._items), name)
        if any(re.fullmatch(r"[*+?}]\+", item) for item in self._items):
            raise RequestError(f"{name} has a possessive repetition, such as a*+. Remove the +.")
        if error := _error(self.regex()):
            # The user's own spelling gives the position that they will recognize.
            problem = explain(_error(source) or error)
            raise RequestError(f"{name} is not a supported regular expression: {problem}")

    def regex(self) -> str:
        return "".join(_characters(item, widest=False) or item for item in self._items)

    def for_strings(self, widest: bool = False) -> str:
        """Return the regex as a schema's "pattern". With `widest`, it matches what any dialect would."""
        # llguidance adds " and \ to a class that has every control character. Output never holds a NUL.
        return "".join(_without("\0", item, widest) for item in self._items)

    def for_keys(self, widest: bool = False) -> str:
        """Return a terminal that searches a JSON string without escapes, whose quotes stand for ^ and $."""
        depths = _depths(self._items)
        for anchors in (_STARTS, _ENDS):
            places = [index for index, item in enumerate(self._items) if item in anchors]
            pairs = itertools.pairwise(places)
            if any("|" not in self._items[a:b] or depths[a] != depths[b] for a, b in pairs):
                raise RequestError(f"{self._name} may have {anchors[0]} twice in one branch. Write it once.")
        quotes = dict.fromkeys(_STARTS + _ENDS, '"') | {".": '[^"]'}
        regex = "".join(quotes.get(item) or _without('"', item, widest) for item in self._items)
        # A search costs far more to negate than a match at the start.
        anchored = regex.startswith('"') and ("|", 0) not in zip(self._items, depths, strict=True)
        return f"/{'' if anchored else '.*'}(?:{llguidance.regex_to_lark(regex, '')}).*/"

    def for_text(self, spell: Callable[[str], str] = str, widest: bool = False) -> str:
        """Return a regex that searches a text. `spell` gives a regex for how a class is written there."""
        whole = _PART.findall("".join(self._items))
        flags = whole.pop(0) if whole and re.fullmatch(r"\(\?[a-zA-Z-]+\)", whole[0]) else ""
        regexes, anything = [], f"{spell(ANY_CHARACTER)}*"
        for parts in _branches(whole):
            before = after = anything
            if parts and parts[0] in _STARTS:
                before = ""
                parts.pop(0)
            if parts and parts[-1] in _ENDS:
                after = ""
                parts.pop()
            if set(parts) & {*_STARTS, *_ENDS}:
                raise RequestError(f"{self._name} has ^ or $ inside a branch. Put them at its ends.")
            spelt = (part if _OPERATOR.fullmatch(part) else spell(_class(part, widest)) for part in parts)
            regexes.append(f"{before}(?:{''.join(spelt)}){after}")
        return f"(?:{flags}{llguidance.regex_to_lark('|'.join(regexes), '')})"

    def _without_layout(self, source: str) -> str:
        """Strip a verbose pattern's line breaks and comments, which llguidance would take for text."""
        if re.match(rf"{_VERBOSE_FLAG}\)", source) and "-x" not in re.sub(CHARACTER_CLASS, "", source):
            return re.sub(rf"(?s)(\\.|{CHARACTER_CLASS})|#[^\n]*|[ \t-\r]", r"\1", source)
        if re.search(rf"{_VERBOSE_FLAG}[:)]", source) and re.search(r"[\t-\r]", source):
            raise RequestError(f"{self._name} has several lines and is verbose in part. Begin it with (?x).")
        return source


def _error(pattern: str) -> str:
    return llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_regex(pattern))


def _depths(items: list[str]) -> list[int]:
    """Count the groups that are open after each item."""
    return list(itertools.accumulate((item[0] == "(") - (item[-1] == ")") for item in items))


def _branches(parts: list[str]) -> Iterator[list[str]]:
    """Yield a regex's alternatives, and in place of one that is a group with ^ or $ in it, that group's."""
    depths = _depths(parts)
    bars = [index for index, part in enumerate(parts) if (part, depths[index]) == ("|", 0)]
    for before, end in itertools.pairwise([-1, *bars, len(parts)]):
        branch = parts[before + 1 : end]
        is_group = branch[:1] in (["("], ["(?:"]) and all(depths[before + 1 : end - 1])
        if is_group and {*_STARTS, *_ENDS} & set(branch):
            yield from _branches(branch[1:-1])
        else:
            yield branch


def _class(item: str, widest: bool) -> str:
    """Return a class for an item that stands for one character."""
    if item == ".":
        return ANY_CHARACTER if widest else r"[^\n]"
    narrow, wide = _characters(item, widest=False), _characters(item, widest=True)
    if widest and narrow != wide:
        return rf"[{wide}[^\x00-\x7f]]"  # All that is beyond ASCII costs far less than Unicode's tables.
    return narrow or f"[{escape(item)}]"


def _without(character: str, item: str, widest: bool) -> str:
    characters = escape(item) if item == character else _characters(item, widest)
    return f"[{characters}&&[^{escape(character)}]]" if characters else item


def _characters(item: str, widest: bool) -> str | None:
    """Return a class for an item that is a class or an escaped character, and None for any other."""
    if re.fullmatch(_SHORTHANDS, item):
        item = f"[{''.join(re.findall(_SHORTHAND, item))}]"
    elif item[0] == "\\" and item[1:] not in ("", "A", "z", "b", "B", "<", ">"):
        item = f"[{item}]"
    if not re.fullmatch(r"(?s)\[\^?+.+\]", item):
        return None
    opening = "[^" if item[1] == "^" else "["
    members = _MEMBER.findall(item[len(opening) : -1])
    plain, wide = (
        opening + "".join(_member(reading, *member) for member in members) + "]"
        for reading in (_ASCII, _UNICODE)
    )
    if plain == wide:
        return plain
    return f"[{plain}{wide}]" if widest else f"[{plain}&&{wide}]"


def _member(reading: dict[str, str], named: str, first: str, last: str) -> str:
    if named.startswith("\\"):
        return f"[{'^' * named.isupper()}{reading[named[1].lower()]}]"
    # [, &, ~ and - are set operators to llguidance, and plain characters to the others.
    return named or "-".join(escape(end) if len(end) == 1 else end for end in (first, last) if end)
