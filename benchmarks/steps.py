"""Times decode and prefill steps on dummy weights, as shares of what the device can do.

    python benchmarks/steps.py Qwen/Qwen3-0.6B 'meta-llama/Llama-3.1-8B={"quantization": "int4"}'

Only each model's config.json is read. The engines load and compile together, so all must fit on the device at
once, and they are then timed in turn. A step's time includes the host's part.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ceilings import measure

from tpullm import Engine, SamplingParams
from tpullm.bench.cost_model import CostModel
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import choose_devices, mesh_of
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate

CONTEXT, NEW_TOKENS, PROMPT = 256, 64, 2048
ROWS = (1, 32)
OPTIONS = {
    "load_format": "dummy",
    "enable_prefix_caching": False,
    "max_num_seqs": max(ROWS),
    "num_blocks": 700,
}


def pass_seconds(engine, rows, length, new_tokens):
    """Return the median time of the passes that have only decodes, or else the time of the one prefill."""
    for prompt in np.random.default_rng(0).integers(100, 900, (rows, length)).tolist():
        engine.add_request(prompt, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))
    times = []
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        plan = engine.step().plan
        if new_tokens == 1 or plan.num_tokens == len(plan.rows) == rows:
            times.append((time.perf_counter() - start) / len(list(plan.passes())))
    return statistics.median(times)


def all_seconds(engine):
    decodes = [pass_seconds(engine, rows, CONTEXT, NEW_TOKENS) for rows in ROWS]
    return decodes, statistics.median(pass_seconds(engine, 1, PROMPT, 1) for _ in range(5))


def set_up(entry):
    model, _, more = entry.partition("=")
    options = OPTIONS | {"max_num_batched_tokens": PROMPT} | json.loads(more or "{}")
    engine = Engine(model, skip_tokenizer_init=True, **options)
    all_seconds(engine)  # compiles every size
    config = EngineConfig(**options)
    mesh = mesh_of(choose_devices(config.tensor_parallel_size))
    model_config = ModelConfig.read(locate(model, weights=False), config.hf_overrides)
    return engine, CostModel.of(ModelSetup(model_config, config, mesh))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="+", metavar="MODEL[=OPTIONS]", help="the options are Engine's, as JSON"
    )
    entries, ceilings = parser.parse_args().models, measure()
    with ThreadPoolExecutor(len(entries)) as pool:
        engines = list(pool.map(set_up, entries))

    header = ["ms a pass", *(f"Decode of {rows}" for rows in ROWS), f"Prefill of {PROMPT:,}"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for entry, (engine, costs) in zip(entries, engines, strict=True):
        (decodes, prefill), cells = all_seconds(engine), []
        for rows, seconds in zip(ROWS, decodes, strict=True):
            least = costs.pass_costs([(CONTEXT + NEW_TOKENS // 2, 1)] * rows, rows, rows)
            cells.append((seconds, sum(cost.num_bytes for cost in least) / ceilings["bytes"]))
        least = costs.pass_costs([(0, PROMPT)], PROMPT, 1)
        cells.append((prefill, sum(cost.flops for cost in least) / ceilings["flops"]))
        print(
            "|",
            " | ".join([entry, *(f"{1e3 * took:.2f} ({floor / took:.0%})" for took, floor in cells)]),
            "|",
        )
    print(
        f"\n{ceilings['device']}: {ceilings['bytes'] / 1e9:,.0f} GB/s and {ceilings['flops'] / 1e9:,.0f} GFLOP/s"
    )


if __name__ == "__main__":
    main()
