"""The command `tpullm bench`."""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tpullm import bench
from tpullm.base.files import write_whole
from tpullm.batch.plan import StepPlan
from tpullm.bench.cells import UNITS
from tpullm.bench.roofline import MODEL_OPTIONS
from tpullm.bench.runner import checked_percentiles, checked_targets
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError
from tpullm.tools.flags import DEFAULT_MODEL, engine_options, flag, flags_set, new_parser

_SYNTHETIC = ("num_requests", "input_len", "request_rate", "burstiness", "prefix_len", "num_prefixes", "seed")


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    workload, targets = _workload(args), checked_targets(dict(args.goodput))
    percentiles = checked_percentiles(args.percentiles)
    _check_outputs(args)
    with _engine(args, any(isinstance(request.prompt, str) for request in workload)) as engine:
        run = partial(bench.run, engine, workload, goodput=targets, percentiles=percentiles)
        reports = {limit: run(max_concurrency=limit) for limit in args.max_concurrency or [None]}
        first, *others = reports.values()
        print(bench.compare({f"{limit} at once": r for limit, r in reports.items()}) if others else first)
    if args.json:
        runs = [{"max_concurrency": limit, **report.to_dict()} for limit, report in reports.items()]
        try:
            write_whole(args.json, json.dumps(runs, indent=2).encode() + b"\n")
        except OSError as error:
            raise ConfigError(f"{args.json} cannot be written: {error.strerror}") from None


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("tpullm bench", "Replay a load in this process, and report throughput and latency.")
    add = parser.add_argument
    add("--model", help=f"a hub id or a folder (default: {DEFAULT_MODEL})")
    add("--max-concurrency", type=int, nargs="+", metavar="N", help="several values make a sweep")
    add("--goodput", type=_target, nargs="+", default=[], metavar="NAME:MS", help="such as ttft:500 tpot:50")
    add("--percentiles", type=float, nargs="+", default=[90, 99], metavar="P", help="default: 90 99")
    add("--json", type=Path, metavar="FILE", help="write the figures there too")
    add("--record", type=Path, metavar="FILE", help="write a trace, for --fitted-to and tpullm.viz")

    add = parser.add_argument_group("the load").add_argument
    add("--workload", type=Path, metavar="FILE", help="CSV or JSON Lines, in place of a random load")
    add("--time-scale", type=float, help="multiplies the file's arrival times")
    add("--time-unit", choices=list(UNITS), help="of the file's arrival times; days are Excel's dates")
    add("--hash-block-size", type=int, help="tokens for each of the file's hash_ids (default: as published)")
    add("--num-requests", type=int, help="default: 32")
    add("--input-len", help="128 (the default), a range such as 64-512, or lognormal:MEDIAN:SIGMA")
    add("--output-len", help="likewise (default: 64); with a file, a number for the requests that have none")
    add("--request-rate", type=float, help="requests a second (default: all at once)")
    add("--burstiness", type=float, help="1 is a Poisson process (the default), and less is burstier")
    add("--prefix-len", type=int, help="shared tokens before each prompt")
    add("--num-prefixes", type=int, help="default: 1")
    add("--seed", type=int, help="default: 0")

    simulator = parser.add_argument_group("the simulator, in place of a model")
    add = simulator.add_mutually_exclusive_group().add_argument
    add("--step-time", type=float, metavar="MS", help="every step takes this long")
    add("--fitted-to", type=Path, metavar="TRACE", help="step times are fitted to a recorded run")
    add("--tpu", help="step times are estimated for --model on a topology such as v6e:2x4")
    return parser


def _target(word: str) -> tuple[str, float]:
    name, _, milliseconds = word.partition(":")
    try:
        return name, float(milliseconds)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is not like ttft:500") from None


def _workload(args: argparse.Namespace) -> list[bench.Request]:
    if args.workload is None:
        if unused := flags_set(args, "time_scale", "time_unit"):
            raise ConfigError(f"{flag(next(iter(unused)))} is for the times in a --workload file")
        if args.hash_block_size is not None:
            raise ConfigError("--hash-block-size is for the hash_ids in a --workload file")
        defaults = {"num_requests": 32, "input_len": 128, "output_len": 64}
        return bench.synthetic(**defaults | flags_set(args, "output_len", *_SYNTHETIC))
    if unused := flags_set(args, *_SYNTHETIC):
        raise ConfigError(f"{flag(next(iter(unused)))} is for a random load, and --workload replaces that")
    options = flags_set(args, "output_len", "time_scale", "time_unit", "hash_block_size")
    if (args.output_len or "").isdecimal():
        options["output_len"] = int(args.output_len)
    return bench.read_workload(args.workload, **options)


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse a bad output path now, and not after a long run."""
    taken = {path.resolve() for path in flags_set(args, "workload", "fitted_to").values()}
    for name, path in flags_set(args, "json", "record").items():
        if path.resolve() in taken:
            raise ConfigError(f"{flag(name)} {path} would overwrite another of this command's files")
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"{flag(name)} {path} must be a file in a folder that exists")
        taken.add(path.resolve())


def _engine(args: argparse.Namespace, has_text: bool) -> Engine:
    options, model = engine_options(args) | flags_set(args, "record"), args.model or DEFAULT_MODEL
    step_time: Callable[[StepPlan], float]
    if args.tpu:
        shape = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
        step_time = bench.roofline(model, args.tpu, **shape)
    elif args.fitted_to:
        step_time = bench.fit_step_time(args.fitted_to)
    elif args.step_time is not None:
        step_time = lambda plan: args.step_time / 1000  # noqa: E731
    else:
        return Engine(model, **options)
    return bench.Simulator(step_time, tokenizer=model if has_text else None, **options)
