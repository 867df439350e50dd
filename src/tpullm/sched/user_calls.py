"""How a user's policy for scheduling, eviction or routing is blamed for what it raises or returns."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from tpullm.errors import PolicyError


def policy_error(policy: object, method: str, fault: str) -> PolicyError:
    return PolicyError(f"{type(policy).__name__}.{method} {fault}")


@contextmanager
def calling(policy: object, method: str) -> Iterator[None]:
    """Turn whatever is raised inside into a PolicyError that names the method."""
    try:
        yield
    except Exception as error:
        raise policy_error(policy, method, f"failed with {error!r}") from error


def is_index_below(value: object, limit: int) -> bool:
    is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    return is_integer and 0 <= cast(int, value) < limit
