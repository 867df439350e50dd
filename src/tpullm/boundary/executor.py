"""The boundary between the engine and whatever runs the model. Provisional.

An executor knows no requests. It is given arrays of integers that the scheduler chose, and keeps
nothing between steps but the KV pool and copies of the adapters that it was last given.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped, UInt32

from tpullm.boundary.adapters import Adapter
from tpullm.boundary.media import Features, Pixels
from tpullm.boundary.plan import Row
from tpullm.boundary.ragged import Ragged
from tpullm.boundary.sites import Function
from tpullm.params import LogitsProcessor

NO_TOKEN = -1
NO_ADAPTER = -1
NUM_STOP_IDS = 8
Hidden = TypeVar("Hidden")

Settings = tuple[float, ...]
"""One draw's temperature, top_p, min_p, top_k, two seed words, counter and given token."""
GREEDY: Settings = (0, 1, 0, 0, 0, 0, 0, NO_TOKEN)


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


class Editing(NamedTuple):
    """At these tokens of a batch, a site's value becomes what `function` makes of it."""

    tokens: range
    site: str
    function: Function


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of a forward pass. A *draw* is one position whose logits are wanted."""

    token_ids: Int32[np.ndarray, "tokens"]
    groups: tuple[Ragged, ...]
    """The layout in each cache group. They differ only in their blocks."""
    draw_indices: Int32[np.ndarray, "draws"]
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
    edits: tuple[Editing, ...] = ()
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


@dataclass(frozen=True, slots=True)
class Masks:
    """The tokens that some draws may take: token `i` is bit `i % 32` of word `i // 32`."""

    draws: Int32[np.ndarray, "masks"]
    bits: UInt32[np.ndarray, "masks words"]


@dataclass(frozen=True, slots=True)
class Edits:
    """Changes to single logits, each named once: `x` becomes `x / penalty` if positive, else
    `x * penalty`, and then `shift` is added."""

    draws: Int32[np.ndarray, "edits"]
    token_ids: Int32[np.ndarray, "edits"]
    penalty: Float32[np.ndarray, "edits"]
    shift: Float32[np.ndarray, "edits"]


@dataclass(frozen=True, slots=True)
class Processing:
    """A user's processors, to be run on the host on one draw's logits."""

    draw: int
    output_token_ids: tuple[int, ...]
    processors: Sequence[LogitsProcessor]

    def run(self, logits: Float32[np.ndarray, "vocab"]) -> Float32[np.ndarray, "vocab"] | str:
        """The new logits, or why there are none."""
        shape = logits.shape
        for processor in self.processors:
            try:
                result = processor(list(self.output_token_ids), np.array(logits))
                logits = np.asarray(result, np.float32)
            except Exception as error:
                return f"a logits processor raised {error!r}"
            if logits.shape != shape:
                got = "None" if result is None else f"shape {logits.shape}"
                return f"a logits processor returned {got}; it must return logits of shape {shape}"
            if not (logits < np.inf).all():
                return "a logits processor returned NaN or +inf"
        return logits


@dataclass(frozen=True, slots=True)
class Selection:
    """How to choose a token at each draw. Randomness is a function of `seeds` and `counters` alone."""

    temperature: Float32[np.ndarray, "draws"]
    top_p: Float32[np.ndarray, "draws"]
    min_p: Float32[np.ndarray, "draws"]
    top_k: Int32[np.ndarray, "draws"]
    """0 is off."""
    seeds: Int32[np.ndarray, "draws 2"]
    counters: Int32[np.ndarray, "draws"]
    given: Int32[np.ndarray, "draws"]
    """The token to score instead of choosing one, or NO_TOKEN."""
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report beside each draw's own. None reports no logprobs."""
    masks: Masks | None = None
    bias: Edits | None = None
    processing: tuple[Processing, ...] = ()
    penalties: Edits | None = None
    transforms: Mapping[int, Function] = field(default_factory=dict)
    """By draw. They come last."""
    wants_entropies: bool = False
    wants_permitted: bool = False

    @classmethod
    def of(cls, settings: Sequence[Settings], **rest: Any) -> "Selection":
        table = np.fromiter(chain.from_iterable(settings), np.float64).reshape(len(settings), -1)
        floats, ints = table[:, :3].astype(np.float32), table[:, 3:].astype(np.int32)
        return cls(
            floats[:, 0], floats[:, 1], floats[:, 2], ints[:, 0], ints[:, 1:3], ints[:, 3], ints[:, 4], **rest
        )


@dataclass(frozen=True, slots=True)
class Loop:
    """The rows of a batch that go on decoding after its pass, those with the most steps first.

    The results then have `num_steps` entries in the place of each one's draw. Those that follow a stop id
    or a failure are not read.
    """

    rows: Int32[np.ndarray, "looped"]
    draws: Int32[np.ndarray, "looped"]
    """The last of each."""
    num_steps: Int32[np.ndarray, "looped"]
    selection: Selection
    """For their first tokens. At each later one the counters and the penalties move on, and nothing else."""
    stop_ids: Int32[np.ndarray, "looped stops"]
    """The first few, padded with NO_TOKEN. They only save work, since the host finds every ending."""
    penalties: Float32[np.ndarray, "looped 3"]
    """Repetition, frequency and presence."""
    seen: Edits | None
    """Of the tokens that are penalized so far: `shift` is a half more than their count in the output."""
    rope_offsets: Int32[np.ndarray, "looped"] | None
    """For M-RoPE, how far a new token's position there is from that in its sequence."""
    block_size: int


@dataclass(frozen=True, slots=True)
class Scores:
    """Column 0 is the draw's token; the likeliest tokens follow, best first."""

    token_ids: Int32[np.ndarray, "draws 1+num_logprobs"]
    logprobs: Float32[np.ndarray, "draws 1+num_logprobs"]
    ranks: Int32[np.ndarray, "draws"]
    """Of the draw's token, from 1."""


@dataclass(frozen=True, slots=True)
class Selected:
    draw_indices: Int32[np.ndarray, "draws"]
    """The batch's own, so that a result in the wrong order is caught."""
    token_ids: Int32[np.ndarray, "draws"]
    """NO_TOKEN where none was permitted."""
    finite: Bool[np.ndarray, "draws"]
    """False where the model's logits held NaN or an infinity."""
    scores: Scores | None = None
    errors: Mapping[int, str] = field(default_factory=dict)
    """The draws whose processors, edits or transforms failed."""
    hidden_states: Float32[np.ndarray, "taps tokens hidden"] | None = None
    captured: Mapping[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    entropies: Float32[np.ndarray, "draws"] | None = None
    permitted: UInt32[np.ndarray, "draws words"] | None = None
    """The tokens that each draw could have taken, as in `Masks`."""


class PoolOwner(Protocol):
    def pool_lost(self) -> bool:
        """Whether a failure took the KV pool with it. Asked before every operation, so it must be cheap."""

    def reset_pool(self) -> None: ...

    def release_pool(self) -> None:
        """Give back the pool's memory. It then counts as lost."""

    def warmup(self) -> None: ...

    def close(self) -> None: ...


class Executor(PoolOwner, Protocol[Hidden]):
    def encode(self, pixels: Pixels) -> Features:
        """Only a model that reads images is asked."""

    def forward(self, batch: Batch) -> Hidden:
        """Write the batch's KV, and return a handle on the model's state at the draws."""

    def begin_select(self, hidden: Hidden, selection: Selection) -> Hidden:
        """Queue what can be queued of `select` without waiting for the device."""
        return hidden

    def select(self, hidden: Hidden, selection: Selection) -> Selected: ...


class Instruments:
    """How the device's side of a step is watched. A simulated model has nothing to watch."""

    num_compilations = 0

    def step(self, number: int) -> AbstractContextManager[object]:
        return nullcontext()

    def warmup(self) -> AbstractContextManager[object]:
        return nullcontext()
