"""The host's own time for a step of decoding rows: all of `step()` but the executor."""

import statistics
import time
from dataclasses import replace

import numpy as np

from tpullm import Engine, SamplingParams
from tpullm.executor import Selected
from tpullm.testing import ToyModel


class Instant:
    """A model whose executor takes no time, with a tokenizer, so that text is made too."""

    def load(self, config):
        return replace(ToyModel(52, letters=True).load(config), executor=self)

    def forward(self, batch):
        return batch.draw_indices

    def select(self, draws, selection):
        return Selected(draws, selection.seeds[:, 0] % 52, np.ones(len(draws), bool))

    def pool_lost(self):
        return False


def decoding(rows, num_blocks=40_000, waiting=0, output_length=100):
    engine = Engine(Instant(), max_num_seqs=rows, num_blocks=num_blocks)
    for i in range(rows + waiting):
        engine.add_request([i % 52] * (1 + i % 32), SamplingParams(max_tokens=None))
    for _ in range(output_length):
        engine.step()
    return engine


def main():
    cases = {
        "100 tokens in": {},
        "10x the blocks": {"num_blocks": 400_000},
        "100,000 waiting": {"waiting": 100_000},
        "2,000 tokens in": {"output_length": 2000},
    }
    print("| ms a step |", " | ".join(cases), "|\n" + "|---" * (1 + len(cases)) + "|")
    for rows in (64, 256):
        engines = [decoding(rows, **case) for case in cases.values()]
        times = [[] for _ in engines]
        for _ in range(5):  # in turns, so that a slow spell of the machine falls on every case
            for engine, own in zip(engines, times, strict=True):
                start = time.perf_counter()
                for _ in range(32):
                    assert len(engine.step().plan.rows) == rows
                own.append((time.perf_counter() - start) / 32)
        print(f"| {rows} rows |", " | ".join(f"{1000 * statistics.median(own):.2f}" for own in times), "|")


if __name__ == "__main__":
    main()
