"""The host's own time for a step of decoding rows: all of `step()` but the executor."""

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np

from tpullm import Engine, SamplingParams
from tpullm.batch.results import origins
from tpullm.batch.sampling import SamplerOutput
from tpullm.testing import ToyModel

CASES = {
    "100 tokens in": {},
    "10x the blocks": {"num_blocks": 400_000},
    "100,000 waiting": {"waiting": 100_000},
    "2,000 tokens in": {"output_length": 2000},
}


class Instant:
    """A model whose executor takes no time, with a tokenizer, so that text is made too."""

    def load(self, config):
        return replace(ToyModel(52, letters=True).load(config), executor=self)

    def launch(self, batch, sampling):
        return batch, sampling

    def collect(self, pending):
        batch, sampling = pending
        tokens = (sampling.settings.seeds[:, 0] % 52)[origins(batch)]
        return SamplerOutput(batch.logits_indices, tokens, np.ones(len(tokens), bool))

    def pool_lost(self):
        return False


def decoding(rows, steps, block_size, num_blocks=40_000, waiting=0, output_length=100):
    options = {"max_num_seqs": rows, "num_blocks": num_blocks, "block_size": block_size}
    engine = Engine(Instant(), num_scheduler_steps=steps, **options)
    for i in range(rows + waiting):
        engine.add_request([i % 52] * (1 + i % 32), SamplingParams(max_tokens=None))
    for _ in range(output_length // steps):
        engine.step()
    return engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1, help="num_scheduler_steps; times are divided by it")
    parser.add_argument("--block-size", type=int, default=16, help="a TPU's is 128")
    parser.add_argument("--quick", action="store_true", help="only 256 rows, 100 tokens in")
    options = parser.parse_args()
    cases, count = dict(list(CASES.items())[: 1 if options.quick else None]), max(2, 32 // options.steps)
    print("| CPU ms a token |", " | ".join(cases), "|\n" + "|---" * (1 + len(cases)) + "|")
    for rows in (256,) if options.quick else (64, 256):
        engines = [decoding(rows, options.steps, options.block_size, **case) for case in cases.values()]
        times = [[] for _ in engines]
        for _ in range(9):  # in turns, so that a slow spell of the machine falls on every case
            for engine, own in zip(engines, times, strict=True):
                start = time.process_time()
                for _ in range(count):
                    assert len(engine.step().plan.rows) == rows
                own.append((time.process_time() - start) / count / options.steps)
        print(f"| {rows} rows |", " | ".join(f"{1000 * statistics.median(own):.2f}" for own in times), "|")


if __name__ == "__main__":
    main()
