"""Regular expressions for the JSON numbers in a range.

llguidance's own mask some numbers that are in range, and let digits run on for ever.
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

MAX_DIGITS = 20  # On each side of the point, which is enough for any 64-bit integer or float.

_Tail = TypeVar("_Tail", int, str)
_SCALE = 10**MAX_DIGITS
_LARGEST = sys.float_info.max
_PLAIN = (Fraction(1, 10**4), 10**16)
_SMALLEST = Fraction(repr(math.ulp(0)))


@dataclass(frozen=True)
class NumberRange:
    """Inclusive bounds for each way in which a parser reads a number: as an exact integer, or as a float."""

    min_integer: int = 1 - _SCALE
    max_integer: int = _SCALE - 1
    min_float: float = -_LARGEST
    max_float: float = _LARGEST

    def above(self, bound: float, exclusive: bool) -> "NumberRange":
        nearest = float(bound)
        if nearest < bound or (exclusive and nearest == bound):
            nearest = math.nextafter(nearest, math.inf)
        integer = max(self.min_integer, math.floor(bound) + 1 if exclusive else math.ceil(bound))
        return NumberRange(integer, self.max_integer, max(self.min_float, nearest), self.max_float)

    def __neg__(self) -> "NumberRange":
        return NumberRange(-self.max_integer, -self.min_integer, -self.max_float, -self.min_float)

    def below(self, bound: float, exclusive: bool) -> "NumberRange":
        return -(-self).above(-bound, exclusive)

    def usual_spellings(self, floats: bool) -> list[str]:
        """Return regexes for the range's integers from 0 up and, if asked, its floats."""
        branches = _integers(max(self.min_integer, 0), self.max_integer)
        if floats and (least := max(self.min_float, 0.0)) <= self.max_float:
            # Rounding keeps order, so text between two floats' shortest spellings is read between them.
            low, high = Fraction(repr(least)), Fraction(repr(self.max_float))
            branches += _decimals(low, high) + _scientific(max(low, _SMALLEST), high)
            if (least, self.max_float) == (0, _LARGEST):
                digits = _either(_integers(0, _SCALE - 1) + _decimals(low, high))
                branches.append(digits + _exponents(-999, sys.float_info.max_10_exp - MAX_DIGITS))
        return branches

    def every_spelling(self, floats: bool) -> list[str]:
        """Return regexes like `usual_spellings`, with 5.0 and 1e3 as integers and any number of digits.

        A mantissa is in range by itself or lies from 1 to 10. If any could be brought into range by its
        exponent, no digit would ever be masked.
        """
        integers = _integers(max(self.min_integer, 0), self.max_integer)
        plain, scientific = [rf"{integer}(?:\.0+)?" for integer in integers], []
        if (least := max(self.min_float, 0.0)) <= self.max_float:
            low, high = Fraction(repr(least)), Fraction(repr(self.max_float))
            if high >= _SCALE:
                plain.append(f"[1-9][0-9]{{{MAX_DIGITS},}}" + r"(?:\.[0-9]+)?" * floats)
            if floats:
                plain += _decimals(low, high)
                plain += [f"{longest}[0-9]+" for longest in _decimals(low, high, fewest=MAX_DIGITS)]
            scientific = _scientific(max(low, _SMALLEST if floats else Fraction(1)), high, any_mantissa=True)
        return [f"{_either(plain)}(?:[eE][+-]?[0-9]+)?", *scientific] if plain else scientific


@functools.lru_cache(256)
def range_terminal(bounds: NumberRange, floats: bool, every_spelling: bool) -> str | None:
    spellings = NumberRange.every_spelling if every_spelling else NumberRange.usual_spellings
    sides = {"": spellings(bounds, floats), "-": spellings(-bounds, floats)}
    patterns = [sign + _either(branches) for sign, branches in sides.items() if branches]
    return f"/{'|'.join(patterns)}/" if patterns else None


def _integers(low: int, high: int) -> list[str]:
    if low > high:
        return []
    first, last = str(low), str(high)
    if len(first) == len(last):
        return [_digits(first, last, len(first))]
    shortest = _integers(low, 10 ** len(first) - 1)
    between = [f"[1-9][0-9]{{{len(first)},{len(last) - 2}}}"] if len(last) - len(first) > 1 else []
    longest = _integers(10 ** (len(last) - 1), high)
    return shortest + between + longest


def _decimals(low: Fraction, high: Fraction, fewest: int = 1) -> list[str]:
    def spell(first: int, last: int, least: int, greatest: int) -> str:
        fraction = _digits(f"{least:0{MAX_DIGITS}}", f"{greatest:0{MAX_DIGITS}}", fewest)
        return rf"{_either(_integers(first, last))}\.{fraction}"

    start = divmod(math.ceil(low * _SCALE), _SCALE)
    end = divmod(min(math.floor(high * _SCALE), _SCALE**2 - 1), _SCALE)
    return _spans(start, end, (0, _SCALE - 1), spell)


def _scientific(low: Fraction, high: Fraction, any_mantissa: bool = False) -> list[str]:
    """Return regexes for numbers with one digit before the point, and an exponent."""
    if low > high:
        return []
    # From 0 to 1, a model that began "9.5" would have to go on to "e-1" or, as it turns out, "e-50".
    # So the mantissa must be in range by itself, unless the range is one that programs print with exponents.
    is_plain = _PLAIN[0] <= high < _PLAIN[1] and not any_mantissa
    floor, ceiling = (low, high) if is_plain else (Fraction(1), Fraction(10))

    def split(value: Fraction) -> tuple[int, int]:
        exponent = len(str(value.numerator * 10**400 // value.denominator)) - 401
        return exponent, int(value / Fraction(10) ** exponent * _SCALE)

    def spell(first: int, last: int, least: int, greatest: int) -> str:
        start, end = max(Fraction(least, _SCALE), floor), min(Fraction(greatest, _SCALE), ceiling)
        mantissas = _integers(math.ceil(start), int(end)) + _decimals(start, end)
        # Where any mantissa may begin, it may also end, and the reader then finds the call invalid.
        exponents = f"(?:{_exponents(first, last)})?" if any_mantissa else _exponents(first, last)
        return _either(mantissas) + exponents if mantissas else ""

    return list(filter(None, _spans(split(low), split(high), (_SCALE, 10 * _SCALE - 1), spell)))


def _exponents(low: int, high: int) -> str:
    sides = {r"\+?": _integers(max(low, 0), high), "-": _integers(max(-high, 0), -low)}
    return "[eE]" + _either([f"{sign}0{{0,2}}{_either(side)}" for sign, side in sides.items() if side])


def _digits(low: str, high: str, fewest: int) -> str:
    """Return a regex for at least `fewest` digits that, padded with zeros, lie from `low` to `high`."""
    if not low.strip("0") and set(high) in ({"0"}, {"9"}, set()):
        return f"[0-{high[0]}]{{{fewest},{len(high)}}}" if high else ""

    def spell(first: int, last: int, least: str, greatest: str) -> str:
        return f"[{first}-{last}]{_digits(least, greatest, max(fewest - 1, 0))}"

    rest = len(low) - 1
    start, end = (int(low[0]), low[1:]), (int(high[0]), high[1:])
    branches = _spans(start, end, ("0" * rest, "9" * rest), spell)
    return _either(branches if fewest or low.strip("0") else [*branches, ""])


def _spans(
    start: tuple[int, _Tail],
    end: tuple[int, _Tail],
    tails: tuple[_Tail, _Tail],
    spell: Callable[[int, int, _Tail, _Tail], str],
) -> list[str]:
    """Spell the (head, tail) pairs from `start` to `end`, as ranges of heads that share a range of tails."""
    (first, least), (last, greatest) = start, end
    if first >= last:
        return [spell(first, last, least, greatest)] if start <= end else []
    spans: list[str] = []
    if least != tails[0]:
        spans.append(spell(first, first, least, tails[1]))
        first += 1
    if greatest != tails[1]:
        spans.append(spell(last, last, tails[0], greatest))
        last -= 1
    return [*spans, spell(first, last, *tails)] if first <= last else spans


def _either(branches: list[str]) -> str:
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
