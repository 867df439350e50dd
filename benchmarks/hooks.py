"""What capturing costs, and steered generation beside transformers with forward hooks. It needs PyTorch."""

import argparse
import statistics
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tpullm import Engine, SamplingParams

LAYER, NEW_TOKENS = 14, 32


def race(sides, repeats):
    """Each side's median seconds. They take turns, and the first turn warms them up."""

    def seconds(run):
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    _, *runs = ([seconds(run) for run in sides.values()] for _ in range(1 + repeats))
    return dict(zip(sides, map(statistics.median, zip(*runs, strict=True)), strict=True))


def ours(engine, prompts, params):
    def run():
        engine.reset_prefix_cache()
        return engine.generate(prompts, params, use_tqdm=False)

    return run


def theirs(model, module, hook, call):
    def run():
        with torch.inference_mode(), module.register_forward_hook(hook):
            return call(model)

    return run


def capturing(engine, model, rng, repeats):
    prompts, site, kept = rng.integers(100, 40_000, (2, 512)), f"layers.{LAYER}.mlp_out", []
    mlp = model.model.layers[LAYER].mlp
    sides = {
        "prefill": ours(engine, prompts, SamplingParams(max_tokens=1)),
        "with one site captured": ours(engine, prompts, SamplingParams(max_tokens=1, capture=site)),
        "with max_tokens=0": ours(engine, prompts, SamplingParams(max_tokens=0, capture=site)),
        "transformers, with a hook": theirs(
            model, mlp, lambda _, __, x: kept.append(x), lambda model: model.model(torch.tensor(prompts))
        ),
    }
    return race(sides, repeats)


def steering(engine, model, rng, repeats):
    """One prompt under 32 vectors, which is how a sweep goes."""
    prompts = np.tile(rng.integers(100, 40_000, 16), (32, 1))
    vectors = rng.normal(0, 2, (32, engine.hidden_size)).astype(np.float32)
    settings = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    edits = [{f"layers.{LAYER}.resid_post": lambda x, v=v: x + v} for v in vectors]
    shifts, ids = torch.tensor(vectors[:, None], dtype=model.dtype), torch.tensor(prompts)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    sides = {
        "steering": ours(engine, prompts, [SamplingParams(steering={LAYER: v}, **settings) for v in vectors]),
        "edit": ours(engine, prompts, [SamplingParams(edit=edit, **settings) for edit in edits]),
        "transformers, with a hook": theirs(
            model,
            model.model.layers[LAYER],
            lambda _, __, x: x + shifts,
            lambda model: model.generate(ids, attention_mask=ids > 0, **lengths),
        ),
    }
    return race(sides, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-dtype", default="float32", help="its fastest, without bfloat16 instructions")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    engine, rng = Engine(given.model), np.random.default_rng(0)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=getattr(torch, given.peer_dtype))
    for part in (capturing, steering):
        times = part(engine, model, rng, given.repeats)
        first = next(iter(times.values()))
        print(f"\n| {part.__name__} | seconds | against the first |\n|---|---|---|")
        for name, seconds in times.items():
            print(f"| {name} | {seconds:.2f} | {seconds / first:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
