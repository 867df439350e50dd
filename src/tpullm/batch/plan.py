"""The plan of a step: one immutable list of rows, from which every per-step array is derived."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int32

from tpullm.base.display import Cells, Displayed, Owner, Panel, Share, block_runs, counted, table
from tpullm.batch.media import EncoderInput

NO_BLOCK = -1


class BlockTable(tuple[int, ...]):
    """A sample's blocks in one cache group. Those that it has left behind a window or dropped are NO_BLOCK.

    Rows share one of these until it changes, so a step never converts it again.
    """

    @property
    def held(self) -> tuple[int, ...]:
        return tuple(filter(NO_BLOCK.__ne__, self)) if NO_BLOCK in self else self[:]

    @cached_property
    def array(self) -> Int32[np.ndarray, "blocks"]:
        return np.maximum(np.array(self, np.int32), 0)

    def extended(self, blocks: list[int]) -> "BlockTable":
        longer = BlockTable(self + tuple(blocks))
        longer.array = np.concatenate([self.array, np.array(blocks, np.int32)])
        return longer

    def without(self, indices: Iterable[int]) -> "BlockTable":
        blocks = list(self)
        for index in indices:
            blocks[index] = NO_BLOCK
        return BlockTable(blocks)


Tables = tuple[BlockTable, ...]
"""A sample's table in each cache group. All are of one length."""


def blocks_in(tables: Tables) -> tuple[int, ...]:
    """List every block that is held, in the order of the tokens."""
    if len(tables) == 1:
        return tables[0].held
    return tuple(block for column in zip(*tables, strict=True) for block in column if block != NO_BLOCK)


def first_blocks(tables: Tables, count: int) -> Tables:
    return tuple(BlockTable(table[:count]) for table in tables)


def blocks_lost(old: Tables, new: Tables) -> tuple[int, ...]:
    kept = set(blocks_in(new))
    return tuple(block for block in blocks_in(old) if block not in kept)


class StateSlots(NamedTuple):
    """Where a sample's recurrent state is, unless it has none yet, and where the next is written."""

    source: int = NO_BLOCK
    target: int = NO_BLOCK


class BlockCopy(NamedTuple):
    source: int
    target: int


class Transfer(NamedTuple):
    """A cached block or a snapshot that goes to the host's memory, or comes back."""

    kind: Literal["offload", "load"]
    block: int
    """The block in the pool or, for a recurrent state, the slot."""
    is_state: bool
    num_bytes: int
    key: tuple[int, bytes]
    """Its name in the prefix cache."""

    def __repr__(self) -> str:
        return f"Transfer({self.kind!r}, {'slot' if self.is_state else 'block'}={self.block})"


class Row(NamedTuple):
    """One sample's part in a step: `num_tokens` tokens from position `start`."""

    request_id: str
    sample_index: int
    start: int
    token_ids: tuple[int, ...]
    num_prompt_tokens: int
    tables: Tables
    state: StateSlots | None = None
    """Its slots, if the model has recurrent layers."""
    dropped: tuple[int, ...] = ()
    """The indices of the blocks that a policy or a compression has dropped from its text, ascending."""
    replica: int = 0
    """The replica whose pool its blocks are in."""
    kept_from: int | None = None
    """If its KV may be compressed, the first position whose slot holds an entry."""
    num_logits: int = 1
    """Logits are computed at the row's last `num_logits` positions.

    Even a chunk in mid-prompt has one, so that NaN is seen before its blocks enter the prefix cache.
    """
    num_drafts: int = 0
    """How many of the last tokens are guesses that this step verifies."""
    num_steps: int = 1
    """How many tokens it may gain. Each after the first is decoded from the one before, within this step."""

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

    @property
    def kept_end(self) -> int:
        """How far its work can be kept. A recurrent state cannot give a token back, so it takes no draft."""
        return self.start + len(self.token_ids) + self.num_steps - 1 - (self.num_drafts if self.state else 0)

    @property
    def is_shareable(self) -> bool:
        """Whether its KV follows from its tokens, so that other requests may reuse it."""
        return not self.dropped and self.kept_from is None

    def __repr__(self) -> str:
        drafts = f", num_drafts={self.num_drafts}" if self.num_drafts else ""
        steps = f", num_steps={self.num_steps}" if self.num_steps > 1 else ""
        replica = f", replica={self.replica}" if self.replica else ""
        return (
            f"Row(request_id={self.request_id!r}, sample_index={self.sample_index}, start={self.start}, "
            f"num_tokens={self.num_tokens}{drafts}{steps}{replica}, block_ids={self.block_ids})"
        )


@dataclass(frozen=True, slots=True)
class StepPlan(Displayed):
    rows: tuple[Row, ...] = ()
    encodes: tuple[EncoderInput, ...] = ()
    """The pictures, tiles and embeddings that the rows need and the encoder cache lacks."""
    copies: tuple[BlockCopy, ...] = ()
    """The blocks whose KV is copied before the rows run."""
    transfers: tuple[Transfer, ...] = ()
    """What moves to the host's memory, and then what comes back, before anything else is done."""

    @classmethod
    def joined(cls, plans: Sequence["StepPlan"]) -> "StepPlan":
        """Join the plans of several replicas."""
        if len(plans) == 1:
            return plans[0]
        return cls(
            tuple(row for plan in plans for row in plan.rows),
            tuple(job for plan in plans for job in plan.encodes),
            tuple(copy for plan in plans for copy in plan.copies),
            tuple(transfer for plan in plans for transfer in plan.transfers),
        )

    @property
    def num_tokens(self) -> int:
        return sum(len(row.token_ids) for row in self.rows)

    def passes(self) -> Iterator["StepPlan"]:
        """Yield what the model runs: this plan, and then a token of each row that has steps left."""
        yield self
        for step in range(1, max((row.num_steps for row in self.rows), default=1)):
            yield StepPlan(tuple(_later_row(row, step) for row in self.rows if row.num_steps > step))

    def row_of(self, logits_row: int) -> int:
        """Return the index of the row that a logits row of the step's results belongs to."""
        ends = accumulate(row.num_logits + row.num_steps - 1 for row in self.rows)
        return bisect_right(list(ends), logits_row)

    def _panel(self) -> Panel:
        is_spread = any(row.replica for row in self.rows)

        def cells(row: Row) -> Cells:
            return (
                Owner(row.request_id, row.sample_index),
                str(row.replica) if is_spread else "",
                _work(row),
                f"{row.start:,}",
                f"{row.num_tokens:,}",
                Share(row.start, row.num_tokens, max(row.end, row.num_prompt_tokens)),
                block_runs(row.block_ids),
            )

        facts = [counted(len(self.rows), "row"), counted(self.num_tokens, "token")]
        if self.transfers:
            facts.append(counted(len(self.transfers), "transfer"))
        columns = ("request", "replica", "work", "start", "tokens", "", "blocks")
        return Panel("Plan", facts, table("Rows", columns, self.rows, cells))


def _later_row(row: Row, step: int) -> Row:
    return Row(row.request_id, row.sample_index, row.end + step - 1, (0,), row.num_prompt_tokens, row.tables)


def _work(row: Row) -> str:
    if row.num_drafts:
        return f"decode + {counted(row.num_drafts, 'draft')}"
    work = "prefill" if row.end <= row.num_prompt_tokens else "decode" if row.num_tokens == 1 else "recompute"
    return f"{work} + {counted(row.num_steps - 1, 'step')}" if row.num_steps > 1 else work


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a step. An eviction names the request that took the blocks."""

    kind: Literal["admitted", "cache_hit", "preempted", "evicted", "dropped", "finished"]
    request_id: str
    reason: str | None = None
    sample_index: int | None = None
    block_ids: tuple[int, ...] = ()
