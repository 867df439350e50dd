"""Races the trainer against PyTorch with PEFT: the time of a step, the peak memory and the loss.

Each side has a process of its own, starts from the same weights, and takes its steps in turn with the other.
A step is a forward pass, a backward pass and Adam's update. tpullm's also hands the weights to its engine.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

RANK, LEARNING_RATE = 8, 1e-5
# The tokens of the prompt that all 8 examples share, those of each one's own, and whether LoRA is used.
WORKLOADS = {"group": (384, 64, True), "unrelated": (1, 127, True), "all_weights": (1, 127, False)}


def batch_of(args):
    """Return token ids, and how many of the last in each row are trained on."""
    shared, own = (args.longer * size for size in WORKLOADS[args.workload][:2])
    ids = np.random.default_rng(0).integers(100, 40_000, (8, shared + own))
    if shared > args.longer:
        ids[:, :shared] = ids[0, :shared]
    return ids, own


def new_trainer(args, has_adapter):
    """Return an engine and its trainer. The imports are here because the peer's Python has no tpullm."""
    import optax

    import tpullm
    from tpullm.training import Trainer

    # The peer has no KV pool, which on a GPU would count towards the peak.
    options = {"dtype": args.dtype, "max_loras": 1, "max_lora_rank": RANK, "num_blocks": 256}
    engine = tpullm.Engine(args.model, skip_tokenizer_init=True, **options)
    adapter = {"lora": "mine", "rank": RANK} if has_adapter else {}
    return engine, Trainer(engine, optax.adam(LEARNING_RATE), **adapter)


def tpullm_step(args):
    import jax

    from tpullm.training import Example

    has_adapter = WORKLOADS[args.workload][2]
    engine, trainer = new_trainer(args, has_adapter)
    if has_adapter:
        engine.export_lora("mine", args.adapter)
    ids, own = batch_of(args)
    weights = (np.arange(ids.shape[1]) >= ids.shape[1] - own) / (len(ids) * own)

    def step():
        result = trainer.forward_backward([Example(row, weights) for row in ids], "cross_entropy")
        trainer.optim_step()
        jax.block_until_ready(jax.live_arrays())
        return result.loss

    return step


def pytorch_step(args):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(device)
    if WORKLOADS[args.workload][2]:
        model = PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True
    )
    ids, own = batch_of(args)
    ids = torch.tensor(ids, device=device)

    def step():
        logits = model(input_ids=ids[:, :-1], logits_to_keep=own, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, -own:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def peak_gib():
    """That of the GPU if this side has one, and otherwise that of the process."""
    if (jax := sys.modules.get("jax")) and (stats := jax.local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"] / 2**30
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def serve(args):
    """Take a step for each line of input."""
    step = {"tpullm": tpullm_step, "pytorch": pytorch_step}[args.side](args)
    print("{}", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = step()
        print(
            json.dumps({"seconds": time.perf_counter() - start, "loss": loss, "gib": peak_gib()}), flush=True
        )


def race(args, workload):
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache of programs, so that the first step compiles all that it needs.
        settings = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "TPULLM_NUM_THREADS": str(args.threads)}
        settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the two sides share a GPU
        options = ["--workload", workload, "--adapter", f"{folder}/adapter", *sys.argv[1:]]
        sides = []
        for side, python in (("tpullm", sys.executable), ("pytorch", args.peer_python)):
            command, pipe = [python, __file__, "--side", side, *options], subprocess.PIPE
            sides.append(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)
            )
            json.loads(sides[-1].stdout.readline())
        steps = [[], []]
        for _ in range(1 + args.steps):
            for process, taken in zip(sides, steps, strict=True):
                print(file=process.stdin, flush=True)
                taken.append(json.loads(process.stdout.readline()))
        for process in sides:
            process.communicate()
    return steps


def distill(args):
    """Print the time and the peak memory of steps towards a teacher's whole distributions."""
    from tpullm import Engine
    from tpullm.training import Example

    _, trainer = new_trainer(args, has_adapter=args.only != ["all_weights"])
    teacher = Engine(args.teacher, dtype=args.dtype)
    ids = np.random.default_rng(0).integers(100, 40_000, (8, 256))
    examples = [Example(row, np.ones(len(row))) for row in ids]
    for _ in range(args.steps):
        start = time.perf_counter()
        trainer.forward_backward(examples, "kl", teacher=teacher)
        trainer.optim_step()
        print(f"{time.perf_counter() - start:.1f} s, and {peak_gib():.2f} GiB at the peak", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--longer", type=int, default=1, help="make each example this many times as long")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has torch and peft")
    parser.add_argument("--teacher", help="measure distillation from this model, in place of the race")
    for hidden in ("--side", "--workload", "--adapter"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return serve(args)
    if args.teacher:
        return distill(args)
    print("| Workload | Step, s | Peer | Ratio | Peak, GiB | Peer | First step, s | Last loss | Peer |")
    print("|---" * 9 + "|")
    for workload in args.only:
        ours, theirs = race(args, workload)
        own, peer = (statistics.median(step["seconds"] for step in steps[1:]) for steps in (ours, theirs))
        cells = [f"{x:.2f}" for x in (own, peer, peer / own, ours[-1]["gib"], theirs[-1]["gib"])]
        cells += [f"{ours[0]['seconds']:.1f}", f"{ours[-1]['loss']:.5f}", f"{theirs[-1]['loss']:.5f}"]
        print(f"| `{workload}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
