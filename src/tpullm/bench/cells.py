"""Reads numbers and times as spreadsheets write them. What could be read in two ways is refused."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tpullm.base.arguments import config_check as check
from tpullm.errors import ConfigError

_SPACING = re.compile(r"(?<=\d)[ '’\xa0\u202f\u2009](?=\d{3}\b)")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,19})(\.\d+)?", re.ASCII)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")
}
_IDS = re.compile(r"(?:(?:0|[1-9]\d{0,19})(?:\s*+[,;]\s*+|\s++|$))++", re.ASCII)

_DURATION = re.compile(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)")
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,8})?[eE]\+?\d+")  # As a spreadsheet shows a long number.
_EPOCHS = (1e9, 4e9)  # Seconds since 1970, from 2001 to 2096.
_SERIAL_DATES = (35_000, 75_000)  # Excel's days since 1900 or 1904, from 2000 to 2100.
_USUAL_GAPS = (1e-3, 20)  # Seconds between one arrival time and the next.
_GIVE_UNIT = "pass time_unit (--time-unit), or end the column's name in its unit: _ms, _us or _ns"


def token_ids(value: object) -> tuple[int, ...]:
    return check.token_ids("prompt_token_ids", id_list("prompt_token_ids", value, "token ids"), 2**31)


def id_list(name: str, value: object, kind: str) -> object:
    """Read a list as JSON, Python or NumPy prints it, with or without its brackets."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    inside = text[1:-1].strip() if text[0] + text[-1] in ("[]", "()") else text
    if inside and not _IDS.fullmatch(inside):
        raise check.refuse(name, value, f"a list of {kind}, such as [1, 2, 3]")
    return list(map(int, re.findall(r"\d+", inside)))


def json_value(name: str, value: object) -> object:
    """Read a cell that is a plain number or a JSON object, so that CSV gives what JSON Lines would."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not (text.startswith("{") or _JSON_NUMBER.fullmatch(text)):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} {value[:60]!r} is not valid JSON: {error}") from None


def whole_number(name: str, value: object, delimiter: str) -> int:
    """A count has no fraction, so "1,024" is a thousand and more. "1.000" alone could be either."""
    readings = [value] if isinstance(value, (int, float)) and not isinstance(value, bool) else []
    if isinstance(value, str):
        # Where commas part the cells, a decimal point is the rule.
        marks = "." if delimiter == "," and _readings(value, ".") else ".,"
        readings = _readings(value, marks)
    whole = [int(number) for number in readings if abs(number) < 2**53 and number == int(number)]
    if len(whole) > 1:
        raise ConfigError(f"{name} {value!r} could be {whole[0]} or {whole[1]}; write it without separators")
    if not whole:
        raise check.refuse(name, value, "a whole number")
    return whole[0]


def _readings(text: str, marks: Iterable[str]) -> list[float]:
    """Return the numbers that a cell could be with these decimal marks, smallest first."""
    numbers = {_read_number(text, mark) for mark in marks}
    return sorted(number for number in numbers if number is not None)


def _read_number(text: str, mark: str) -> float | None:
    """Read `text` with `mark` as its decimal mark. The other mark may group thousands."""
    text, other = _SPACING.sub("", text.strip().lstrip("'").replace("−", "-")), "," if mark == "." else "."
    if _GROUPED[other].fullmatch(text):
        text = text.replace(other, "")
    if other in text or not _PLAIN.fullmatch(text := text.replace(mark, ".")):
        return None
    return number if math.isfinite(number := float(text)) else None


class Unit(NamedTuple):
    name: str
    seconds: float
    spellings: tuple[str, ...] = ()
    """A column's name may end in one of these too."""


UNITS = {
    "s": Unit("seconds", 1, ("sec", "secs")),
    "ms": Unit("milliseconds", 1e-3, ("msec", "millis")),
    "us": Unit("microseconds", 1e-6, ("usec", "micros", "µs", "μs")),
    "ns": Unit("nanoseconds", 1e-9, ("nsec", "nanos")),
    "min": Unit("minutes", 60),
    "days": Unit("days", 86_400),
}


class TimeColumn:
    """Reads one file's times: all numbers, or all dates. The column as a whole settles the decimal mark."""

    def __init__(
        self, column: Sequence[object], delimiter: str, unit: str | None, published_unit: str | None
    ) -> None:
        """`unit` is the user's, and `published_unit` that of the trace whose columns the file has."""
        self._delimiter, self._unit, self._kind = delimiter, unit, ""
        self._published_unit = published_unit
        texts = [value for value in column if isinstance(value, str)]
        readable = [[mark for mark in ".," if _read_number(text, mark) is not None] for text in texts]
        self._settled = {marks[0] for marks in readable if len(marks) == 1}
        self._without_unit: list[float] = []
        self.inferred_unit: str | None = None
        """The key of `UNITS` that the numbers' size gave, if nothing else gave one."""

    def seconds(self, value: object, unit: str | None) -> float:
        """Return a cell's time. `unit` is the one in its column's name."""
        if value is None:
            raise ConfigError("it has no arrival_time, though the file has such a column")
        if unit and self._unit not in (None, unit):
            raise ConfigError(f"its column's name says {UNITS[unit].name}, and time_unit is {self._unit!r}")
        kind, seconds = self._read(value, unit or self._unit)
        if self._kind not in ("", kind):
            remedy = f"; if both have one unit, {_GIVE_UNIT}" if "1970" in kind + self._kind else ""
            raise ConfigError(f"arrival_time {value!r} is {kind}, and the one before is {self._kind}{remedy}")
        self._kind = kind
        return seconds

    def check_assumed_unit(self) -> None:
        """Refuse the numbers that came with no unit, if together they leave it in doubt."""
        times = np.unique(self._without_unit)
        if len(times) > 1 and (unit := _rival_of_seconds(times, self._published_unit)):
            rival = "Excel's dates, which count days" if unit == "days" else UNITS[unit].name
            raise ConfigError(
                f"its times, from {times[0]:.12g} to {times[-1]:.12g}, could be seconds or {rival}. Pass "
                f"time_unit (--time-unit) as s or {unit}, or end the column's name in _s or _{unit}"
            )

    def _scaled(self, number: float, unit: str | None) -> tuple[str, float]:
        if unit is None:
            for key in ("s", "ms", "us", "ns"):
                if _EPOCHS[0] <= (seconds := number * UNITS[key].seconds) < _EPOCHS[1]:
                    self.inferred_unit = None if key == "s" else key
                    return f"a number of {UNITS[key].name} since 1970", seconds
            self._without_unit.append(number)
        name, size, _ = UNITS[unit or self._published_unit or "s"]
        if abs(number * size) >= 10 * _EPOCHS[1]:
            raise ConfigError(f"arrival_time {number:.0f} is over a thousand years in {name}; {_GIVE_UNIT}")
        return "a number", number * size

    def _read(self, value: object, unit: str | None) -> tuple[str, float]:
        if not isinstance(value, str):
            return self._scaled(check.number("arrival_time", value), unit)
        marks = self._settled if len(self._settled) == 1 else "." if self._delimiter == "," else ".,"
        numbers = _readings(value, marks)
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


def _rival_of_seconds(times: Float[np.ndarray, "times"], published_unit: str | None) -> str | None:
    """Return a unit that fits these distinct, sorted times as well as seconds do, if there is one."""
    are_whole = (times == times.round()).all()
    if published_unit:  # Mooncake's milliseconds are whole, so fractions are someone's conversion.
        return "ms" if published_unit == "ms" and not are_whole else None
    gap = np.median(np.diff(times))
    if gap >= _USUAL_GAPS[1]:
        return "ms"
    if gap < _USUAL_GAPS[0] or (_SERIAL_DATES[0] <= times[0] and times[-1] < _SERIAL_DATES[1]):
        return "days"
    # A busy load has gaps of a few milliseconds, which soon add up to thousands.
    return "ms" if are_whole and times[-1] >= 1000 else None
