"""Drafters guess the next tokens. A guess is kept only if the model samples the same, so none does harm."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from tpullm.batch.drafts import DraftContext, Drafter
from tpullm.batch.executor import Executor
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import BlockCopy, BlockTable, Row
from tpullm.batch.sampling import GREEDY, Loop, RowSettings, SamplingMetadata
from tpullm.config import Limits

__all__ = ["DraftContext", "Drafter", "ModelDrafter", "NgramDrafter"]


@dataclass(frozen=True)
class NgramDrafter:
    """Proposes what followed the last time that a sample's final tokens appeared, longest match first."""

    shortest: int
    longest: int

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        return [self._lookup(c.token_ids, c.max_drafts) if c.max_drafts else () for c in contexts]

    def _lookup(self, token_ids: tuple[int, ...], count: int) -> Sequence[int]:
        # With a character for each id, the search is str.rfind.
        text = array("i", token_ids).tobytes().decode("utf-32-le", "surrogatepass")
        for length in range(min(self.longest, len(text) - 1), self.shortest - 1, -1):
            match = text.rfind(text[-length:], 0, len(text) - 1)
            if match >= 0:
                # A match that runs into the end is a repetition, which is taken to go on.
                return (token_ids[match + length : match + length + count] * count)[:count]
        return ()


class ModelDrafter:
    """A small model that keeps its KV under the same block ids as the large one.

    So whatever it has computed of a cached prefix is there for the next request. It samples with the large
    model's random keys, so the two tend to agree.
    """

    def __init__(self, executor: Executor, limits: Limits, *, keeps_up: bool) -> None:
        """Unless it `keeps_up` with every step, it computes a sample's tokens only when asked for drafts."""
        self._executor, self._limits, self._keeps_up = executor, limits, keeps_up
        self._filled: dict[int, int] = {}
        """By block, how many of its first slots hold the KV of the tokens that the large model has there."""

    def note_copies(self, copies: Sequence[BlockCopy]) -> None:
        for source, target in copies:
            self._filled[target] = self._filled.get(source, 0)

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        longest = self._limits.max_model_len
        counts = [max(0, min(context.max_drafts, longest - len(context.token_ids))) for context in contexts]
        for context in contexts:
            for block, first_position in self._blocks_written(context.row):
                unchanged = max(0, context.row.start - first_position)
                self._filled[block] = min(self._filled.get(block, 0), unchanged)
        drafting = [(context, count) for context, count in zip(contexts, counts, strict=True) if count]
        if not self._keeps_up:
            for context, _ in drafting:
                self._catch_up(context)
        drafts = iter(self._draft(drafting) if drafting else ())
        if self._keeps_up:
            # Drafting leaves guesses in a recurrent state, so such rows are computed again without them.
            behind = [
                c for c, count in zip(contexts, counts, strict=True) if not count or self._limits.num_states
            ]
            self._compute(
                [self._row(c, c.row.start, c.row.kept_end) for c in behind if c.row.start < longest]
            )
        return [list(islice(drafts, count)) for count in counts]

    def _draft(self, drafting: Sequence[tuple[DraftContext, int]]) -> list[int]:
        """Compute each sample's latest tokens and decode on from there. The drafts come end to end."""
        rows = [self._row(c, c.row.start, len(c.token_ids), count - 1) for c, count in drafting]
        counts = [count for _, count in drafting]
        loop = Loop.without_stops(counts) if max(counts) > 1 else None
        return self._compute(rows, [context.settings for context, _ in drafting], loop)

    def _catch_up(self, context: DraftContext) -> None:
        """Compute what it lacks before a sample's row. Those blocks may be shared, so each row runs alone."""
        row, size, budget = context.row, self._limits.block_size, self._limits.max_num_batched_tokens
        counts = (self._filled.get(block, 0) for block in row.block_ids)
        first = next((i * size + count for i, count in enumerate(counts) if count < size), row.start)
        for start in range(first, row.start, budget):
            self._compute([self._row(context, start, min(row.start, start + budget))])

    def _compute(
        self, rows: Sequence[Row], settings: Sequence[RowSettings] = (), loop: Loop | None = None
    ) -> list[int]:
        if not rows:
            return []
        batch = replace(Batch.of(rows, self._limits.block_size), loop=loop)
        sampling = SamplingMetadata.of(settings or [GREEDY] * len(rows))
        output = self._executor.collect(self._executor.launch(batch, sampling))
        for row in rows:
            for block, first_position in self._blocks_written(row):
                written = min(self._limits.block_size, row.end - first_position)
                self._filled[block] = max(self._filled.get(block, 0), written)
        return output.token_ids.tolist()

    def _blocks_written(self, row: Row) -> list[tuple[int, int]]:
        """List the blocks that a row writes, each with the position of its first slot."""
        size = self._limits.block_size
        return [
            (row.block_ids[i], i * size) for i in range(row.start // size, self._limits.blocks_for(row.end))
        ]

    def _row(self, context: DraftContext, start: int, end: int, room: int = 0) -> Row:
        """Return a row of known tokens, in the large model's blocks and state slots, with room for more."""
        token_ids = context.token_ids[start : min(end, self._limits.max_model_len)]
        table = BlockTable(context.row.block_ids[: self._limits.blocks_for(start + len(token_ids) + room)])
        state = context.row.state if self._limits.num_states else None
        return context.row._replace(
            start=start, token_ids=token_ids, tables=(table,), num_logits=1, num_drafts=0, state=state
        )
