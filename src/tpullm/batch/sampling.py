"""The sampler's input and output. A *logits row* holds the logits at one of a batch's `logits_indices`."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float32, Int, Int16, Int32, Shaped, UInt32

from tpullm.batch.interventions import TracedFunction
from tpullm.params import LogitsProcessor

NO_TOKEN = -1
NUM_STOP_IDS = 8

ArrayT = TypeVar("ArrayT")
"""A NumPy array on the host, and a JAX array in a program."""
TokenMask = UInt32[np.ndarray, "words"]
"""A set of tokens, in which token `i` is bit `i % 32` of word `i // 32`."""


class RowSettings(NamedTuple):
    """How the token of one logits row is chosen. The defaults are greedy."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    """0 is off."""
    first_seed_word: int = 0
    second_seed_word: int = 0
    counter: int = 0
    """The token's position in its sample's output. With the seed, it gives the random key."""
    known_token: int = NO_TOKEN
    """A token to score in place of a chosen one, such as the next of a prompt."""


GREEDY = RowSettings()


class SamplingSettings(NamedTuple, Generic[ArrayT]):
    """The `RowSettings` of many logits rows, as the sampling operations take them."""

    temperature: Float32[ArrayT, "logits_rows"]
    top_p: Float32[ArrayT, "logits_rows"]
    min_p: Float32[ArrayT, "logits_rows"]
    top_k: Int32[ArrayT, "logits_rows"]
    seeds: Int32[ArrayT, "logits_rows 2"]
    counters: Int32[ArrayT, "logits_rows"]


@dataclass(frozen=True, slots=True)
class Penalties:
    """The penalties of one logits row, and the tokens that they apply to."""

    repetition: float
    frequency: float
    presence: float
    seen: Int[np.ndarray, "seen"]
    """The distinct tokens of the output and, under a repetition penalty, of the prompt."""
    output_counts: Int[np.ndarray, "seen"]
    """How often each of them is in the output."""


@dataclass(frozen=True, slots=True)
class ProcessorCall:
    """A user's logits processors, to be run on the host on one logits row."""

    output_token_ids: tuple[int, ...]
    processors: Sequence[LogitsProcessor]

    def run(self, logits: Float32[np.ndarray, "vocab"]) -> Float32[np.ndarray, "vocab"] | str:
        """Return the new logits, or a message that says why there are none."""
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


@dataclass(slots=True)
class LogitAdjustments:
    """What changes logits before the temperature, by logits row. The fields apply in their order."""

    masks: dict[int, TokenMask] = field(default_factory=dict)
    biases: dict[int, Mapping[int, float]] = field(default_factory=dict)
    processors: dict[int, ProcessorCall] = field(default_factory=dict)
    penalties: dict[int, Penalties] = field(default_factory=dict)
    transforms: dict[int, TracedFunction] = field(default_factory=dict)

    def take(self, logits_rows: Sequence[int]) -> "LogitAdjustments":
        taken = LogitAdjustments()
        for name in self.__slots__:
            if by_row := getattr(self, name):
                setattr(taken, name, {i: by_row[row] for i, row in enumerate(logits_rows) if row in by_row})
        return taken


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to choose a token at each logits row, and what to report about it."""

    settings: SamplingSettings[np.ndarray]
    known_tokens: Int32[np.ndarray, "logits_rows"]
    adjustments: LogitAdjustments = field(default_factory=LogitAdjustments)
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report beside each row's token. None reports no logprobs."""
    wants_entropies: bool = False
    wants_permitted: bool = False

    @classmethod
    def of(cls, rows: Sequence[RowSettings], **fields: Any) -> "SamplingMetadata":
        columns = RowSettings._make(zip(*rows, strict=True) if rows else [()] * len(GREEDY))
        settings = SamplingSettings(
            temperature=np.array(columns.temperature, np.float32),
            top_p=np.array(columns.top_p, np.float32),
            min_p=np.array(columns.min_p, np.float32),
            top_k=np.array(columns.top_k, np.int32),
            seeds=np.array([columns.first_seed_word, columns.second_seed_word], np.int32).T,
            counters=np.array(columns.counter, np.int32),
        )
        return cls(settings, np.array(columns.known_token, np.int32), **fields)

    def __len__(self) -> int:
        return len(self.known_tokens)

    def take(self, logits_rows: Sequence[int]) -> "SamplingMetadata":
        """Return the metadata of these logits rows alone, numbered from 0."""
        if logits_rows == range(len(self)):
            return self
        indices = np.array(logits_rows, int)
        return replace(
            self,
            settings=SamplingSettings(*(column[indices] for column in self.settings)),
            known_tokens=self.known_tokens[indices],
            adjustments=self.adjustments.take(logits_rows),
        )


@dataclass(frozen=True, slots=True)
class Loop:
    """The rows of a batch that go on decoding after its pass, those with the most steps first.

    From one token of a row to the next, its counter and its penalties move on, and nothing else does.
    """

    logits_rows: Int32[np.ndarray, "looped"]
    """Each row's last, which gives its first token."""
    num_steps: Int32[np.ndarray, "looped"]
    stop_ids: Int32[np.ndarray, "looped stops"]
    """The first few, padded with NO_TOKEN. They only save work, since the host finds every ending."""

    @classmethod
    def without_stops(cls, num_steps: Sequence[int]) -> "Loop":
        """Return the loop in which logits row `i` leads to `num_steps[i]` tokens, if that is not 0."""
        steps = np.array(num_steps, np.int32)
        looped = np.argsort(-steps, kind="stable")[: np.count_nonzero(steps)].astype(np.int32)
        return cls(looped, steps[looped], np.full((len(looped), NUM_STOP_IDS), NO_TOKEN, np.int32))

    def __getitem__(self, rows: slice) -> "Loop":
        return Loop(self.logits_rows[rows], self.num_steps[rows], self.stop_ids[rows])


class Scores(NamedTuple, Generic[ArrayT]):
    """The logprobs of each chosen or known token, in column 0, and of the likeliest tokens, best first."""

    token_ids: Int32[ArrayT, "*results 1+num_logprobs"]
    logprobs: Float32[ArrayT, "*results 1+num_logprobs"]
    ranks: Int32[ArrayT, "*results"]
    """The rank of the token in column 0, counted from 1."""


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    """A step's results: one for each logits row, and `num_steps` for one that starts a `Loop`'s row.

    Those that follow a row's stop id or failure mean nothing.
    """

    logits_indices: Int32[np.ndarray, "logits_rows"]
    """They repeat the batch's, so that results in the wrong order are caught."""
    token_ids: Int32[np.ndarray, "results"]
    """NO_TOKEN where none was permitted."""
    finite: Bool[np.ndarray, "results"]
    """False where the model's logits held NaN or an infinity."""
    scores: Scores[np.ndarray] | None = None
    errors: Mapping[int, str] = field(default_factory=dict)
    """The results whose processors, edits or transforms failed."""
    captured: Mapping[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    entropies: Float32[np.ndarray, "results"] | None = None
    permitted: UInt32[np.ndarray, "results words"] | None = None
    """A `TokenMask` of the tokens that could have been chosen."""


def packed(bits: TokenMask) -> bytes:
    """Compress a set of tokens. Most are nearly empty or nearly full, and take about a hundred bytes."""
    return zlib.compress(bits.astype("<u4").tobytes(), 1)


def unpacked(permitted: bytes) -> TokenMask:
    return np.frombuffer(zlib.decompress(permitted), "<u4")


@dataclass(frozen=True, eq=False)
class Choices:
    """What the sampler chose among in one turn or several, so that a trainer can use the same odds."""

    num_tokens: int
    permitted: Mapping[int, bytes] = field(default_factory=dict, repr=False)
    """By the position of a sampled token, those that could have been sampled there."""
    experts: Int16[np.ndarray, "tokens layers k"] | None = field(default=None, repr=False)
    first_routed: int = 0
    """The position of the first row of `experts`. An earlier turn has those before."""

    @property
    def num_routed(self) -> int:
        return 0 if self.experts is None else self.first_routed + len(self.experts)

    def then(self, later: "Choices") -> "Choices":
        """Join these with the choices of a later turn of the same conversation."""
        experts, first = later.experts, later.first_routed
        if self.experts is not None and experts is not None:
            experts = np.concatenate([self.experts, experts[self.num_routed - first :]])
            first = self.first_routed
        return Choices(later.num_tokens, {**self.permitted, **later.permitted}, experts, first)
