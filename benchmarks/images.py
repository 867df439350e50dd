"""Seconds to the first token about a picture, beside transformers if it is installed."""

import argparse
import importlib.util
import statistics
import time

import numpy as np
from PIL import Image

from tpullm import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(image, question):
    return [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
    ]


def with_tpullm(size):
    engine = Engine(MODEL, dtype="bfloat16", mm_processor_kwargs={"size": size})
    return lambda messages: engine.chat(messages, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)


def with_transformers(size):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL, size=size)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16)

    def answer(messages):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[messages[0]["content"][0]["image"]], return_tensors="pt")
        model.generate(**inputs.to(torch.bfloat16), do_sample=False, max_new_tokens=1)

    return answer


def seconds(answer, messages):
    start = time.perf_counter()
    answer(messages)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--longest-edge", type=int, default=2048, help="default: the checkpoint's, %(default)s"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    size, runs = {"longest_edge": arguments.longest_edge}, []
    ours = with_tpullm(size)
    turns = {
        "tpullm, new image": (ours, "What is this?"),
        "tpullm, second question": (ours, "Which colours?"),
    }
    if importlib.util.find_spec("transformers"):
        turns["transformers"] = (with_transformers(size), "What is this?")
    for _ in range(1 + arguments.repeats):  # the first warms them up
        image = Image.fromarray(rng.integers(256, size=(480, 640, 3), dtype=np.uint8))
        runs.append([seconds(answer, chat(image, question)) for answer, question in turns.values()])
    medians = [statistics.median(times) for times in zip(*runs[1:], strict=True)]
    for name, median in zip(turns, medians, strict=True):
        print(f"| {name} | {median:.2f} s | {medians[-1] / median:.2f}x |")


if __name__ == "__main__":
    main()
