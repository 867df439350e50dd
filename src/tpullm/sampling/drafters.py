"""Drafters guess the next tokens. A guess is kept only if the model samples the same, so none does harm."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tpullm.config import Limits
from tpullm.executor import Batch, Executor
from tpullm.plan import BlockTable, Row
from tpullm.sampling.sampler import GREEDY, Settings, plain_selection


@dataclass(frozen=True, slots=True)
class DraftContext:
    """A sample that has just run. Most drafters need only its first two fields."""

    token_ids: tuple[int, ...]
    """Its prompt and output so far."""
    max_drafts: int
    """0 in mid-prompt, at its end, or when it has no room."""
    row: Row = field(repr=False)
    """What it has just computed. Its blocks have room for the drafts."""
    settings: Sequence[Settings] = field(repr=False)
    """How the model will sample each drafted position, random key included."""


@runtime_checkable
class Drafter(Protocol):
    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        """For each context, the tokens that may follow it. Those past `max_drafts` are dropped."""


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


@dataclass(frozen=True)
class ModelDrafter:
    """A small model that keeps its KV under the same block ids as the large one.

    It computes every token that the large model commits, in the step that commits it, so whatever the
    prefix cache holds is there for both. It samples with the same keys, so the two tend to agree.
    """

    executor: Executor
    limits: Limits

    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        drafts: list[list[int]] = [[] for _ in contexts]
        longest = self.limits.max_model_len
        wanted = [min(context.max_drafts, longest - len(context.token_ids)) for context in contexts]
        rows = {
            i: self._row(
                c, c.row.start, c.token_ids[c.row.start : None if wanted[i] > 0 else min(c.row.end, longest)]
            )
            for i, c in enumerate(contexts)
            if c.row.start < longest
        }
        while rows:
            settings = [contexts[i].settings[len(drafts[i])] if wanted[i] > 0 else GREEDY for i in rows]
            hidden = self.executor.forward(Batch.of(list(rows.values()), self.limits.block_size))
            tokens = self.executor.select(hidden, plain_selection(settings)).token_ids.tolist()
            for (i, row), token_id in zip(list(rows.items()), tokens, strict=True):
                if wanted[i] > 0 and token_id >= 0:
                    drafts[i].append(token_id)
                if token_id >= 0 and len(drafts[i]) < wanted[i]:
                    rows[i] = self._row(contexts[i], row.end, (token_id,))
                else:
                    del rows[i]
        return drafts

    def _row(self, context: DraftContext, start: int, token_ids: tuple[int, ...]) -> Row:
        row = context.row
        table = BlockTable(row.block_ids[: self.limits.blocks_for(start + len(token_ids))])
        return Row(row.request_id, row.sample_index, start, token_ids, row.num_prompt_tokens, (table,))
