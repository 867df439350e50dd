"""How far tpullm's logprobs are from transformers' float32 ones. It needs PyTorch."""

import numpy as np
import torch
import transformers

from tpullm import Engine, SamplingParams

PROMPT = "Rivers carry water from the hills down to the sea, and along the way they shape the land, so that"


def torch_logprobs(model, ids):
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(-1).numpy()


def row(label, reference, token_ids, logprobs, best):
    gaps = np.abs(reference[np.arange(len(token_ids)), token_ids] - logprobs)
    agreement = np.mean(reference.argmax(axis=1) == best)
    print(f"| {label} | {gaps.mean():.1e} | {gaps.max():.1e} | {agreement:.1%} |")


print("| | mean gap | largest gap | same best token |\n|---|---|---|---|")
for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    torch.manual_seed(0)
    text = oracle.generate(**inputs, do_sample=True, min_length=128, max_length=128)
    exact, targets = torch_logprobs(oracle, text), text[0, 1:].tolist()
    for dtype in ("float32", "bfloat16"):
        with Engine(name, dtype=dtype, num_blocks=16) as engine:
            entries = engine.generate(text.numpy(), SamplingParams(max_tokens=1, prompt_logprobs=1))[
                0
            ].prompt_logprobs[1:]
        own = [entry[token].logprob for entry, token in zip(entries, targets, strict=True)]
        row(
            f"{name}, {dtype}",
            exact,
            targets,
            own,
            [min(entry, key=lambda t, e=entry: e[t].rank) for entry in entries],
        )
    narrow = torch_logprobs(oracle.bfloat16(), text)
    row(
        "transformers' own bfloat16",
        exact,
        targets,
        narrow[np.arange(len(targets)), targets],
        narrow.argmax(axis=1),
    )
