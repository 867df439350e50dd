"""Numbers and times as spreadsheets write them. What could be read in two ways is refused."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from tpullm.base.arguments import config_check as check
from tpullm.errors import ConfigError

_SPACING = re.compile(r"(?<=\d)[ '’\xa0\u202f\u2009](?=\d{3}\b)")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")
}
_DURATION = re.compile(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)")
_IDS = re.compile(r"(?:(?:0|[1-9]\d{0,9})(?:\s*+[,;]\s*+|\s++|$))++", re.ASCII)
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,8})?[eE]\+?\d+")  # As a spreadsheet shows a long number.
_EPOCHS = (1e9, 4e9)  # Seconds since 1970, from 2001 to 2096.


class Unit(NamedTuple):
    name: str
    seconds: float


UNITS = {
    "s": Unit("seconds", 1),
    "ms": Unit("milliseconds", 1e-3),
    "us": Unit("microseconds", 1e-6),
    "ns": Unit("nanoseconds", 1e-9),
}


def token_ids(value: object) -> tuple[int, ...]:
    """A list, or one as JSON, Python or NumPy prints it, with or without its brackets."""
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
        self.inferred_unit: str | None = None
        """The key of `UNITS` that the numbers' size gave, if the column's name gave none."""

    def seconds(self, value: object, unit: str | None) -> float:
        if value is None:
            raise ConfigError("it has no arrival_time, though the file has such a column")
        kind, seconds = self._read(value, unit)
        if self._kind not in ("", kind):
            raise ConfigError(f"arrival_time {value!r} is {kind}, and the one before is {self._kind}")
        self._kind = kind
        return seconds

    def _scaled(self, number: float, unit: str | None) -> tuple[str, float]:
        seconds = number * UNITS[unit or "s"].seconds
        if abs(seconds) < 10 * _EPOCHS[1]:
            return "a number", seconds
        for key, (name, size) in UNITS.items():
            if unit is None and _EPOCHS[0] <= number * size < _EPOCHS[1]:
                self.inferred_unit = key
                return f"a number of {name} since 1970", number * size
        raise ConfigError(
            f"arrival_time {number:.0f} is over a thousand years in {UNITS[unit or 's'].name}; "
            "end the column's name in its unit: _ms, _us or _ns"
        )

    def _read(self, value: object, unit: str | None) -> tuple[str, float]:
        if not isinstance(value, str):
            return self._scaled(check.number("arrival_time", value), unit)
        marks = self._settled if len(self._settled) == 1 else "." if self._delimiter == "," else ".,"
        numbers = sorted({number for mark in marks if (number := _number(value, mark)) is not None})
        if len(numbers) > 1:
            raise ConfigError(
                f"arrival_time {value!r} could be {numbers[0]:g} or {numbers[1]:g}; "
                "save the file with commas between cells and a decimal point"
            )
        if numbers:
            kind, seconds = self._scaled(numbers[0], unit)
            if seconds >= _EPOCHS[0] and _ROUNDED.fullmatch(value.strip()):
                raise ConfigError(
                    f"arrival_time {value!r} has lost its last digits; "
                    "format the column as a number, and save it again"
                )
            return kind, seconds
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
