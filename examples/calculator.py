"""Multi-turn GRPO teaches a small model to keep a running total with a calculator."""

import numpy as np
import optax

import tpullm
from tpullm.training import Example, Trainer

TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if loop.first %}Use {{ tools[0].function.name }}. {% endif %}{{ m.content }}{% for c in m.tool_calls -%}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "parameters": SCHEMA}}
MODEL, STEPS, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 8

engine = tpullm.Engine(MODEL, dtype="float32", max_loras=1, logprobs_mode="processed_logprobs")
trainer = Trainer(engine, optax.adam(2e-3), lora="policy", rank=4, targets=["q_proj", "v_proj"])
sampling = tpullm.SamplingParams(max_tokens=40, logprobs=0, record_choices=True)

for step in range(STEPS):
    a, b, c = np.random.default_rng(step).integers(1, 5, 3)
    question = [{"role": "user", "content": f"What is {a}+{b}?"}]
    talks = [engine.conversation(question, [ADD], tool_choice=ADD, chat_template=TEMPLATE)] * GROUP
    rewards, follow_up = np.zeros(GROUP), {"role": "user", "content": f"What is that plus {c}?"}
    for wanted, more in (({a, b}, [follow_up]), ({a + b, c}, [])):
        for i, output in enumerate(engine.generate(talks, sampling, lora="policy", use_tqdm=False)):
            talk = talks[i].with_output(output.outputs[0])
            numbers = talk.messages[-1]["tool_calls"][0]["function"]["arguments"].values()
            talks[i] = talk.with_messages([{"role": "tool", "content": str(sum(numbers))}, *more])
            rewards[i] += len(wanted & set(numbers)) / len(wanted) / 2  # the share of right numbers
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    trainer.forward_backward(map(Example.from_conversation, talks, advantages), "importance_sampling")
    trainer.optim_step()
    print(f"step {step}: mean reward {rewards.mean():.2f}", flush=True)
