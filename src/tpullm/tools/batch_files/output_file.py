"""The results, a line each. Every line names its input, so the file is its own record of progress."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from tpullm.errors import ConfigError
from tpullm.tools.batch_files.input_file import InputFile

VERSION = 2
_MODEL_PARTS = {
    "weights": "other weights",
    "config": "another config.json or generation_config.json",
    "tokenizer": "another tokenizer or chat template",
}


@dataclass(frozen=True)
class Provenance:
    """What decides the results, besides the input."""

    model: Mapping[str, str]
    """The model's fingerprint."""
    commit: str | None
    settings: Mapping[str, object]
    """The flags that change results, by the names of their options."""
    version_1_settings: str
    """A result of version 1 has only this digest of the model's name and some flags."""

    def difference(self, stamp: Mapping[str, Any]) -> str | None:
        """Say how a result with this stamp was made otherwise, if it was."""
        match stamp:
            case {"version": 1, "settings": digest}:
                if digest == self.version_1_settings:
                    return None
                return "its results are of another model, precision, seed or sampling flag"
            case {"model": dict(model), "settings": dict(settings)}:
                return self._other_model(model, stamp.get("commit")) or self._other_settings(settings)
        return "a result does not say which model and settings it is of"

    def _other_model(self, model: Mapping[str, object], commit: object) -> str | None:
        parts = [words for part, words in _MODEL_PARTS.items() if model.get(part) != self.model[part]]
        if not parts:
            return None
        remedy = f" (--revision {commit} loads that model from the hub)" if commit else ""
        return f"its results are of a model with {' and '.join(parts)}{remedy}"

    def _other_settings(self, settings: Mapping[str, object]) -> str | None:
        for name in sorted({*settings, *self.settings}):
            if settings.get(name) != self.settings.get(name):
                flag = "--" + name.replace("_", "-")
                then = f"with {flag} {settings[name]}" if name in settings else f"without {flag}"
                return f"its results were made {then}"
        return None


class OutputFile:
    """An output that is open for appending. Opening it drops only a last line that a crash cut short."""

    def __init__(self, path: Path, source: InputFile, provenance: Provenance) -> None:
        self.path, self._source, self._provenance = path, source, provenance
        self._stamp = {
            "version": VERSION,
            "input": source.digest,
            "settings": provenance.settings,
            "model": provenance.model,
            "commit": provenance.commit,
        }
        self._done = bytearray(1 + source.last_number // 8)
        self.num_done = self.num_failed = 0
        self.has_version_1 = False
        try:
            self._file: BinaryIO = path.open("ab")
        except OSError as error:
            raise ConfigError(f"the output {path} cannot be written: {error.strerror}") from None
        try:
            if path.is_file():  # and not a pipe or a terminal
                self._lock()
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # `write` has already reported it.
            self._file.close()

    def has(self, number: int) -> bool:
        return bool(self._done[number // 8] >> number % 8 & 1)

    def write(self, number: int, record: Mapping[str, Any]) -> None:
        whole = {"id": self.id_of(number), **record, "tpullm": {"line": number, **self._stamp}}
        try:
            self._file.write(json.dumps(whole).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"{self.path} cannot be written: {error.strerror}. The same command goes on from here"
            ) from None
        self._count(number, record)

    def id_of(self, number: int | str) -> str:
        return f"batch_req_{self._source.digest}_{number}"

    def _count(self, number: int, record: Mapping[str, Any]) -> None:
        self.num_done += not self.has(number)
        self.num_failed += record.get("error") is not None
        self._done[number // 8] |= 1 << number % 8

    def _lock(self) -> None:
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing {self.path}; wait for it, or choose another output"
            ) from None
        except (ImportError, OSError):  # Windows and some network file systems have no such locks
            return

    def _resume(self) -> None:
        opening = json.dumps({"id": self.id_of("")}).removesuffix('"}').encode()  # Every result begins so.
        size, line = 0, b"\n"
        with self.path.open("rb") as file:
            for index, line in enumerate(file, 1):
                record = _parsed(line)
                start = line.rstrip(b"\0")[: len(opening)]  # A power cut leaves zeros.
                is_cut_short = record is None and not line.endswith(b"\n")
                if is_cut_short and opening.startswith(start) and (start or size):
                    self._file.truncate(size)
                    return
                if line.strip():
                    self._count(self._line_of(record, index), record or {})
                size += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _line_of(self, record: dict[str, Any] | None, index: int) -> int:
        stamp = record and record.get("tpullm")
        if not isinstance(stamp, dict):
            cause = f"its line {index} is not a result of tpullm's"
        elif stamp.get("version") not in (1, VERSION):
            cause = f"its results are of version {stamp.get('version')!r}, and this tpullm writes {VERSION}"
        elif stamp.get("input") != self._stamp["input"]:
            cause = f"it has the results of another input, or of {self._source.path} before that was changed"
        elif difference := self._provenance.difference(stamp):
            cause = difference
        elif type(number := stamp.get("line")) is not int or not 0 < number <= self._source.last_number:
            cause = f"its line {index} answers no line of the input"
        else:
            self.has_version_1 |= stamp["version"] == 1
            return number
        raise ConfigError(f"{self.path} was left as it is, because {cause}. Choose another output")


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
