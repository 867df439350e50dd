"""Reads numbers as spreadsheets write them. What could be read in two ways is refused."""

import math
import re

from tpullm.base.arguments import config_check as check
from tpullm.errors import ConfigError

_SPACING = re.compile(r"(?<=\d)[ '’\xa0\u202f\u2009](?=\d{3}\b)")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")
}
_IDS = re.compile(r"(?:(?:0|[1-9]\d{0,9})(?:\s*+[,;]\s*+|\s++|$))++", re.ASCII)


def token_ids(value: object) -> tuple[int, ...]:
    """Read a list, or one as JSON, Python or NumPy prints it, with or without its brackets."""
    if isinstance(value, str):
        text = value.strip()
        inside = text[1:-1].strip() if text[0] + text[-1] in ("[]", "()") else text
        if not _IDS.fullmatch(inside):
            raise check.refuse("prompt_token_ids", value, "a list of token ids, such as [1, 2, 3]")
        value = list(map(int, re.findall(r"\d+", inside)))
    return check.token_ids("prompt_token_ids", value, 2**31)


def whole_number(name: str, value: object, delimiter: str) -> int:
    """A count has no fraction, so "1,024" is a thousand and more. "1.000" alone could be either."""
    readings = {value} if isinstance(value, (int, float)) and not isinstance(value, bool) else set()
    if isinstance(value, str):
        readings = {
            number for mark in _marks(value, delimiter) if (number := read_number(value, mark)) is not None
        }
    whole = sorted(int(number) for number in readings if abs(number) < 2**53 and number == int(number))
    if len(whole) > 1:
        raise ConfigError(f"{name} {value!r} could be {whole[0]} or {whole[1]}; write it without separators")
    if not whole:
        raise check.refuse(name, value, "a whole number")
    return whole[0]


def _marks(text: str, delimiter: str) -> str:
    """Return the decimal marks that a cell might use. Where commas part the cells, a point is the rule."""
    return "." if delimiter == "," and read_number(text, ".") is not None else ".,"


def read_number(text: str, mark: str) -> float | None:
    """Read `text` with `mark` as its decimal mark. The other mark may group thousands."""
    text, other = _SPACING.sub("", text.strip().lstrip("'").replace("−", "-")), "," if mark == "." else "."
    if _GROUPED[other].fullmatch(text):
        text = text.replace(other, "")
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return None
    return number if math.isfinite(number := float(text)) else None
