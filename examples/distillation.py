"""On-policy distillation: the student writes, and learns the teacher's odds at each of its own tokens."""

import numpy as np
import optax

import tpullm
from tpullm.training import Example, Trainer

STUDENT, TEACHER, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", 20
FORMS = ["Tell me about {}.", "Write a short poem about {}.", "Give me one fact about {}."]
TOPICS = ["rain", "bees", "trains", "the moon", "bread", "chess", "rivers", "Rome", "sleep", "salt", "owls"]
HELD_OUT = ["snow", "ants", "ships", "the sun", "cheese", "tennis", "deserts", "Paris"]

student, teacher = tpullm.Engine(STUDENT, max_loras=1), tpullm.Engine(TEACHER)
trainer = Trainer(student, optax.adam(5e-4), lora="student", rank=16)
rng = np.random.default_rng(0)


def roll_out(topics):
    chats = [[{"role": "user", "content": form.format(topic)}] for topic in topics for form in FORMS]
    outputs = student.chat(chats, tpullm.SamplingParams(max_tokens=32), lora="student", use_tqdm=False)
    return [Example.from_output(output) for output in outputs]


def report(name, examples, result):
    print(f"{name}: KL {result.loss / sum(x.weights.sum() for x in examples):.3f} a token", flush=True)


examples = roll_out(HELD_OUT)
report("held out, before", examples, trainer.forward(examples, "kl", teacher=teacher))
for step in range(STEPS):
    examples = roll_out(rng.choice(TOPICS, 4, replace=False))
    report(f"step {step}", examples, trainer.forward_backward(examples, "kl", teacher=teacher))
    trainer.optim_step()
examples = roll_out(HELD_OUT)
report("held out, after", examples, trainer.forward(examples, "kl", teacher=teacher))
