"""The command `tpullm run-batch`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tpullm.base.display.parts import counted
from tpullm.engine.engine import Engine
from tpullm.errors import CheckpointError, ConfigError, RequestError
from tpullm.params import SamplingParams
from tpullm.tools.batch_files.fingerprint import digest_of, hub_commit, model_fingerprint, unchanged
from tpullm.tools.batch_files.input_file import InputFile, parse_line
from tpullm.tools.batch_files.lines import named_model
from tpullm.tools.batch_files.output_file import OutputFile, Provenance
from tpullm.tools.batch_files.run import BatchRun
from tpullm.tools.cli.options import DEFAULT_MODEL, engine_options, flags_set, new_parser
from tpullm.weights.hub import open_snapshot
from tpullm.weights.layout import SMALL_FILES

_SAMPLING_FLAGS = ("max_tokens", "temperature", "seed")
_VERSION_1_OPTIONS = ("dtype", "load_format", "quantization", "kv_cache_dtype", "tool_call_parser")
# The others, such as the batch's size, may change between a run and the one that resumes it.
_DECIDE_RESULTS = (*_SAMPLING_FLAGS, *_VERSION_1_OPTIONS, "max_model_len")


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    flags = flags_set(args, *_SAMPLING_FLAGS)
    SamplingParams(**flags)  # A wrong one is refused before the model is loaded.
    source = InputFile(args.input_file.expanduser())
    name, folder = _find_model(args, source)
    options = engine_options(args) | flags_set(args, "tool_call_parser")

    with ExitStack() as stack:
        engine = None
        with unchanged(folder):
            provenance = _provenance(args, name, folder)
            results = stack.enter_context(OutputFile(args.output_file.expanduser(), source, provenance))
            if results.num_done < source.num_lines:
                engine = stack.enter_context(Engine(folder, **options))
        if results.has_version_1:
            print(
                f"The results of version 1 in {results.path} name {name}, but not its weights",
                file=sys.stderr,
            )
        if engine:
            BatchRun(engine, name, source, results, flags).run()
    total = counted(results.num_done, "result")
    print(f"{results.path} has {total}, {results.num_failed:,} of them errors", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "tpullm run-batch", "Answer a JSON Lines file of requests. Run it again to go on where it stopped."
    )
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=Path)
    add("-o", "--output-file", required=True, type=Path)
    add("--model", help=f"a hub id or a folder (default: the one that the lines name, or {DEFAULT_MODEL})")
    add("--revision", help="a hub model's branch, tag or commit")
    add("--tool-call-parser", help="default: found from the model's chat template")
    add("--max-tokens", type=int, help="for the lines that give none")
    add("--temperature", type=float, help="for the lines that give none")
    add("--seed", type=int, help="with a line's number, it seeds a line that has no seed")
    return parser


def _find_model(args: argparse.Namespace, source: InputFile) -> tuple[str, Path]:
    """Return the model's name and its folder, which is one commit or one save for the whole run."""
    number, name = (None, args.model) if args.model is not None else _model_of_lines(source)
    try:
        snapshot = open_snapshot(name, args.revision)
        return name, snapshot.fetch(SMALL_FILES, weights=args.load_format != "dummy")
    except CheckpointError as error:
        if number is None:
            raise
        raise CheckpointError(
            f"line {number} names the model {name!r:.80}; pass --model to have another answer. {error}"
        ) from error


def _model_of_lines(source: InputFile) -> tuple[int | None, str]:
    """Return the one model that the lines name, with the first line that does, or else the default."""
    named = _named_models(source)
    number, name = next(named, (None, DEFAULT_MODEL))
    for other_number, other in named:
        if other != name:
            raise ConfigError(
                f"line {number} names the model {name!r:.80}, and line {other_number} names {other!r:.80}. "
                "Split the input by model, or pass --model to have one answer every line"
            )
    return number, name


def _named_models(source: InputFile) -> Iterator[tuple[int, str]]:
    for number, text in source.lines():
        with suppress(RequestError):  # The line gets its error when it is run.
            if name := named_model(parse_line(text)):
                yield number, name


def _provenance(args: argparse.Namespace, name: str, folder: Path) -> Provenance:
    settings = {
        option: value
        for option, value in flags_set(args, *_DECIDE_RESULTS).items()
        if value != "auto" and (option, value) != ("seed", 0)  # These are the defaults, spelt out.
    }
    place = os.path.realpath(name) if os.path.isdir(name) else name
    return Provenance(
        model_fingerprint(folder, with_weights=args.load_format != "dummy"),
        hub_commit(folder),
        settings,
        digest_of([place, flags_set(args, *_SAMPLING_FLAGS), flags_set(args, *_VERSION_1_OPTIONS)]),
    )
