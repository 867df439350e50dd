"""`tpullm bench`."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from tpullm import bench
from tpullm.base.files import write_whole
from tpullm.batch.plan import StepPlan
from tpullm.bench.roofline import MODEL_OPTIONS
from tpullm.bench.runner import checked_percentiles, checked_targets
from tpullm.bench.times import UNITS
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError
from tpullm.tools.cli.options import DEFAULT_MODEL, chosen, engine_options, flag, new_parser

_SYNTHETIC = ("num_requests", "input_len", "request_rate", "burstiness", "prefix_len", "num_prefixes", "seed")


def main(words: Sequence[str]) -> None:
    given = _parser().parse_args(words)
    workload, targets = _workload(given), checked_targets(dict(given.goodput))
    percentiles = checked_percentiles(given.percentiles)
    _check_outputs(given)
    with _engine(given, any(isinstance(request.prompt, str) for request in workload)) as engine:
        reports = {
            limit: bench.run(
                engine, workload, max_concurrency=limit, goodput=targets, percentiles=percentiles
            )
            for limit in given.max_concurrency or [None]
        }
        first, *others = reports.values()
        print(bench.compare({f"{limit} at once": r for limit, r in reports.items()}) if others else first)
    if given.json:
        runs = [{"max_concurrency": limit, **report.to_dict()} for limit, report in reports.items()]
        try:
            write_whole(given.json, json.dumps(runs, indent=2).encode() + b"\n")
        except OSError as error:
            raise ConfigError(f"{given.json} cannot be written: {error.strerror}") from None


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
    add("--num-requests", type=int, help="default: 32")
    add("--input-len", help="128 (the default), a range such as 64-512, or lognormal:MEDIAN:SIGMA")
    add("--output-len", help="likewise (default: 64); with a file, a number for the requests that have none")
    add("--request-rate", type=float, help="requests a second (default: all at once)")
    add("--burstiness", type=float, help="1 is a Poisson process (the default), and less is burstier")
    add("--prefix-len", type=int, help="shared tokens before each prompt")
    add("--num-prefixes", type=int, help="default: 1")
    add("--seed", type=int, help="default: 0")

    add = (
        parser.add_argument_group("the simulator, in place of a model")
        .add_mutually_exclusive_group()
        .add_argument
    )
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


def _workload(given: argparse.Namespace) -> list[bench.Request]:
    if given.workload is None:
        if unused := chosen(given, "time_scale", "time_unit"):
            raise ConfigError(f"{flag(next(iter(unused)))} is for the times in a --workload file")
        defaults = {"num_requests": 32, "input_len": 128, "output_len": 64}
        return bench.synthetic(**defaults | chosen(given, "output_len", *_SYNTHETIC))
    if unused := chosen(given, *_SYNTHETIC):
        raise ConfigError(f"{flag(next(iter(unused)))} is for a random load, and --workload replaces that")
    options = chosen(given, "output_len", "time_scale", "time_unit")
    if (given.output_len or "").isdecimal():
        options["output_len"] = int(given.output_len)
    return bench.read_workload(given.workload, **options)


def _check_outputs(given: argparse.Namespace) -> None:
    """Now, and not after a long run."""
    taken = {path.resolve() for path in chosen(given, "workload", "fitted_to").values()}
    for name, path in chosen(given, "json", "record").items():
        if path.resolve() in taken:
            raise ConfigError(f"{flag(name)} {path} would overwrite another of this command's files")
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"{flag(name)} {path} must be a file in a folder that exists")
        taken.add(path.resolve())


def _engine(given: argparse.Namespace, has_text: bool) -> Engine:
    options, model = engine_options(given) | chosen(given, "record"), given.model or DEFAULT_MODEL
    step_time: Callable[[StepPlan], float]
    if given.tpu:
        shape = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
        step_time = bench.roofline(model, given.tpu, **shape)
    elif given.fitted_to:
        step_time = bench.fit_step_time(given.fitted_to)
    elif given.step_time is not None:
        step_time = lambda plan: given.step_time / 1000  # noqa: E731
    else:
        return Engine(model, **options)
    return bench.Simulator(step_time, tokenizer=model if has_text else None, **options)
