"""The input of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from tpullm.batch.adapters import Adapter
from tpullm.batch.media import Features
from tpullm.batch.plan import Row
from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import Loop
from tpullm.batch.sites import TracedFunction

NO_ADAPTER = -1


class Insert(NamedTuple):
    """These tokens of a batch take the features under `key`, from their `first` on."""

    tokens: range
    key: bytes
    first: int


class Steer(NamedTuple):
    """`vector` is added to a layer's output at these tokens of a batch."""

    tokens: range
    layer: int
    vector: Float32[np.ndarray, "hidden"]


class ActivationEdit(NamedTuple):
    """At these tokens of a batch, a site's value becomes what `function` makes of it."""

    tokens: range
    site: str
    function: TracedFunction


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of a forward pass. A *draw* is one position whose logits are wanted."""

    token_ids: Int32[np.ndarray, "tokens"]
    groups: tuple[Ragged, ...]
    """The layout in each cache group. They differ only in their blocks."""
    logits_indices: Int32[np.ndarray, "draws"]
    """Each draw's place in `token_ids`, ascending."""
    rope_positions: Int32[np.ndarray, "3 tokens"] | None = None
    """For M-RoPE, if any differ from the tokens' positions in their sequences."""
    inserts: tuple[Insert, ...] = ()
    features: Mapping[bytes, Features] = field(default_factory=dict)
    steering: tuple[Steer, ...] = ()
    taps: tuple[int, ...] = ()
    """The layers whose outputs are wanted, at every token."""
    adapters: tuple[Adapter, ...] = ()
    adapter_indices: Int32[np.ndarray, "tokens"] | None = None
    """Each token's place in `adapters`, or NO_ADAPTER."""
    states: Int32[np.ndarray, "rows 3"] | None = None
    """For recurrent layers: how many of a row's tokens enter its state, and its `StateSlots`."""
    skipped: Int32[np.ndarray, "tokens"] | int = 0
    """How many tokens were dropped before each. The layouts leave them out, and `positions` counts them."""
    captures: tuple[str, ...] = ()
    """The sites besides `taps` whose values are wanted, at every token."""
    edits: tuple[ActivationEdit, ...] = ()
    depths: tuple[int, ...] = ()
    """If any row wants no logits: how many layers each such row needs, and 0 for the others."""
    loop: "Loop | None" = None

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int) -> "Batch":
        starts, lengths = [row.start for row in rows], [len(row.token_ids) for row in rows]
        if any(gaps := [row.num_skipped for row in rows]):
            closed = cls.of([row.closed_up() for row in rows], block_size)
            return replace(closed, skipped=np.array(gaps, np.int32).repeat(lengths))
        widths = np.array([len(row.tables[0]) for row in rows])
        tables = np.zeros((len(rows[0].tables), len(rows), widths.max()), np.int32)
        held = np.arange(tables.shape[2]) < widths[:, None]
        for group, table in enumerate(tables):
            table[held] = np.frombuffer(b"".join([row.tables[group].array.data for row in rows]), np.int32)
        groups = tuple(Ragged.of(starts, lengths, table, block_size) for table in tables)
        token_ids = np.fromiter(chain.from_iterable([row.token_ids for row in rows]), np.int32)
        counts = np.array([row.num_logits for row in rows], np.int32)
        skipped = groups[0].query_starts[1:] - counts.cumsum(dtype=np.int32)
        draws = np.arange(counts.sum(), dtype=np.int32) + skipped.repeat(counts)
        states = [(row.kept_end - row.start, *row.state) for row in rows if row.state]
        return cls(token_ids, groups, draws, states=np.array(states, np.int32) if states else None)

    @property
    def positions(self) -> Int32[np.ndarray, "tokens"]:
        """Each token's place in its text."""
        return self.groups[0].positions + self.skipped

    def features_of(self, insert: Insert) -> Features:
        return self.features[insert.key][:, insert.first : insert.first + len(insert.tokens)]
