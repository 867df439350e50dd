"""Multi-turn GRPO: SmolLM2 learns to keep a running total with a calculator."""

import jax
import numpy as np
import optax

import tpullm

TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if loop.first %}Use {{ tools[0].function.name }}. {% endif %}{{ m.content }}{% for c in m.tool_calls -%}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "parameters": SCHEMA}}
STEPS, GROUP, LENGTH = 20, 8, 128

engine = tpullm.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_loras=1, max_lora_rank=4)
sampling = tpullm.SamplingParams(max_tokens=40, record_choices=True)
lora, optimizer = engine.model.init_lora(4, targets=["q_proj", "v_proj"]), optax.adam(2e-3)
state, params = engine.model.place(optimizer.init(lora)), engine.params


def roll_out(a, b, c):
    """Sample a group of conversations, and reward each with the share of right numbers in its calls."""
    question = [{"role": "user", "content": f"What is {a}+{b}?"}]
    talks = [engine.conversation(question, [ADD], tool_choice=ADD, chat_template=TEMPLATE)] * GROUP
    rewards, follow_up = np.zeros(GROUP), {"role": "user", "content": f"What is that plus {c}?"}
    for wanted, more in (({a, b}, [follow_up]), ({a + b, c}, [])):
        for i, output in enumerate(engine.generate(talks, sampling, lora="policy", use_tqdm=False)):
            talk = talks[i].with_output(output.outputs[0])
            numbers = talk.messages[-1]["tool_calls"][0]["function"]["arguments"].values()
            talks[i] = talk.with_messages([{"role": "tool", "content": str(sum(numbers))}, *more])
            rewards[i] += len(wanted & set(numbers)) / len(wanted) / 2
    return talks, rewards


@jax.jit
def update(lora, state, params, ids, mask, weights, choices):
    def loss(lora):
        return -(engine.model.logprobs(params, ids, mask, lora=lora, choices=choices) * weights[:, 1:]).mean()

    changes, state = optimizer.update(jax.grad(loss)(lora), state)
    return optax.apply_updates(lora, changes), state


for step in range(STEPS):
    engine.add_lora("policy", lora)
    talks, rewards = roll_out(*np.random.default_rng(step).integers(1, 5, 3))
    ids, mask, sampled = np.zeros((3, GROUP, LENGTH), np.int32)
    for i, talk in enumerate(talks):
        n = len(talk.token_ids)
        ids[i, :n], mask[i, :n], sampled[i, :n] = talk.token_ids, 1, talk.loss_mask
    weights = sampled * (rewards - rewards.mean())[:, None] / (rewards.std() + 1e-4)
    lora, state = update(lora, state, params, ids, mask, weights, engine.model.choices(talks, mask))
    print(f"step {step}: mean reward {rewards.mean():.2f}", flush=True)
