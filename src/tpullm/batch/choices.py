"""What a sampler chose among, so that a trainer can score a rollout under the same distribution."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int16, UInt32


def packed(bits: UInt32[np.ndarray, "words"]) -> bytes:
    """Compress a set of tokens. Most are nearly empty or nearly full, and take about a hundred bytes."""
    return zlib.compress(bits.astype("<u4").tobytes(), 1)


def unpacked(permitted: bytes) -> UInt32[np.ndarray, "words"]:
    return np.frombuffer(zlib.decompress(permitted), "<u4")


@dataclass(frozen=True, eq=False)
class Choices:
    """The choices behind one sequence: a prompt and what was sampled after it, in one turn or several."""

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
