"""The plan of a step: one immutable list of rows, from which every per-step array is derived."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np
from jaxtyping import Int32


class BlockIds(tuple[int, ...]):
    """A sample's blocks. Rows share one of these until it grows, so a step never converts it again."""

    @cached_property
    def array(self) -> Int32[np.ndarray, "blocks"]:
        return np.array(self, np.int32)


@dataclass(frozen=True, slots=True)
class Row:
    """One sample's part in a step: `num_tokens` tokens from position `start`."""

    request_id: str
    sample_index: int
    start: int
    token_ids: tuple[int, ...]
    num_prompt_tokens: int
    """The length of the request's prompt."""
    block_ids: BlockIds
    num_logits: int = 1
    """Logits are computed at the row's last `num_logits` positions.

    Even a chunk in mid-prompt has one, so that NaN is seen before its blocks enter the prefix cache.
    """
    num_drafts: int = 0
    """How many of the last tokens are guesses that this step verifies."""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def __repr__(self) -> str:
        drafts = f", num_drafts={self.num_drafts}" if self.num_drafts else ""
        return (
            f"Row(request_id={self.request_id!r}, sample_index={self.sample_index}, start={self.start}, "
            f"num_tokens={self.num_tokens}{drafts}, block_ids={self.block_ids})"
        )


@dataclass(frozen=True, slots=True)
class StepPlan:
    rows: tuple[Row, ...] = ()

    @property
    def num_tokens(self) -> int:
        return sum(len(row.token_ids) for row in self.rows)

    def row_of(self, draw: int) -> int:
        """The index of the row that holds the step's `draw`-th position with logits."""
        return bisect_right(list(accumulate(row.num_logits for row in self.rows)), draw)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a step. An eviction names the request that took the blocks."""

    kind: Literal["admitted", "cache_hit", "preempted", "evicted", "finished"]
    request_id: str
    reason: str | None = None
    sample_index: int | None = None
    block_ids: tuple[int, ...] = ()
