"""How much a server takes on at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tpullm.tools.openai_api.errors import ApiError

_LARGEST_BODIES_HELD = 8
_MOST_ENTRIES = {
    **dict.fromkeys(["stop", "stop_token_ids", "bad_words", "logit_bias", "tools"], 1024),
    "allowed_token_ids": 2**16,
}
"""The engine goes through these at each step, so a long one would slow every other request."""


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 2**25
    max_queued_samples: int = 4096
    """The samples that run or wait, in all requests together."""
    body_seconds: float = 60.0
    """How long a client may take to send its body."""


def refuse_long_lists(fields: Mapping[str, object]) -> None:
    for name, most in _MOST_ENTRIES.items():
        if isinstance(entries := fields.get(name), list | dict) and len(entries) > most:
            raise ApiError(413, f"{name} has {len(entries):,} entries, and the limit is {most:,}")


class Queue:
    """Counts what the requests that are being answered hold. Only the event loop touches it."""

    def __init__(self, limits: Limits) -> None:
        most_bytes = _LARGEST_BODIES_HELD * limits.max_body_bytes
        self.sizes = {"samples": limits.max_queued_samples, "bytes": most_bytes}
        self.held = dict.fromkeys(self.sizes, 0)


class Place:
    """One request's part of a queue, which it gives back at the end of a `with` block."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._held = queue, dict.fromkeys(queue.sizes, 0)

    def grow(self, unit: str, amount: int) -> None:
        """Hold this much in all. Raise ApiError if there is no room now, or could never be."""
        size, added = self._queue.sizes[unit], amount - self._held[unit]
        if amount > size:
            raise ApiError(413, f"the request has {amount:,} {unit}, and the limit is {size:,}; split it")
        if self._queue.held[unit] + added > size:
            message = f"the queue is full, at its limit of {size:,} {unit}; try again soon"
            raise ApiError(429, message, "rate_limit_exceeded")
        self._queue.held[unit] += added
        self._held[unit] = amount

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for unit in self._held:
            self.grow(unit, 0)
