"""The five standard workloads."""

from dataclasses import dataclass

import numpy as np

TOP_P = 0.95
MAX_MODEL_LEN = 4096
MAX_SEQS = 32


@dataclass(frozen=True)
class Workload:
    prompt_lengths: list[int]
    output_lengths: list[int]
    samples: int = 1
    temperature: float = 0.0
    counts_prompts: bool = False

    @property
    def num_generated(self) -> int:
        return self.samples * sum(self.output_lengths)

    @property
    def num_counted(self) -> int:
        """The tokens in its rate."""
        return self.num_generated + self.counts_prompts * sum(self.prompt_lengths)

    def prompts(self, rng: np.random.Generator) -> list[list[int]]:
        """New ones each time, so that no run gains from the prefix cache of the run before."""
        return [rng.integers(100, 40_000, length).tolist() for length in self.prompt_lengths]


_rng = np.random.default_rng(0)
WORKLOADS = {
    "single": Workload([128], [128]),
    "prefill": Workload([512] * 4, [1] * 4, counts_prompts=True),
    "batch": Workload(_rng.integers(64, 257, 32).tolist(), _rng.integers(32, 129, 32).tolist()),
    "rollout": Workload([512] * 4, [64] * 4, samples=8, temperature=1.0),
    "long": Workload([2048] * 4, [64] * 4),
}
