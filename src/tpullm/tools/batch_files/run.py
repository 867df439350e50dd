"""The command `tpullm run-batch`, which answers the lines that have no result yet."""

import argparse
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tpullm.base.display import counted
from tpullm.base.progress import progress
from tpullm.engine.drivers.generation import as_completed
from tpullm.engine.engine import Engine
from tpullm.errors import CheckpointError, ConfigError, RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec
from tpullm.tools.batch_files import output_file
from tpullm.tools.batch_files.input_file import InputFile, Line, named_model, parse_line
from tpullm.tools.batch_files.output_file import OutputFile, Provenance
from tpullm.tools.flags import DEFAULT_MODEL, engine_options, flags_set, new_parser
from tpullm.tools.openai_api.bodies import read_request
from tpullm.tools.openai_api.fields import COMPLETIONS, read_fields
from tpullm.tools.openai_api.request import COMPLETION_TOKENS, Heading, OpenAIRequest, Target, first_error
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
        with output_file.unchanged(folder):
            provenance = _provenance(args, name, folder)
            results = stack.enter_context(OutputFile(args.output_file.expanduser(), source, provenance))
            if results.num_done < source.num_lines:
                engine = stack.enter_context(Engine(folder, **options))
        if results.has_version_1:
            remark = f"The results of version 1 in {results.path} name {name}, but not its weights"
            print(remark, file=sys.stderr)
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
    first_number, first_name = None, DEFAULT_MODEL
    for number, text in source.lines():
        try:
            name = named_model(parse_line(text))
        except RequestError:  # The line gets its error when it is run.
            continue
        if name and first_number is None:
            first_number, first_name = number, name
        elif name and name != first_name:
            raise ConfigError(
                f"line {first_number} names the model {first_name!r:.80}, and line {number} names "
                f"{name!r:.80}. Split the input by model, or pass --model to have one answer every line"
            )
    return first_number, first_name


def _provenance(args: argparse.Namespace, name: str, folder: Path) -> Provenance:
    settings = {
        option: value
        for option, value in flags_set(args, *_DECIDE_RESULTS).items()
        if value != "auto" and (option, value) != ("seed", 0)  # These are the defaults, spelt out.
    }
    place = os.path.realpath(name) if os.path.isdir(name) else name
    version_1_flags = flags_set(args, *_SAMPLING_FLAGS), flags_set(args, *_VERSION_1_OPTIONS)
    return Provenance(
        output_file.model_fingerprint(folder, with_weights=args.load_format != "dummy"),
        folder.name if folder.parent.name == "snapshots" else None,  # The Hub's cache names it so.
        settings,
        output_file.digest_of([place, *version_1_flags]),
    )


@dataclass
class _Task:
    """A line that is being answered."""

    number: int
    custom_id: object
    columns: dict[str, Any] = field(default_factory=dict)
    request: OpenAIRequest | None = None
    outputs: dict[int, RequestOutput] = field(default_factory=dict)


class BatchRun:
    def __init__(
        self, engine: Engine, name: str, source: InputFile, results: OutputFile, flags: dict[str, Any]
    ) -> None:
        """`flags` are SamplingParams' fields, for the lines that leave them out."""
        self._engine = engine
        self._name, self._source, self._results = name, source, results
        self._defaults = replace(engine.get_default_sampling_params(), **flags)
        self._has_limit = "max_tokens" in flags
        self._has_warned = False
        self._input_error: ConfigError | None = None
        self._bar = progress("Lines", source.num_lines, "line", initial=results.num_done)

    def run(self) -> None:
        """Answer the lines. If the input changes, finish those that have begun, and raise ConfigError."""
        with self._bar:
            for (task, index), output in as_completed(self._engine, self._specs()):
                task.outputs[index] = output
                if task.request and len(task.outputs) == len(task.request.specs):
                    self._answer(task, task.request)
        if self._input_error:
            raise self._input_error
        self._source.check_unchanged()

    def _unanswered_lines(self) -> Iterator[tuple[int, str]]:
        try:
            for number, text in self._source.lines():
                if not self._results.has(number):
                    yield number, text
        except ConfigError as error:
            self._input_error = error

    def _specs(self) -> Iterator[tuple[tuple[_Task, int], RequestSpec]]:
        for number, text in self._unanswered_lines():
            task = _Task(number, f"line-{number}")
            try:
                task.request = self._read_request(task, parse_line(text))
            except RequestError as error:
                self._write(task, 400, error=error)
            else:
                yield from (((task, index), spec) for index, spec in enumerate(task.request.specs))

    def _read_request(self, task: _Task, record: dict[str, Any]) -> OpenAIRequest:
        ids = (record.get("custom_id"), record.get("id"), task.custom_id)
        task.custom_id = next(id_ for id_ in ids if id_ is not None)
        line = Line.read(record)
        task.columns = line.columns
        line.check_columns()
        # A line's seed does not depend on when it runs, so a run that resumes gives what a whole one would.
        digest = hashlib.sha256(f"{self._defaults.seed or 0} {task.number}".encode()).digest()
        defaults = replace(self._defaults, seed=int.from_bytes(digest[:7]))
        if line.url == COMPLETIONS and not line.is_plain and not self._has_limit:
            defaults = replace(defaults, max_tokens=COMPLETION_TOKENS)
        target = Target(self._engine.core.model, self._engine.validator, defaults, may_name_files=True)
        request = read_request(line.url, read_fields(line.url, line.body), target)
        if (wanted := named_model(record)) not in (None, self._name) and not self._has_warned:
            self._has_warned = True
            remark = f"line {task.number} names the model {wanted!r:.80}"
            warnings.warn(f"{remark}, and --model has {self._name} answer it", stacklevel=1)
        return request

    def _answer(self, task: _Task, request: OpenAIRequest) -> None:
        outputs = [task.outputs[index] for index in range(len(request.specs))]
        try:
            if failure := first_error(outputs):
                raise RequestError(failure)
            heading = Heading(self._results.id_of(task.number), int(time.time()), self._name)
            body = request.respond(heading, outputs)
        except RequestError as error:
            self._write(task, 500, error=error)
        else:
            self._write(task, 200, body)

    def _write(self, task: _Task, status: int, body: object = None, error: Exception | None = None) -> None:
        code = "invalid_request" if status == 400 else "request_failed"
        record = {
            "custom_id": task.custom_id,
            "response": {"status_code": status, "request_id": self._results.id_of(task.number), "body": body},
            "error": error and {"code": code, "message": f"line {task.number}: {error}", "line": task.number},
        }
        self._results.write(task.number, record | ({"columns": task.columns} if task.columns else {}))
        if error:
            self._bar.set_postfix_str(f"{self._results.num_failed:,} failed", refresh=False)
        self._bar.update()
