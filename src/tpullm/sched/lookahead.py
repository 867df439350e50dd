"""Lets a row go beyond the tokens that its sample has, with drafts or with several steps.

Either gets only what is spare, so it never preempts a sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tpullm.batch.plan import Row
from tpullm.sched.cache_kind import TentativePlan


@dataclass(frozen=True)
class Lookahead:
    """By default a row gains one token a step."""

    max_tokens: int = 0
    """How many tokens a row may compute beyond its sample's last."""
    edge_margins: Sequence[int] = ()
    """For each cache that acts at the edges of blocks, how far short of one those tokens must stop."""

    def spend_tokens(self, tentative: TentativePlan) -> None:
        """Use the tokens that the running samples have left, before any sample is admitted."""

    def spend_blocks(self, tentative: TentativePlan) -> None:
        """Use the blocks that every row has left."""

    def _room(self, end: int, block_size: int) -> int:
        room = self.max_tokens
        for margin in self.edge_margins:
            room = min(room, -(end + margin) % block_size)
        return room


class Drafts(Lookahead):
    """Verifies drafts, and makes room for the next ones. A drafter keeps its KV under a row's first table."""

    def spend_tokens(self, tentative: TentativePlan) -> None:
        for sample, row in tentative.rows.items():
            if sample.drafts and row.end == sample.num_tokens:
                room = self._room(row.end, tentative.limits.block_size)
                drafts = sample.drafts[: min(tentative.tokens_left, room)]
                tentative.tokens_left -= len(drafts)
                tentative.rows[sample] = row._replace(
                    token_ids=row.token_ids + drafts,
                    num_logits=row.num_logits + len(drafts),
                    num_drafts=len(drafts),
                )

    def spend_blocks(self, tentative: TentativePlan) -> None:
        for sample, row in tentative.rows.items():
            if row.end >= sample.num_tokens:
                longest = min(len(sample.prompt_ids) + sample.rules.max_tokens - 1, tentative.farthest(row))
                tentative.rows[sample] = tentative.grow(row, min(row.end + 1 + self.max_tokens, longest))


class SeveralSteps(Lookahead):
    """Lets the device decode on without the host."""

    def spend_blocks(self, tentative: TentativePlan) -> None:
        size = tentative.limits.block_size
        for sample, row in tentative.rows.items():
            end = row.end
            if end < sample.num_tokens or (steps := sample.steps_alone(1 + self._room(end, size))) < 2:
                continue
            grown = tentative.grow(row, end + steps - 1)
            steps = min(steps, len(grown.tables[0]) * size - end + 1)
            tentative.rows[sample] = Row(*grown[:-1], num_steps=steps)  # twice as fast as _replace
