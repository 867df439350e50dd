"""Times decode and prefill steps on dummy weights, as shares of what the device can do.

    python benchmarks/steps.py Qwen/Qwen3-0.6B 'meta-llama/Llama-3.1-8B={"quantization": "int4"}'

Only each model's config.json is read. Each engine has a process. They load and compile together, and are then
timed in turn, while the others wait. A step's time includes the host's part.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
from race import measure_ceilings

from tpullm import Engine, SamplingParams

CONTEXT, NEW_TOKENS, PROMPT = 256, 64, 2048
ROWS = (1, 32)
OPTIONS = {
    "load_format": "dummy",
    "enable_prefix_caching": False,
    "max_num_seqs": max(ROWS),
    "max_num_batched_tokens": PROMPT,
    "block_size": 16,
    "num_blocks": 1200,
}
engines = {}
"""In each process, its own."""


def pass_seconds(engine, rows, length, new_tokens):
    """Return the median time of the passes in which every row decodes, or else that of the one prefill."""
    for prompt in np.random.default_rng(0).integers(100, 900, (rows, length)).tolist():
        engine.add_request(prompt, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))
    times = []
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        plan = engine.step().plan
        if new_tokens == 1 or plan.num_tokens == len(plan.rows) == rows:
            times.append((time.perf_counter() - start) / len(list(plan.passes())))
    if not times:
        raise RuntimeError(f"{rows} rows never decoded at once; give it more num_blocks")
    return statistics.median(times)


def all_seconds(entry):
    decodes = [pass_seconds(engines[entry], rows, CONTEXT, NEW_TOKENS) for rows in ROWS]
    return [*decodes, statistics.median(pass_seconds(engines[entry], 1, PROMPT, 1) for _ in range(5))]


def set_up(entry, share):
    """Return the bytes that each decode must read, and the FLOPs of the prefill."""
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)  # before JAX starts
    from tpullm.bench.cost_model import CostModel
    from tpullm.config import EngineConfig
    from tpullm.executor.build import ModelSetup
    from tpullm.weights.config import ModelConfig
    from tpullm.weights.hub import locate

    model, _, more = entry.partition("=")
    options = OPTIONS | json.loads(more or "{}")
    engines[entry] = Engine(model, skip_tokenizer_init=True, **options)
    all_seconds(entry)  # compiles every size
    config, mesh = EngineConfig(**options), engines[entry].core.model.executor.pools.mesh
    model_config = ModelConfig.read(locate(model, weights=False), config.hf_overrides)
    costs = CostModel.of(ModelSetup(model_config, config, mesh))
    decodes = [costs.pass_costs([(CONTEXT + NEW_TOKENS // 2, 1)] * rows, rows, rows) for rows in ROWS]
    flops = sum(cost.flops for cost in costs.pass_costs([(0, PROMPT)], PROMPT, 1))
    return [sum(cost.num_bytes for cost in decode) for decode in decodes], flops


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL[=OPTIONS]", help="with Engine's options as JSON")
    parser.add_argument("--shares", nargs="+", type=float, help="each one's share of a GPU's memory")
    arguments = parser.parse_args()
    entries = arguments.models
    shares, ceilings = arguments.shares or [0.75 / len(entries)] * len(entries), measure_ceilings()
    header = ["ms a pass", *(f"Decode of {rows}" for rows in ROWS), f"Prefill of {PROMPT:,}"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in entries]
        needs = [worker.submit(set_up, *job) for worker, *job in zip(workers, entries, shares, strict=True)]
        failures = [need.exception() for need in needs]
        for entry, worker, need, failure in zip(entries, workers, needs, failures, strict=True):
            if failure:
                print(f"| {entry} | failed: {failure} |", flush=True)
                continue
            num_bytes, flops = need.result()
            floors = [*(size / ceilings["bytes"] for size in num_bytes), flops / ceilings["flops"]]
            times = zip(worker.submit(all_seconds, entry).result(), floors, strict=True)
            cells = [f"{1e3 * seconds:.2f} ({floor / seconds:.0%})" for seconds, floor in times]
            print("|", " | ".join([entry, *cells]), "|", flush=True)
    speeds = f"{ceilings['bytes'] / 1e9:,.0f} GB/s and {ceilings['flops'] / 1e9:,.0f} GFLOP/s"
    print(f"\n{ceilings['device']}: {speeds}")


if __name__ == "__main__":
    main()
