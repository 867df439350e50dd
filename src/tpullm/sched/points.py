"""When a request's KV is compressed, and how much of it there can be in between."""

import sys
from typing import NamedTuple

from tpullm.compression import KVCompression

NEVER = sys.maxsize


class CompressionPoints(NamedTuple):
    """The numbers of computed tokens at which a method runs. They never depend on the schedule."""

    first: int
    every: int
    budget: int

    @classmethod
    def of(cls, method: KVCompression, num_prompt_tokens: int) -> "CompressionPoints":
        """Leave out the points at which there is nothing to drop."""
        points = cls(method.start or num_prompt_tokens, method.every or NEVER, method.budget)
        return points._replace(first=points.after(method.budget))

    def after(self, position: int) -> int:
        if position < self.first:
            return self.first
        return position + self.every - (position - self.first) % self.every

    def most_slots(self, length: int, block_size: int) -> int:
        """Bound the slots that a sample holds at once on its way to this length."""
        if length <= self.first:
            return length
        hidden = block_size - 1  # those of its first block that come before the entries that it kept
        return min(length, max(self.first, hidden + self.budget + min(self.every, length - self.first)))
