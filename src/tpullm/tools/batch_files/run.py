"""Run the lines that have no result yet."""

import hashlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tpullm.base.progress import progress
from tpullm.engine.drivers.generation import as_completed
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, RequestError
from tpullm.outputs import RequestOutput
from tpullm.sched.request import RequestSpec
from tpullm.tools.batch_files.bodies import OpenAIRequest, read_request
from tpullm.tools.batch_files.fields import COMPLETIONS
from tpullm.tools.batch_files.input_file import InputFile, parse_line
from tpullm.tools.batch_files.lines import Line, named_model
from tpullm.tools.batch_files.output_file import OutputFile

_OPENAI_COMPLETION_TOKENS = 16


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
        """Prepare a run. `flags` are SamplingParams' fields, for the lines that leave them out."""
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
            defaults = replace(defaults, max_tokens=_OPENAI_COMPLETION_TOKENS)
        request = read_request(line.url, line.body, defaults, self._engine.core.model, self._engine.validator)
        if (wanted := named_model(record)) not in (None, self._name) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"line {task.number} names the model {wanted!r:.80}, and --model has {self._name} answer it",
                stacklevel=1,
            )
        return request

    def _answer(self, task: _Task, request: OpenAIRequest) -> None:
        outputs = [task.outputs[index] for index in range(len(request.specs))]
        try:
            if errors := [sample.error for output in outputs for sample in output.outputs if sample.error]:
                raise RequestError(errors[0])
            about = {"id": self._results.id_of(task.number), "created": int(time.time()), "model": self._name}
            body = {**about, **request.respond(outputs)}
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
