"""Start-up time, peak memory, and what a step's time depends on. Each figure gets a fresh process."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_gb():
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def first_token():
    start = time.perf_counter()
    import tpullm

    tpullm.Engine(os.environ.get("FOLDER", MODEL)).chat(
        [{"role": "user", "content": "Why is the sky blue?"}], tpullm.SamplingParams(max_tokens=1)
    )
    print(f"{time.perf_counter() - start:.1f} s")


def warmup_and_memory():
    import jax

    import tpullm

    engine, start = tpullm.Engine(MODEL), time.perf_counter()
    held = sum(array.nbytes for array in jax.live_arrays()) / 1e9
    engine.warmup()
    print(f"warmup(): {time.perf_counter() - start:.1f} s")
    engine.generate(list(range(100, 8100)), tpullm.SamplingParams(prompt_logprobs=5, max_tokens=1))
    print(
        "peak memory after that and 8,000 prompt logprobs: "
        f"{peak_gb():.2f} GB, of which weights and pool {held:.2f} GB"
    )


def step_times():
    import tpullm

    def decoding(lengths, **options):
        engine = tpullm.Engine(MODEL, **{"max_model_len": 4608, "num_blocks": 1024, **options})
        for i, length in enumerate(lengths):
            engine.add_request(
                [100 + i] * length, tpullm.SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)
            )
        while engine.state().waiting or engine.plan().num_tokens > len(lengths):
            engine.step()
        engine.step()
        return engine

    longer = {"max_model_len": 131_072, "hf_overrides": {"max_position_embeddings": 131_072}}
    engines = {
        "32 rows of 128 tokens": decoding([128] * 32),
        "the same, with 10x the blocks and 28x max_model_len": decoding(
            [128] * 32, num_blocks=10_240, **longer
        ),
        "31 of them and one of 4,096": decoding([4096] + [128] * 31),
        "the one of 4,096 alone": decoding([4096]),
        "one of 128 alone": decoding([128]),
    }
    times, in_python = {name: [] for name in engines}, {name: [] for name in engines}
    for _ in range(40):
        for name, engine in engines.items():
            start, busy = time.perf_counter(), time.thread_time()
            engine.step()
            in_python[name].append(time.thread_time() - busy)  # the kernels run on other threads
            times[name].append(time.perf_counter() - start)
    for name, own in times.items():
        print(f"a step of {name}: {1000 * statistics.median(own):.1f} ms,", end=" ")
        print(f"{1000 * statistics.median(in_python[name]):.1f} of them in Python and JAX's dispatch")


def in_new_process(part, **variables):
    environment = {**os.environ, "TQDM_DISABLE": "1", **variables}
    return subprocess.check_output(
        [sys.executable, __file__, part.__name__], env=environment, text=True
    ).strip()


def main():
    parts = {part.__name__: part for part in (first_token, warmup_and_memory, step_times)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="run one part, in this process")
    if name := parser.parse_args().part:
        return parts[name]()
    from tpullm.weights.hub import locate

    cold = {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    with tempfile.TemporaryDirectory() as cache:
        again = {"XDG_CACHE_HOME": cache, "HF_HUB_CACHE": str(locate(MODEL).parents[2])}
        in_new_process(first_token, **again)
        starts = {
            "cold": cold,
            "second start": again,
            "second start, from a folder": again | {"FOLDER": str(locate(MODEL))},
        }
        for label, variables in starts.items():
            print(
                f"import to first token, {label}:",
                ", ".join(in_new_process(first_token, **variables) for _ in range(5)),
            )
    print(in_new_process(warmup_and_memory, **cold), in_new_process(step_times), sep="\n")


if __name__ == "__main__":
    main()
