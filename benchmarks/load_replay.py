"""How well a fitted step time predicts a real run, and how long large simulations take."""

import time

from tpullm import Engine, bench


def prediction():
    engine = Engine("HuggingFaceTB/SmolLM2-135M-Instruct", record=True)
    bench.run(engine, bench.synthetic(40, "16-700", "4-60", request_rate=2.5, burstiness=0.5))
    simulator = bench.Simulator(bench.fit_step_time(engine))
    loads = {
        "24 x (256 in, 48 out), 12 at once": (bench.synthetic(24, 256, 48, seed=1), 12),
        "6 x (600 in, 32 out), 2 at once": (bench.synthetic(6, 600, 32, seed=2), 2),
    }
    for name, (load, limit) in loads.items():
        real, predicted = (
            bench.run(e, load, max_concurrency=limit, warmup=False) for e in (engine, simulator)
        )
        error = predicted.duration / real.duration - 1
        print(f"| {name} | {real.duration:.1f} s | predicted {predicted.duration:.1f} s | {error:+.0%} |")


def simulations():
    runs = {
        "320 x (8,192 in, 1,024 out), 64 at once": [(bench.synthetic(320, 8192, 1024), 64)],
        "512 in, 2,048 out; 5, 25, 100 and 500 at once": [
            (bench.synthetic(limit, 512, 2048), limit) for limit in (5, 25, 100, 500)
        ],
    }
    for name, loads in runs.items():
        start, tokens = time.perf_counter(), 0
        for load, limit in loads:
            engine = bench.Simulator(lambda plan: 0.01, max_num_seqs=512, num_blocks=100_000)
            tokens += bench.run(engine, load, max_concurrency=limit).metrics["total_output_tokens"]
        print(f"| {name} | {tokens:,} tokens | {time.perf_counter() - start:.1f} s |")


if __name__ == "__main__":
    simulations()
    prediction()
