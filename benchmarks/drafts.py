"""One request at a time on real text, with and without drafts from the model's own int4 copy.

    python benchmarks/drafts.py --llama-cpp OTHER_ENVIRONMENT/bin/python

The engines take turns at each question, and answer it greedily with 128 tokens.
"""

import argparse
import sys
from contextlib import ExitStack

from race import Runner
from workloads import WORKLOADS

from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate

WARM_UP = "Name some colours."
QUESTIONS = {
    "An explanation": "Explain in detail how rain forms.",
    "A story": "Tell me a long story about a lighthouse.",
    "Code": "Write a Python function that merges two sorted lists, and explain it.",
    "Arithmetic": "A shop sells 14 pens a day at 3 euros. What does it take in a year? Show each step.",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--llama-cpp", metavar="PYTHON", help="add llama.cpp, with and without Q4_0 drafts")
    parser.add_argument("--llama-cpp-drafts", type=int, default=3, metavar="COUNT")
    arguments = parser.parse_args()
    folder = locate(arguments.model)
    tokenizer, own_copy = load_tokenizer(folder), {"model": str(folder), "quantization": "int4"}
    entrants = {
        "tpullm": (sys.executable, {}),
        "tpullm with drafts": (sys.executable, {"speculative_config": own_copy}),
    }
    if python := arguments.llama_cpp:
        drafts = {"speculative_config": own_copy | {"num_speculative_tokens": arguments.llama_cpp_drafts}}
        entrants |= {"llama_cpp": (python, {}), "llama_cpp with drafts": (python, drafts)}

    def print_row(label: str, seconds: list[float], count: int = 1) -> None:
        rates = (f"{count * WORKLOADS['single'].num_generated / one:.1f}" for one in seconds)
        print("|", " | ".join([label, *rates]), "|", flush=True)

    with ExitStack() as stack:
        runners = [
            Runner(name, python, folder, options, stack) for name, (python, options) in entrants.items()
        ]

        def ask(question: str) -> list[float]:
            ids = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True
            )
            return [runner.seconds(" ".join(map(str, ["single", *ids]))) for runner in runners]

        ask(WARM_UP)
        print("| tokens/s |", " | ".join(entrants), "|\n" + "|---" * (1 + len(entrants)) + "|")
        rounds = []
        for label, question in QUESTIONS.items():
            rounds.append(ask(question))
            print_row(label, rounds[-1])
        print_row("All", list(map(sum, zip(*rounds, strict=True))), len(rounds))


if __name__ == "__main__":
    main()
