"""What grammars, drafts and determinism cost or gain, each beside the same requests without them."""

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np
from workloads import WORKLOADS

from tpullm import Engine, SamplingParams, StructuredOutputsParams

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}},
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
NOTE = (
    "The library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve "
    "books for "
    "three weeks, and can renew them twice unless somebody else has asked for them. The reading room on the "
    "second floor is kept quiet, while groups are welcome in the garden room beside the entrance. Printing "
    "costs five cents a page, and the staff at the front desk will gladly help with scanning. On the first "
    "Monday of each month the building closes early, so that the shelves can be checked and the catalogue "
    "brought up to date. Lost cards are replaced free of charge once a year."
)


def compare(label, baseline, variant, repeats=3):
    """Each side is an engine, prompts and params. They take turns, and the first turn warms them up."""

    def rate(engine, prompts, params):
        engine.reset_prefix_cache()
        start = time.perf_counter()
        outputs = engine.generate(prompts, params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

    before = variant[0].stats()
    _, *runs = ((rate(*baseline), rate(*variant)) for _ in range(1 + repeats))
    without, with_ = map(statistics.median, zip(*runs, strict=True))
    after = variant[0].stats()
    drafted = after.num_draft_tokens - before.num_draft_tokens
    accepted = (
        f"{(after.num_accepted_tokens - before.num_accepted_tokens) / drafted:.0%}"
        if drafted
        else "no drafts"
    )
    print(f"| {label} | {without:.1f} | {with_:.1f} | {with_ / without:.2f}x | {accepted} |", flush=True)


def chat(engine, question, opening=""):
    text = engine.tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    return text + opening


def grammars(engine):
    prompts = [chat(engine, f"Invent {count} people, as JSON.") for count in range(20, 52)]
    schema = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 20})
    free = SamplingParams(seed=0, max_tokens=96, ignore_eos=True)
    constrained = replace(free, ignore_eos=False, structured_outputs=schema)
    compare("32 requests under a JSON schema", (engine, prompts, free), (engine, prompts, constrained))


def ngrams(engine):
    drafting = Engine(SMALL, speculative_config={"method": "ngram", "num_speculative_tokens": 7})
    edit = chat(engine, f"Repeat this text, but change 'twelve' to 'ten':\n\n{NOTE}", "The library opens")
    compare("n-grams, editing a text", (engine, edit, GREEDY), (drafting, edit, GREEDY))
    noise = np.random.default_rng(0).integers(100, 40_000, 128).tolist()
    hot = replace(GREEDY, temperature=2.0, seed=0)
    compare("n-grams, where nothing matches", (engine, noise, hot), (drafting, noise, hot))
    story = chat(engine, "Tell me a story about a lighthouse.")
    compare("n-grams, telling a story", (engine, story, GREEDY), (drafting, story, GREEDY))


def draft_model(engine):
    prompt = chat(engine, "Explain how rain forms.")
    plain, drafting = Engine(LARGE), Engine(LARGE, speculative_config={"model": SMALL})
    params = replace(GREEDY, max_tokens=64)
    compare("135M drafting for 1.7B", (plain, prompt, params), (drafting, prompt, params), repeats=2)


class Wrong:
    def propose(self, contexts):
        return [[5] * context.max_drafts for context in contexts]


def bad_drafts(engine):
    drafting, rng = Engine(SMALL, speculative_config={"method": Wrong()}), np.random.default_rng(0)
    for count in (1, 32):
        work = rng.integers(100, 40_000, (count, 8)), replace(GREEDY, max_tokens=128 if count == 1 else 48)
        compare(f"drafts that are always wrong, {count} at once", (engine, *work), (drafting, *work))


def determinism(engine):
    batch = WORKLOADS["batch"]
    work = (
        batch.prompts(np.random.default_rng(0)),
        [replace(GREEDY, max_tokens=n) for n in batch.output_lengths],
    )
    compare(
        "deterministic=True on `batch`",
        (engine, *work),
        (Engine(SMALL, deterministic=True), *work),
        repeats=2,
    )


def main():
    parts = {part.__name__: part for part in (grammars, ngrams, draft_model, bad_drafts, determinism)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen, engine = parser.parse_args().only, Engine(SMALL)
    print("| tokens/s | without | with | ratio | drafts accepted |\n|---|---|---|---|---|")
    for name in chosen:
        parts[name](engine)


if __name__ == "__main__":
    main()
