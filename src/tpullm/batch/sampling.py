"""The sampler's input and its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped, UInt32

from tpullm.batch.sites import TracedFunction
from tpullm.params import LogitsProcessor

NO_TOKEN = -1
NUM_STOP_IDS = 8
Settings = tuple[float, ...]
"""One draw's temperature, top_p, min_p, top_k, two seed words, counter and given token."""
GREEDY: Settings = (0, 1, 0, 0, 0, 0, 0, NO_TOKEN)


@dataclass(frozen=True, slots=True)
class Masks:
    """The tokens that some draws may take: token `i` is bit `i % 32` of word `i // 32`."""

    draws: Int32[np.ndarray, "masks"]
    bits: UInt32[np.ndarray, "masks words"]


@dataclass(frozen=True, slots=True)
class LogitAdjustments:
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
class SamplingMetadata:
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
    bias: LogitAdjustments | None = None
    processing: tuple[Processing, ...] = ()
    penalties: LogitAdjustments | None = None
    transforms: Mapping[int, TracedFunction] = field(default_factory=dict)
    """By draw. They come last."""
    wants_entropies: bool = False
    wants_permitted: bool = False

    @classmethod
    def of(cls, settings: Sequence[Settings], **rest: Any) -> "SamplingMetadata":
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
    sampling: SamplingMetadata
    """For their first tokens. At each later one the counters and the penalties move on, and nothing else."""
    stop_ids: Int32[np.ndarray, "looped stops"]
    """The first few, padded with NO_TOKEN. They only save work, since the host finds every ending."""
    penalties: Float32[np.ndarray, "looped 3"]
    """Repetition, frequency and presence."""
    seen: LogitAdjustments | None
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
class SamplerOutput:
    logits_indices: Int32[np.ndarray, "draws"]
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
