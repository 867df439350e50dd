"""Runs the lines that have no result yet."""

import difflib
import hashlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tpullm.base.progress import progress
from tpullm.drivers.completion import as_completed
from tpullm.engine import Engine
from tpullm.errors import RequestError
from tpullm.jobs.bodies import CHAT, COMPLETIONS, KEYS, BodyReader, Job
from tpullm.jobs.input_file import InputFile, parse_line
from tpullm.jobs.output_file import OutputFile
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.samples.request import RequestSpec

_OPENAI_COMPLETION_TOKENS = 16


@dataclass
class _Line:
    number: int
    custom_id: object
    columns: dict[str, Any] = field(default_factory=dict)
    """A plain line's other keys, which its result repeats."""
    job: Job | None = None
    outputs: dict[int, RequestOutput] = field(default_factory=dict)


class Batch:
    def __init__(
        self, engine: Engine, name: str, source: InputFile, results: OutputFile, flags: dict[str, Any]
    ) -> None:
        """`flags` are SamplingParams' fields, for the lines that leave them out."""
        self._core, self._reader = engine._core, BodyReader(engine._core.model, engine._intake)
        self._name, self._source, self._results = name, source, results
        self._defaults, self._has_limit = (
            replace(engine.get_default_sampling_params(), **flags),
            "max_tokens" in flags,
        )
        self._has_warned = False
        self._bar = progress("Lines", source.num_lines, "line", initial=results.num_done)

    def run(self) -> None:
        with self._bar:
            for (line, index), output in as_completed(self._core, self._requests()):
                line.outputs[index] = output
                if line.job and len(line.outputs) == len(line.job.specs):
                    self._answer(line, line.job)

    def _requests(self) -> Iterator[tuple[tuple[_Line, int], RequestSpec]]:
        for number, text in self._source.lines():
            if number > self._source.last_number or self._results.has(number):
                continue
            line = _Line(number, f"line-{number}")
            try:
                line.job = self._job(line, parse_line(text))
            except RequestError as error:
                self._write(line, 400, error=error)
            else:
                yield from (((line, index), spec) for index, spec in enumerate(line.job.specs))

    def _job(self, line: _Line, given: dict[str, Any]) -> Job:
        # A line's seed does not depend on when it runs, so a run that resumes gives what a whole one would.
        seed = int.from_bytes(
            hashlib.sha256(f"{self._defaults.seed or 0} {line.number}".encode()).digest()[:7]
        )
        defaults: SamplingParams = replace(self._defaults, seed=seed)
        line.custom_id = given.pop("custom_id", given.get("id", line.custom_id))
        if "body" not in given or "prompt" in given or "messages" in given:
            return self._reader.job(*_plain(line, given), defaults)
        if str(given.get("method", "POST")).upper() != "POST":
            raise RequestError('its method must be "POST"')
        if given.get("url") == COMPLETIONS and not self._has_limit:
            defaults = replace(defaults, max_tokens=_OPENAI_COMPLETION_TOKENS)
        job = self._reader.job(given.get("url"), given["body"], defaults)
        if (wanted := given["body"].get("model")) not in (None, self._name) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"line {line.number} names the model {wanted!r:.80}, and {self._name} answers every line",
                stacklevel=1,
            )
        return job

    def _answer(self, line: _Line, job: Job) -> None:
        outputs = [line.outputs[index] for index in range(len(job.specs))]
        try:
            if errors := [sample.error for output in outputs for sample in output.outputs if sample.error]:
                raise RequestError(errors[0])
            about = {"id": self._results.id_of(line.number), "created": int(time.time()), "model": self._name}
            body = {**about, **job.respond(outputs)}
        except RequestError as error:
            self._write(line, 500, error=error)
        else:
            self._write(line, 200, body)

    def _write(self, line: _Line, status: int, body: object = None, error: Exception | None = None) -> None:
        code = "invalid_request" if status == 400 else "request_failed"
        record = {
            "custom_id": line.custom_id,
            "response": {"status_code": status, "request_id": self._results.id_of(line.number), "body": body},
            "error": error and {"code": code, "message": f"line {line.number}: {error}", "line": line.number},
        }
        self._results.write(line.number, record | ({"columns": line.columns} if line.columns else {}))
        if error:
            self._bar.set_postfix_str(f"{self._results.num_failed:,} failed", refresh=False)
        self._bar.update()


def _plain(line: _Line, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The URL and body that a line of a data set stands for."""
    kinds = [url for url in (CHAT, COMPLETIONS) if given.get(KEYS[url][0]) is not None]
    if len(kinds) != 1:
        raise RequestError('it needs one of "prompt" and "messages", or OpenAI\'s "url" and "body"')
    (url,) = kinds
    line.columns = {key: value for key, value in given.items() if key not in KEYS[url]}
    for key in line.columns:
        if meant := _nearly(key[:100], url):
            raise RequestError(f"its key {key!r} would do nothing; did you mean {meant!r}?")
    return url, {key: value for key, value in given.items() if key in KEYS[url]}


@lru_cache(256)
def _nearly(key: str, url: str) -> str | None:
    """The setting that a column's name is a slip for. `prompt_id` and `message_id` are columns."""
    return next(iter(difflib.get_close_matches(key.lower(), KEYS[url][1:], 1, 0.88)), None)
