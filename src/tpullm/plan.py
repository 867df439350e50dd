"""The plan of a step: one immutable list of rows, from which every per-step array is derived."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int32

from tpullm.displayed import Displayed
from tpullm.media import EncoderInput

NO_BLOCK = -1


class BlockTable(tuple[int, ...]):
    """A sample's blocks in one cache group. Those that it has left behind a window are NO_BLOCK.

    Rows share one of these until it changes, so a step never converts it again.
    """

    @cached_property
    def num_dropped(self) -> int:
        return self.count(NO_BLOCK)

    @property
    def held(self) -> tuple[int, ...]:
        return self[self.num_dropped :]

    @cached_property
    def array(self) -> Int32[np.ndarray, "blocks"]:
        return np.maximum(np.array(self, np.int32), 0)

    def extended(self, blocks: list[int]) -> "BlockTable":
        longer = BlockTable(self + tuple(blocks))
        longer.array = np.concatenate([self.array, np.array(blocks, np.int32)])
        return longer


Tables = tuple[BlockTable, ...]
"""One for each cache group, all of one length."""


def blocks_in(tables: Tables) -> tuple[int, ...]:
    """Every block that is held, in the order of the tokens."""
    if len(tables) == 1:
        return tables[0].held
    return tuple(block for column in zip(*tables, strict=True) for block in column if block != NO_BLOCK)


class Row(NamedTuple):
    """One sample's part in a step: `num_tokens` tokens from position `start`."""

    request_id: str
    sample_index: int
    start: int
    token_ids: tuple[int, ...]
    num_prompt_tokens: int
    """The length of the request's prompt."""
    tables: Tables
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
    def block_ids(self) -> tuple[int, ...]:
        """The block table of the first cache group, which for most models is the only one."""
        return self.tables[0]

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
class StepPlan(Displayed):
    rows: tuple[Row, ...] = ()
    encodes: tuple[EncoderInput, ...] = ()
    """The pictures, tiles and embeddings that the rows need and the encoder cache lacks."""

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
