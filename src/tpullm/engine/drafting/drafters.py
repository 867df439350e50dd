"""Drafters guess the next tokens. A guess is kept only if the model samples the same, so none does harm."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tpullm.batch.drafts import DraftContext, Drafter
from tpullm.batch.executor import Executor
from tpullm.batch.inputs import Batch
from tpullm.batch.plan import BlockTable, Row, StateSlots
from tpullm.batch.sampling import GREEDY, SamplingMetadata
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
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found >= 0:
                # A match that runs into the end is a repetition, which is taken to go on.
                return (token_ids[found + length : found + length + count] * count)[:count]
        return ()


class ModelDrafter:
    """A small model that keeps its KV under the same block ids as the large one.

    So whatever it has computed of a cached prefix is there for the next request. It computes a sample's
    tokens only when asked for drafts. It samples with the large one's keys, so the two tend to agree.
    """

    def __init__(self, executor: Executor, limits: Limits, *, keeps_up: bool) -> None:
        """One that `keeps_up` computes every step's tokens, since it could not go back for them."""
        self.executor, self.limits, self._keeps_up = executor, limits, keeps_up
        self._filled: dict[int, int] = {}
        """By block, how many of its first slots hold the KV of the tokens that the large model has there."""

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        longest, size = self.limits.max_model_len, self.limits.block_size
        wanted = [min(context.max_drafts, longest - len(context.token_ids)) for context in contexts]
        for row in (context.row for context in contexts):
            for index in range(row.start // size, self.limits.blocks_for(row.end)):
                block = row.block_ids[index]
                self._filled[block] = min(self._filled.get(block, 0), max(0, row.start - index * size))
        rows = {}
        for i, context in enumerate(contexts):
            if wanted[i] > 0:
                self._go_back(context)
                rows[i] = self._catching_up(context, len(context.token_ids))
            elif self._keeps_up and context.row.start < longest:
                rows[i] = self._catching_up(context, min(context.row.end, longest))
        drafts = self._guess(contexts, wanted, rows)
        for row in rows.values():
            self._note_filled(row)
        return drafts

    def _go_back(self, context: DraftContext) -> None:
        """For the tokens before its row. Their blocks may be shared, so no other row runs beside it."""
        row, size = context.row, self.limits.block_size
        if self._keeps_up:
            return
        counts = (self._filled.get(block, 0) for block in row.block_ids)
        first = next((i * size + count for i, count in enumerate(counts) if count < size), row.start)
        for start in range(first, row.start, self.limits.max_num_batched_tokens):
            end = min(row.start, start + self.limits.max_num_batched_tokens)
            piece = self._row(row, start, context.token_ids[start:end], None)
            self.executor.sample(
                self.executor.forward(Batch.of([piece], size)), SamplingMetadata.of([GREEDY])
            )
            self._note_filled(piece)

    def _note_filled(self, row: Row) -> None:
        size = self.limits.block_size
        for index in range(row.start // size, self.limits.blocks_for(row.end)):
            block = row.block_ids[index]
            self._filled[block] = max(self._filled.get(block, 0), min(size, row.end - index * size))

    def _guess(
        self, contexts: Sequence[DraftContext], wanted: Sequence[int], rows: dict[int, Row]
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in contexts]
        while rows:
            settings = [contexts[i].settings[len(drafts[i])] if wanted[i] > 0 else GREEDY for i in rows]
            hidden = self.executor.forward(Batch.of(list(rows.values()), self.limits.block_size))
            tokens = self.executor.sample(hidden, SamplingMetadata.of(settings)).token_ids.tolist()
            room, going_on = self.limits.max_num_batched_tokens, {}
            for i, token_id in zip(rows, tokens, strict=True):
                if wanted[i] > 0 and token_id >= 0:
                    drafts[i].append(token_id)
                if token_id >= 0 and len(drafts[i]) < wanted[i]:
                    row = self._guessing(contexts[i], drafts[i])
                    if (room := room - row.num_tokens) >= 0:
                        going_on[i] = row
            rows = going_on
        return drafts

    def _catching_up(self, context: DraftContext, end: int) -> Row:
        """A recurrent state is kept at the same position and in the same slot as the large model's."""
        row = context.row
        return self._row(row, row.start, context.token_ids[row.start : end], row.state)

    def _guessing(self, context: DraftContext, drafts: Sequence[int]) -> Row:
        row = context.row
        if not (self.limits.num_states and row.state):
            return self._row(row, len(context.token_ids) + len(drafts) - 1, (drafts[-1],), None)
        # No slot can take a state that has guesses in it, so they are all run again from the kept one.
        since = (*context.token_ids[row.kept_end :], *drafts)
        return self._row(row, row.kept_end, since, StateSlots(row.state.target))

    def _row(self, like: Row, start: int, token_ids: tuple[int, ...], state: StateSlots | None) -> Row:
        end = start + len(token_ids)
        return like._replace(
            start=start,
            token_ids=token_ids,
            tables=(BlockTable(like.block_ids[: self.limits.blocks_for(end)]),),
            num_logits=1,
            num_drafts=max(0, end - like.kept_end),
            state=state,
        )
