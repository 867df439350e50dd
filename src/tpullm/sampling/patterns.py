r"""Regular expressions, narrowed to what Python, JavaScript and llguidance all read alike.

The dialects disagree on whether \d, \w and \s reach beyond ASCII. Output has to match in whichever one the
user checks it with, so a class that allows characters gets its narrowest reading, and one that forbids
them its widest.
"""

import re

import llguidance

from tpullm.errors import RequestError
from tpullm.sampling.matcher import explain
from tpullm.sampling.repetition import CHARACTER_CLASS, check_regex_size

MAX_PATTERN_CHARACTERS = 10_000

_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\f\v"}
_WIDE = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}\p{M}\p{Pc}", "s": r"\p{White_Space}\x1c-\x1f\x{feff}"}
_ESCAPE_OR_CLASS = re.compile(rf"\\.|{CHARACTER_CLASS}", re.DOTALL)
_CLASS_MEMBER = re.compile(r"\\.|\[:\^?[a-z]+:\]|[\[&~]", re.DOTALL)


def narrow_pattern(pattern: str, name: str) -> str:
    """The pattern in llguidance's syntax. `name` says where it came from, should it be refused."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise RequestError(
            f"{name} has {len(pattern):,} characters; the limit is {MAX_PATTERN_CHARACTERS:,}. Shorten it."
        )
    check_regex_size(pattern, name)
    narrowed = _ESCAPE_OR_CLASS.sub(lambda match: _narrow(match[0]), pattern)
    if error := _error(narrowed):
        # The user's own spelling gives the position that they will recognize.
        raise RequestError(
            f"{name} is not a supported regular expression: {explain(_error(pattern) or error)}"
        )
    return narrowed


def _error(pattern: str) -> str:
    return llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_regex(pattern))


def _narrow(item: str) -> str:
    if item.startswith("\\"):
        return _member(item, negated=False)
    negated = item.startswith("[^")
    return "[" + _CLASS_MEMBER.sub(lambda match: _member(match[0], negated), item[1:])


def _member(item: str, negated: bool) -> str:
    if item in ("[", "&", "~"):  # Set operators to llguidance, and plain characters to the others.
        return "\\" + item
    letter = item[1]
    if letter not in "dwsDWS":
        return item
    members = (_WIDE if negated != letter.isupper() else _NARROW)[letter.lower()]
    return f"[^{members}]" if letter.isupper() else f"[{members}]"
