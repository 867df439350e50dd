"""How far the trainer's logprobs are from the sampler's, and what a swap of weights costs."""

import argparse
import statistics
import time

import jax
import numpy as np

from tpullm import Engine, SamplingParams

PROMPT = "Rivers carry water from the hills down to the sea, and along the way they shape the land, so that"


def gaps(engine, samples, tokens):
    sampling = SamplingParams(n=samples, max_tokens=tokens, logprobs=0, ignore_eos=True, seed=0)
    (output,) = engine.generate(PROMPT, sampling, use_tqdm=False)
    ids = np.array([output.prompt_token_ids + sample.token_ids for sample in output.outputs])
    sampled = [
        [entry[token].logprob for entry, token in zip(sample.logprobs, sample.token_ids, strict=True)]
        for sample in output.outputs
    ]
    return np.abs(
        np.asarray(engine.model.logprobs(engine.params, ids, np.ones_like(ids)))[:, -tokens:] - sampled
    )


def milliseconds(action, repeats):
    times = []
    for _ in range(2 + repeats):  # the first two may compile
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])


def costs(engine, repeats):
    """Of a lone decode, of a swap for the engine's own arrays, and of one for other arrays."""
    request_id = engine.add_request(PROMPT, SamplingParams(max_tokens=None, ignore_eos=True))
    step = milliseconds(engine.step, repeats)
    engine.abort_request(request_id)
    same = milliseconds(lambda: engine.update_weights(engine.params), repeats)
    copies = [jax.block_until_ready(jax.tree.map(lambda x: x.copy(), engine.params)), engine.params]

    def swap():
        engine.update_weights(copies[0])
        copies.reverse()

    return step, same, milliseconds(swap, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    print("| dtype | mean gap | largest gap | decode, ms | swap, ms | swap for new arrays, ms |")
    print("|---" * 6 + "|")
    for dtype in ("float32", "bfloat16"):
        with Engine(args.model, dtype=dtype, logprobs_mode="processed_logprobs") as engine:
            gap = gaps(engine, args.samples, args.tokens)
            times = " | ".join(f"{ms:.1f}" for ms in costs(engine, args.repeats))
            print(f"| {dtype} | {gap.mean():.1e} | {gap.max():.1e} | {times} |")


if __name__ == "__main__":
    main()
