"""GRPO with LoRA: teach a small model to answer a sum with the right number and nothing else.

One engine samples and gives gradients. Run the same command again to resume from the checkpoint.
"""

import argparse
import re
from pathlib import Path

import jax
import numpy as np
import optax

import tpullm

QUESTIONS, GROUP, MAX_TOKENS, RANK = 4, 8, 12, 8


def reward(text, answer):
    """Return 0 unless the last number is right, and then the share of the text that it takes up."""
    return len(answer) / len(text) if re.findall(r"\d+", text)[-1:] == [answer] else 0.0


def roll_out(engine, step):
    """Sample a group of answers to each question. Return them as padded arrays, with their rewards."""
    pairs = np.random.default_rng(step).integers(1, 10, (QUESTIONS, 2))
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a}+{b}?"}] for a, b in pairs]
    sampling = tpullm.SamplingParams(n=GROUP, max_tokens=MAX_TOKENS)
    outputs = engine.chat(chats, sampling, lora="policy", use_tqdm=False)

    length = max(len(output.prompt_token_ids) for output in outputs) + MAX_TOKENS
    ids, mask, sampled = np.zeros((3, QUESTIONS, GROUP, length), np.int32)
    rewards = np.zeros((QUESTIONS, GROUP))
    for i, output in enumerate(outputs):
        for j, sample in enumerate(output.outputs):
            tokens = [*output.prompt_token_ids, *sample.token_ids]
            ids[i, j, : len(tokens)], mask[i, j, : len(tokens)] = tokens, 1
            sampled[i, j, len(output.prompt_token_ids) : len(tokens)] = 1
            rewards[i, j] = reward(sample.text, str(pairs[i].sum()))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    weights = sampled * advantages[..., None] / sampled.sum()
    return [array.reshape(-1, length) for array in (ids, mask, weights)], rewards


def train(model, checkpoint, steps, save_every):
    resuming = checkpoint.exists()
    options = {"dtype": "float32", "max_model_len": 128, "max_loras": 1, "max_lora_rank": RANK}
    engine = tpullm.Engine(checkpoint if resuming else model, **options)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    lora = engine.model.init_lora(RANK)
    state = {"lora": lora, "optimizer": engine.model.place(optimizer.init(lora)), "step": 0}
    if resuming:
        state = tpullm.load_extra(checkpoint, like=state)

    @jax.jit
    def update(lora, optimizer_state, params, ids, mask, weights):
        # With one update a batch the probability ratio is 1, so GRPO's clipping would never act.
        def loss(lora):
            return -(engine.model.logprobs(params, ids, mask, lora=lora) * weights[:, 1:]).sum()

        changes, optimizer_state = optimizer.update(jax.grad(loss)(lora), optimizer_state)
        return optax.apply_updates(lora, changes), optimizer_state

    for step in range(int(state["step"]) + 1, steps + 1):
        engine.add_lora("policy", state["lora"])
        batch, rewards = roll_out(engine, step)
        lora, optimizer_state = update(state["lora"], state["optimizer"], engine.params, *batch)
        state = {"lora": lora, "optimizer": optimizer_state, "step": step}
        print(f"step {step}: mean reward {rewards.mean():.3f}", flush=True)
        if step % save_every == 0 or step == steps:
            engine.save_checkpoint(checkpoint, extra=state)  # with the engine's random stream
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoint", type=Path, default="grpo-checkpoint")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-every", type=int, default=4)
    train(**vars(parser.parse_args()))
