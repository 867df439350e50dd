"""The input of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from tpullm.batch.interventions import NO_INTERVENTIONS, Interventions
from tpullm.batch.media import Features
from tpullm.batch.plan import Row
from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import Loop


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, as the host knows it."""

    key: bytes
    """A digest of its weights and scale. Equal adapters share a slot and their cached blocks."""
    weights: object = field(default=None, repr=False, compare=False)
    """The factors, in whatever form the executor that read them wants."""
    version: int = field(default=0, compare=False)
    """How many adapters had its name before it."""
    changes_tower: bool = field(default=False, compare=False)
    """Its part for a vision tower is left out, so it serves only requests with no image."""


NO_ADAPTER = -1


class Insert(NamedTuple):
    """These tokens of a batch take the features under `key`, from their `first` on."""

    tokens: range
    key: bytes
    first: int


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Int32[np.ndarray, "tokens"]
    groups: tuple[Ragged, ...]
    """The layout in each cache group. They differ only in their blocks."""
    logits_indices: Int32[np.ndarray, "logits_rows"]
    """The places in `token_ids` whose logits are wanted, ascending."""
    rope_positions: Int32[np.ndarray, "3 tokens"] | None = None
    """The positions for M-RoPE, if any differ from `positions`."""
    inserts: tuple[Insert, ...] = ()
    features: Mapping[bytes, Features] = field(default_factory=dict)
    adapters: tuple[Adapter, ...] = ()
    adapter_indices: Int32[np.ndarray, "tokens"] | None = None
    """Each token's place in `adapters`, or NO_ADAPTER."""
    states: Int32[np.ndarray, "rows 3"] | None = None
    """How many of each row's tokens enter its recurrent state, and then its `StateSlots`."""
    interventions: Interventions = NO_INTERVENTIONS
    loop: Loop | None = None

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int) -> "Batch":
        groups = _layouts(rows, block_size)
        token_ids = np.fromiter(chain.from_iterable([row.token_ids for row in rows]), np.int32)
        num_logits = np.array([row.num_logits for row in rows], np.int32)
        without_logits = groups[0].query_starts[1:] - num_logits.cumsum(dtype=np.int32)
        logits_indices = np.arange(num_logits.sum(), dtype=np.int32) + without_logits.repeat(num_logits)
        states = [(len(row.token_ids) - row.num_drafts, *row.state) for row in rows if row.state]
        return cls(token_ids, groups, logits_indices, states=np.array(states, np.int32) if states else None)

    def continued(
        self, token_indices: Int[np.ndarray, "some"], offset: int, counts: Int[np.ndarray, "some"] | int = 1
    ) -> "Batch":
        """Lay out a later pass: `counts` blank tokens that begin `offset` positions after each of these.

        Logits are wanted at all of them, and a recurrent state is updated in the slot that this pass wrote.
        """
        first = self.groups[0]
        rows = first.query_starts.searchsorted(token_indices, "right") - 1
        starts, counts = first.positions[token_indices] + offset, np.full(len(rows), counts, np.int32)
        dropped = [first.dropped[row] for row in rows] if first.dropped else ()
        groups = tuple(
            Ragged.of(starts, counts, ragged.block_tables[rows], ragged.block_size, dropped)
            for ragged in self.groups
        )
        origins = token_indices.repeat(counts)
        rope_positions = states = None
        if self.rope_positions is not None:  # text goes on from the largest position of any axis
            distances = groups[0].positions - first.positions[origins]
            rope_positions = np.tile(self.rope_positions[:, origins].max(axis=0) + distances, (3, 1))
        if self.states is not None:
            targets = self.states[rows, 2]
            states = np.column_stack([counts, targets, targets])
        return Batch(
            np.zeros(len(origins), np.int32),
            groups,
            np.arange(len(origins), dtype=np.int32),
            rope_positions,
            adapters=self.adapters,
            adapter_indices=None if self.adapter_indices is None else self.adapter_indices[origins],
            states=states,
        )

    @property
    def positions(self) -> Int32[np.ndarray, "tokens"]:
        """Each token's position in its text."""
        return self.groups[0].text_positions

    def features_of(self, insert: Insert) -> Features:
        return self.features[insert.key][:, insert.first : insert.first + len(insert.tokens)]


def later_pass(batch: Batch, loop: Loop, step: int) -> Batch:
    """Lay out the pass that gives a loop's rows their token number `step`, from 0, with blank token ids."""
    return batch.continued(batch.logits_indices[loop.logits_rows[loop.num_steps > step]], step)


def _layouts(rows: Sequence[Row], block_size: int) -> tuple[Ragged, ...]:
    """Lay the rows out in each cache group. Attention sees a shorter sequence where blocks were dropped."""
    starts, lengths = [row.start for row in rows], [len(row.token_ids) for row in rows]
    dropped = [row.dropped for row in rows]
    if any(dropped):
        starts = [row.start - len(row.dropped) * block_size for row in rows]
    else:
        dropped = []
    groups = []
    for group in range(len(rows[0].tables)):
        tables = [row.tables[group].array for row in rows]
        if dropped:
            tables = list(map(np.delete, tables, dropped))
        widths = np.array(list(map(len, tables)))
        block_tables = np.zeros((len(rows), widths.max()), np.int32)
        is_real = np.arange(widths.max()) < widths[:, None]
        block_tables[is_real] = np.frombuffer(b"".join([table.data for table in tables]), np.int32)
        groups.append(Ragged.of(starts, lengths, block_tables, block_size, dropped))
    return tuple(groups)
