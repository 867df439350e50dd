"""tpullm beside each peer that is installed, on the five workloads.

    python benchmarks/race.py    # SmolLM2-135M-Instruct on a CPU; a dummy 8B model on a TPU or GPU
    python benchmarks/race.py --peer vllm=OTHER_ENVIRONMENT/bin/python

Every engine gets a process. On a CPU they take turns at each repeat, so that a slow spell of the machine
falls on all of them. An accelerator holds one at a time.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from ceilings import least_work
from drivers import ANSWER, DRIVERS, GGUF_FORMATS
from dummies import DUMMIES
from workloads import WORKLOADS

HERE = Path(__file__).parent


class Runner:
    def __init__(self, name: str, python: str, folder: Path, options: dict, stack: ExitStack) -> None:
        self.name, self._log = name, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, HERE / "drivers.py", name.split()[0], folder, json.dumps(options)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))

    def seconds(self, workload: str) -> float:
        print(workload, file=self._process.stdin)
        for line in self._process.stdout:
            if line.startswith(ANSWER):
                return float(line.removeprefix(ANSWER))
        self._log.seek(0)
        raise SystemExit(f"{self.name} failed:\n{self._log.read()[-3000:]}")


def time_together(entrants: dict, folder: Path, repeats: dict[str, int], warm_up: str) -> dict:
    """Each entrant's median seconds for each workload, after a run that warms it up."""
    times = {name: {} for name in entrants}
    with ExitStack() as stack:
        runners = [
            Runner(name, python, folder, options, stack) for name, (python, options) in entrants.items()
        ]
        for workload, count in repeats.items():
            print(f"{workload}: {', '.join(entrants)}", file=sys.stderr)
            rounds = [f"{workload} {warm_up}", *[f"{workload} whole"] * count]
            _, *runs = ([runner.seconds(line) for runner in runners] for line in rounds)
            for name, seconds in zip(entrants, zip(*runs, strict=True), strict=True):
                times[name][workload] = statistics.median(seconds)
    return times


def print_table(times: dict, config: dict, ceilings: dict, options: dict) -> None:
    num_devices, quantization = options.get("tensor_parallel_size", 1), options.get("quantization")
    bfloat16_bytes = 1.5 if ceilings["device"].startswith("cpu") else 2  # the native kernels pack them
    ours = [name for name in times if name.startswith("tpullm")]
    peers = [name for name in times if name not in ours]
    ratios = {name: [] for name in ours if peers}
    header = ["tokens/s", *times, *(f"{name} / best peer" for name in ratios), "of bandwidth", "of matmul"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for workload, seconds in times["tpullm"].items():
        cells = [f"{WORKLOADS[workload].num_counted / times[name][workload]:,.1f}" for name in times]
        for name, column in ratios.items():
            column.append(min(times[peer][workload] for peer in peers) / times[name][workload])
            cells.append(f"{column[-1]:.2f}x")
        needs = zip(
            least_work(config, WORKLOADS[workload], quantization, bfloat16_bytes),
            (ceilings["bytes"], ceilings["flops"]),
            strict=True,
        )
        print(
            "|",
            " | ".join(
                [workload, *cells, *(f"{need / seconds / top / num_devices:.0%}" for need, top in needs)]
            ),
            "|",
        )
    print()
    for name, column in ratios.items():
        print(
            f"{name}: geometric mean {statistics.geometric_mean(column):.2f}x the best peer of each workload"
        )
    print(
        f"{ceilings['device']}: {ceilings['bytes'] / 1e9:,.0f} GB/s and "
        f"{ceilings['flops'] / 1e9:,.0f} GFLOP/s at best"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help=f"a hub id, a folder, or one of {list(DUMMIES)}")
    parser.add_argument(
        "--peer", action="append", default=[], metavar="NAME=PYTHON", help=f"NAME is one of {list(DRIVERS)}"
    )
    parser.add_argument(
        "--skip", action="append", default=[], choices=list(DRIVERS)[1:], help="leave out an installed peer"
    )
    parser.add_argument(
        "--options", type=json.loads, default={}, help="more arguments for tpullm's Engine, as JSON"
    )
    parser.add_argument("--int8", action="store_true", help="add tpullm with quantization='int8'")
    parser.add_argument(
        "--quantization", choices=GGUF_FORMATS, help="race in this format, against llama.cpp's like"
    )
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, nargs="+", default=[3], help="one number, or one a workload")
    parser.add_argument(
        "--warm-up", choices=["whole", "short"], default="whole", help="short is one prompt and 4 new tokens"
    )
    arguments = parser.parse_args()
    if len(arguments.repeats) not in (1, len(arguments.workloads)):
        parser.error("--repeats takes one number, or one for each workload")
    if not all("=" in peer and peer.partition("=")[0] in DRIVERS for peer in arguments.peer):
        parser.error(f"--peer takes NAME=PYTHON, where NAME is one of {list(DRIVERS)}")
    return arguments


def measure_ceilings() -> dict:
    return json.loads(subprocess.check_output([sys.executable, HERE / "ceilings.py"]).splitlines()[-1])


def main() -> None:
    from tpullm.weights.hub import locate

    arguments = parse_arguments()
    ceilings, repeats = measure_ceilings(), dict(zip(arguments.workloads, cycle(arguments.repeats)))
    on_cpu = ceilings["device"].startswith("cpu")
    model = arguments.model or ("HuggingFaceTB/SmolLM2-135M-Instruct" if on_cpu else "dummy-8b")
    common = {"load_format": "dummy", "skip_tokenizer_init": True} if model in DUMMIES else {}
    quantized = {"quantization": arguments.quantization} if arguments.quantization else {}
    ours = common | quantized | arguments.options
    entrants = {"tpullm": (sys.executable, ours)}
    if arguments.int8:
        entrants["tpullm int8"] = (sys.executable, ours | {"quantization": "int8"})
    peers = {name: sys.executable for name in list(DRIVERS)[1:] if importlib.util.find_spec(name)}
    for name, python in (peers | dict(peer.split("=", 1) for peer in arguments.peer)).items():
        if model in DUMMIES and name not in ("tpullm", "vllm", "transformers"):
            print(f"{name} is left out: its driver needs real weights", file=sys.stderr)
        elif name in arguments.skip:
            continue
        elif name == "tpullm":
            entrants["tpullm (other)"] = (python, ours)
        elif quantized:
            if name == "llama_cpp":
                entrants[f"{name} {GGUF_FORMATS[arguments.quantization]}"] = (python, quantized)
        elif name in ("vllm", "pace") and on_cpu and "bf16" not in ceilings["device"]:
            # Without bfloat16 instructions, vLLM's bfloat16 is many times slower, and PACE's does not run.
            entrants[f"{name} float32"] = (python, common | {"dtype": "float32"})
        else:
            entrants[name] = (python, common)
            if name == "transformers" and on_cpu and "bf16" not in ceilings["device"]:
                entrants["transformers float32"] = (python, common | {"dtype": "float32"})

    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(DUMMIES.get(model)))
        folder, times = Path(scratch) if model in DUMMIES else locate(model), {}
        for heat in [entrants] if on_cpu else [{name: entrant} for name, entrant in entrants.items()]:
            times |= time_together(heat, folder, repeats, arguments.warm_up)
        config = json.loads((folder / "config.json").read_text()) | ours.get("hf_overrides", {})
    ceilings = {key: max(value, ceilings[key]) for key, value in measure_ceilings().items()}
    print(f"{model}, {arguments.quantization or 'bfloat16'}\n")
    print_table(times, config, ceilings, ours)


if __name__ == "__main__":
    main()
