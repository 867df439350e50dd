"""Writes kvpress.json: what kvpress keeps of one prompt, and what the model then says.

    python tests/compression/record_kvpress.py

It needs kvpress, which pins an older transformers than the other tests use.
"""

import json
from importlib.metadata import version
from pathlib import Path

import kvpress
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL, BUDGET, NUM_TOKENS, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 8, (0, 1, 15, 29)
PROMPT = (
    "Marta Oyelaran kept the lighthouse at Skerry Point for thirty-one years. Every evening she climbed 142 "
    "steps, wiped salt from each pane, and wound a brass clockwork that turned its lens until dawn. Supplies "
    "came by boat on Thursdays: flour, paraffin, tea, newspapers, sometimes oranges. Her logbooks record "
    "storms, passing whales, two shipwrecks and one visit from a lost pelican, which stayed all winter and "
    "answered to Gregory. When engineers arrived in 1974 to install an electric lamp, she showed them round "
    "politely, fed them mutton stew, then asked who would notice if fishermen failed to come home. Nobody "
    "had any good reply. So she rented a cottage just below, bought herself binoculars, and went on writing "
    "down every vessel that left harbour or returned. Those notebooks now fill four shelves at our county "
    "museum, where schoolchildren mostly want to hear about that bird. Asked what it was called, guides "
    "laugh before explaining how"
)
PRESSES = {
    "StreamingLLM": ({"sinks": 4}, kvpress.StreamingLLMPress(n_sink=4)),
    "SnapKV": ({"window": 16, "kernel_size": 5}, kvpress.SnapKVPress(window_size=16, kernel_size=5)),
    "H2O": ({}, kvpress.ObservedAttentionPress()),
    "TOVA": ({}, kvpress.TOVAPress()),
    "KeyNorm": ({}, kvpress.KnormPress()),
}


@torch.no_grad()
def record(model, press, prompt):
    """The first token is chosen before the compression, and the others after it."""
    press.compression_ratio = 1 - (BUDGET + 0.5) / len(prompt)  # it rounds down
    score, kept, margins = press.score, {}, []

    def noting_score(module, *arguments):
        scores = score(module, *arguments)
        best = scores[0].topk(BUDGET + 1).values
        margins.append(((best[:, -2] - best[:, -1]) / best[:, -2].abs()).min().item())
        kept[module.layer_idx] = scores[0].topk(BUDGET).indices.sort().values.tolist()
        return scores

    press.score, cache = noting_score, DynamicCache()
    with press(model):
        output = model(torch.tensor([prompt]), past_key_values=cache)
    assert cache.get_seq_length() == BUDGET
    # A token that recurs has one key norm in the first layer, but for rounding.
    assert min(margins) > 3e-6, f"rounding decides what {press} keeps: {margins}"
    token_ids, logprobs = [], []
    for position in range(len(prompt), len(prompt) + NUM_TOKENS):
        logprob, token = output.logits[0, -1].log_softmax(-1).max(-1)
        token_ids.append(token.item())
        logprobs.append(round(logprob.item(), 6))
        output = model(token.view(1, 1), past_key_values=cache, position_ids=torch.tensor([[position]]))
    return {"token_ids": token_ids, "logprobs": logprobs, "kept": {layer: kept[layer] for layer in LAYERS}}


def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    methods = {
        name: {"parameters": parameters, **record(model, press, prompt)}
        for name, (parameters, press) in PRESSES.items()
    }
    versions = {name: version(name) for name in ("kvpress", "transformers")}
    recorded = {"model": MODEL, "versions": versions, "budget": BUDGET, "prompt": prompt, "methods": methods}
    Path(__file__).with_name("kvpress.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
