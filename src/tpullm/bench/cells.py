"""Numbers and times as spreadsheets write them. What could be read in two ways is refused."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from tpullm.arguments import config_check as check
from tpullm.errors import ConfigError

_SPACING = re.compile(r"(?<=\d)[ '’\xa0\u202f\u2009](?=\d{3}\b)")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")
}
_DURATION = re.compile(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)")


def whole_number(name: str, value: object, delimiter: str) -> int:
    """A count has no fraction, so "1,024" is a thousand and more. "1.000" alone could be either."""
    readings = {value} if isinstance(value, (int, float)) and not isinstance(value, bool) else set()
    if isinstance(value, str):
        readings = {
            number for mark in _marks(value, delimiter) if (number := _number(value, mark)) is not None
        }
    whole = sorted(int(number) for number in readings if abs(number) < 2**53 and number == int(number))
    if len(whole) > 1:
        raise ConfigError(f"{name} {value!r} could be {whole[0]} or {whole[1]}; write it without separators")
    if not whole:
        raise check.refuse(name, value, "a whole number")
    return whole[0]


class Clock:
    """Reads one file's times: all numbers, or all dates. The column as a whole settles the decimal mark."""

    def __init__(self, column: Iterable[object], delimiter: str) -> None:
        self._delimiter, self._kind = delimiter, ""
        texts = [value for value in column if isinstance(value, str)]
        readable = [[mark for mark in ".," if _number(text, mark) is not None] for text in texts]
        self._settled = {marks[0] for marks in readable if len(marks) == 1}

    def seconds(self, value: object, unit: float) -> float:
        if value is None:
            raise ConfigError("it has no arrival_time, though the file has such a column")
        kind, seconds = self._read(value, unit)
        if self._kind not in ("", kind):
            raise ConfigError(f"arrival_time {value!r} is {kind}, and the one before is {self._kind}")
        self._kind = kind
        return seconds

    def _read(self, value: object, unit: float) -> tuple[str, float]:
        if not isinstance(value, str):
            return "a number", check.number("arrival_time", value) * unit
        marks = self._settled if len(self._settled) == 1 else "." if self._delimiter == "," else ".,"
        numbers = sorted({number for mark in marks if (number := _number(value, mark)) is not None})
        if len(numbers) > 1:
            raise ConfigError(
                f"arrival_time {value!r} could be {numbers[0]:g} or {numbers[1]:g}; "
                "save the file with commas between cells and a decimal point"
            )
        if numbers:
            return "a number", numbers[0] * unit
        if match := _DURATION.fullmatch(value.strip()):
            return "a number", 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3].replace(",", "."))
        try:
            moment = datetime.fromisoformat(value.strip().replace("/", "-").removesuffix(" UTC"))
        except ValueError:
            wanted = "seconds, H:MM:SS, or a date with the year first such as 2025-01-31 14:05:09.5"
            raise check.refuse("arrival_time", value, wanted) from None
        kind = "a date with a time zone" if moment.tzinfo else "a date with no time zone"
        return kind, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _marks(text: str, delimiter: str) -> str:
    """The decimal marks that a cell might use. Where commas part the cells, a point is the rule."""
    return "." if delimiter == "," and _number(text, ".") is not None else ".,"


def _number(text: str, mark: str) -> float | None:
    """The value of `text` if `mark` is its decimal mark, and the other one groups thousands."""
    text, other = _SPACING.sub("", text.strip().lstrip("'").replace("−", "-")), "," if mark == "." else "."
    if _GROUPED[other].fullmatch(text):
        text = text.replace(other, "")
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return None
    return number if math.isfinite(number := float(text)) else None
