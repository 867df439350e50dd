"""Times a hit on the host and each method of KV compression, beside the prefill of the same prompt.

    python benchmarks/kv_cache.py Qwen/Qwen3-0.6B

Only the model's config.json is read. The cases take turns, and the first round, which compiles, is left out.
"""

import argparse
import statistics
import time
from collections import defaultdict

import numpy as np

from tpullm import Engine, SamplingParams
from tpullm.compression import H2O, TOVA, KeyNorm, SnapKV, StreamingLLM

BLOCK_SIZE, BUDGET, ROUNDS = 16, 128, 3


def seconds(engine, prompt, method=None):
    """Time two tokens, since the second waits for a compression's moves."""
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, kv_compression=method)
    start = time.perf_counter()
    engine.generate([prompt], params, use_tqdm=False)
    return time.perf_counter() - start


def one_round(engine, first, second):
    """The pool holds one prompt, so each sends the other to the host."""
    engine.reset_prefix_cache()
    yield "A miss", seconds(engine, first)
    yield "A hit in the pool", seconds(engine, first)
    yield "A miss that offloads as much", seconds(engine, second)
    loaded = engine.stats().num_loaded_bytes
    yield "A hit on the host that offloads as much", seconds(engine, first)
    assert engine.stats().num_loaded_bytes > loaded
    engine.reset_prefix_cache()
    for method in StreamingLLM, KeyNorm, TOVA, SnapKV, H2O:
        yield f"A miss with {method.__name__}", seconds(engine, first, method(budget=BUDGET))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=2040, help="the prompt's tokens")
    arguments = parser.parse_args()
    num_blocks = arguments.length // BLOCK_SIZE + 2
    limits = {"block_size": BLOCK_SIZE, "num_blocks": num_blocks, "max_model_len": num_blocks * BLOCK_SIZE}
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "kv_offload_bytes": 2**32}
    prompts = np.random.default_rng(0).integers(100, 900, (2, arguments.length)).tolist()
    times = defaultdict(list)
    with Engine(arguments.model, max_num_seqs=1, **limits, **options) as engine:
        for _ in range(1 + ROUNDS):
            for case, elapsed in one_round(engine, *prompts):
                times[case].append(elapsed)
        print(f"| {arguments.length:,} tokens on {engine.kernels.split()[0]} | ms |\n|---|---|")
    for case, (_, *rest) in times.items():
        print(f"| {case} | {1e3 * statistics.median(rest):,.0f} |")


if __name__ == "__main__":
    main()
