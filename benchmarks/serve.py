"""`tpullm serve` beside `generate`, on the same requests from 5, 25, 100 and 500 clients at once.

    python benchmarks/serve.py [MODEL] [--clients 5 25 100 500] [--repeats 5 3 3 1]

Every client streams. A third have a JSON schema, a fifth leave early, and half share a long beginning. The
first has a prompt longer than a step. `generate` makes only the tokens that a leaving client waits for.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from itertools import cycle
from urllib.parse import urlsplit

import numpy as np

import tpullm

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "story": {"type": "string", "minLength": 200}},
    "required": ["name", "story"],
}
BUDGET, TOKENS_BEFORE_LEAVING = 512, 24


def bodies(count: int, rng: np.random.Generator) -> list[dict]:
    def ids(length: int) -> list[int]:
        return rng.integers(100, 40_000, length).tolist()

    shared, made = ids(128), []
    for index in range(count):
        prompt = (shared if index % 2 else []) + ids(int(rng.integers(8, 48)) if index else BUDGET + 100)
        form = {"structured_outputs": {"json": SCHEMA}} if index % 3 == 2 else {"ignore_eos": True}
        made.append({"prompt": prompt, "seed": index, "max_tokens": int(rng.integers(32, 97)), **form})
    return made


def leaves(index: int) -> bool:
    return index % 5 == 4


def generate(engine: tpullm.Engine, requests: list[dict]) -> list[tpullm.CompletionOutput]:
    params = []
    for index, body in enumerate(requests):
        fields = {key: value for key, value in body.items() if key != "prompt"}
        if "structured_outputs" in fields:
            fields["structured_outputs"] = tpullm.StructuredOutputsParams(**fields["structured_outputs"])
        if leaves(index):
            fields["max_tokens"] = TOKENS_BEFORE_LEAVING
        params.append(tpullm.SamplingParams(temperature=1, top_p=1, top_k=0, **fields))
    outputs = engine.generate([body["prompt"] for body in requests], params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


async def client(port: int, body: dict, leave_after: int | None) -> str:
    """A bare HTTP client, since it shares the machine with the server."""
    data = json.dumps({**body, "temperature": 1, "top_p": 1, "top_k": 0, "stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    assert b" 200 " in await reader.readline()
    text = ""
    async for line in reader:
        if line.startswith(b"data: {"):
            text += json.loads(line[6:])["choices"][0]["text"]
        if line.startswith(b"data: [DONE]") or (leave_after is not None and len(text) >= leave_after):
            writer.close()
            return text[:leave_after]
    raise SystemExit("the server closed a stream before its end")


async def over_http(port: int, requests: list[dict], wanted: list[str]) -> list[str]:
    lengths = [len(text) if leaves(index) else None for index, text in enumerate(wanted)]
    return await asyncio.gather(*(client(port, *pair) for pair in zip(requests, lengths, strict=True)))


def race(engine: tpullm.Engine, port: int, requests: list[dict]) -> tuple[float, float, int]:
    """Returns the tokens a second of `generate` and of the server, and how many texts are equal."""
    start = time.perf_counter()
    samples = generate(engine, requests)
    middle = time.perf_counter()
    wanted = [sample.text.rstrip("\ufffd") for sample in samples]  # One that is cut may end in mid-character.
    texts = asyncio.run(over_http(port, requests, wanted))
    end, num_tokens = time.perf_counter(), sum(len(sample.token_ids) for sample in samples)
    num_equal = sum(text.rstrip("\ufffd") == other for text, other in zip(texts, wanted, strict=True))
    return num_tokens / (middle - start), num_tokens / (end - middle), num_equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[5, 25, 100, 500])
    parser.add_argument("--repeats", type=int, nargs="+", default=[5, 3, 3, 1], help="for each count in turn")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    command = [sys.executable, "-m", "tpullm", "serve", args.model, "--port", "0", "--warmup"]
    command += ["--max-num-batched-tokens", str(BUDGET)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            engine = tpullm.Engine(args.model, max_num_batched_tokens=BUDGET)
            engine.warmup()
            port = urlsplit(
                next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            ).port
            race(engine, port, bodies(5, rng))
            print(
                "| Clients | `generate`, tokens/s | Over HTTP | Ratio | Equal texts |\n|---|---|---|---|---|"
            )
            for count, repeats in zip(args.clients, cycle(args.repeats)):
                direct, served, equal = zip(
                    *(race(engine, port, bodies(count, rng)) for _ in range(repeats)), strict=True
                )
                ratio = statistics.median(ours / theirs for ours, theirs in zip(served, direct, strict=True))
                rates = f"{statistics.median(direct):.0f} | {statistics.median(served):.0f}"
                print(
                    f"| {count} | {rates} | {ratio:.2f} | {sum(equal)} of {count * repeats} |",
                    flush=True,
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
