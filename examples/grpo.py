"""GRPO teaches a small model to answer sums briefly and correctly. Run it again to resume."""

import re
from pathlib import Path

import numpy as np
import optax

import tpullm
from tpullm.training import Example, Trainer

MODEL, STATE, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("grpo-state"), 20


def reward(sample, answer):
    """Give 1 to a reply that ended in time, and whose last number is right."""
    return float(sample.finish_reason == "stop" and re.findall(r"\d+", sample.text)[-1:] == [str(answer)])


engine = tpullm.Engine(MODEL, dtype="float32", max_loras=1)
trainer = Trainer(engine, optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3)), lora="policy", rank=8)
sampling = tpullm.SamplingParams(n=8, max_tokens=12, logprobs=0)
if STATE.exists():
    trainer.load_state(STATE)

for step in range(trainer.num_steps, STEPS):
    pairs = np.random.default_rng(step).integers(1, 10, (4, 2))
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a}+{b}?"}] for a, b in pairs]
    examples, means = [], []
    for output, pair in zip(engine.chat(chats, sampling, lora="policy", use_tqdm=False), pairs, strict=True):
        rewards = np.array([reward(sample, pair.sum()) for sample in output.outputs])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        examples += [Example.from_output(output, advantage, i) for i, advantage in enumerate(advantages)]
        means.append(rewards.mean())
    trainer.forward_backward(examples, "ppo")
    trainer.optim_step()
    trainer.save_state(STATE)
    print(f"step {step}: mean reward {np.mean(means):.2f}", flush=True)
