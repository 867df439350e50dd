"""Integer division that rounds up. It works on arrays too."""

from typing import Any, TypeVar

Count = TypeVar("Count", bound=Any)


def cdiv(count: Count, divisor: int) -> Count:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple
